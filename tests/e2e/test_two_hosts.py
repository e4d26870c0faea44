import subprocess
from pathlib import Path

import pytest

from support.daemon import TINY_JOB, Daemon, changed, eventually, is_running
from support.network import TwoHosts, listener
from support.tasks import task_job


@pytest.fixture
def hosts():
    hosts = TwoHosts()
    try:
        hosts.create()
    except FileNotFoundError:
        pytest.skip("the `ip` program is not installed")
    except subprocess.CalledProcessError as error:
        hosts.remove()
        pytest.skip(f"network namespaces are not allowed here: {error.stderr}")
    yield hosts
    hosts.remove()


@pytest.fixture
def cluster(hosts, tmp_path):
    daemon = Daemon(tmp_path, {
        "hosts": [{"name": "localhost", "cpus": 1, "gpus": 0}, {"name": hosts.FAR, "cpus": 1}],
        "launch_agent": hosts.agent(tmp_path),
        "tcp": listener(tmp_path, f"{hosts.NEAR}:7070", tls=True),
    })  # fmt: skip
    daemon.env["NCCL_DEBUG"] = "WARN"
    daemon.start(prefix=["ip", "netns", "exec", hosts.near])
    yield daemon
    daemon.close()


def test_a_run_that_loses_a_host_goes_on_with_fewer_ranks(hosts, cluster, long_job, undisturbed):
    run_id = cluster.submit(
        changed(long_job, {"resources.min_ranks": 1, "resources.stall_seconds": 3})
    )
    live = cluster.when(run_id, lambda run: run["step"] > 30 and len(run["workers"]) == 2)
    assert [worker["host"] for worker in live["workers"]] == ["localhost", hosts.FAR]
    assert b"NCCL_DEBUG=WARN" in Path(f"/proc/{live['workers'][1]['pid']}/environ").read_bytes()
    hosts.set_link("down")

    run = cluster.json("wait", run_id)
    assert run["restarts"] == 1
    assert "goes on with 1 of its 2 ranks" in run["warnings"][-1]
    assert cluster.trajectory(run) == undisturbed
    eventually(lambda: not is_running(live["workers"][1]["pid"]), "the lost rank to end itself")

    waiting = cluster.submit(changed(TINY_JOB, {"resources.ranks": 2}))
    assert f"host {hosts.FAR} does not answer" in cluster.json("inspect", waiting)["waiting_reason"]
    hosts.set_link("up")
    assert cluster.json("wait", waiting)["restarts"] == 0


def test_a_python_task_gives_one_hosts_bits(hosts, cluster, muond, tmp_path):
    job = task_job(tmp_path)
    run = cluster.train(changed(job, {"resources.ranks": 2}))
    assert [worker["host"] for worker in run["last_workers"]] == ["localhost", hosts.FAR]
    assert cluster.trajectory(run) == muond.trajectory(muond.train(job))


def test_a_host_without_the_run_folder_is_named(hosts, cluster):
    hosts.agent(cluster.folder, before=f"mount -t tmpfs none {cluster.home}")
    run = cluster.train(changed(TINY_JOB, {"resources.ranks": 2}), status=1)
    assert (run["step"], run["restarts"]) == (0, 0)
    assert f"rank 1 on host far cannot see {run['run_dir']}" in run["error"]
