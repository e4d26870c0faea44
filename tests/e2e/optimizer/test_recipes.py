"""Rates and decay by route, momentum warm-up and the average, against a plain loop."""

import pytest
import torch
from safetensors.torch import load_file

from support import checkpoints, recipes
from support.daemon import TINY_JOB, changed
from support.families import job_for, random_model, validation_loss


@pytest.mark.parametrize("preset", ["torch", "burn"])
def test_a_job_follows_the_plain_loop(muond, tmp_path, preset):
    muon = recipes.MUON | {"preset": preset}
    job = checkpoints.record(
        tmp_path / "replay", recipes.START, recipes.STEPS, optimizer="muon", muon=muon,
        adamw=recipes.ADAMW, routes=recipes.ROUTES, ema={"decay": 0.7},
    )  # fmt: skip
    run = muond.train(changed(job, {"resources.ranks": 3, "resources.layout": "rows"}))
    average = {name: weight.double() for name, weight in recipes.START.items()}
    for saved, weights in zip(run["checkpoints"], recipes.plain_loop(muon), strict=True):
        average = {name: 0.7 * own + 0.3 * weights[name] for name, own in average.items()}
        recipes.assert_near(checkpoints.state(saved), weights)
        recipes.assert_near(checkpoints.state(saved, "ema"), average)
    muond.ctl("export", run["id"], tmp_path / "out", "--ema")
    recipes.assert_near(load_file(tmp_path / "out/model.safetensors"), average)


RECIPE = {
    "training.ema": {"decay": 0.9},
    "training.muon.momentum_warmup": {"from": 0.5, "steps": 6},
    "training.routes": [{"match": "*embed*", "lr_scale": 4, "weight_decay": 0.5}],
}


def test_each_is_in_the_fingerprint_and_no_rank_count_or_pause_moves_a_bit(muond):
    job = changed(TINY_JOB, RECIPE | {"training.steps": 8, "training.eval_every": 2})
    whole = muond.train(job)
    paused = muond.train(
        changed(job, {"resources.ranks": 3, "resources.weights": "sharded"}), "--until=3"
    )
    resumed = muond.resume(paused, {"resources.ranks": 2, "resources.weights": "replicated"})
    assert muond.trajectory(resumed) == muond.trajectory(whole)
    averages = [[row["val_loss_ema"] for row in muond.metrics(run)] for run in (whole, resumed)]
    assert averages[0] == averages[1] and all(averages[0][1::2])
    for key in RECIPE:
        without = muond.train(changed(job, {key: None}))
        assert without["fingerprint"] != whole["fingerprint"]
        # Evaluating the average leaves training as it is.
        assert (without["val_loss"] == whole["val_loss"]) == (key == "training.ema")


def test_the_averages_loss_is_its_exports_and_a_fork_may_start_one(muond, tmp_path):
    parent = muond.train(job_for(random_model("llama"), tmp_path, {"model.lora": {"rank": 2}}))
    fork = muond.json(
        "fork", parent["id"], "--set=training.steps=3", "--set=training.ema.decay=0.75", "--wait"
    )
    before, after = (checkpoints.state(run["checkpoints"][-1]) for run in (parent, fork))
    torch.testing.assert_close(
        checkpoints.state(fork["checkpoints"][-1], "ema"),
        {name: 0.75 * before[name] + 0.25 * after[name] for name in before},
    )
    logged = muond.metrics(fork)[-1]["val_loss_ema"]
    muond.ctl("export", fork["id"], tmp_path / "out", "--ema")
    assert validation_loss(tmp_path / "out") == pytest.approx(logged, rel=1e-6)
    assert muond.json("eval", fork["id"], "--ema")["val_loss"] == logged != fork["val_loss"]


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        ([{"match": "*"}], "routes[0]: `to` is missing"),
        ([{"match": "*", "to": "frozen", "lr_scale": 2}], "takes no lr_scale"),
        ([{"match": "*", "to": "adam", "weight_decay": 0.1}], "the adam route has no decay"),
        ([{"match": "*embed*", "lr_scale": 2}, {"match": "lm_head*", "lr_scale": 3}], "one tied"),
    ],
)
def test_a_rule_that_contradicts_itself_is_refused(muond, routes, message):
    assert message in muond.refusal(changed(TINY_JOB, {"training.routes": routes}))
