"""The runs that release 0.2.0 stored go on as they did there, under the routes that they had."""

import contextlib
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.daemon import Daemon
from support.released import RELEASE

EXPECTED = json.loads((RELEASE / "expected.json").read_text())
# A parameter whose default route has changed since.
CHANGED = {
    "task": "cls_token",
    "jax": "lm_head.kernel",
    "lora": "lora_B",
    "burn": "transpose's scale",
}
LIKE_OTHERS = ("mixture", "gpt2", "neox", "lora", "jax")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with contextlib.closing(Daemon(tmp_path_factory.mktemp("released"))) as daemon:
        shutil.copytree(RELEASE / "home", daemon.home, dirs_exist_ok=True)
        yield daemon


def moved(run):
    """The keys that name where the run's files and its interpreter are now."""
    job, keys = run["job"], {}
    if job["model"].get("python"):
        keys["model.python"] = sys.executable
    if job["model"].get("from"):
        keys["model.from"] = str(RELEASE / "gpt2")
    for path in job["data"].get("train", []):
        keys["data.train"] = str(RELEASE / path.rpartition("/")[2])
    return keys


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in LIKE_OTHERS)) for n in EXPECTED]
)
def test_a_paused_run_keeps_its_state_its_export_and_its_course(daemon, tmp_path, name):
    paused = daemon.json("inspect", name)
    stayed = daemon.resume(paused, moved(paused), "--until=2")
    assert stayed["fingerprint"] == EXPECTED[name]["fingerprint"]
    daemon.ctl("export", name, tmp_path)
    ours, theirs = (
        load_file(f / "model.safetensors") for f in (tmp_path, RELEASE / "exports" / name)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-7)

    # Through a checkpoint of today's format, on another rank count.
    daemon.resume(paused, {}, "--until=3")
    run = daemon.resume(paused, {"resources.ranks": 2 if name == "mixture" else 1})
    losses = [row["loss"] for row in daemon.metrics(run)]
    assert losses == pytest.approx(EXPECTED[name]["losses"], rel=2e-5)
    told = [warning for warning in run["warnings"] if "routes that it was saved with" in warning]
    assert [CHANGED.get(name, "nothing") in warning for warning in told] == [True] * (
        name in CHANGED
    )


def test_a_fork_goes_on_from_its_origin(daemon):
    fork = daemon.json("inspect", "fork")
    run = daemon.resume(fork, moved(fork))
    assert daemon.metrics(run)[-1]["loss"] == pytest.approx(
        EXPECTED["task"]["losses"][-1], rel=2e-5
    )


def test_a_run_that_diverged_still_has(daemon):
    runs = daemon.json("list")["runs"]
    assert [run["name"] for run in runs if run["diverged"]] == ["diverged"]


def test_an_earlier_releases_run_reads_its_data_by_that_releases_rules(daemon):
    assert daemon.json("inspect", "diverged")["job"]["rules_of"] == "0.2"
