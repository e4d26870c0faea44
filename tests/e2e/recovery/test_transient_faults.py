"""Trouble with a disk, a launcher or a clock costs no work, and stays with the run that has it."""

import errno
import os
import shutil
import signal
import socket
import sqlite3
import time
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import fault_sweep
from support.daemon import TINY_JOB, changed, eventually, made_up_text
from support.faults import with_faults

JOB = changed(TINY_JOB, {"checkpoint.every": 5})
ENDLESS = changed(JOB, {"training.steps": 10**6})


@pytest.fixture(scope="module")
def clean(muond):
    return muond.trajectory(muond.train(JOB))


@pytest.mark.slow
def test_a_seeded_sample_of_all_failing_file_calls():
    outcome, calls = fault_sweep.clean_run()
    kinds = {tuple(call.split()[:2]) for call in calls}
    for call in ("open", "read", "list", "stat", "write", "sync", "rename", "mkdir", "remove"):
        assert {("muond", call), ("muon-worker", call)} <= kinds
    endings = [fault_sweep.try_case(case, outcome) for case in fault_sweep.cases_of(calls, 1)[:6]]
    assert set(endings) != {"not reached"}


@pytest.mark.parametrize("error", [errno.EIO, errno.ESTALE, errno.EACCES])
def test_a_checkpoint_out_of_reach_is_waited_for_and_nothing_is_cut(own_muond, clean, error):
    faults = with_faults(own_muond)
    run = own_muond.train(JOB, "--until=10")
    faults.scope = f"{run['run_dir']}/checkpoints".encode()
    faults.fail("muon-worker open /step-00000010/manifest", error, seconds=600)
    own_muond.ctl("resume", run["id"])
    waiting = own_muond.when(run["id"], lambda run: run["state"] == "queued" and run["setbacks"])
    assert os.strerror(error) in waiting["waiting_reason"]
    assert len(own_muond.metrics(run)) == 10
    faults.heal()
    run = own_muond.json("wait", run["id"])
    assert own_muond.trajectory(run) == clean and run["restarts"] == 0
    assert own_muond.ctl("logs", run["id"]).stdout.count("training from step 0") == 1


def test_a_run_that_has_saved_never_starts_over_by_itself(muond):
    run_id = muond.submit(changed(ENDLESS, {"checkpoint.every": 0}))
    live = muond.training(run_id)
    saved = muond.json("checkpoint", run_id)
    shutil.rmtree(saved["path"])
    os.kill(live["workers"][0]["pid"], signal.SIGKILL)
    run = muond.json("wait", run_id, status=1)
    assert "checkpoints have gone" in run["error"] and len(muond.metrics(run)) >= saved["step"]
    assert "have gone" in muond.ctl("resume", run_id, status=1).stderr
    Path(saved["path"]).parent.rmdir()
    assert "from its beginning" in muond.resume(run, {}, "--until=1")["warnings"][-1]


def test_one_runs_folder_holds_up_no_other_run(own_muond):
    faults = with_faults(own_muond)
    a, b = (
        own_muond.training(own_muond.submit(changed(ENDLESS, {"resources.ranks": 2})), 10)
        for _ in "ab"
    )
    c = own_muond.submit(changed(JOB, {"resources.ranks": 2}))
    faults.scope = f"{a['run_dir']}/checkpoints".encode()
    faults.fail_all(errno.EACCES, 600)
    for run in (a, b):
        os.kill(run["workers"][0]["pid"], signal.SIGKILL)
    own_muond.when(b["id"], lambda run: run["restarts"] == 1)
    assert own_muond.json("cancel", b["id"])["state"] == "cancelled"
    assert own_muond.json("wait", c)["state"] == "succeeded"
    waiting = own_muond.when(a["id"], lambda run: run["setbacks"] > 0)
    faults.heal()
    assert own_muond.training(a["id"], waiting["step"])["restarts"] == 1


@pytest.mark.parametrize("trouble", ["missing", "exit 1"])
def test_a_launcher_that_fails_for_a_while_fails_no_run(own_muond, clean, trouble):
    mpirun = own_muond.folder / "mpirun"
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 1}], "mpirun": str(mpirun)})
    if trouble != "missing":
        mpirun.write_text(f"#!/bin/sh\n{trouble}\n")
        mpirun.chmod(0o755)
    runs = [own_muond.submit(changed(JOB, {"resources.max_restarts": 0})) for _ in range(2)]
    own_muond.when(runs[0], lambda run: "mpirun" in run["waiting_reason"])
    mpirun.unlink(missing_ok=True)
    mpirun.symlink_to(shutil.which("mpirun"))
    for run_id in runs:
        assert own_muond.trajectory(own_muond.json("wait", run_id)) == clean


def test_a_locked_database_fails_no_run(own_muond, clean):
    blocker = own_muond.submit(changed(ENDLESS, {"resources.threads_per_rank": 4}))
    run_id = own_muond.submit(JOB)
    live = own_muond.training(blocker)
    with closing(sqlite3.connect(own_muond.home / "muond.db")) as database:
        database.execute("BEGIN")
        database.execute("SELECT * FROM runs").fetchall()
        os.kill(live["workers"][0]["pid"], signal.SIGKILL)
        own_muond.when(blocker, lambda run: "locked" in run["waiting_reason"])
    assert own_muond.training(blocker, live["step"])["restarts"] == 1
    own_muond.ctl("cancel", blocker)
    assert own_muond.trajectory(own_muond.json("wait", run_id)) == clean


@pytest.mark.parametrize("name", ["series.bin", "tensorboard/events", "metrics.jsonl"])
def test_a_failed_write_of_metrics_only_warns_and_is_made_good(own_muond, clean, name):
    with_faults(own_muond).fail(f"muon-worker write /home/runs/*/{name}", errno.EIO, 7)
    run = own_muond.train(JOB)
    assert own_muond.trajectory(run) == clean
    (warning,) = run["warnings"]
    assert name in warning and "Input/output error" in warning
    assert (Path(run["run_dir"]) / "series.bin").stat().st_size == 20 * 64
    events = EventAccumulator(f"{run['run_dir']}/tensorboard").Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 21))


def test_a_damaged_line_of_metrics_is_named_and_costs_only_itself(muond):
    run = muond.train(JOB, "--until=15")
    path = Path(run["run_dir"]) / "metrics.jsonl"
    text = path.read_text().replace('{"step":7,', 'x"step":7,')
    path.write_text(text.replace('{"step":9,"loss":', '{"step":9,"loss":1'))
    muond.resume(run)
    result = muond.ctl("metrics", run["id"], "--format=csv", status=1)
    assert f"line 7 of {path} is damaged" in result.stderr
    steps = [int(line.split(",")[0]) for line in result.stdout.splitlines()[1:]]
    assert steps == [*range(1, 7), 8, *range(10, 21)]


def test_rows_that_are_cut_from_the_end_of_the_metrics_are_missed(muond):
    run = muond.train(JOB)
    path = Path(run["run_dir"]) / "metrics.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:17]))
    result = muond.ctl("metrics", run["id"], status=1)
    assert f"{path} ends at step 17, and the run at step 20" in result.stderr


def test_a_wall_clock_that_is_set_back_delays_nothing(own_muond):
    faults = with_faults(own_muond)
    live = own_muond.training(own_muond.submit(changed(ENDLESS, {"resources.stall_seconds": 2})))
    # Far longer than a test waits.
    faults.wall_clock_lead_seconds = 3600
    time.sleep(3)
    faults.wall_clock_lead_seconds = 0
    assert own_muond.training(live["id"], own_muond.json("inspect", live["id"])["step"])
    os.kill(live["workers"][0]["pid"], signal.SIGKILL)
    (warning,) = own_muond.when(live["id"], lambda run: run["restarts"])["warnings"]
    assert "signal 9" in warning


def test_a_rank_leaves_nothing_in_shared_memory(muond):
    live = muond.training(muond.submit(ENDLESS))
    muond.ctl("cancel", live["id"])
    assert not list(Path("/dev/shm").glob(f"__KMP_REGISTERED_LIB_{live['workers'][0]['pid']}_*"))


def test_stalled_connections_do_not_starve_a_scrape(muond):
    link = urllib.parse.urlparse(muond.ctl("dashboard").stdout.strip())
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        stalled = []

        def drip():
            for connection in stalled:
                with suppress(ConnectionError):
                    connection.send(b"G")
            return True

        for _ in range(40):
            stalled.append(
                stack.enter_context(socket.create_connection((link.hostname, link.port)))
            )
            drip()
        scrape = f"http://{link.netloc}/metrics?{link.query}"
        answer = pool.submit(lambda: urllib.request.urlopen(scrape, timeout=60).read())
        eventually(lambda: drip() and answer.done())
        assert b"muond_" in answer.result()


@pytest.mark.slow
def test_a_job_may_have_more_files_than_a_process_can_map(own_muond):
    text, folder = made_up_text(140_000), own_muond.folder / "many"
    folder.mkdir()
    for number in range(70_000):
        (folder / f"{number:05}.txt").write_text(text[2 * number : 2 * number + 2])
    (own_muond.folder / "text.txt").write_text(text)
    job = changed(TINY_JOB, {"training.steps": 2})
    many = own_muond.train(changed(job, {"data.train": "many"}))
    assert own_muond.trajectory(many) == own_muond.trajectory(own_muond.train(job))
