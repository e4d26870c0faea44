"""What the daemon does for a caller ends with that caller, or with the daemon."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

from support.daemon import TINY_JOB, changed, eventually, is_running

# It stands in for an interpreter that hangs, and whose child has left its session.
HANGS = """#!/bin/sh
setsid sleep 600 &
echo $$ $! >>"$0.pids"
exec sleep 600
"""


@pytest.fixture
def hanging(own_muond):
    python = own_muond.folder / "python"
    python.write_text(HANGS)
    python.chmod(0o755)
    model = {"type": "python", "entry": "task.py:build", "python": str(python)}
    return own_muond.write({"model": model, "training": {"steps": 1, "batch_size": 1}})


def start(daemon, *words):
    return subprocess.Popen(["muonctl", *words], env=daemon.env, stderr=subprocess.PIPE, text=True)


def helpers(daemon, count):
    path = daemon.folder / "python.pids"
    eventually(lambda: path.exists() and len(path.read_text().split()) == 2 * count)
    return path.read_text().split()


def test_interrupted_callers_leave_no_process_and_no_run(own_muond, hanging):
    own_muond.start()
    callers = [start(own_muond, "submit", hanging) for _ in range(3)]
    callers.append(start(own_muond, "sweep", hanging, "--seeds=1,2"))
    pids = helpers(own_muond, 4)
    waiting = start(own_muond, "submit", own_muond.write(TINY_JOB), "--until=0")
    assert "waiting for the checks of other jobs" in waiting.stderr.readline()
    for caller in callers:
        caller.terminate()
        caller.wait()
    eventually(lambda: not any(map(is_running, pids)))
    assert waiting.wait() == 0 and len(own_muond.json("list")["runs"]) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_helper_ends_with_its_daemon(own_muond, hanging, how):
    own_muond.start()
    caller = start(own_muond, "submit", hanging)
    pids = helpers(own_muond, 1)
    caller.send_signal(signal.SIGSTOP)
    own_muond.process.send_signal(how)
    own_muond.process.wait()
    caller.kill()
    caller.wait()
    eventually(lambda: not is_running(pids[0]))
    if how == signal.SIGKILL:
        own_muond.start()
    eventually(lambda: not is_running(pids[1]))


def test_the_limit_is_on_time_without_progress(own_muond, hanging):
    own_muond.configure({"helper_stall_seconds": 1})
    assert "no progress for 1 s" in own_muond.ctl("submit", hanging, status=1).stderr
    pids = helpers(own_muond, 1)
    eventually(lambda: not any(map(is_running, pids)))
    writes = "#!/bin/sh\nfor n in $(seq 30); do echo step $n; sleep 0.1; done; exit 3\n"
    (own_muond.folder / "python").write_text(writes)
    assert "exited with status 3" in own_muond.ctl("submit", hanging, status=1).stderr


def test_a_sweeps_runs_get_the_plans_that_each_would_get_alone(own_muond):
    grids = ["--grid=model.hidden_size=32,64", "--grid=training.muon.lr=0.01,0.02"]
    job = own_muond.write(changed(TINY_JOB, {"training.steps": 5}))
    for run_id in own_muond.ctl("sweep", job, *grids, "--seeds=1,2", "--no-wait").stdout.split():
        folder = Path(own_muond.json("wait", run_id)["run_dir"])
        alone = own_muond.json("plan", folder / "job.json")
        assert alone == json.loads((folder / "plan.json").read_text())
