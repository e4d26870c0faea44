"""Against a real Slurm: `./dev test -m slurm`, as root, with slurm-wlm installed."""

import contextlib
import json
import os
import signal
import time

import pytest

from support.daemon import TINY_JOB, Daemon, changed, eventually, processes_of
from support.network import listener
from support.slurm import Slurm, ballast
from support.tasks import task_job

pytestmark = pytest.mark.slurm
ENDLESS = changed(TINY_JOB, {"training.steps": 10**7, "resources.ranks": 2})


@pytest.fixture
def slurm(tmp_path_factory):
    with contextlib.closing(Slurm(tmp_path_factory.mktemp("slurm"))) as slurm:
        slurm.open()
        yield slurm


def configure(daemon, **keys):
    daemon.configure({"launcher": "slurm", "slurm": {"poll_seconds": 0.3} | keys})


@pytest.fixture
def daemon(slurm, tmp_path):
    with contextlib.closing(Daemon(tmp_path / "a folder with 100%j; $(spaces)")) as daemon:
        # Filters that a user's profile may set.
        daemon.env |= slurm.variables | {"SQUEUE_NAMES": "other", "SCANCEL_PARTITION": "urgent"}
        configure(daemon)
        yield daemon


def pending(daemon, run_id):
    return daemon.when(run_id, lambda run: "is PENDING" in run["waiting_reason"])


def test_a_run_outlives_its_rank_and_its_daemon(slurm, daemon, long_job, undisturbed):
    filler = slurm.fill()
    run_id = daemon.submit(long_job)
    run = pending(daemon, run_id)
    assert run["state"] == "queued" and f"Slurm job {run['slurm_job']} " in run["waiting_reason"]
    daemon.kill()
    slurm.run("scancel", filler)

    live = daemon.training(run_id, past_step=30)
    assert live["slurm_job"] == run["slurm_job"]
    assert [worker["host"] for worker in live["workers"]] == [slurm.host] * 2
    os.kill(live["workers"][1]["pid"], signal.SIGKILL)
    run = daemon.json("wait", run_id)
    assert run["restarts"] == 1 and "rank 1" in run["warnings"][0]
    assert daemon.trajectory(run) == undisturbed
    assert slurm.live_jobs() == processes_of(run_id) == []


def test_a_run_saves_and_requeues_before_the_time_limit(slurm, daemon, muond):
    configure(daemon, sbatch_args=["--time=2"], save_seconds=60)
    job = changed(ENDLESS, {"resources.max_restarts": 0, "checkpoint.every": 0})
    run_id = daemon.submit(job)
    first = daemon.training(run_id)
    run = daemon.when(run_id, lambda run: "requeued" in str(run["warnings"]))
    saved = run["checkpoints"][-1]["step"]
    assert f"requeued slurm.save_seconds before the time limit at step {saved}" in run["warnings"]
    assert daemon.training(run_id, past_step=saved)["slurm_job"] != first["slurm_job"]
    run = daemon.json("pause", run_id)
    unbroken = muond.train(job, f"--until={run['step']}")
    assert daemon.trajectory(run) == muond.trajectory(unbroken)


def test_pause_and_cancel_reach_waiting_and_running_jobs(slurm, daemon):
    running = daemon.submit(changed(ENDLESS, {"resources.threads_per_rank": 2}))
    daemon.training(running)
    for command, state in (("pause", "paused"), ("cancel", "cancelled")):
        waiting = pending(daemon, daemon.submit(ENDLESS))
        assert "no worker" in daemon.ctl("checkpoint", waiting["id"], status=1).stderr
        assert daemon.json(command, waiting["id"])["state"] == state
        assert str(waiting["slurm_job"]) not in slurm.live_jobs()
    assert daemon.json("cancel", running)["state"] == "cancelled"
    assert slurm.live_jobs() == processes_of(running) == []


def test_suspension_and_preemption_cost_no_restart_and_scancel_is_final(slurm, daemon):
    keys = {"resources.max_restarts": 0, "resources.stall_seconds": 3}
    run_id = daemon.submit(changed(ENDLESS, keys))
    job = daemon.training(run_id)["slurm_job"]
    slurm.run("scontrol", "suspend", job)
    step = daemon.when(run_id, lambda run: "SUSPENDED" in run["waiting_reason"])["step"]
    time.sleep(7)  # Twice the stall limit.
    slurm.run("scontrol", "resume", job)
    daemon.training(run_id, past_step=step + 300)

    urgent = slurm.fill("--partition=urgent")
    assert f"Slurm job {job} was preempted" in pending(daemon, run_id)["warnings"]
    slurm.run("scancel", urgent)
    slurm.run("scancel", daemon.training(run_id)["slurm_job"])
    assert "cancelled from outside" in daemon.json("wait", run_id, status=1)["error"]


def test_a_python_task_gives_the_local_bits(daemon, muond, tmp_path):
    job = task_job(tmp_path)
    run = daemon.train(changed(job, {"resources.ranks": 2}))
    assert run["slurm_job"] and daemon.trajectory(run) == muond.trajectory(muond.train(job))


def test_a_job_asks_for_the_plans_memory_unless_the_config_does(slurm, daemon, tmp_path):
    def asked(job):
        run = daemon.train(job)
        words = slurm.run("scontrol", "show", "job", run["slurm_job"]).split()
        return next(word for word in words if word.startswith("MinMemory"))

    (rank,) = daemon.json("plan", daemon.write(TINY_JOB))["ranks"]
    assert asked(TINY_JOB) == f"MinMemoryCPU={int(1.5 * rank['memory_bytes'] / 2**20) + 1025}M"
    assert asked(task_job(tmp_path)) == "MinMemoryCPU=100M"
    daemon.ctl("shutdown")
    configure(daemon, sbatch_args=["--mem=700M"])
    assert asked(TINY_JOB) == "MinMemoryNode=700M"


@contextlib.contextmanager
def strict_slurm(folder, **limits):
    with (
        contextlib.closing(Slurm(folder, **limits)) as slurm,
        contextlib.closing(Daemon(folder / "daemon")) as daemon,
    ):
        slurm.open()
        daemon.env |= slurm.variables
        configure(daemon)
        yield slurm, daemon


def assert_went_on_without_the_request(run, cause):
    (warning,) = run["warnings"]
    assert run["restarts"] == 0 and cause in warning and "going on without asking" in warning


def test_a_job_runs_where_no_node_lists_that_much_memory(tmp_path):
    with strict_slurm(tmp_path, megabytes=400) as (_, daemon):
        run = daemon.train(TINY_JOB, "--until=5")
        assert_went_on_without_the_request(run, "refused")
        assert daemon.resume(run)["slurm_job"] == run["slurm_job"] + 1


def test_a_job_that_is_held_for_its_memory_runs_without_the_request(tmp_path):
    with strict_slurm(tmp_path) as (slurm, daemon):
        filler = slurm.fill()
        run_id = pending(daemon, daemon.submit(TINY_JOB))["id"]
        slurm.run("scontrol", "update", "PartitionName=main", "MaxMemPerNode=500")
        slurm.run("scancel", filler)
        assert_went_on_without_the_request(daemon.json("wait", run_id), "MaxMem")


def test_a_job_that_is_killed_for_its_memory_asks_for_more(tmp_path, muond):
    """Its ranks are made to hold 1.2 GB that the plan does not know of."""
    enforces = "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill\n"
    enforces += "JobAcctGatherFrequency=task=1\nDefMemPerCPU=4000"
    job = changed(ENDLESS, {"resources.ranks": 1, "checkpoint.every": 50})
    with strict_slurm(tmp_path, more=enforces) as (slurm, daemon):
        daemon.env["LD_PRELOAD"] = ballast(tmp_path, 1200)
        run_id = daemon.submit(job)
        killed = daemon.when(run_id, lambda run: run["warnings"])
        daemon.training(run_id, past_step=killed["step"] + 1000)
        run = daemon.json("pause", run_id)
        (warning,) = run["warnings"]
        assert run["restarts"] == 0 and "asking for twice the memory" in warning
        assert "MinMemoryCPU=20" in slurm.run("scontrol", "show", "job", run["slurm_job"])
        assert daemon.trajectory(run) == muond.trajectory(
            muond.train(job, f"--until={run['step']}")
        )


def test_a_run_spans_two_nodes(hosts, tmp_path, long_job, undisturbed):
    with (
        contextlib.closing(Slurm(tmp_path, hosts)) as slurm,
        contextlib.closing(Daemon(tmp_path / "daemon")) as daemon,
    ):
        slurm.open()
        daemon.env |= slurm.variables
        tcp = listener(tmp_path, f"{hosts.addresses[0]}:7070", tls=True)
        daemon.configure({"launcher": "slurm", "slurm": {"poll_seconds": 0.3}, "tcp": tcp})
        daemon.start(prefix=hosts.inside(0))
        run = daemon.train(long_job)
        assert sorted(worker["host"] for worker in run["last_workers"]) == sorted(slurm.nodes)
        assert run["restarts"] == 0 and daemon.trajectory(run) == undisturbed


def test_slurms_refusal_is_the_runs_error(daemon):
    configure(daemon, sbatch_args=["--partition=nowhere"])
    run = daemon.train(TINY_JOB, status=1)
    assert run["restarts"] == 0 and "invalid partition" in run["error"]


def test_runs_wait_out_a_controller_that_is_down(slurm, daemon):
    live = daemon.submit(ENDLESS)
    daemon.training(live)
    slurm.stop("slurmctld")
    later = daemon.submit(TINY_JOB)
    daemon.when(later, lambda run: "Slurm does not answer" in run["waiting_reason"])
    slurm.start("slurmctld", "-D")
    assert daemon.json("wait", later)["state"] == "succeeded"
    assert daemon.json("cancel", live)["restarts"] == 0


def test_inside_an_allocation_the_slots_are_the_allocations(slurm, tmp_path, long_job, undisturbed):
    daemon = Daemon(tmp_path)
    (daemon.home / "muond.yaml").unlink()
    script = tmp_path / "train.sh"
    script.write_text(
        f"#!/bin/sh\nexport MUOND_HOME={daemon.home}\nmuonctl status --json > status.json\n"
        f"muonctl submit {daemon.write(long_job)} --wait --json > run.json\nmuonctl shutdown\n"
    )
    slurm.run("sbatch", "--wait", "--ntasks=1", "--cpus-per-task=3", f"--chdir={tmp_path}", script)
    status, run = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("status", "run"))
    assert [(host["name"], host["slots"]["cpus"]) for host in status["hosts"]] == [(slurm.host, 3)]
    assert (run["fingerprint"], run["warnings"]) == (undisturbed[0], [])
    eventually(lambda: not slurm.live_jobs())
