import os
import sys
from pathlib import Path

import pytest
import torch

from core import on_every_rank
from support.core import in_threads, muond_core, needs_gpu
from support.mpirun import mpirun

needs_mpi = pytest.mark.skipif(not hasattr(muond_core, "mpi_world"), reason="built without MPI")


def under_mpirun(ranks, argument):
    path = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(muond_core.__file__).parent)])
    env = os.environ | {"PYTHONPATH": path}
    return mpirun(ranks, sys.executable, on_every_rank.__file__, argument, env=env)


@needs_mpi
def test_mpi():
    result = under_mpirun(3, "all")
    assert (result.returncode, result.stdout.count("passed")) == (0, 3), result.stderr


@needs_mpi
def test_mpi_gives_up_on_a_silent_peer():
    assert "waited 0.5 s for rank" in under_mpirun(2, "silent").stderr


@needs_gpu
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_nccl(ranks):
    if ranks > torch.cuda.device_count():
        pytest.skip(f"NCCL needs a GPU for each of {ranks} ranks")

    def one_rank(host):
        device = torch.device("cuda", host.rank)
        on_every_rank.run_all(muond_core.nccl_world(host, device, 60.0), device)

    in_threads(one_rank, muond_core.thread_world(ranks))


@needs_gpu
def test_nccl_aborts_at_its_deadline():
    comm = muond_core.nccl_world(muond_core.thread_world(1)[0], torch.device("cuda", 0), 3.0)
    ones = torch.ones(1, dtype=torch.long, device="cuda")
    comm.sum(ones)
    torch.cuda._sleep(10**10)  # At least 4 s, as a peer that does not answer would be.
    with pytest.raises(RuntimeError, match="waited 3 s"):
        comm.sum(ones)
