"""The built-in families against `transformers`."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import checkpoints
from support.daemon import TINY_JOB, changed
from support.families import (
    FAMILIES,
    INPUTS,
    LENGTH,
    TARGETS,
    VOCAB,
    YARN,
    as_stored,
    job_for,
    random_model,
    stored_gradients,
    summed_loss,
    validation_loss,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_loss_gradients_and_export_match_transformers(muond, tmp_path, family):
    model = random_model(family)
    job = job_for(model, tmp_path, max_shard_size="20KB" if family == "qwen3" else "1GB")
    (tmp_path / "model" / "merges.txt").write_text("carried over")
    run = muond.train(job)
    first = muond.metrics(run)[0]

    loss = summed_loss(model, INPUTS, TARGETS) / TARGETS.numel()
    assert first["loss"] == pytest.approx(loss.item(), rel=1e-6)
    if family == "qwen3_moe":
        aux_loss = model(INPUTS, output_router_logits=True).aux_loss
        assert first["aux_loss"] == pytest.approx(aux_loss.item(), rel=1e-6)
        loss = loss + 0.5 * aux_loss
    loss.backward()
    expected = stored_gradients(model, tmp_path)
    # With no momentum, the first step's state is its gradient.
    ours = checkpoints.state(run["checkpoints"][0], "momentum")
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-6)
    norm = math.sqrt(sum(g.square().sum() for g in expected.values()))
    assert first["grad_norm"] == pytest.approx(norm, rel=1e-5)

    saved = {p["name"]: p for p in checkpoints.manifest(run["checkpoints"][0])["parameters"]}
    assert {p["updates"] for p in saved.values()} == {1}
    if family == "qwen3_moe":
        assert any(".experts." in name and not gradient.any() for name, gradient in ours.items())
        assert saved["model.layers.0.mlp.gate.weight"]["route"] == "adamw"
    if family == "gpt2":
        matrices = [saved[f"transformer.h.0.{name}.weight"] for name in ("attn.c_attn", "mlp.c_fc")]
        assert [(p["matrix_rows"], p["cols"]) for p in matrices] == [([24] * 3, 24), ([96], 24)]

    muond.ctl("export", run["id"], tmp_path / "export")
    assert (tmp_path / "export" / "merges.txt").read_text() == "carried over"
    (tmp_path / "export" / "merges.txt").unlink()
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)


@pytest.mark.parametrize(
    "keys",
    [
        {
            "model": {"type": "gpt2", "n_embd": 24, "n_layer": 2, "n_head": 4},
            "training.muon.qk_clip": 0.02,
        },
        {
            "model.type": "qwen3_moe",
            "model.num_experts": 40,
            "model.num_experts_per_tok": 1,
            "model.moe_intermediate_size": 8,
            "model.attention_dropout": 0.1,
            "training.precision": "bf16",
        },
        {
            "model.type": "qwen2",
            "model.lora": {"rank": 3, "dropout": 0.1, "targets": ["1.self_attn.q_proj", "up_proj"]},
        },
    ],
    ids=["gpt2 with dropout and qk_clip", "idle experts in bf16", "lora"],
)
def test_sharded_weights_recomputation_and_ranks_move_no_bit(muond, keys):
    job = changed(TINY_JOB, keys | {"training.steps": 8, "training.eval_every": 2})
    sharded = {"resources.ranks": 3, "resources.weights": "sharded", "training.stats_every": 1}
    paused = muond.train(changed(job, sharded), "--until=4")
    resumed = muond.resume(
        paused,
        {
            "resources.ranks": 2,
            "resources.layout": "rows",
            "training.activation_checkpointing": True,
        },
    )
    assert muond.trajectory(resumed) == muond.trajectory(muond.train(job))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_fresh_model_starts_as_in_transformers(muond, family):
    keys = {
        "hidden_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": 256,
        "max_position_embeddings": 64,
    } | ({"intermediate_size": 96, "pad_token_id": 7} if family == "llama" else {})
    run = muond.train(changed(TINY_JOB, {"model": {"type": family, **keys}}), "--until=0")
    ours = checkpoints.state(run["checkpoints"][0])
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **keys)
    )
    assert ours.keys() == dict(model.named_parameters()).keys()
    for name, theirs in model.named_parameters():
        # GPT-2 divides these by the root of twice its depth, which transformers 5.9 fails to do.
        deviation = 0.02 / 2 if name.endswith("c_proj.weight") else theirs.std().item()
        assert ours[name].std().item() == pytest.approx(deviation, rel=0.08), name
        assert ours[name].mean().item() == pytest.approx(theirs.mean().item(), abs=0.003), name
        assert (ours[name] == 0).sum() == (theirs == 0).sum(), name


def test_dropout_differs_by_step_and_is_off_in_validation(muond, tmp_path):
    model = random_model("gpt2", attn_pdrop=0.2, resid_pdrop=0.2, embd_pdrop=0.2)
    run = muond.train(job_for(model, tmp_path, {"training.muon.lr": 0, "training.adamw.lr": 0}))
    first, second = (row["loss"] for row in muond.metrics(run))
    assert abs(first - second) > 1e-3
    assert run["val_loss"] == pytest.approx(validation_loss(tmp_path / "model"), rel=1e-6)


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", torch.float16), ("llama", torch.bfloat16)])
def test_lora_leaves_the_model_alone_and_export_merges_it(muond, tmp_path, family, dtype):
    model = random_model(family).to(dtype)
    run = muond.train(job_for(model, tmp_path, {"model.lora": {"rank": 2, "alpha": 6}}))
    loss = summed_loss(model.float(), INPUTS, TARGETS).item() / TARGETS.numel()
    assert muond.metrics(run)[0]["loss"] == pytest.approx(
        loss, rel=1e-5 if family == "gpt2" else 1e-3
    )

    last = run["checkpoints"][-1]
    assert all(".lora_" in name for name in checkpoints.state(last, "momentum"))
    masters = checkpoints.state(last)
    muond.ctl("export", run["id"], tmp_path / "export")
    merged = load_file(tmp_path / "export" / "model.safetensors")
    for name, weight in load_file(tmp_path / "model" / "model.safetensors").items():
        a, b = (masters.get(name.replace(".weight", f".lora_{own}.weight")) for own in "AB")
        change = 3 * as_stored(name, b @ a) if name.endswith(".weight") and a is not None else 0
        torch.testing.assert_close(merged[name], weight.float() + change, rtol=0, atol=1e-7)
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)
    assert abs(validation_loss(tmp_path / "model") - run["val_loss"]) > 0.01


SLIDING = {"use_sliding_window": True, "sliding_window": 7}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"sliding_window": 140}),
        ("qwen2", SLIDING | {"max_window_layers": 1}),
        ("qwen3_moe", SLIDING),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 2, "truncate": False}}),
        ("llama", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
    ],
)
def test_windows_and_yarn_over_a_long_sequence(muond, tmp_path, family, config):
    tokens = torch.randint(VOCAB, (1, 301), generator=torch.Generator().manual_seed(0))
    np.save(tmp_path / "long.npy", tokens.numpy())
    model = random_model(family, **config | {"max_position_embeddings": 300})
    keys = {
        "data": {"train": str(tmp_path / "long.npy"), "sequence_length": 300},
        "training": {"steps": 1, "batch_size": 1, "adamw": {"lr": 0}},
    }
    job = job_for(model, tmp_path, keys)
    # Qwen's published files have no list of the layers.
    saved = json.loads((tmp_path / "model/config.json").read_text())
    saved.pop("layer_types", None)
    (tmp_path / "model/config.json").write_text(json.dumps(saved))
    run = muond.train(job)
    muond.ctl("export", run["id"], tmp_path / "export")
    for own in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")):
        loss = summed_loss(own, tokens[:, :-1], tokens[:, 1:]).item() / 300
        assert run["loss"] == pytest.approx(loss, rel=1e-6)


def largest_logits(model):
    """By layer and head."""
    found = []

    def spy(module, query, key, value, mask, scaling=None, **_):
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        logits = query @ key.mT / math.sqrt(query.shape[-1]) + torch.full(
            (LENGTH, LENGTH), -math.inf
        ).triu(1)
        found.append(logits.amax((0, 2, 3)))
        return (logits.softmax(-1) @ value).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("spy", spy)
    model.set_attn_implementation("spy")
    model(INPUTS)
    return torch.stack(found).detach()


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen2", "qwen2"), ("gpt2", "gpt2"), ("qwen2", "transformers")]
)
def test_qk_clip_brings_each_group_of_heads_down_to_the_threshold(muond, tmp_path, family, kind):
    model = random_model(family, num_hidden_layers=1)
    before = largest_logits(model)[0]
    groups = before.view(2 if family == "qwen2" else 4, -1).amax(1, keepdim=True)
    threshold = groups.mean().item()
    keys = {
        "training.muon.lr": 0,
        "training.adamw.lr": 0,
        "model.type": kind,
        "training.muon.qk_clip": threshold,
        "training.micro_batch_size": 1,
        "resources.ranks": 3,
        "resources.layout": "rows",
    }
    run = muond.train(job_for(model, tmp_path, keys))
    assert [row["max_attention_logit"] for row in muond.metrics(run)] == pytest.approx(
        [before.max().item(), threshold], rel=1e-5
    )

    muond.ctl("export", run["id"], tmp_path / "export")
    after = largest_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export"))[
        0
    ]
    torch.testing.assert_close(
        after, (before.view(len(groups), -1) * (threshold / groups).clamp(max=1)).flatten()
    )


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor: would change the maths"),
        ({}, {"model.layer_types": ["full_attention"] * 2}, "needs model.sliding_window"),
        (
            {"rope_parameters": {"factor": 4, "rope_type": "longrope"}},
            {},
            'takes linear or llama3 or yarn, not "longrope"',
        ),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"model_type": "mamba"}, {}, 'not "mamba"'),
        ({"hidden_act": "mish"}, {}, "hidden_act"),
        ({"intermediate_size": 48}, {}, "gate_proj.weight has shape [40, 24], not [48, 24]"),
        ({}, {"model.num_hidden_layers": 1}, "has no place in the model"),
        ({}, {"model.lora.targets": "qproj"}, "qproj is the end of no"),
        ({}, {"training.muon.qk_clip": 100}, "normalises its queries and keys"),
        (
            {},
            {"resources.weights": "sharded", "training.micro_batch_size": 1, "training.lanes": 2},
            "one micro-batch per lane",
        ),
        (
            {},
            {"training.optimizer_cpu_offload": True},
            "optimizer_cpu_offload: cannot go with `training.optimizer: muon`",
        ),
        (
            {},
            {"training.optimizer_cpu_offload": True, "training.optimizer": "adamw"},
            "needs `resources.device: cuda`",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(muond, tmp_path, config, keys, message):
    job = job_for(random_model("qwen3"), tmp_path, keys)
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert message in muond.refusal(job)


@pytest.mark.slow
def test_qk_clip_takes_a_model_whose_experts_are_stored_in_another_order(muond):
    config = FAMILIES["qwen2"] | {"model_type": "gpt_oss", "vocab_size": 256, "head_dim": 6}
    model = {"type": "transformers", "config": config | {"num_local_experts": 4}}
    keys = {"model": model, "training.steps": 2, "training.muon.qk_clip": 0.5}
    first, second = muond.metrics(muond.train(changed(TINY_JOB, keys)))
    assert second["max_attention_logit"] < first["max_attention_logit"] / 2
