"""The device and the text of the jobs that test the GPU path."""

import os
from pathlib import Path

import pytest
import torch
import yaml

from support.daemon import ROOT, TINY_JOB, Daemon, changed
from support.pretence import pretending_mpirun

DEVICE = os.environ.get("MUOND_TEST_DEVICE", "cuda" if torch.cuda.is_available() else "cpu")
IS_SIMULATED = "MUOND_SIMULATED_GPU" in os.environ
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="the CPU has no such thing")
needs_a_card = pytest.mark.skipif(DEVICE != "cuda" or IS_SIMULATED, reason="needs a real GPU")
needs_the_simulator = pytest.mark.skipif(not IS_SIMULATED, reason="needs the GPU simulator")
# A hang or a crash must fail its test soon, since time on a GPU is short.
RESOURCES = {
    "resources.device": DEVICE,
    "resources.transfer_timeout_seconds": 60,
    "resources.max_restarts": 1,
}
JOB = changed(TINY_JOB, RESOURCES | {"training.precision": "bf16"})
# Steps that last long enough for a test to hit the run.
LONG_RUN = 100 if IS_SIMULATED else 400


def device_daemon(folder, ranks=1, ranks_per_host=0):
    """With one rank it finds the host's GPUs itself, as a user's daemon does."""
    host = {"name": "localhost", "cpus": 4}
    if ranks > 1:
        host["gpus"] = ranks if DEVICE == "cuda" else 0
    config = {"hosts": [host]}
    shares_gpu = DEVICE == "cuda" and torch.cuda.device_count() < ranks
    if shares_gpu or ranks_per_host:
        config["mpirun"] = pretending_mpirun(folder, ranks_per_host, shares_gpu)
    daemon = Daemon(folder, config)
    chosen = os.environ.get("MUOND_TEST_TEXT")
    texts = [Path(chosen)] if chosen else sorted(ROOT.glob("docs/*.md"))
    (daemon.folder / "input.txt").write_bytes(b"".join(map(Path.read_bytes, texts)))
    return daemon


def example(name, keys):
    job = yaml.safe_load((ROOT / f"configs/{name}.yaml").read_text())
    return changed(job, RESOURCES | {"resources.ranks": 1} | keys)
