"""Whole jobs on one rank of the device, against the CPU and against themselves."""

import json
import os
import runpy
import signal

import pytest
import torch
import yaml
from safetensors.torch import load_file

import muond as package
from support import checkpoints
from support.daemon import ROOT, changed
from support.device import (
    DEVICE,
    IS_SIMULATED,
    JOB,
    LONG_RUN,
    RESOURCES,
    example,
    needs_cuda,
)
from support.layouts import assert_same_bits, made_up

pytestmark = pytest.mark.gpu

ON_THE_CPU = {
    "resources.device": "cpu",
    "training.precision": "fp32",
    "training.muon.ns_precision": "fp32",
}
# What `auto` gives on a GPU. On the CPU it keeps a run from being compared with itself.
AS_ON_A_GPU = {"training.muon.ns_precision": "auto" if DEVICE == "cuda" else "fp16"}


def losses(muond, job, steps):
    return [row["loss"] for row in muond.metrics(muond.train(job, f"--until={steps}"))]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("shakespeare", 30), ("experts", 20)])
def test_an_example_jobs_loss_tracks_the_cpus(muond, name, steps):
    expected = losses(muond, example(name, ON_THE_CPU), steps)
    assert expected[-1] < 0.8 * expected[0]
    for precision, at_first in (("fp32", 1e-5), ("bf16", 2e-3)):
        ours = losses(muond, example(name, AS_ON_A_GPU | {"training.precision": precision}), steps)
        assert ours[0] == pytest.approx(expected[0], rel=at_first), precision
        assert ours == pytest.approx(expected, rel=0.02), precision


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "bf16"])
def test_a_pause_and_a_killed_rank_move_no_bit(muond, precision):
    keys = {"training.precision": precision, "training.steps": LONG_RUN, "checkpoint.every": 25}
    job = changed(JOB, keys | {"training.batch_size": 4, "model.attention_dropout": 0.1})
    paused = muond.train(job, "--until=10")
    muond.ctl("resume", paused["id"])
    os.kill(muond.training(paused["id"], past_step=30)["workers"][0]["pid"], signal.SIGKILL)
    run = muond.json("wait", paused["id"])
    assert run["restarts"] == 1
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))


def test_a_checkpoint_moves_between_the_cpu_and_the_device(muond):
    job = changed(JOB, ON_THE_CPU)
    run = muond.train(job, "--until=6")
    # A load fails unless the state on the device has the checkpoint's fingerprint.
    run = muond.resume(run, {"resources.device": DEVICE}, "--until=12")
    assert run["environment"]["device"] == DEVICE
    run = muond.resume(run, {"resources.device": "cpu"})
    assert any("processor changed" in warning for warning in run["warnings"]) == (DEVICE != "cpu")
    assert run["val_loss"] == pytest.approx(muond.train(job)["val_loss"], rel=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"resources.weights": "sharded"},
        {"training.activation_checkpointing": True},
        {"training.stats_every": 1},
    ],
    ids=["sharded weights", "recomputation", "statistics"],
)
def test_a_key_that_only_saves_memory_or_measures_moves_no_bit(muond, keys):
    assert muond.trajectory(muond.train(changed(JOB, keys))) == muond.trajectory(muond.train(JOB))


@needs_cuda
def test_offload_moves_no_bit_of_the_weights_their_average_or_the_statistics(muond):
    keys = {"training.ema.decay": 0.9, "training.stats_every": 3, "training.eval_every": 5}
    job = changed(JOB, keys | {"training.optimizer": "adamw", "training.muon": None})
    paused = muond.train(changed(job, {"training.optimizer_cpu_offload": True}), "--until=7")

    def outcome(run):
        statistics = muond.ctl("metrics", run["id"], "--parameters").stdout
        averaged = [row["val_loss_ema"] for row in muond.metrics(run)]
        return run["restarts"], muond.trajectory(run), statistics, averaged

    assert outcome(muond.resume(paused)) == outcome(muond.train(job))


def test_a_step_that_is_not_finite_changes_no_state(muond, tmp_path):
    weights, steps = made_up({"matrix": (12, 40), "bias": (7,)}, 3)
    steps[1]["bias"][3] = torch.inf
    muon = {"preset": "dion", "normuon_beta2": 0.9, "magma": True}
    keys = {"optimizer": "muon", "muon": muon, "ema": {"decay": 0.5}, "stats_every": 1}
    job = checkpoints.record(tmp_path / "replay", weights, steps, **keys)
    run = muond.train(changed(job, RESOURCES))
    assert [row["skipped_steps"] for row in muond.metrics(run)] == [0, 1, 1]

    def saved(checkpoint):
        kinds = ("master", "momentum", "variance", "neuron_variance", "ema")
        state = {kind: checkpoints.state(checkpoint, kind) for kind in kinds}
        return state | {"shared": checkpoints.manifest(checkpoint)["parameters"]}

    before, skipped, after = map(saved, run["checkpoints"])
    assert_same_bits(skipped, before)
    assert not after["master"]["matrix"].equal(before["master"]["matrix"])


def test_statistics_and_phase_times(muond):
    def measured(keys):
        run = muond.train(changed(JOB, ON_THE_CPU | keys | {"training.steps": 5}))
        lines = muond.ctl("metrics", run["id"], "--parameters").stdout.splitlines()
        return muond.metrics(run)[-1], list(map(json.loads, lines))

    (row, ours), (cpu_row, expected) = measured({"resources.device": DEVICE}), measured({})
    assert len(ours) == 20 * len([1, 2, 4, 5])
    for own, theirs in zip(ours, expected, strict=True):
        exact = [key for key, value in theirs.items() if not isinstance(value, float)]
        assert all(own.pop(key) == theirs.pop(key) for key in exact)
        if "min_singular_value" in theirs:
            # Both come from an FP32 Gram matrix, so it is their squares that are good to 32 ulp.
            least = [stats.pop("min_singular_value") ** 2 for stats in (own, theirs)]
            assert least[0] == pytest.approx(least[1], rel=2e-2, abs=32 * 2**-23)
        assert own == pytest.approx(theirs, rel=1e-2, abs=1e-3)
    assert row["max_attention_logit"] == pytest.approx(cpu_row["max_attention_logit"], rel=1e-3)
    assert 0 < row["newton_schulz_ms"] < row["optimizer_ms"]
    assert 0 < row["forward_backward_ms"] < row["step_ms"] - row["optimizer_ms"]
    assert 0 < row["communication_ms"] < row["step_ms"]


@pytest.mark.skipif(IS_SIMULATED, reason="the simulator has no Inductor")
def test_an_exported_module(muond):
    source = runpy.run_path(ROOT / "examples/exported/classifier.py")
    model, data = source["Classifier"]().to(DEVICE), source["bars"](240)
    batch = {name: tensor[:8].to(DEVICE) for name, tensor in data.items()}
    package.export(model, batch, muond.folder / "classifier", heads=["head"])
    source["save_file"](data, muond.folder / "bars.safetensors")
    text = (ROOT / "examples/exported/classifier.yaml").read_text().replace("made/", "")
    job = changed(yaml.safe_load(text), {"training.steps": 12, "resources": {"device": DEVICE}})
    job["data"]["validation_split"] = "end"

    run = muond.resume(muond.train(job, "--until=5"))
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))
    muond.ctl("export", run["id"], "trained")
    model.cpu().load_state_dict(load_file(muond.folder / "trained/model.safetensors"))
    loss = model.eval()(**{name: tensor[-24:] for name, tensor in data.items()})
    assert run["val_loss"] == pytest.approx(loss.item(), rel=1e-3)
    assert checkpoints.manifest(run["checkpoints"][-1])["environment"]["device"] == DEVICE
