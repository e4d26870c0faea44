"""Whole jobs on several ranks of the device. On GPUs their tensors go through NCCL."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support.daemon import changed
from support.device import DEVICE, IS_SIMULATED, JOB, device_daemon

pytestmark = pytest.mark.gpu
EXPERTS = {
    "model.type": "qwen3_moe",
    "model.num_experts": 6,
    "model.num_experts_per_tok": 2,
    "model.moe_intermediate_size": 16,
    "training.muon": {"preset": "dion", "normuon_beta2": 0.9, "magma": True},
}


@pytest.fixture(scope="module")
def muond(tmp_path_factory):
    with contextlib.closing(device_daemon(tmp_path_factory.mktemp("kit"), ranks=3)) as daemon:
        yield daemon


@pytest.mark.parametrize(
    "keys", [{"training.precision": "fp32"}, {}, EXPERTS], ids=["fp32", "bf16", "experts"]
)
def test_1_2_and_3_ranks_give_one_fingerprint(muond, keys):
    job = changed(JOB, keys | {"training.eval_every": 10})
    expected = muond.trajectory(muond.train(job))
    assert muond.trajectory(muond.train(changed(job, {"resources.ranks": 2}))) == expected
    paused = muond.train(
        changed(job, {"resources.ranks": 3, "resources.layout": "rows"}), "--until=8"
    )
    sharded = {"resources.ranks": 2, "resources.weights": "sharded"}
    assert muond.trajectory(muond.resume(paused, sharded)) == expected


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hosts_of_2_and_1_ranks_give_one_fingerprint(muond, tmp_path, precision):
    job = changed(JOB, {"training.batch_size": 14, "training.reduce_precision": precision})
    with contextlib.closing(device_daemon(tmp_path, ranks=3)) as uneven:
        uneven.env["MUOND_TEST_RANKS_PER_HOST"] = "2"
        run = uneven.train(changed(job, {"resources.ranks": 3}), "--until=8")
        run = uneven.resume(run, {"resources.weights": "sharded_per_host"})
        found = uneven.trajectory(run)
    assert found == muond.trajectory(muond.train(job))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_costs_one_restart_and_no_bit(muond, blow):
    job = changed(JOB, {"training.steps": 300, "training.batch_size": 4, "checkpoint.every": 25})
    run_id = muond.submit(changed(job, {"resources.ranks": 2, "resources.stall_seconds": 10}))
    pid = muond.training(run_id, past_step=30)["workers"][1]["pid"]
    library = "libsimulated_gpu" if IS_SIMULATED else "libmuond_nccl"
    assert (library in Path(f"/proc/{pid}/maps").read_text()) == (DEVICE == "cuda")
    os.kill(pid, blow)
    run = muond.json("wait", run_id)
    assert run["restarts"] == 1
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))
