"""What the daemon decides about GPUs, which needs no card. tests/gpu has the rest."""

import pytest
import torch
import yaml

from support.daemon import TINY_JOB, changed
from support.driver import old_driver

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these pretend to have a GPU")
AUTO = changed(TINY_JOB, {"resources.device": "auto"})
# About 1.1 billion parameters: 2 bytes each for weights, 8 for state and 4 for gradients.
LARGE = {
    "model.hidden_size": 2048, "model.intermediate_size": 8192, "model.num_hidden_layers": 18,
    "training.precision": "bf16", "training.lanes": 1, "training.stats_every": 0,
}  # fmt: skip


def with_gpus(daemon, gigabytes):
    host = {"name": "localhost", "cpus": 4, "gpus": 8, "gpu_memory_gb": gigabytes}
    daemon.configure({"hosts": [host]})
    return daemon


def notes(daemon, job):
    return "\n".join(daemon.json("plan", daemon.write(job))["notes"])


def test_init_writes_bf16_only_where_there_is_a_gpu(muond, own_muond):
    for daemon, precision in ((muond, "fp32"), (with_gpus(own_muond, 80), "bf16")):
        path = own_muond.folder / f"{precision}.yaml"
        daemon.ctl("init", path)
        assert yaml.safe_load(path.read_text())["training"]["precision"] == precision


def test_fp32_on_a_gpu_is_warned_of_until_the_run_leaves_it(own_muond):
    daemon = with_gpus(own_muond, 80)
    assert "times slower than in bf16" in notes(daemon, AUTO)
    assert (
        notes(daemon, changed(AUTO, {"training.precision": "bf16"}))
        == notes(daemon, TINY_JOB)
        == ""
    )

    submitted = daemon.ctl("submit", daemon.write(AUTO))
    assert "times slower than in bf16" in submitted.stderr
    # The config's GPUs are not there, and no other device takes their place.
    run = daemon.json("wait", submitted.stdout.strip(), status=1)
    assert (run["step"], run["restarts"]) == (0, 0)
    assert daemon.resume(run, {"resources.device": "cpu"})["warnings"] == []


def test_a_job_is_checked_against_the_gpus_memory(own_muond):
    daemon, job = with_gpus(own_muond, 12), changed(AUTO, LARGE)
    plan = daemon.json("plan", daemon.write(job))
    assert 14 < plan["ranks"][0]["memory_bytes"] / plan["parameter_count"] < 17.5
    assert "may run out of memory" in plan["notes"][0]
    refusal = daemon.refusal(job)
    assert "which has 12.0 GB" in refusal and "resources.weights: sharded" in refusal
    sharded = {"resources.ranks": 4, "resources.weights": "sharded", "training.lanes": None}
    assert notes(daemon, changed(job, sharded)) == ""


def test_auto_never_passes_over_a_driver_in_silence(own_muond):
    own_muond.env |= old_driver(own_muond.folder)
    own_muond.configure({"hosts": [{"name": "localhost"}]})
    planned = own_muond.ctl("plan", own_muond.write(AUTO), status=None)
    # A build with CUDA refuses, and one without warns.
    assert (
        "chose the CPU" if planned.returncode == 0 else "for CUDA 12.2"
    ) in planned.stdout + planned.stderr
    assert own_muond.train(TINY_JOB)["warnings"] == []
