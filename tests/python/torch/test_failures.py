"""A failure inside the core's step reaches Python with its own type, through the stable ABI."""

import resource

import pytest
import torch
from torch import distributed

from muond.torch import HybridMuon
from support.ranks import on_ranks


def with_a_gradient(*shape):
    weight = torch.nn.Parameter(torch.ones(shape))
    weight.grad = torch.ones(shape)
    return weight


def interrupted_in_a_transfer():
    weights = {"a": with_a_gradient(8, 8), "b": with_a_gradient(8, 8)}
    optimizer = HybridMuon(weights.items(), lr=0.1, group=distributed.group.WORLD)
    optimizer.step()

    def interrupt(*_):
        raise KeyboardInterrupt("in the transfer")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distributed.ProcessGroup, "recv", interrupt)
        with pytest.raises(KeyboardInterrupt, match="in the transfer"):
            optimizer.step()
    before = weights["a"].clone()
    optimizer.step()
    assert not torch.equal(weights["a"], before)


def test_an_exception_in_a_transfer_is_the_steps():
    on_ranks(2, interrupted_in_a_transfer)


def without_room_for_the_buffers():
    weight = with_a_gradient(4096, 4096)
    optimizer = HybridMuon([("w", weight)], lr=0.1)
    optimizer.state_dict()
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), -1))
    try:
        with pytest.raises(torch.OutOfMemoryError, match="aten::empty"):
            optimizer.step()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))


def test_a_lack_of_memory_is_pytorchs_error_for_that():
    on_ranks(1, without_room_for_the_buffers)
