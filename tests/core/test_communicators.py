import shutil
import sys

import pytest
import torch

from core import on_every_rank
from support.core import muond_core
from support.device import needs_a_card
from support.mpirun import mpirun

needs_mpi = pytest.mark.skipif(not shutil.which("mpirun"), reason="there is no mpirun")


def under_mpirun(ranks, argument):
    return mpirun(ranks, sys.executable, on_every_rank.__file__, argument)


@needs_mpi
def test_mpi():
    result = under_mpirun(3, "mpi")
    assert (result.returncode, result.stdout.count("passed")) == (0, 3), result.stderr


@needs_mpi
def test_mpi_gives_up_on_a_silent_peer():
    assert "waited 0.5 s for rank" in under_mpirun(2, "silent").stderr


@pytest.mark.gpu
def test_nccl_alone():
    device = torch.device("cuda", 0)
    on_every_rank.run_all(
        muond_core.nccl_world(muond_core.thread_world(1)[0], device, 60.0), device
    )


@pytest.mark.gpu
@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
def test_nccl(ranks):
    result = under_mpirun(ranks, "nccl")
    assert (result.returncode, result.stdout.count("passed")) == (0, ranks), result.stderr


@pytest.mark.gpu
@needs_mpi
def test_nccl_frees_a_copy_that_waits_behind_a_silent_peer():
    assert "behind the silent peer: waited 15 s" in under_mpirun(2, "silent gpu").stderr


@pytest.mark.gpu
@needs_a_card
def test_nccl_aborts_at_its_deadline():
    comm = muond_core.nccl_world(muond_core.thread_world(1)[0], torch.device("cuda", 0), 3.0)
    ones = torch.ones(1, dtype=torch.long, device="cuda")
    comm.sum(ones)
    torch.cuda._sleep(10**10)  # At least 4 s, as a peer that does not answer would be.
    with pytest.raises(RuntimeError, match="waited 3 s"):
        comm.sum(ones)
