import json
import shutil
from pathlib import Path

import pytest

from support.daemon import ROOT, TINY_JOB, Daemon, as_flags, changed, eventually, is_running
from support.mixtures import QWEN, across
from support.tasks import task_job


@pytest.fixture
def cluster(hosts, tmp_path, request):
    (folder := tmp_path / "cluster").mkdir()
    daemon = Daemon(folder, hosts.config(folder, cpus=getattr(request, "param", 1)))
    daemon.env["NCCL_DEBUG"] = "WARN"
    daemon.start(prefix=hosts.inside(0))
    yield daemon
    daemon.close()


def test_a_run_that_loses_a_host_goes_on_with_fewer_ranks(hosts, cluster, long_job, undisturbed):
    run_id = cluster.submit(
        changed(long_job, {"resources.min_ranks": 1, "resources.stall_seconds": 3})
    )
    live = cluster.when(run_id, lambda run: run["step"] > 30 and len(run["workers"]) == 2)
    assert [worker["host"] for worker in live["workers"]] == ["localhost", hosts.addresses[1]]
    assert b"NCCL_DEBUG=WARN" in Path(f"/proc/{live['workers'][1]['pid']}/environ").read_bytes()
    hosts.set_link(1, "down")

    run = cluster.json("wait", run_id)
    assert run["restarts"] == 1
    assert "goes on with 1 of its 2 ranks" in run["warnings"][-1]
    assert cluster.trajectory(run) == undisturbed
    eventually(lambda: not is_running(live["workers"][1]["pid"]), "the lost rank to end itself")

    waiting = cluster.submit(changed(TINY_JOB, {"resources.ranks": 2}))
    assert (
        f"host {hosts.addresses[1]} does not answer"
        in cluster.json("inspect", waiting)["waiting_reason"]
    )
    hosts.set_link(1, "up")
    assert cluster.json("wait", waiting)["restarts"] == 0


def test_a_run_grows_again_when_its_host_returns(hosts, cluster, muond, long_job):
    job = changed(long_job, {"training.steps": 10**6, "resources.stall_seconds": 3})
    hosts.set_link(1, "down")
    cluster.kill()
    cluster.start(prefix=hosts.inside(0))
    run_id = cluster.submit(changed(job, {"resources.min_ranks": 1}))
    assert len(cluster.training(run_id)["workers"]) == 1
    hosts.set_link(1, "up")
    grown = cluster.when(run_id, lambda run: len(run["workers"]) == 2)
    assert "a lost host has returned" in grown["warnings"][-1] and grown["restarts"] == 0
    cluster.training(run_id, past_step=grown["step"] + 10)
    run = cluster.json("pause", run_id)
    unbroken = muond.train(changed(job, {"resources.ranks": 1}), f"--until={run['step']}")
    assert cluster.trajectory(run) == muond.trajectory(unbroken)


@pytest.mark.parametrize("cluster", [2], indirect=True)
@pytest.mark.parametrize("weights", ["replicated", "sharded_per_host"])
def test_the_plan_has_the_bytes_on_the_wire(hosts, cluster, weights):
    keys = {"model.hidden_size": 128, "model.intermediate_size": 512, "training.stats_every": 0}
    keys |= {"resources.ranks": 4, "resources.weights": weights, "training.batch_size": 16}
    job = changed(TINY_JOB, keys)

    def sent(steps):
        before = hosts.sent_bytes()
        cluster.train(job, f"--set=training.steps={steps}")
        return hosts.sent_bytes() - before

    def planned(more):
        plan = cluster.json("plan", cluster.write(job), *as_flags(more))
        return sum(rank["sent_between_hosts_bytes"] for rank in plan["ranks"])

    assert (sent(15) - sent(5)) / 10 == pytest.approx(planned({}), rel=0.05)
    assert planned({"training.batch_size": 128}) == planned({})
    team = cluster.json("plan", cluster.write(job))["placement"]["partial_sums"]
    assert (
        f"with resources.partial_sums: {team}\n" in cluster.ctl("plan", cluster.write(job)).stdout
    )


@pytest.mark.parametrize("cluster", [2], indirect=True)
@pytest.mark.parametrize(
    "layout",
    [across(4, 4), pytest.param(across(4, 1, weights="sharded"), marks=pytest.mark.slow)],
    ids=["experts across ranks", "sharded weights"],
)
def test_the_plan_has_a_mixtures_bytes_on_the_wire(hosts, cluster, layout):
    keys = {"model.hidden_size": 128, "model.num_experts": 8, "model.moe_intermediate_size": 128}
    keys |= {"data.sequence_length": 128, "training.batch_size": 8, "training.eval_every": 0}
    job = changed(QWEN, keys | layout | {"training.stats_every": 0})
    totals = []
    for steps in (2, 8):
        before = hosts.sent_bytes()
        cluster.train(job, f"--set=training.steps={steps}")
        totals.append(hosts.sent_bytes() - before)
    ranks = cluster.json("plan", cluster.write(job))["ranks"]
    planned = sum(rank["sent_between_hosts_bytes"] for rank in ranks)
    assert (totals[1] - totals[0]) / 6 == pytest.approx(planned, rel=0.05)


def test_a_run_of_the_first_release_goes_on_across_hosts_as_on_one(hosts, cluster, own_muond):
    fixture = ROOT / "tests/data/state-format-1"
    cluster.ctl("shutdown")
    for daemon in (cluster, own_muond):
        shutil.copytree(fixture / "home", daemon.home, dirs_exist_ok=True)
    cluster.start(prefix=hosts.inside(0))
    keys = {"data.train": str(fixture / "text.txt")}
    spread, whole = (own.resume({"id": "paused"}, keys) for own in (cluster, own_muond))
    assert len({worker["host"] for worker in spread["last_workers"]}) == 2
    assert cluster.trajectory(spread) == own_muond.trajectory(whole)
    assert any("the build changed from" in warning for warning in spread["warnings"])
    losses = json.loads((fixture / "expected.json").read_text())["finished"]["losses"]
    assert [row["loss"] for row in cluster.metrics(spread)] == pytest.approx(losses, rel=1e-4)


def test_a_python_task_gives_one_hosts_bits(hosts, cluster, muond, tmp_path):
    job = task_job(tmp_path)
    run = cluster.train(changed(job, {"resources.ranks": 2}))
    assert [worker["host"] for worker in run["last_workers"]] == ["localhost", hosts.addresses[1]]
    assert cluster.trajectory(run) == muond.trajectory(muond.train(job))


def test_a_host_without_the_run_folder_is_named(hosts, cluster):
    hosts.agent(cluster.folder, before=f"mount -t tmpfs none {cluster.home}")
    run = cluster.train(changed(TINY_JOB, {"resources.ranks": 2}), status=1)
    assert (run["step"], run["restarts"]) == (0, 0)
    assert f"rank 1 on host host2 cannot see {run['run_dir']}" in run["error"]
