"""What users and trainers do to a torch.optim.AdamW. Each habit returns its last weights.

They come from PyTorch's tests of its optimizers, the options of its distributed checkpoints, and
the trainers that each names.
"""

import copy
import io
import pickle
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.tensor import DTensor
from torch.optim import lr_scheduler
from torch.utils._pytree import tree_map

from muond.torch import HybridMuon
from support.layouts import (
    Given,
    assert_same_bits,
    keywords_for,
    lay_out,
    made_up,
    train,
    weights_of,
    whole,
)

WEIGHTS, STEPS = made_up({"tall": (12, 4), "wide": (3, 8), "stack": (4, 6, 4), "bias": (7,)}, 6)
STEPS = [{name: gradient + 1 / 128 for name, gradient in step.items()} for step in STEPS]
SETTINGS = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}
# By name: each habit, and the layouts in which AdamW does not bear it either.
HABITS = {}


@dataclass
class User:
    """`kind` is "theirs", "ours as AdamW" or "ours". `folder` is the same on all ranks."""

    kind: str
    layout: str
    folder: Path

    def model(self, weights=WEIGHTS, frozen=()):
        model = Given(weights)
        for name in frozen:
            getattr(model, name).requires_grad_(False)
        return lay_out(self.layout, model)

    def optimizer(self, model, params=None, **settings):
        params, settings = params or model.parameters(), SETTINGS | settings
        if self.kind == "theirs":
            return torch.optim.AdamW(params, **settings)
        if self.kind == "ours":
            settings["muon"] = {"magma": True, "normuon_beta2": 0.9}
        else:
            settings["routes"] = [{"match": "*", "to": "adamw"}]
        return HybridMuon(params, module=model, **keywords_for(self.layout) | settings)

    def start(self, weights=WEIGHTS, **settings):
        model = self.model(weights)
        return model, self.optimizer(model, **settings)

    def resumes(self, save, load):
        """The steps after `load` are those of the run that went on from `save`."""
        model, optimizer = self.start()
        weights = train(model, optimizer, STEPS[:2])
        saved = save(model, optimizer)
        unbroken = train(model, optimizer, STEPS[2:])
        model, optimizer = self.start(weights)
        load(model, optimizer, saved)
        assert_same_bits(train(model, optimizer, STEPS[2:]), unbroken)
        return unbroken


def habit(*but_not):
    def register(function):
        HABITS[function.__name__] = function, but_not
        return function

    return register


# ZeroRedundancyOptimizer's rules for saving and copying hold there.
ZERO = "ddp with shard_state"
SHARDED = "fsdp1", "fsdp2", "columns"


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@habit()
def groups_with_settings_of_their_own(user):
    model = user.model()
    tall, wide, stack, bias = model.parameters()
    groups = [
        {"params": [tall, bias], "lr": 0.1, "betas": (0.5, 0.6), "note": "kept"},
        {"params": []},
        {"params": wide, "eps": 1.0, "weight_decay": 0},
        {"params": iter([stack]), "maximize": True},
    ]
    optimizer = user.optimizer(model, groups)
    assert all(ours is given for ours, given in zip(optimizer.param_groups, groups, strict=True))
    assert groups[0]["note"] == "kept" and groups[2]["lr"] == optimizer.defaults["lr"]
    return train(model, optimizer, STEPS)


@habit()
def writing_to_a_group(user):
    model, optimizer = user.start()
    for step, gradients in enumerate(STEPS):
        (group,) = optimizer.param_groups
        group |= {"lr": step / 50, "betas": (step / 10, 0.5), "eps": 0.1**step}
        # nanochat warms Muon's momentum up in this way.
        group["momentum"] = 0.85 + step / 50
        group["weight_decay"] *= 2
        train(model, optimizer, [gradients])
    return weights_of(model)


@habit()
def a_rate_in_a_tensor_under_one_cycle(user):
    model, optimizer = user.start(lr=torch.tensor(0.01))
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    for gradients in STEPS:
        train(model, optimizer, [gradients])
        scheduler.step()
    return weights_of(model)


@habit()
def a_closure_and_hooks(user):
    model, optimizer = user.start()
    calls = []
    for event in ("step_pre", "step_post", "state_dict_pre", "load_state_dict_post"):
        getattr(optimizer, f"register_{event}_hook")(lambda *_, event=event: calls.append(event))
    optimizer.register_state_dict_post_hook(lambda _, state: {"packed": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["packed"])
    optimizer.load_state_dict(optimizer.state_dict())

    def closure():
        optimizer.zero_grad(set_to_none=False)
        model(STEPS[0]).backward()
        return "the loss"

    assert optimizer.step(closure) == "the loss"
    assert calls == ["state_dict_pre", "load_state_dict_post", "step_pre", "step_post"]
    return weights_of(model)


@habit()
def a_group_that_joins_late(user):
    model = user.model()
    tall, wide, stack, bias = model.parameters()
    optimizer = user.optimizer(model, [tall])
    train(model, optimizer, STEPS[:3])
    model.zero_grad()
    optimizer.add_param_group({"params": [wide, stack, bias], "lr": 0.05})
    return train(model, optimizer, STEPS[3:])


@habit("ddp", ZERO, "fsdp1")
def a_parameter_that_thaws(user):
    model = user.model(frozen=["wide"])
    optimizer = user.optimizer(model)
    assert torch.equal(train(model, optimizer, STEPS[:3])["wide"], WEIGHTS["wide"])
    assert not optimizer.state.get(model.wide)
    model.wide.requires_grad_(True)
    return train(model, optimizer, STEPS[3:])


@habit()
def steps_without_gradients(user):
    model, optimizer = user.start()
    optimizer.step()
    assert_same_bits(weights_of(model), WEIGHTS)
    return train(model, optimizer, [STEPS[0], {"tall": STEPS[1]["tall"]}, STEPS[2]])


@habit()
def clearing_the_state(user):
    model, optimizer = user.start()
    weights = train(model, optimizer, STEPS[:3])
    optimizer.state.clear()
    found = train(model, optimizer, STEPS[3:])
    assert_same_bits(found, train(*user.start(weights), STEPS[3:]))
    return found


@habit(ZERO)
def state_like_the_parameters(user):
    model, optimizer = user.start()
    train(model, optimizer, STEPS[:1])
    saved = optimizer.state_dict()["state"]
    for index, weight in enumerate(model.parameters()):
        for key, value in optimizer.state[weight].items() if weight.numel() else ():
            if torch.is_tensor(value) and value.dim():
                assert (value.shape, value.device) == (weight.shape, weight.device)
                assert getattr(value, "placements", None) == getattr(weight, "placements", None)
                assert saved[index][key] is value
    return weights_of(model)


@habit(ZERO, "fsdp1")
def copies(user):
    model, optimizer = user.start()
    train(model, optimizer, STEPS[:2])
    others = [copy.deepcopy(optimizer)]
    others += [pickle.loads(pickle.dumps(optimizer))] if user.layout not in SHARDED else []
    model(STEPS[2]).backward()
    for other in others:
        for theirs, ours in zip(other.param_groups[0]["params"], model.parameters(), strict=True):
            theirs.grad = ours.grad
        other.step()
    optimizer.step()
    for other in others:
        for theirs, ours in zip(other.param_groups[0]["params"], model.parameters(), strict=True):
            assert theirs is not ours and torch.equal(whole(theirs), whole(ours))
    return weights_of(model)


@habit(ZERO)
def a_file_for_each_rank(user):
    """As nanochat saves."""
    return user.resumes(
        lambda _, optimizer: through_a_file(optimizer.state_dict()),
        lambda _, optimizer, saved: optimizer.load_state_dict(saved),
    )


@habit(ZERO, "fsdp1")
def copies_in_the_place_of_the_weights(user):
    """As SpecForge does: the optimizer gets named clones, and the trainer copies both ways."""
    model = user.model()
    pairs = [(weight, weight.detach().clone().requires_grad_()) for weight in model.parameters()]
    optimizer = user.optimizer(None, [*zip(WEIGHTS, (clone for _, clone in pairs), strict=True)])
    for gradients in STEPS:
        model(gradients).backward()
        for weight, clone in pairs:
            clone.grad, weight.grad = weight.grad, None
        optimizer.step()
        with torch.no_grad():
            for weight, clone in pairs:
                weight.copy_(clone)
    return weights_of(model)


@habit(ZERO)
def a_number_beside_the_model(user):
    model, scale = user.model(), torch.ones((), requires_grad=True)
    optimizer = user.optimizer(model, [*model.parameters(), scale])
    for gradients in STEPS:
        (model(gradients) + scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model) | {"scale": scale.detach()}


@habit(ZERO)
def every_saved_value_is_a_tensor(user):
    def save(_, optimizer):
        saved = copy.deepcopy(optimizer.state_dict())
        return saved | {"state": tree_map(lambda value: value.detach(), saved["state"])}

    return user.resumes(save, lambda _, optimizer, saved: optimizer.load_state_dict(saved))


@habit(ZERO, *SHARDED)
def a_file_from_rank_0(user):
    def save(_, optimizer):
        if distributed.get_rank() == 0:
            torch.save(optimizer.state_dict(), user.folder / "optimizer.pt")
        distributed.barrier()

    def load(_, optimizer, __):
        optimizer.load_state_dict(torch.load(user.folder / "optimizer.pt"))

    return user.resumes(save, load)


def _each_tensor(state, change):
    for key, value in state.items():
        if isinstance(value, dict):
            _each_tensor(value, change)
        elif torch.is_tensor(value):
            state[key] = change(value)


def _to_other_memory(value):
    if not isinstance(value, DTensor):
        return value.clone()
    moved = copy.copy(value)
    moved._local_tensor = value._local_tensor.clone()
    return moved


@habit()
def offloading_between_steps(user):
    """As prime-rl and verl do. The tensors that were there are spoilt, as freed memory may be."""
    model, optimizer = user.start()
    for gradients in STEPS:
        train(model, optimizer, [gradients])
        left = []
        _each_tensor(optimizer.state, lambda v, left=left: left.append(v) or _to_other_memory(v))
        for value in left:
            value.fill_(torch.nan)
    return weights_of(model)


@habit(ZERO, "fsdp1")
def loading_in_place(user):
    """As prime-rl does with offload: it takes a template, moves the state, and then loads."""

    def save(model, optimizer):
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=user.folder / "place")

    def load(model, optimizer, _):
        template = get_optimizer_state_dict(model, optimizer)
        _each_tensor(optimizer.state, _to_other_memory)
        dcp.load(template, checkpoint_id=user.folder / "place")

    return user.resumes(save, load)


@habit(ZERO)
def local_tensors_that_are_wrapped_again(user):
    def save(_, optimizer):
        saved = copy.deepcopy(optimizer.state_dict())
        _each_tensor(saved["state"], lambda value: getattr(value, "_local_tensor", value))
        return through_a_file(saved)

    def load(model, optimizer, saved):
        for index, like in enumerate(model.parameters()):
            for key, value in saved["state"][index].items() if isinstance(like, DTensor) else ():
                if torch.is_tensor(value) and value.dim():
                    saved["state"][index][key] = DTensor.from_local(
                        value, like.device_mesh, like.placements, shape=like.shape,
                        stride=like.stride(),
                    )  # fmt: skip
        optimizer.load_state_dict(saved)

    return user.resumes(save, load)


def _through_a_checkpoint(user, write=dcp.save, **options):
    folder, options = tempfile.mkdtemp(dir=user.folder), StateDictOptions(**options)
    distributed.broadcast_object_list(folder := [folder])

    def save(model, optimizer):
        write(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=folder[0])

    def load(model, optimizer, _):
        state = get_optimizer_state_dict(model, optimizer, options=options)
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=user.layout != "fsdp1")
        dcp.load(state, checkpoint_id=folder[0], planner=planner)
        set_optimizer_state_dict(model, optimizer, state, options=options)

    return user.resumes(save, load)


@habit(ZERO)
def a_distributed_checkpoint(user):
    return _through_a_checkpoint(user)


@habit(ZERO, "fsdp1")
def a_flattened_checkpoint(user):
    return _through_a_checkpoint(user, flatten_optimizer_state_dict=True)


@habit(ZERO, "fsdp1")
def a_checkpoint_that_a_thread_writes(user):
    return _through_a_checkpoint(user, lambda *a, **k: dcp.async_save(*a, **k).result())


def a_checkpoint_that_a_process_writes(user):
    kind = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    return _through_a_checkpoint(user, lambda *a, **k: dcp.async_save(*a, **k, **kind).result())


@habit(ZERO, "fsdp1")
def a_full_state_that_rank_0_sends(user):
    def save(model, optimizer):
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return through_a_file(get_optimizer_state_dict(model, optimizer, options=options))

    def load(model, optimizer, saved):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(model, optimizer, saved, options=options)

    return user.resumes(save, load)
