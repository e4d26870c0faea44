"""Real processes are killed and frozen. Each run must end as if nothing had happened."""

import fcntl
import os
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.daemon import TINY_JOB, changed, eventually, launcher_of, process_fields, processes_of
from support.faults import with_faults

ENDLESS = changed(TINY_JOB, {"training.steps": 10**7, "resources.ranks": 2})


@pytest.mark.parametrize(
    ("victim", "blow", "cause"),
    [
        (1, signal.SIGKILL, "rank 1 with PID"),
        (0, signal.SIGSEGV, "rank 0 with PID"),
        (1, signal.SIGSTOP, "rank 1 on localhost gave no sign of life for 3 s"),
        ("launcher", signal.SIGKILL, "mpirun was killed by signal 9"),
    ],
    ids=["killed rank", "crashed rank", "frozen rank", "killed launcher"],
)
def test_a_fault_costs_one_restart_and_no_bit(muond, long_job, undisturbed, victim, blow, cause):
    run_id = muond.submit(changed(long_job, {"resources.ranks": 3, "resources.stall_seconds": 3}))
    live = muond.training(run_id, past_step=30)
    pids = [worker["pid"] for worker in live["workers"]] + [launcher_of(live)]
    os.kill(pids[-1 if victim == "launcher" else victim], blow)

    muond.when(run_id, lambda run: run["restarts"] == 1)
    assert not any(map(process_fields, pids))
    run = muond.json("wait", run_id)
    assert run["restarts"] == 1
    assert cause in run["warnings"][-1]
    assert muond.trajectory(run) == undisturbed


def test_a_frozen_launcher_is_noticed_and_retries_run_out(muond):
    run_id = muond.submit(
        changed(ENDLESS, {"resources.stall_seconds": 2, "resources.max_restarts": 1})
    )
    os.kill(launcher_of(muond.training(run_id)), signal.SIGSTOP)
    assert "was frozen for 2 s" in muond.when(run_id, lambda run: run["restarts"])["warnings"][0]
    os.kill(muond.training(run_id)["workers"][0]["pid"], signal.SIGKILL)
    run = muond.json("wait", run_id, status=1)
    assert run["state"] == "failed"
    assert "rank 0" in run["error"] and "gave up after 1 restart" in run["error"]
    assert not processes_of(run_id)


def test_a_data_error_is_not_retried(own_muond):
    blocker = own_muond.submit(changed(ENDLESS, {"resources.threads_per_rank": 2}))
    run_id = own_muond.submit(changed(TINY_JOB, {"resources.ranks": 2}))
    (own_muond.folder / "text.txt").unlink()
    own_muond.ctl("cancel", blocker, status=None)
    run = own_muond.json("wait", run_id, status=1)
    assert (run["state"], run["restarts"]) == ("failed", 0)
    assert run["error"] == f"data.train: there is no file at {own_muond.folder}/text.txt"


STAGES = {
    # At once. On a slow host the run may have left `starting` before it is first seen.
    "start-up": ({}, lambda run: run["state"] != "queued"),
    "training": ({}, lambda run: run["step"] > 3),
    "saving": ({"checkpoint.every": 1}, lambda run: run["step"] > 3),
    "evaluation": (
        {"training.eval_every": 2, "data.validation_fraction": 0.98},
        lambda run: run["step"] > 0,
    ),
}


@pytest.mark.parametrize("stage", STAGES)
def test_cancel_leaves_no_process_and_frees_the_slots(muond, stage):
    keys, reached = STAGES[stage]
    run_id = muond.submit(changed(ENDLESS, keys))
    muond.when(run_id, reached)
    pids = processes_of(run_id)
    assert pids
    assert muond.ctl("cancel", run_id).stdout == "cancelled\n"
    assert not any(map(process_fields, pids)) and not processes_of(run_id)
    assert not list(Path("/dev/shm").glob(f"muond-{run_id}-*"))
    assert muond.json("status")["slots"]["cpus_in_use"] == 0


@pytest.mark.parametrize("stage", STAGES)
def test_pause_ends_with_a_checkpoint_that_verifies(muond, stage):
    keys, reached = STAGES[stage]
    run_id = muond.submit(changed(ENDLESS, keys))
    muond.when(run_id, reached)
    run = muond.json("pause", run_id)
    assert (run["state"], run["restarts"]) == ("paused", 0)
    assert muond.json("verify", run_id)["checkpoints"][-1]["step"] == run["step"]
    assert [row["step"] for row in muond.metrics(run)] == list(range(1, run["step"] + 1))


def stored_states(daemon):
    with closing(sqlite3.connect(daemon.home / "muond.db")) as database:
        return [state for (state,) in database.execute("SELECT state FROM runs ORDER BY position")]


@pytest.mark.parametrize("workers", ["live", "dead", "finished"])
def test_a_new_daemon_takes_over_unasked(own_muond, long_job, undisturbed, workers):
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 2, "gpus": 0}]})
    first, second = own_muond.submit(long_job), own_muond.submit(TINY_JOB)
    live = own_muond.training(first, past_step=30)
    own_muond.kill()
    if workers == "dead":
        os.kill(live["workers"][1]["pid"], signal.SIGKILL)
    if workers != "live":
        eventually(lambda: not processes_of(first))

    own_muond.start()
    succeeded = 6
    eventually(lambda: stored_states(own_muond) == [succeeded] * 2)
    run = own_muond.json("inspect", first)
    restarts = 1 if workers == "dead" else 0
    assert run["restarts"] == restarts
    assert own_muond.ctl("logs", first).stdout.count("training from step") == 1 + restarts
    assert own_muond.trajectory(run) == undisturbed
    assert own_muond.json("inspect", second)["step"] == 20


def test_an_adopted_run_still_takes_orders(own_muond):
    run_id = own_muond.submit(ENDLESS)
    before = own_muond.training(run_id)
    assert run_id in own_muond.ctl("shutdown").stderr
    after = own_muond.training(run_id, past_step=before["step"] + 20)
    assert [w["pid"] for w in after["workers"]] == [w["pid"] for w in before["workers"]]
    assert own_muond.json("pause", run_id)["restarts"] == 0


def test_a_daemon_that_stood_still_blames_no_rank(own_muond):
    run_id = own_muond.submit(changed(ENDLESS, {"resources.stall_seconds": 2}))
    live = own_muond.training(run_id)
    pid, metrics = own_muond.json("status")["pid"], Path(live["run_dir"]) / "metrics.jsonl"
    os.kill(pid, signal.SIGSTOP)
    try:
        since = metrics.stat().st_mtime
        eventually(lambda: metrics.stat().st_mtime > since + 3)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert own_muond.json("pause", run_id)["warnings"] == []


def test_two_writers_never_share_a_run_folder(muond):
    job = changed(TINY_JOB, {"resources.stall_seconds": 2, "resources.max_restarts": 0})
    paused = muond.train(job, "--until=5")
    with (Path(paused["run_dir"]) / "writer.lock").open() as earlier_writer:
        fcntl.flock(earlier_writer, fcntl.LOCK_EX)
        assert "earlier attempt still holds" in muond.resume(paused, status=1)["error"]
    assert len(muond.metrics(paused)) == 5
    assert muond.resume(paused)["state"] == "succeeded"


def test_a_lone_rank_that_hangs_while_it_still_reports_is_noticed(own_muond):
    muond, faults = own_muond, with_faults(own_muond)
    paused = muond.train(TINY_JOB, "--until=2")
    faults.fatal, faults.kills_left, faults.only_hangs = b"write /home/runs/*/metrics", 1, 1
    keys = {"resources.stall_seconds": 3, "resources.transfer_timeout_seconds": 1}
    run = muond.resume(paused, keys)
    assert "no rank made headway for 1 s" in run["warnings"][0] and run["state"] == "succeeded"


def test_one_rank_runs_without_mpi_and_outlives_its_daemon(own_muond, long_job, undisturbed):
    run_id = own_muond.submit(changed(long_job, {"resources.ranks": 1}))
    live = own_muond.training(run_id, past_step=30)
    pid = live["workers"][0]["pid"]
    assert launcher_of(live) == pid and "libmpi" not in Path(f"/proc/{pid}/maps").read_text()
    os.kill(pid, signal.SIGKILL)
    assert (
        "killed by signal 9" in own_muond.when(run_id, lambda run: run["restarts"])["warnings"][-1]
    )
    own_muond.training(run_id)
    own_muond.kill()
    run = own_muond.json("wait", run_id)
    assert (run["restarts"], own_muond.trajectory(run)) == (1, undisturbed)
