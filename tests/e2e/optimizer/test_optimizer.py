"""What the optimizer does through a real job. tests/core has its arithmetic."""

import math

import pytest
import torch

from support import checkpoints
from support.daemon import TINY_JOB, changed

D = torch.diag(torch.tensor([3.0, 4.0]))
NS_OF_D = torch.diag(torch.tensor([0.7229, 1.1192]))
PLAIN = {"momentum": 0, "weight_decay": 0, "ns_precision": "fp32"}


def test_72_and_48_rows_over_16_ranks_follow_torch_optim_muon(muond, tmp_path):
    numbers = torch.Generator().manual_seed(0)
    start, *steps = (
        {"a": torch.randn(72, 24, generator=numbers), "b": torch.randn(48, 160, generator=numbers)}
        for _ in range(4)
    )
    muon = {"lr": 0.02, "ns_precision": "reference"}
    job = checkpoints.record(tmp_path / "replay", start, steps, optimizer="muon", muon=muon)
    run = muond.train(changed(job, {"resources.ranks": 16, "resources.layout": "rows"}))
    about = checkpoints.manifest(run["checkpoints"][-1])
    assert [p["route"] for p in about["parameters"]] == ["muon", "muon"]
    assert len(about["shards"]) == 16

    theirs = {name: torch.nn.Parameter(weight.clone()) for name, weight in start.items()}
    optimizer = torch.optim.Muon(theirs.values(), lr=0.02)
    for gradients, saved in zip(steps, run["checkpoints"], strict=True):
        for name, parameter in theirs.items():
            parameter.grad = gradients[name]
        optimizer.step()
        for name, ours in checkpoints.state(saved).items():
            # Both iterate in BF16, whose rounding moves an update by 1% to 3%.
            assert (ours - theirs[name]).norm() <= 0.03 * (theirs[name] - start[name]).norm()


def test_each_group_applies_and_logs_its_own_rate(muond, tmp_path):
    gradients = {"w": D, "bias": torch.ones(2)}
    schedule = {"warmup_steps": 4}
    job = checkpoints.record(
        tmp_path / "replay", {name: 0 * g for name, g in gradients.items()}, [gradients] * 5,
        optimizer="muon", muon=PLAIN | {"lr": 0.02, "schedule": schedule},
        adamw={"lr": 3e-4, "weight_decay": 0, "schedule": schedule},
    )  # fmt: skip
    run = muond.train(job)
    rows = muond.metrics(run)
    assert [row["lr_muon"] for row in rows] == pytest.approx([0.005, 0.01, 0.015, 0.02, 0.02])
    assert rows[1]["lr_adamw"] == pytest.approx(1.5e-4)
    first, second = (checkpoints.state(saved) for saved in run["checkpoints"][:2])
    torch.testing.assert_close(first["w"] - second["w"], 0.01 * NS_OF_D, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        first["bias"] - second["bias"], torch.full((2,), 1.5e-4), atol=0, rtol=1e-5
    )


def deepmd_rate(block, t, total):
    start, warmup = (
        block["start_lr"],
        block.get("warmup_steps", int(block.get("warmup_ratio", 0) * total)),
    )
    stop = block.get("stop_lr", block.get("stop_lr_ratio", 0) * start)
    if t < warmup:
        factor = block.get("warmup_start_factor", 0)
        return start * (factor + (1 - factor) * t / warmup)
    u, span = t - warmup, total - warmup
    if block.get("type") == "cosine":
        return stop + (start - stop) * (1 + math.cos(math.pi * u / span)) / 2
    if block.get("type") == "wsd":
        n = max(1, min(int(block.get("decay_phase_ratio", 0.1) * total), span))
        x = min(1, max(0, (u - (span - n)) / n))
        return (
            start + (stop - start) * x
            if "decay_type" in block
            else 1 / (x / stop + (1 - x) / start)
        )
    k = block.get("decay_steps", span // 100 + 1)
    factor = block.get("decay_rate", (stop / start) ** (k / span))
    return max(stop, start * factor ** (u / k if block.get("smooth") else u // k))


@pytest.mark.parametrize(
    "block",
    [
        {
            "stop_lr": 1e-6,
            "_comment": "the default type, with too long a period",
            "scale_by_worker": "linear",
        },
        {"type": "exp", "stop_lr": 4e-4, "decay_steps": 4, "decay_rate": 0.7, "warmup_ratio": 0.12},
        {"type": "exp", "stop_lr_ratio": 0.01, "decay_steps": 7, "smooth": True},
        {"type": "cosine", "stop_lr": 1e-5, "warmup_steps": 5, "warmup_start_factor": 0.2},
        {"type": "wsd", "stop_lr": 1e-5, "decay_phase_ratio": 0.3, "warmup_steps": 3},
        {"type": "wsd", "stop_lr": 1e-5, "decay_type": "linear"},
    ],
    ids=lambda block: "-".join(block),
)
def test_a_pasted_learning_rate_block_counts_from_zero(muond, tmp_path, block):
    block = block | {"start_lr": 1e-3}
    job = checkpoints.record(tmp_path / "replay", {"w": D}, [{"w": D}] * 30)
    job |= {
        "optimizer": {"type": "HybridMuon", "lr_adjust": 10},
        "learning_rate": block,
        "checkpoint": {},
    }
    rows = muond.metrics(muond.train(job))
    expected = [deepmd_rate(block, t, 30) for t in range(30)]
    assert [row["lr_muon"] for row in rows] == pytest.approx(expected, rel=1e-12)
    assert [row["lr_adamw"] * 10 for row in rows] == pytest.approx(expected, rel=1e-12)


def test_a_bad_gradient_skips_its_step_and_ten_fail_the_run(muond, tmp_path):
    good, bad = {"w": D, "bias": torch.ones(2)}, {"w": D, "bias": torch.tensor([1, math.inf])}
    job = checkpoints.record(
        tmp_path / "replay", good, [good, good, bad, good] + [bad] * 11, optimizer="muon"
    )
    run = muond.train(changed(job, {"resources.ranks": 2, "resources.layout": "rows"}), status=1)
    second, third, fourth = run["checkpoints"][1:4]
    for kind in ("master", "momentum", "variance"):
        torch.testing.assert_close(
            checkpoints.state(second, kind), checkpoints.state(third, kind), atol=0, rtol=0
        )
        assert all(values.isfinite().all() for values in checkpoints.state(fourth, kind).values())
    assert [
        checkpoints.manifest(saved)["parameters"][0]["updates"] for saved in (third, fourth)
    ] == [2, 3]
    assert [row["skipped_steps"] for row in muond.metrics(run)] == [0, 0, 1, 1, *range(2, 12)]
    assert (run["state"], run["restarts"]) == ("failed", 0)
    assert "bias was not finite at step 14" in run["error"]


def test_a_collapsed_update_is_named(muond, tmp_path):
    gradients = {"fine": D, "faint": 1e-10 * D}
    run = muond.train(
        checkpoints.record(tmp_path / "replay", gradients, [gradients] * 2, optimizer="muon")
    )
    assert [w.split(" at step")[0] for w in run["warnings"]] == ["the update of faint collapsed"]


def test_a_master_finer_than_bf16_survives_a_resume(muond, tmp_path):
    weights = {"w": torch.full((2, 2), 1 + 2**-12)}
    job = checkpoints.record(
        tmp_path / "replay",
        weights,
        [{"w": D}] * 2,
        optimizer="muon",
        muon={"lr": 0},
        precision="bf16",
    )
    run = muond.resume(muond.train(changed(job, {"resources.ranks": 2}), "--until=1"))
    assert torch.equal(checkpoints.state(run["checkpoints"][-1])["w"], weights["w"])


def test_micro_batches_make_one_step(muond):
    job = changed(
        TINY_JOB,
        {"training.steps": 2, "training.muon.schedule": None, "training.muon.ns_precision": "fp32"},
    )
    whole, parts = (
        muond.train(changed(job, {"training.micro_batch_size": size, "training.lanes": 1}))
        for size in (8, 2)
    )
    for ours, theirs in zip(muond.metrics(whole), muond.metrics(parts), strict=True):
        for key in ("step", "loss", "grad_norm", "lr_muon", "lr_adamw"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-5)
    weights = [checkpoints.state(run["checkpoints"][-1]) for run in (whole, parts)]
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


def test_the_plan_gives_each_route_its_reason_view_and_scale(muond):
    routes = [
        {"match": "*.0.mlp.up_proj.weight", "to": "muon", "split": [64, 16]},
        {"match": "*.norm.*", "to": "frozen"},
    ]
    job = changed(TINY_JOB, {"training.routes": routes, "resources.ranks": 3})
    plan = muond.json("plan", muond.write(job))
    found = {p["name"].removeprefix("model."): p for p in plan["parameters"]}
    assert {name for name, p in found.items() if p["route"] == "muon"} == {
        n for n in found if "_proj." in n
    }
    assert (found["embed_tokens.weight"]["reason"], found["embed_tokens.weight"]["aliases"]) == (
        "embedding",
        ["lm_head.weight"],
    )
    assert found["norm.weight"]["route"] == "frozen"
    fused = found["layers.0.mlp.up_proj.weight"]
    assert "training.routes[0]" in fused["reason"]
    assert [(m["rows"], m["cols"], m["scale"]) for m in fused["matrices"]] == [
        (64, 32, math.sqrt(2)),
        (16, 32, 1),
    ]

    run_id = muond.submit(changed(job, {"training.steps": 10**6}))
    live = muond.when(run_id, lambda run: sum(w["state_bytes"] > 0 for w in run["workers"]) == 3)
    muond.ctl("cancel", run_id)
    assert [w["state_bytes"] for w in live["workers"]] == [r["state_bytes"] for r in plan["ranks"]]


def test_the_plan_gives_newton_schulzs_share_and_what_makes_it_less(muond):
    width, inner, length = 64, 256, 8
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 1}
    keys = {"model": {"type": "llama", "num_attention_heads": 4} | sizes}
    keys |= {"data.sequence_length": length, "training.batch_size": 1, "resources.ranks": 1}
    job = muond.write(changed(TINY_JOB, keys | {"training.micro_batch_size": 1}))
    plan = muond.json("plan", job)
    passes = 6 * length * (4 * width**2 + 3 * width * inner + (256 + length) * width)
    # A square takes five standard steps, and a 4 to 1 matrix the Gram iteration with one restart.
    iterations = (4 * 20 + 3 * 38) * width**3
    assert plan["newton_schulz_share"] == pytest.approx(iterations / (iterations + passes))
    assert "training.muon.fraction: 0.25" in muond.ctl("plan", job).stdout
    assert "is less with" not in muond.ctl("plan", job, "--set=training.muon.fraction=0.1").stdout
