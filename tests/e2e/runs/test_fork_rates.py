"""A fork goes on from its parent's rate."""

import math

import pytest

from support.daemon import TINY_JOB, changed

COSINE = {"type": "cosine"}
KEYS = {"training.optimizer": "muon", "training.muon": {"lr": 0.02, "schedule": COSINE}}
JOB = changed(TINY_JOB, KEYS | {"training.adamw.schedule": COSINE, "training.steps": 10})


def cosine(step, steps):
    return 0.01 * (1 + math.cos(math.pi * step / steps))


def forked(muond, parent, *settings):
    run = muond.json("fork", parent["id"], *(f"--set={own}" for own in settings), "--wait")
    return run, [row["lr_muon"] for row in muond.metrics(run)]


def test_the_rate_moves_onto_the_new_schedule_unless_the_fork_sets_it(muond):
    parent = muond.train(JOB, "--until=8")
    longer = muond.json("fork", parent["id"], "--set=training.steps=48", "--until=10", "--wait")
    expected = [
        cosine(8, 10) + min(1, (step - 8) / 4) * (cosine(step, 48) - cosine(8, 10))
        for step in range(9, 49)
    ]
    assert forked(muond, longer)[1] == pytest.approx(expected[2:])
    assert [row["lr_muon"] for row in muond.metrics(muond.resume(longer))] == pytest.approx(
        expected
    )

    for setting, share in {"lr=0.01": 0.5, "schedule.ramp.steps=1": 1}.items():
        run, rates = forked(muond, parent, "training.steps=20", f"training.muon.{setting}")
        assert rates[0] == pytest.approx(share * cosine(9, 20))
        assert any("lr_muon jumps" in warning for warning in run["warnings"])


def test_a_cool_down_starts_at_the_parents_rate_and_names_the_other_group(muond):
    wsd = {"type": "wsd", "decay_phase_steps": 1}
    job = changed(JOB, {"training.muon.schedule": wsd, "training.adamw.schedule": wsd})
    parent = muond.train(changed(job, {"training.steps": 20}), "--until=15")
    run, rates = forked(muond, parent, "training.muon.schedule.decay_phase_steps=20")
    assert rates == sorted(rates, reverse=True) and rates[0] > 0.016 and rates[-1] == 0
    assert any("only Muon's schedule" in warning for warning in run["warnings"])
