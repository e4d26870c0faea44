import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import checkpoints
from support.daemon import ROOT, TINY_JOB, Daemon, changed, launcher_of

JOB = changed(TINY_JOB, {"training.steps": 30, "checkpoint.every": 10, "resources.ranks": 2})
SHARD = "shard-00001-of-00002.safetensors"


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "missing shard": (lambda folder: (folder / SHARD).unlink(), f"{SHARD} is missing"),
    "short shard": (lambda folder: os.truncate(folder / SHARD, 100), "has 100 bytes"),
    "flipped byte": (lambda folder: flip_a_byte(folder / SHARD), "does not match its checksum"),
    "no manifest": (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
    "torn manifest": (lambda folder: os.truncate(folder / "manifest.json", 300), "is damaged"),
}


@pytest.fixture(scope="module")
def finished(muond):
    return muond.train(JOB)


def steps_of(run):
    return [saved["step"] for saved in run["checkpoints"]]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_with_the_reason(muond, finished, kind, tmp_path):
    damage, reason = DAMAGE[kind]
    run = muond.train(JOB, "--until=20")
    damage(Path(run["checkpoints"][-1]["path"]))

    good, bad = muond.json("verify", run["id"], status=1)["checkpoints"]
    assert good["problem"] == "" and reason in bad["problem"]
    for command in (["fork", run["id"]], ["export", run["id"], tmp_path / "model"]):
        refusal = muond.ctl(*command, "--step=20", status=1).stderr
        assert reason in refusal and bad["path"] in refusal
    assert not (tmp_path / "model").exists()

    run = muond.resume(run, {"checkpoint.keep": 1}, "--until=13")
    assert any("step 20" in warning and reason in warning for warning in run["warnings"])
    assert "training from step 10" in muond.ctl("logs", run["id"]).stdout
    assert steps_of(run) == [13]
    aside = Path(run["run_dir"]) / "set-aside"
    assert contents(aside / "00000020-attempt-2-step-00000020")
    assert (aside / "00000020-attempt-2-metrics.jsonl").read_text().count("\n") == 10
    assert muond.trajectory(muond.resume(run)) == muond.trajectory(finished)
    assert not aside.exists()


def test_saves_come_on_request_on_sigusr1_and_by_time(muond):
    run_id = muond.submit(changed(JOB, {"training.steps": 10**7, "checkpoint": {"keep": 2}}))
    live = muond.training(run_id)
    assert live["checkpoints"] == []
    saved = muond.json("checkpoint", run_id)
    assert saved["step"] >= live["step"] and saved in muond.json("verify", run_id)["checkpoints"]

    for pid in (live["workers"][1]["pid"], launcher_of(live), muond.json("status")["pid"]):
        os.kill(pid, signal.SIGUSR1)
        last = saved["step"]
        saved = muond.when(run_id, lambda run, last=last: steps_of(run)[-1] > last)["checkpoints"][
            -1
        ]
    paused = muond.json("pause", run_id)
    assert (len(paused["checkpoints"]), paused["restarts"]) == (2, 0)

    muond.ctl("resume", run_id, "--set=checkpoint.every_seconds=0.2")
    muond.when(run_id, lambda run: steps_of(run)[0] > paused["step"])
    muond.ctl("cancel", run_id)


def test_sigusr2_saves_and_requeues_at_no_cost(muond):
    keys = {"training.steps": 10**7, "checkpoint": None, "resources.max_restarts": 0}
    run_id = muond.submit(changed(JOB, keys))
    os.kill(launcher_of(muond.training(run_id)), signal.SIGUSR2)
    run = muond.when(run_id, lambda run: run["warnings"])
    assert run["warnings"] == [f"requeued on SIGUSR2 at step {steps_of(run)[-1]}"]
    muond.training(run_id, past_step=steps_of(run)[-1])
    muond.ctl("cancel", run_id)


def test_resume_refuses_another_experiment_and_points_to_fork(own_muond):
    run = own_muond.train(JOB, "--until=10")
    for change in ("training.muon.lr=0.01", "training.steps=40", "model.hidden_size=64"):
        refusal = own_muond.ctl("resume", run["id"], "--set", change, status=2).stderr
        assert f"muonctl fork {run['id']} --set {change}" in refusal

    text = own_muond.folder / "text.txt"
    shutil.copy(text, own_muond.folder / "moved.txt")
    text.write_text(text.read_text().replace("e", "a", 1))
    refusal = own_muond.ctl("resume", run["id"], status=2).stderr
    assert "data" in refusal and "muonctl fork" in refusal
    assert own_muond.json("inspect", run["id"]) == run
    assert own_muond.json("fork", run["id"], "--wait")["state"] == "succeeded"
    assert own_muond.resume(run, {"data.train": "moved.txt"})["state"] == "succeeded"


def test_a_fork_without_changes_ends_where_its_parent_did(muond, finished):
    fork = muond.json("fork", finished["id"], "--step=10", "--set=resources.ranks=3", "--wait")
    fingerprint, rows = muond.trajectory(finished)
    assert muond.trajectory(fork) == (fingerprint, rows[10:])


def test_a_fork_says_which_state_it_kept_and_outlives_its_parent(muond):
    parent = muond.train(JOB, "--until=10")
    before = {
        kind: checkpoints.state(parent["checkpoints"][0], kind) for kind in ("master", "momentum")
    }
    moved = "model.layers.0.mlp.up_proj.weight"
    result = muond.ctl(
        "fork",
        parent["id"],
        f"--set=training.routes=[{{match: {moved}, to: adamw}}]",
        "--until=10",
        "--wait",
    )
    assert f"reset the Adam moments of {moved}" in result.stderr
    assert "kept the Muon momentum" in result.stderr

    muond.ctl("delete", parent["id"])
    assert not Path(parent["run_dir"]).exists()
    assert "there is no run" in muond.ctl("inspect", parent["id"], status=1).stderr
    fork = muond.json("inspect", result.stdout.strip())
    before["momentum"][moved].zero_()
    for kind, expected in before.items():
        torch.testing.assert_close(
            checkpoints.state(fork["checkpoints"][0], kind), expected, atol=0, rtol=0
        )
    assert muond.resume(fork)["state"] == "succeeded"


def test_a_load_names_what_differs(muond, finished):
    refusal = muond.ctl(
        "fork", finished["id"], "--step=10", "--set=model.intermediate_size=96", status=1
    )
    assert "mlp.up_proj.weight has shape [80, 32] there and [96, 32] here" in refusal.stderr

    routes = [{"match": "*.1.*.o_proj.weight", "to": "adamw"}]
    other = muond.train(changed(JOB, {"training.routes": routes}), "--until=1")
    shutil.copytree(
        finished["checkpoints"][0]["path"], Path(other["run_dir"]) / "checkpoints/step-00000010"
    )
    error = muond.resume(other, status=1)["error"]
    assert "is the checkpoint of another job" in error


def test_export_writes_the_masters(muond, finished, tmp_path):
    assert "exported step 20" in muond.ctl("export", finished["id"], tmp_path, "--step=20").stderr
    expected = checkpoints.state(finished["checkpoints"][1])
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected, atol=0, rtol=0)
    assert (
        "it has 10, 20, 30"
        in muond.ctl("export", finished["id"], tmp_path, "--step=7", status=1).stderr
    )


def test_a_full_disk_is_waited_out_with_the_reason(tmp_path, muond, finished):
    def mount(*options):
        return subprocess.run(["mount", *options, tmp_path], capture_output=True, text=True)

    if (result := mount("-t", "tmpfs", "-o", "size=600k", "none")).returncode != 0:
        pytest.skip(f"cannot mount a small file system: {result.stderr}")
    daemon = Daemon(tmp_path)
    try:
        run_id = daemon.submit(JOB)
        run = daemon.when(run_id, lambda run: "No space left on device" in run["waiting_reason"])
        assert run["run_dir"] in run["waiting_reason"]
        assert steps_of(daemon.json("verify", run_id))[0] == 10
        mount("-o", "remount,size=20m")
        assert daemon.trajectory(daemon.json("wait", run_id)) == muond.trajectory(finished)
        assert daemon.ctl("logs", run_id).stdout.count("training from") == 1
    finally:
        daemon.close()
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_newer_checkpoint_format_is_refused_untouched(muond):
    run = muond.train(JOB, "--until=20")
    path = Path(run["checkpoints"][-1]["path"]) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    before = contents(run["run_dir"])
    for command in ("resume", "fork"):
        assert "format 99, newer" in muond.ctl(command, run["id"], status=1).stderr
    assert contents(run["run_dir"]) == before


def test_a_newer_database_is_refused_untouched(tmp_path):
    daemon = Daemon(tmp_path)
    daemon.close()
    with closing(sqlite3.connect(daemon.home / "muond.db")) as database:
        database.execute("PRAGMA user_version = 99")
    before = (daemon.home / "muond.db").read_bytes()
    assert "format 99, newer" in daemon.ctl("list", status=1).stderr
    assert (daemon.home / "muond.db").read_bytes() == before


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/data").glob("state-format-*")), ids=lambda p: p.name
)
def test_a_state_folder_of_each_released_format_opens_and_resumes(own_muond, fixture):
    shutil.copytree(fixture / "home", own_muond.home, dirs_exist_ok=True)
    expected = json.loads((fixture / "expected.json").read_text())
    runs = {run["name"]: run for run in own_muond.json("list")["runs"]}
    for name, was in expected.items():
        run = own_muond.json("inspect", runs[name]["id"])
        assert {key: run[key] for key in was["run"]} == was["run"]
        assert [row["loss"] for row in own_muond.metrics(run)] == was["losses"]
        assert (
            own_muond.json("verify", run["id"])["checkpoints"][-1]["fingerprint"]
            == run["fingerprint"]
        )

    # Another processor or build gives other bits, so the continuation is compared by its loss.
    resumed = own_muond.resume(runs["paused"], {"data.train": str(fixture / "text.txt")})
    losses = [row["loss"] for row in own_muond.metrics(resumed)]
    assert losses == pytest.approx(expected["finished"]["losses"], rel=1e-4)
    assert not any("passed over" in warning for warning in resumed["warnings"])
    assert any("the build changed from" in warning for warning in resumed["warnings"])


def test_weights_that_are_not_finite_are_never_saved(muond):
    keys = {"training.muon.ns_coefficients": [3.4445, 4.775, 2.0315], "training.steps": 4}
    run = muond.train(changed(JOB, keys), status=1)
    assert "_proj.weight are not finite" in run["error"]
    assert (run["checkpoints"], run["restarts"]) == ([], 0)


def test_resume_without_a_good_checkpoint_is_refused_and_loses_nothing(muond):
    run = muond.train(JOB, "--until=5")
    flip_a_byte(Path(run["checkpoints"][0]["path"]) / SHARD)
    assert "no checkpoint is good" in muond.ctl("resume", run["id"], status=1).stderr
    assert len(muond.metrics(run)) == 5


def test_a_fork_with_another_batch_size_goes_on_in_the_data(muond):
    """With no rates, a loss depends on its samples alone."""
    parent = muond.train(
        changed(JOB, {"training.muon.lr": 0, "training.adamw.lr": 0}), "--until=11"
    )
    fork = muond.json(
        "fork", parent["id"], "--step=10", "--set=training.batch_size=4", "--until=12", "--wait"
    )
    halves = [row["loss"] for row in muond.metrics(fork)]
    assert sum(halves) / 2 == pytest.approx(parent["loss"], rel=1e-7)
