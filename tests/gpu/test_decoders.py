"""The built-in decoders on the device, with either kind of kernels, against `transformers`."""

import contextlib

import pytest
import torch

from support import chats, checkpoints
from support.daemon import changed
from support.device import JOB, RESOURCES, device_daemon, needs_cuda, needs_the_simulator
from support.families import (
    FAMILIES,
    INPUTS,
    TARGETS,
    job_for,
    random_model,
    stored_gradients,
    summed_loss,
)

pytestmark = pytest.mark.gpu
FORMS = [("fused", "fp32"), ("fused", "bf16"), ("plain", "bf16")]
# Rounding would change some token's choice of experts, unless it takes them all.
ALL_EXPERTS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3},
    "deepseek_v3": {"n_routed_experts": 3, "n_group": 1, "topk_group": 1},
}


def keys_of(kernels, precision):
    return RESOURCES | {"training.kernels": kernels, "training.precision": precision}


def assert_gradients(run, expected, precision):
    """With no momentum, the first step's state is its gradient."""
    assert run["restarts"] == 0
    ours = checkpoints.state(run["checkpoints"][0], "momentum")
    if precision == "fp32":
        return torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-6)
    assert ours.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    for name, gradient in expected.items():
        # The gradient of a key's bias is zero but for rounding.
        assert (ours[name] - gradient).norm() <= 0.1 * gradient.norm() + 1e-3 * largest, name


@pytest.mark.parametrize(("kernels", "precision"), FORMS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_gradients(muond, tmp_path, family, kernels, precision):
    model = random_model(family, **(ALL_EXPERTS.get(family, {}) if precision == "bf16" else {}))
    run = muond.train(job_for(model, tmp_path, keys_of(kernels, precision)))
    loss = summed_loss(model, INPUTS, TARGETS) / TARGETS.numel()
    near = 1e-5 if precision == "fp32" else 5e-3
    assert muond.metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=near)
    if family == "qwen3_moe":
        loss = loss + 0.5 * model(INPUTS, output_router_logits=True).aux_loss
    loss.backward()
    assert_gradients(run, stored_gradients(model, tmp_path), precision)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("gpt2", {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.08}),
        ("llama", {"head_dim": 64}),
        ("mistral", {"head_dim": 128}),
        ("qwen3", {"head_dim": 64}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gradients_with_heads_that_hoppers_attention_takes(muond, tmp_path, family, sizes):
    model = random_model(family, **sizes)
    run = muond.train(job_for(model, tmp_path, keys_of("fused", "bf16")))
    (summed_loss(model, INPUTS, TARGETS) / TARGETS.numel()).backward()
    assert_gradients(run, stored_gradients(model, tmp_path), "bf16")


@pytest.mark.parametrize(("kernels", "precision"), FORMS)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packed_conversations_have_the_gradients_of_each_alone(
    muond, tmp_path, family, kernels, precision
):
    tokenizer = chats.save_tokenizer(tmp_path / "tokenizer")
    samples = [chats.expected(tokenizer, chat) for chat in chats.made_up_chats(14)]
    path = chats.save_chats(tmp_path / "a.chats", samples)
    keys = keys_of(kernels, precision) | {"training.steps": 1}
    model, job = chats.chat_job(tmp_path, path, keys, family)
    run = muond.train(chats.one_epoch_a_step(muond, job))
    chats.mean_loss(model, samples).backward()
    assert_gradients(run, stored_gradients(model, tmp_path), precision)


@pytest.mark.parametrize(
    "keys",
    [
        {"training.micro_batch_size": 2, "training.lanes": 1},
        {"model.lora": {"rank": 8, "targets": ["up_proj", "down_proj", "q_proj"]}},
        {"model.lora": {"rank": 3}},
        {
            "training.routes": [
                {"match": p, "to": "frozen"} for p in ("*.k_proj.*", "*.1.up_proj.*")
            ]
        },
    ],
    ids=["one lane", "LoRA", "LoRA of an odd rank", "frozen in part"],
)
def test_stacked_experts_train_as_plain_ones_do(muond, tmp_path, keys):
    job = job_for(random_model("qwen3_moe", **ALL_EXPERTS["qwen3_moe"]), tmp_path, keys)
    fused, plain = (muond.train(changed(job, keys_of(k, "bf16"))) for k in ("fused", "plain"))
    assert_gradients(fused, checkpoints.state(plain["checkpoints"][0], "momentum"), "bf16")
    # An adapter's first matrix has a gradient only once its second has moved.
    ours, theirs = (muond.metrics(run)[1] for run in (fused, plain))
    assert [ours["loss"], ours["grad_norm"]] == pytest.approx(
        [theirs["loss"], theirs["grad_norm"]], rel=0.05
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_qk_clip_scales_the_rows_that_it_does_on_the_cpu(muond, tmp_path, family):
    still = {"training.muon.lr": 0, "training.adamw.lr": 0, "training.muon.qk_clip": 2}
    job = job_for(random_model(family), tmp_path, still)
    runs = muond.train(changed(job, RESOURCES)), muond.train(job)
    ours, expected = (checkpoints.state(run["checkpoints"][0]) for run in runs)
    torch.testing.assert_close(ours, expected)
    first, second = (row["max_attention_logit"] for row in muond.metrics(runs[0]))
    assert second < 0.8 * first


@needs_cuda
def test_a_resume_may_change_the_kernels_and_says_so(muond):
    paused = muond.train(JOB, "--until=3")
    assert paused["environment"]["kernels"] == "fused"
    run = muond.resume(paused, {"training.kernels": "plain"}, "--until=5")
    assert any("training.kernels changed from fused to plain" in w for w in run["warnings"])
    assert "plain kernels" in muond.ctl("inspect", run["id"]).stdout


@needs_the_simulator
def test_kernels_that_differ_from_pytorchs_fail_the_run_before_its_first_step(muond, tmp_path):
    with contextlib.closing(device_daemon(tmp_path)) as broken:
        broken.env["SIMULATED_GPU_DEFECT"] = "row_kernels"
        run = broken.train(JOB, status=1)
        assert (run["step"], run["restarts"]) == (0, 0)
        assert "rotary positions" in run["error"] and "training.kernels=plain" in run["error"]
        assert "training.kernels: plain" in broken.ctl("doctor", status=1).stdout
        found = broken.trajectory(broken.resume(run, {"training.kernels": "plain"}))
    assert found == muond.trajectory(muond.train(changed(JOB, {"training.kernels": "plain"})))


@needs_the_simulator
def test_an_idle_expert_gets_no_gradient_on_a_card_that_leaves_its_sum_unwritten(tmp_path):
    with contextlib.closing(device_daemon(tmp_path)) as daemon:
        daemon.env["SIMULATED_GPU_DEFECT"] = "empty_groups"
        run = daemon.train(job_for(random_model("qwen3_moe"), tmp_path, keys_of("fused", "bf16")))
        assert daemon.metrics(run)[-1]["skipped_steps"] == 0
    gradients = checkpoints.state(run["checkpoints"][0], "momentum")
    assert any(".experts." in name and not g.any() for name, g in gradients.items())
