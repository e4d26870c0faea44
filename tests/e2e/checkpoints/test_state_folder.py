"""Copies, backups and the recovery of a whole state folder."""

import os
import shutil
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import pytest

from support.daemon import ROOT, TINY_JOB, Daemon, changed, is_running

ENDLESS = changed(TINY_JOB, {"training.steps": 10**6, "checkpoint": {"every": 2, "keep": 1}})


def recover(daemon):
    return subprocess.run(
        ["muond", "--recover"], env=daemon.env, capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.parametrize("way", ["cp", "backup"])
def test_a_copy_leaves_the_original_alone(own_muond, tmp_path, way):
    done = own_muond.train(changed(TINY_JOB, {"labels": {"team": "a"}}))
    job = changed(ENDLESS, {"checkpoint.every": 0}) if way == "cp" else ENDLESS
    live = own_muond.training(own_muond.submit(job))
    own_muond.ctl("checkpoint", live["id"])
    with closing(Daemon(tmp_path / "other")) as other:
        shutil.rmtree(other.home)
        if way == "cp":
            subprocess.run(["cp", "-a", own_muond.home, other.home], check=True)
        else:
            assert own_muond.json("backup", other.home)["runs"] == 2
            assert all(path.stat().st_nlink == 1 for path in other.home.rglob("*.safetensors"))
        (listed,) = other.json("list", "--label=team=a")["runs"]
        assert other.trajectory(listed) == own_muond.trajectory(done)
        refusal = "is no backup" if way == "cp" else "in use by a daemon"
        assert refusal in own_muond.ctl("backup", other.home, status=1).stderr
        copy = other.json("inspect", live["id"])
        assert copy["state"] == "paused" and str(own_muond.home) in copy["warnings"][-1]
        until = f"--until={copy['checkpoints'][-1]['step'] + 3}"
        resumed = other.trajectory(other.resume(copy, {}, until))

    assert is_running(live["workers"][0]["pid"])
    assert own_muond.json("cancel", live["id"])["restarts"] == 0
    assert resumed == own_muond.trajectory(own_muond.train(job, until))


@pytest.mark.parametrize("left", [0, 0.5, None])
def test_a_lost_database_is_reported_and_rebuilt(own_muond, left):
    done = own_muond.train(TINY_JOB, "--request-id=once")
    paused = own_muond.train(TINY_JOB, "--until=5")
    listed = own_muond.json("list")
    own_muond.ctl("shutdown")
    database = own_muond.home / "muond.db"
    if left is None:
        database.unlink()
    else:
        os.truncate(database, int(database.stat().st_size * left))
    assert "muond --recover" in own_muond.ctl("list", status=1).stderr
    assert "now has 2 runs" in recover(own_muond)
    assert own_muond.json("list") == listed
    assert own_muond.trajectory(own_muond.resume(paused)) == own_muond.trajectory(done)


def test_a_runs_folder_wins_over_an_older_database(own_muond):
    paused = own_muond.train(TINY_JOB, "--until=5")
    older = (own_muond.home / "muond.db").read_bytes()
    own_muond.resume(paused)
    listed = own_muond.json("list")
    own_muond.ctl("shutdown")
    (own_muond.home / "muond.db").write_bytes(older)
    assert own_muond.json("list") == listed


def test_runs_without_a_record_are_recovered_from_their_other_files(own_muond):
    fixture = ROOT / "tests/data/state-format-1"
    own_muond.train(changed(TINY_JOB, {"training.steps": 1}))
    own_muond.ctl("shutdown")
    shutil.copytree(fixture / "home/runs", own_muond.home / "runs", dirs_exist_ok=True)
    assert "muond --recover" in own_muond.ctl("list").stderr
    own_muond.ctl("shutdown")
    recover(own_muond)
    runs = {run["name"]: run for run in own_muond.json("list")["runs"]}
    assert (runs["finished"]["state"], runs["paused"]["state"]) == ("succeeded", "paused")
    keys = {"data.train": str(fixture / "text.txt"), "training.deterministic": True}
    resumed = own_muond.resume(runs["paused"], keys)
    assert resumed["loss"] == pytest.approx(runs["finished"]["loss"], rel=1e-4)


def test_delete_needs_no_free_inode(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "nr_inodes=200", "none", tmp_path]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode != 0:
        pytest.skip(f"cannot mount a small file system: {result.stderr}")
    try:
        with closing(Daemon(tmp_path)) as daemon:
            run = daemon.train(TINY_JOB)
            daemon.ctl("shutdown")
            with suppress(OSError):
                for number in range(200):
                    (tmp_path / f"filler-{number}").touch()
            assert os.statvfs(tmp_path).f_ffree == 0
            daemon.ctl("delete", run["id"])
            assert not list(Path(run["run_dir"]).parent.iterdir())
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)
