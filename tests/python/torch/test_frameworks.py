"""Inside the real trainers, on two ranks."""

import contextlib
import copy
import functools
import importlib
import os
import warnings

import accelerate
import lightning.pytorch as pl
import peft
import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from muond.torch import HybridMuon
from muond.torch.transformers import GatherState
from support import zoo
from support.layouts import Given, assert_same_bits, made_up, orthogonalizations, train, whole
from support.manual import block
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


def in_the_trainer(folder, how):
    # Accelerate would say cpu:0, to which the Trainer can load no optimizer's state.
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    kind, arguments_kind = transformers.Trainer, transformers.TrainingArguments
    data = [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS]
    if how == "TRL":
        import datasets
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
        kind = functools.partial(trl.SFTTrainer, processing_class=tokenizer)
        arguments_kind = functools.partial(trl.SFTConfig, bf16=False)
        data = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})

    def trainer(name):
        model = llama()
        if how == "LoRA":
            lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"])
            model = peft.get_peft_model(model, lora)
        args = arguments_kind(
            folder / name, max_steps=7, save_steps=2, warmup_steps=3, use_cpu=True,
            ddp_backend="gloo", per_device_train_batch_size=2, gradient_accumulation_steps=2,
            report_to="none", disable_tqdm=True, logging_strategy="no", learning_rate=2e-2,
            weight_decay=0.25, adam_beta2=0.9,
        )  # fmt: skip
        if how in ("as in 0.2.0", "shard_state"):
            optimizer = HybridMuon(model, **KEYS, shard_state=how == "shard_state")
            given = {"optimizers": (optimizer, None), "callbacks": [GatherState()]}
            return kind(model, args, train_dataset=data, **given)
        scope = {"Trainer": kind, "model": model, "args": args, "data": data}
        exec(block("docs/trainers.md", "python", "optimizer_cls_and_kwargs"), scope)
        return scope["trainer"]

    unbroken, resumed = trainer("unbroken"), trainer("resumed")
    start = weights(unbroken.model)
    with warnings.catch_warnings(), torch.profiler.profile() as profile:
        warnings.filterwarnings("error", "HybridMuon")
        unbroken.train()
    distributed.barrier()
    resumed.train(str(folder / "unbroken/checkpoint-2"))
    groups = resumed.optimizer.param_groups
    assert groups[0]["steps"] == 7
    assert_same_bits(weights(resumed.model), weights(unbroken.model))
    for index, weight in enumerate(unbroken.model.parameters()):
        assert torch.equal(weight, start[index]) != weight.requires_grad
    if "name" not in groups[0]:
        settings = [(g["initial_lr"], g["weight_decay"], g["betas"]) for g in groups]
        assert settings == [(2e-2, 0.25, (0.9, 0.9)), (2e-2, 0, (0.9, 0.9))]
    matrices = sum(len(route.matrices) for route in unbroken.optimizer.optimizer.routes.values())
    return weights(resumed.model), 7 * matrices, orthogonalizations(profile)


@pytest.mark.parametrize("how", ["one line", "LoRA", "TRL", "as in 0.2.0", "shard_state"])
def test_the_trainer_saves_and_resumes_bit_for_bit(tmp_path, how):
    (first, due, done), (second, _, others) = on_ranks(2, in_the_trainer, tmp_path, how)
    assert_same_bits(first, second)
    assert done + others == due and done > 0 < others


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
        is_split = self.device_mesh and self.device_mesh["tensor_parallel"].size() > 1
        # DDP never reduces a gradient that thaws late, so only equal data keeps the ranks alike.
        is_one_replica = is_split or isinstance(self, FineTuned)
        inputs = TOKENS[self.global_step :][:8] / 16 if is_one_replica else batch(self.global_step)
        return loss_of(self.net, inputs)

    def configure_optimizers(self):
        scope = {"HybridMuon": HybridMuon}
        exec(block("docs/trainers.md", "python", "configure_optimizers"), scope)
        optimizer = scope["configure_optimizers"](self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class FineTuned(Regression):
    """Its first layer thaws in the second epoch, which is before the checkpoint."""

    backbone = property(lambda self: self.net[0])

    def on_train_start(self):
        # After a restart, Lightning restores the groups and leaves their parameters frozen.
        self.backbone.requires_grad_(self.global_step > 0)

    def configure_optimizers(self):
        return HybridMuon([p for p in self.parameters() if p.requires_grad], module=self)


def under_lightning(folder, kind):
    def fit(steps, resume=None):
        thaws = kind == "thawing"
        callbacks = (
            [pl.callbacks.BackboneFinetuning(1, lambda _: 1, should_align=False)] if thaws else []
        )
        strategy = (
            DDPStrategy(process_group_backend="gloo")
            if kind == "ddp" or thaws
            else ModelParallelStrategy(
                *((1, 2) if kind == "tensor" else (2, 1)),
                save_distributed_checkpoint=kind == "fsdp2",
                process_group_backend="gloo",
            )
        )
        trainer = pl.Trainer(
            accelerator="cpu", devices=2, strategy=strategy, plugins=[TorchElasticEnvironment()],
            max_steps=steps, callbacks=callbacks, logger=False, enable_checkpointing=False,
            enable_progress_bar=False, enable_model_summary=False, use_distributed_sampler=False,
        )  # fmt: skip
        model = FineTuned() if thaws else Regression()
        trainer.fit(model, [0, 0], ckpt_path=resume, weights_only=True if resume else None)
        return trainer, model

    with torch.profiler.profile() as profile:
        unbroken = weights(fit(9)[1])
    fit(4)[0].save_checkpoint(folder / "saved")
    assert_same_bits(weights(fit(9, folder / "saved")[1]), unbroken)
    assert not any(map(torch.equal, unbroken.values(), weights(mlp()).values()))
    return orthogonalizations(profile)


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "tensor", "thawing"])
def test_lightning_saves_and_resumes_bit_for_bit(tmp_path, kind):
    counts = on_ranks(2, under_lightning, tmp_path, kind)
    # The last layer is a head.
    assert sum(counts) == (7 if kind == "thawing" else 9)


def under_timm():
    timm = zoo.timm_package()

    def start():
        torch.manual_seed(0)
        model = timm.create_model("test_vit", img_size=32, num_classes=5)
        scope = {"model": model, "HybridMuon": HybridMuon}
        exec(block("docs/trainers.md", "python", "create_optimizer_v2"), scope)
        optimizer = scope["optimizer"]
        scheduler = importlib.import_module("timm.scheduler").CosineLRScheduler(optimizer, 10)
        return DistributedDataParallel(model), optimizer, scheduler

    def run(model, optimizer, scheduler, steps):
        for step in steps:
            scheduler.step(step)
            model(batch(step).repeat(2, 3, 4, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    model, optimizer, scheduler = start()
    run(model, optimizer, scheduler, range(2))
    rates = {name: stats["effective_lr"] for name, stats in optimizer.health().items()}
    assert rates["blocks.0.mlp.fc1.weight"] == pytest.approx(
        0.75 * rates["blocks.1.mlp.fc1.weight"]
    )
    assert optimizer.routes["blocks.0.attn.qkv.weight"].weight_decay == 0.05
    assert (optimizer.routes["pos_embed"].to, optimizer.routes["pos_embed"].weight_decay) == (
        "adamw",
        0,
    )
    saved = [copy.deepcopy((model.state_dict(), optimizer.state_dict()))]
    distributed.broadcast_object_list(saved)
    unbroken = run(model, optimizer, scheduler, range(2, 7))
    model, optimizer, scheduler = start()
    for owner, state in zip((model, optimizer), saved[0], strict=True):
        owner.load_state_dict(state)
    assert_same_bits(run(model, optimizer, scheduler, range(2, 7)), unbroken)


def test_timms_factory_decays_the_rate_by_layer_and_resumes():
    on_ranks(2, under_timm)


# By torchtitan's names.
TITAN = {
    "tok_embeddings.weight": (12, 8), "layers.0.attention.wq.weight": (8, 8),
    "layers.0.moe.router.gate.weight": (4, 8), "layers.0.moe.experts.w1": (4, 6, 8),
    "layers.0.moe.experts.w2": (4, 8, 6), "norm.weight": (8,), "output.weight": (12, 8),
}  # fmt: skip


def under_torchtitan(folder):
    zoo.titan_package("components.optim.optimizer")
    scope = {"HybridMuon": HybridMuon, "__name__": "builtins"}
    exec(block("docs/trainers.md", "python", "OptimizersContainer"), scope)
    first, steps = made_up(TITAN, 7)

    def start(is_sharded):
        model = Given(first)
        if is_sharded:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("efsdp", "ep"))
            experts = model.get_submodule("layers.0.moe.experts")
            for name, stack in list(experts.named_parameters()):
                placed = distribute_tensor(stack.detach(), mesh["ep"], [Shard(0)])
                experts.register_parameter(name, nn.Parameter(placed))
            # `Given` reads the experts from outside, so they stay as FSDP2 shards them.
            fully_shard(experts, mesh=mesh["efsdp"])
            fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        return model, scope["optimizers"].build(model_parts=[model])

    model, optimizers = start(is_sharded=False)
    expected = train(model, optimizers, steps)
    (routes,) = (optimizer.routes for optimizer in optimizers)
    assert [name for name, route in routes.items() if route.to == "muon"] == [
        name for name in TITAN if "wq" in name or "experts" in name
    ]
    model, optimizers = start(is_sharded=True)
    # Its checkpointer asks for the state before the first step.
    optimizers.state_dict()
    train(model, optimizers, steps[:2])
    dcp.save({"model": model, "optimizer": optimizers}, checkpoint_id=folder)
    model, optimizers = start(is_sharded=True)
    dcp.load({"model": model, "optimizer": optimizers}, checkpoint_id=folder)
    assert_same_bits(train(model, optimizers, steps[2:]), expected)


@pytest.mark.skipif(not zoo.CAN_IMPORT_TITAN, reason="torchtitan needs a later PyTorch")
def test_torchtitans_container_resumes_with_experts_on_a_mesh_of_their_own(tmp_path):
    on_ranks(4, under_torchtitan, tmp_path)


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
    assert {int(entry["step"]) for entry in optimizer.state_dict()["state"].values()} == {3}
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
