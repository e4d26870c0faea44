"""muond.torch on the device. Two ranks talk over NCCL, also on one card, or else over Gloo."""

import contextlib
from operator import methodcaller

import pytest
import torch
from torch import distributed
from torch.utils._pytree import tree_map

from muond.torch import HybridMuon
from support import checkpoints
from support.daemon import changed
from support.device import DEVICE, IS_SIMULATED, RESOURCES, device_daemon
from support.layouts import ROUTES, SHAPES, VARIANTS, assert_same_bits, made_up, start, train
from support.ranks import on_ranks

pytestmark = pytest.mark.gpu
WEIGHTS, STEPS = made_up(SHAPES, 4)
HAS_NCCL = DEVICE == "cuda" and not IS_SIMULATED


def with_a_resume(layout, variant):
    if DEVICE == "cuda" and layout != "alone":
        torch.cuda.set_device(distributed.get_rank() % torch.cuda.device_count())
    model, optimizer = start(layout, WEIGHTS, variant, device=DEVICE)
    weights = train(model, optimizer, STEPS[:2])
    optimizer.consolidate_state_dict(to=None)
    state = optimizer.state_dict()
    model, optimizer = start(layout, weights, variant, device=DEVICE)
    optimizer.load_state_dict(state)
    return train(model, optimizer, STEPS[2:])


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_process_gives_a_replay_jobs_bits(tmp_path, variant):
    keys, dtype = VARIANTS[variant]
    job = checkpoints.record(
        tmp_path / "replay", WEIGHTS, STEPS, optimizer="muon", routes=ROUTES, **keys
    )
    with contextlib.closing(device_daemon(tmp_path)) as daemon:
        masters = checkpoints.state(daemon.train(changed(job, RESOURCES))["checkpoints"][-1])
    expected = {name: master.to(dtype) for name, master in masters.items()}
    assert_same_bits(with_a_resume("alone", variant), expected)


def with_a_trainers_help(devices, offloads):
    keys, dtype = VARIANTS["all"]
    tensors = {
        name: weight.to(devices[index % len(devices)], dtype).requires_grad_()
        for index, (name, weight) in enumerate(WEIGHTS.items())
    }
    optimizer = HybridMuon(tensors.items(), routes=ROUTES, **keys)

    def move_the_state(place_of):
        for tensor, entry in optimizer.state.items() if offloads else ():
            entry |= tree_map(methodcaller("to", place_of(tensor)), entry)

    for gradients in STEPS:
        for name, gradient in gradients.items():
            tensors[name].grad = gradient.to(tensors[name])
        move_the_state(lambda tensor: tensor.device)
        optimizer.step()
        move_the_state(lambda _: "cpu")
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def test_the_state_may_wait_on_the_cpu_between_steps():
    assert_same_bits(with_a_trainers_help([DEVICE], True), with_a_trainers_help([DEVICE], False))


def test_one_optimizer_takes_the_parameters_of_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    found = with_a_trainers_help(["cuda:0", "cuda:1"], False)
    assert_same_bits(found, with_a_trainers_help([DEVICE], False))


def test_plain_kernels_give_the_fused_ones_update_on_a_matrix_of_several_strips():
    start, gradient = torch.randn(2, 1040, 1040, generator=torch.Generator().manual_seed(0))
    updates = []
    for kernels in ("fused", "plain"):
        weight = start.to(DEVICE, copy=True).requires_grad_()
        weight.grad = gradient.to(DEVICE)
        muon = {"lr": 1, "weight_decay": 0, "ns_precision": "fp32", "ns_steps": 1}
        HybridMuon([("w", weight)], muon, kernels=kernels, stats_every=0).step()
        updates.append(weight.detach().cpu() - start)
    assert updates[0].norm() > 1 and (updates[0] - updates[1]).norm() < 1e-4 * updates[0].norm()


@pytest.mark.parametrize(
    "layout",
    [
        "replicas",
        "replicas with shard_state",
        "ddp",
        "fsdp1",
        "fsdp2",
        "fsdp2 offloaded",
        "columns",
    ],
)
def test_two_ranks_give_one_processs_bits(layout):
    if IS_SIMULATED and not layout.startswith("replicas"):
        pytest.skip("the simulator has no collectives for PyTorch's own wrappers")
    for found in on_ranks(2, with_a_resume, layout, "all", backend="nccl" if HAS_NCCL else "gloo"):
        assert_same_bits(found, with_a_resume("alone", "all"))
