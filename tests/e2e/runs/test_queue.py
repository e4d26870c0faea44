from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.daemon import TINY_JOB, changed

ENDLESS = changed(TINY_JOB, {"training.steps": 10**7})


def test_runs_share_the_slots_and_a_queued_one_says_why_it_waits(own_muond):
    wide = own_muond.submit(
        changed(ENDLESS, {"resources.ranks": 1, "resources.threads_per_rank": 2})
    )
    narrow = own_muond.submit(ENDLESS)
    large = own_muond.submit(changed(TINY_JOB, {"resources.ranks": 3}))
    small = own_muond.submit(TINY_JOB)
    assert [w["threads"] for w in own_muond.training(wide)["workers"]] == [2]
    assert [w["threads"] for w in own_muond.training(narrow)["workers"]] == [1]
    assert own_muond.json("status")["slots"]["cpus_in_use"] == 3
    assert (
        "needs 3 CPU slots, and 1 can be had" in own_muond.json("inspect", large)["waiting_reason"]
    )
    assert own_muond.json("inspect", small)["waiting_reason"] == f"run {large} is ahead of it"
    assert "cancel it first" in own_muond.ctl("delete", wide, status=1).stderr

    own_muond.ctl("cancel", wide)
    assert [own_muond.json("wait", run)["state"] for run in (large, small)] == ["succeeded"] * 2


def test_more_ranks_than_slots_run_alone_with_a_warning(own_muond):
    first = own_muond.submit(ENDLESS)
    crowded = own_muond.submit(changed(ENDLESS, {"resources.ranks": 5}))
    assert "runs alone" in own_muond.json("inspect", crowded)["waiting_reason"]
    own_muond.ctl("cancel", first)
    assert "oversubscribed" in own_muond.training(crowded)["warnings"][-1]
    assert "runs alone" in own_muond.json("inspect", own_muond.submit(TINY_JOB))["waiting_reason"]


def test_a_higher_priority_pauses_a_lower_at_no_cost(own_muond, long_job):
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 2, "gpus": 0}]})
    low = own_muond.submit(
        changed(long_job, {"resources.max_restarts": 0, "training.steps": 10**7})
    )
    own_muond.training(low)
    own_muond.train(changed(TINY_JOB, {"priority": 1}))
    run = own_muond.when(low, lambda run: run["warnings"])
    assert "gave way to a higher priority" in run["warnings"][0]
    run = own_muond.training(low, past_step=run["checkpoints"][-1]["step"])
    run = own_muond.json("pause", low)
    assert run["restarts"] == 0
    assert [row["step"] for row in own_muond.metrics(run)] == list(range(1, run["step"] + 1))


def test_what_can_never_run_is_refused(own_muond):
    own_muond.configure({"hosts": [{"name": "localhost", "cpus": 1, "gpus": 2}], "max_queued": 1})
    refusal = own_muond.refusal(
        changed(TINY_JOB, {"resources.device": "cuda", "resources.ranks": 3})
    )
    assert "each of 3 ranks needs a GPU, and this daemon has 2" in refusal
    giant = changed(TINY_JOB, {"model.hidden_size": 2**17, "model.num_hidden_layers": 200})
    assert "this host has" in own_muond.refusal(giant)

    for _ in range(2):
        own_muond.submit(ENDLESS)
    assert "max_queued" in own_muond.ctl("submit", own_muond.write(ENDLESS), status=1).stderr
    assert len(list((own_muond.home / "runs").iterdir())) == 2


def test_cuda_is_refused_without_a_gpu_and_auto_says_what_it_chose(muond):
    assert "this daemon has none" in muond.refusal(changed(TINY_JOB, {"resources.device": "cuda"}))
    plan = muond.json("plan", muond.write(changed(TINY_JOB, {"resources": None})))
    assert plan["job"]["resources"]["device"] == "cpu"


def test_a_repeated_request_gives_the_first_run(own_muond):
    path = own_muond.write(TINY_JOB)

    def submit(_):
        return own_muond.ctl("submit", path, "--request-id=nightly").stdout.strip()

    with ThreadPoolExecutor(3) as pool:
        ids = set(pool.map(submit, range(3)))
    own_muond.kill()
    assert ids == {submit(None)} == {run["id"] for run in own_muond.json("list")["runs"]}
    assert ids == {folder.name for folder in Path(own_muond.home, "runs").iterdir()}
    other = own_muond.ctl("submit", path, "--request-id=nightly", "--set=training.seed=9", status=1)
    assert "with another job" in other.stderr
