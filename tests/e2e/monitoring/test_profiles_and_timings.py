"""The keys and figures that are about speed. None of these tests depends on a time."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from support.daemon import TINY_JOB, changed
from support.families import BATCH, INPUTS, LENGTH, job_for, random_model


def test_profiled_steps_leave_a_trace_on_each_rank_and_move_no_bit(muond):
    job = changed(TINY_JOB, {"training.steps": 5, "resources.ranks": 2})
    paused = muond.train(changed(job, {"training.profile_steps": 2}), "--until=3")
    run = muond.resume(paused, {"training.profile_steps": [4, 9]})
    assert "has 9, which is after the last step" in "".join(run["warnings"])
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))

    traces = sorted(Path(run["run_dir"], "profiles").iterdir())
    assert [t.name for t in traces] == [f"step-{s}-rank-{r}.json" for s in (2, 4) for r in (0, 1)]
    for trace in traces:
        spans = [e["name"] for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]
        assert {"forward_backward", "optimizer", "newton_schulz", "communication"} <= set(spans)
        # Two micro-batches, each through the embedding, two layers and the head.
        assert spans.count("forward") == spans.count("backward") == 8


def test_a_profile_that_cannot_be_written_costs_only_a_warning(muond):
    paused = muond.train(changed(TINY_JOB, {"training.profile_steps": 2}), "--until=1")
    Path(paused["run_dir"], "profiles").write_text("in the way")
    run = muond.resume(paused)
    assert (run["state"], run["restarts"]) == ("succeeded", 0)
    assert "step 2 has no profile" in run["warnings"][0]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_mfu_counts_the_matmuls_that_pytorch_counts(muond, tmp_path, family):
    model = random_model(family)
    keys = {"resources.peak_tflops": 0.5, "resources.ranks": 2, "training.micro_batch_size": 2}
    row = muond.metrics(muond.train(job_for(model, tmp_path, keys)))[-1]
    with FlopCounterMode(display=False) as counter:
        model(INPUTS).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    attention = 12 * 2 * BATCH * LENGTH**2 * 24
    assert counts.pop(torch.ops.aten.bmm) == pytest.approx(attention, rel=0.01)
    flops = row["mfu"] * 2 * 0.5e12 * row["step_ms"] / 1000
    assert flops == pytest.approx(sum(counts.values()) + attention / 2, rel=1e-9)


def test_giving_up_determinism_is_recorded_and_changes_nothing_on_the_cpu(muond):
    loose = muond.train(changed(TINY_JOB, {"training.deterministic": False}))
    assert loose["job"]["training"]["deterministic"] is False
    assert "changes nothing on the CPU" in loose["warnings"][0]
    assert loose["fingerprint"] == muond.train(TINY_JOB)["fingerprint"]


@pytest.mark.parametrize(
    ("stored", "precision", "has_masters"),
    [
        (torch.float32, "fp32", False),
        (torch.bfloat16, "bf16", False),
        (torch.float32, "bf16", True),
    ],
)
def test_frozen_weights_have_masters_only_where_they_would_be_rounded(
    muond, tmp_path, stored, precision, has_masters
):
    model = random_model("llama").to(stored)
    keys = {"model.lora": {"rank": 2, "targets": "q_proj"}, "training.precision": precision}
    job = job_for(model, tmp_path, keys | {"resources.ranks": 2})
    run = muond.resume(muond.train(job, "--until=1"), {"resources.weights": "sharded"})
    adapters = 2 * 2 * (24 + 24)
    expected = 4 * (2 * adapters + has_masters * sum(p.numel() for p in model.parameters()))
    assert sum(worker["state_bytes"] for worker in run["last_workers"]) == expected
    plan = muond.json("plan", muond.write(job))
    assert sum(rank["state_bytes"] for rank in plan["ranks"]) == expected

    muond.ctl("export", run["id"], tmp_path / "export")
    for name, exported in load_file(tmp_path / "export/model.safetensors").items():
        assert exported.equal(model.state_dict()[name].float()) != name.endswith("q_proj.weight")
