"""Inside the real trainers, on two ranks."""

import contextlib
import copy
import os
import warnings

import accelerate
import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from muond.torch import HybridMuon
from muond.torch import lightning as for_lightning
from muond.torch.transformers import GatherState
from support.layouts import assert_same_bits, whole
from support.ranks import on_ranks

KEYS = {"muon": {"lr": 0.02, "magma": True}, "adamw": {"lr": 3e-3}}
TOKENS = torch.randint(32, (64, 8), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))


def batch(step):
    """Each rank has other data."""
    generator = torch.Generator().manual_seed(2 * step + distributed.get_rank())
    return torch.randn(8, 8, generator=generator)


def weights(model):
    return dict(enumerate(whole(weight.detach()).clone() for weight in model.parameters()))


def changes_agree(ours, theirs, start, tolerance):
    for key, first in start.items():
        assert (ours[key] - theirs[key]).norm() < tolerance * (theirs[key] - first).norm(), key


def by_hand(steps):
    """One process takes the mean of both ranks' gradients."""
    model = mlp()
    optimizer = HybridMuon(model, **KEYS)
    for step in range(steps):
        for seed in (2 * step, 2 * step + 1):
            inputs = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))
            (loss_of(model, inputs) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def loss_of(model, inputs):
    return (model(inputs) - inputs.flip(1)).float().square().mean()


def in_the_trainer(folder, with_lora):
    # Accelerate would say cpu:0, to which the Trainer can load no optimizer's state.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"

    def trainer(name, callbacks, **more):
        model = llama()
        if with_lora:
            lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
            model = peft.get_peft_model(model, lora)
        arguments = transformers.TrainingArguments(
            folder / name, max_steps=7, save_steps=2, warmup_steps=3, use_cpu=True,
            ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2,
            report_to="none", disable_tqdm=True, logging_strategy="no", **more,
        )  # fmt: skip
        # Both of the Trainer's ways to take an optimizer.
        how = (
            {"optimizer_cls_and_kwargs": (lambda: HybridMuon, dict(KEYS))}
            if with_lora
            else {"optimizers": (HybridMuon(model, **KEYS), None)}
        )
        data = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
        return transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=callbacks, **how
        )

    forgetful = trainer("forgetful", [])
    start = weights(forgetful.model)
    with pytest.raises(ValueError, match=r"add muond\.torch\.transformers\.GatherState\(\) to"):
        forgetful.train()
    assert_same_bits(weights(forgetful.model), start)

    with pytest.raises(ValueError, match="enable_jit_checkpoint"):
        trainer("interrupted", [GatherState()], enable_jit_checkpoint=True).train()

    class SaveAtStep3(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save |= state.global_step == 3

    unbroken, resumed = (
        trainer(name, [GatherState(), SaveAtStep3()]) for name in ("unbroken", "resumed")
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "HybridMuon")
        unbroken.train()
    distributed.barrier()
    resumed.train(str(folder / "unbroken/checkpoint-3"))
    assert resumed.optimizer.param_groups[0]["steps"] == 7
    assert_same_bits(weights(resumed.model), weights(unbroken.model))
    for index, weight in enumerate(unbroken.model.parameters()):
        assert torch.equal(weight, start[index]) != weight.requires_grad
    return weights(resumed.model), unbroken.optimizer.optimizer.state_bytes()


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_trainer_saves_and_resumes_bit_for_bit(tmp_path, with_lora):
    (first, first_bytes), (second, second_bytes) = on_ranks(2, in_the_trainer, tmp_path, with_lora)
    assert_same_bits(first, second)
    if with_lora:
        # The momentum of four adapters, and nothing of the base model.
        assert first_bytes + second_bytes == 4 * 4 * (16 + 16 + 24 + 16)


def under_accelerate(folder, fsdp_state):
    def run(steps, load=False):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        if fsdp_state:
            # It offers FSDP only on GPUs, though its code for it runs here.
            for state in (accelerate.PartialState(), accelerator.state):
                state.distributed_type = accelerate.DistributedType.FSDP
            accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2, state_dict_type=fsdp_state
            )
        model = mlp()
        inner = HybridMuon(model, **KEYS)
        model, optimizer = accelerator.prepare(model, inner)
        assert isinstance(inner.param_groups[0]["params"][0], DTensor) == bool(fsdp_state)
        if load:
            accelerator.load_state(folder)
        for step in steps:
            for half in batch(step).chunk(2):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, half))
                    optimizer.step()
                    optimizer.zero_grad()
            if step == 1:
                if not fsdp_state:
                    with pytest.raises(ValueError, match="only one rank's share"):
                        accelerator.save_state(folder)
                    inner.consolidate_state_dict()
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
        assert inner.param_groups[0]["steps"] == 7
        return weights(model)

    unbroken = run(range(7))
    assert_same_bits(run(range(2, 7), load=True), unbroken)
    return unbroken


@pytest.mark.parametrize("fsdp_state", [None, "SHARDED_STATE_DICT", "FULL_STATE_DICT"])
def test_accelerate_accumulates_saves_and_resumes(tmp_path, fsdp_state):
    found = on_ranks(2, under_accelerate, tmp_path, fsdp_state)[0]
    changes_agree(found, by_hand(7), weights(mlp()), 1e-3)


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def configure_model(self):
        mesh = self.device_mesh
        if mesh is not None and mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, mesh["tensor_parallel"], plan)
        elif mesh is not None:
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def training_step(self, *_):
        is_one_replica = self.device_mesh and self.device_mesh["tensor_parallel"].size() > 1
        inputs = TOKENS[self.global_step :][:8] / 16 if is_one_replica else batch(self.global_step)
        return loss_of(self.net, inputs)

    def configure_optimizers(self):
        optimizer = HybridMuon(self, **KEYS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def under_lightning(folder, kind):
    def fit(steps, callbacks=(), resume=None):
        strategy = (
            DDPStrategy(process_group_backend="gloo")
            if kind == "ddp"
            else ModelParallelStrategy(
                *((1, 2) if kind == "tensor" else (2, 1)),
                save_distributed_checkpoint=kind == "fsdp2",
                process_group_backend="gloo",
            )
        )
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, plugins=[TorchElasticEnvironment()],
            max_steps=steps, callbacks=list(callbacks), logger=False, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False, use_distributed_sampler=False,
        )  # fmt: skip
        model = Regression()
        trainer.fit(model, [0, 0], ckpt_path=resume, weights_only=True if resume else None)
        return trainer, model

    callbacks = []
    if kind == "tensor":
        with pytest.raises(ValueError, match=r"add muond\.torch\.lightning\.GatherState\(\) to"):
            fit(1)
        callbacks = [for_lightning.GatherState()]
    unbroken = weights(fit(7, callbacks)[1])
    fit(2, callbacks)[0].save_checkpoint(folder / "saved")
    assert_same_bits(weights(fit(7, callbacks, folder / "saved")[1]), unbroken)
    assert not any(map(torch.equal, unbroken.values(), weights(mlp()).values()))


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tensor"])
def test_lightning_saves_and_resumes_bit_for_bit(tmp_path, kind):
    on_ranks(2, under_lightning, tmp_path, kind)


def in_a_plain_loop(kind):
    model = mlp().half() if kind == "scaled fp16" else mlp()
    wrapped = DistributedDataParallel(model)
    if kind.startswith("compiled"):
        wrapped = torch.compile(wrapped, backend=kind.split()[1])
    optimizer = HybridMuon(wrapped, **KEYS)
    assert list(optimizer.routes) == [name for name, _ in model.named_parameters()]
    scaler = torch.amp.GradScaler("cpu", 2.0**10, enabled=kind.startswith("scaled"))
    pieces = 4 if kind == "accumulated" else 1
    for step in range(3):
        if step == 1 and scaler.is_enabled():
            before = copy.deepcopy(weights(model))
            overflow = float("inf") if distributed.get_rank() else 1
            scaler.scale(loss_of(wrapped, batch(0).to(model[0].weight)) * overflow).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.get_scale() == 2**9
            assert_same_bits(weights(model), before)
        for index, piece in enumerate(batch(step).to(model[0].weight).chunk(pieces), 1):
            with wrapped.no_sync() if index < pieces else contextlib.nullcontext():
                scaler.scale(loss_of(wrapped, piece) / pieces).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert {entry["step"] for entry in optimizer.state_dict()["state"].values()} == {3}
    return weights(model.float()), optimizer.last_step.grad_norm


def in_plain_loops(kinds):
    return {kind: in_a_plain_loop(kind) for kind in kinds}


def test_ddp_with_accumulation_a_grad_scaler_and_a_compiled_model():
    kinds = ["plain", "accumulated", "scaled", "scaled fp16", "compiled aot_eager"]
    found = on_ranks(2, in_plain_loops, kinds)[1]
    expected, start = by_hand(3), weights(mlp())
    for kind in kinds:
        own, norm = found[kind]
        # FP16 rounds the weights, the activations and the gradients.
        tolerance = 0.1 if "fp16" in kind else 1e-3
        changes_agree(own, expected, start, tolerance)
        # Both updates hide an error of scale, and the norm does not.
        assert norm == pytest.approx(found["plain"][1], rel=tolerance)
    assert_same_bits(found["scaled"][0], found["plain"][0])


@pytest.mark.slow
def test_a_model_compiled_by_inductor():
    found, _ = on_ranks(2, in_a_plain_loop, "compiled inductor")[0]
    changes_agree(found, by_hand(3), weights(mlp()), 1e-3)
