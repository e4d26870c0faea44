"""muond.torch on the device. Two ranks talk over NCCL, also on one card, or else over Gloo."""

import contextlib

import pytest
import torch
from torch import distributed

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


@pytest.mark.parametrize("layout", ["replicas", "ddp", "fsdp1", "fsdp2", "columns"])
def test_two_ranks_give_one_processs_bits(layout):
    if IS_SIMULATED and layout != "replicas":
        pytest.skip("the simulator has no collectives for PyTorch's own wrappers")
    for found in on_ranks(2, with_a_resume, layout, "all", backend="nccl" if HAS_NCCL else "gloo"):
        assert_same_bits(found, with_a_resume("alone", "all"))
