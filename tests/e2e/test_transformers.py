"""`model.type: transformers`, against each model's own loss."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from support import checkpoints
from support.daemon import TINY_JOB, changed
from support.families import GATED, INPUTS, LENGTH, TARGETS, TOKENS, job_for

SIZES = GATED | {"hidden_size": 32, "intermediate_size": 48, "head_dim": 8, "pad_token_id": 0}
WINDOW = {"sliding_window": 4}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
MODELS = {
    "mistral": SIZES | WINDOW,
    "gemma3_text": SIZES | MIXED | {"final_logit_softcapping": 2.0},
    "phi3": SIZES,
    "olmo2": SIZES,
    "gpt_oss": SIZES | MIXED | EXPERTS | {"router_aux_loss_coef": 0.3},
}
# By the end of a name: the count, rows and columns of its matrices.
MATRICES = {
    "phi3": {"qkv_proj.weight": [(1, 32, 32), (2, 16, 32)], "gate_up_proj.weight": [(2, 48, 32)]},
    "gpt_oss": {
        "experts.gate_up_proj": [(8, 48, 32)],
        "experts.down_proj": [(4, 32, 48)],
        "experts.gate_up_proj_bias": [],
        "router.weight": [],
    },
}


def random_model(family):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **MODELS[family])
    )


def validation_loss(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [TOKENS[None, : LENGTH + 1], TOKENS[None, LENGTH:18]]
    losses = [model(r, labels=r, output_router_logits=False).loss * (r.numel() - 1) for r in rows]
    return sum(losses).item() / 17


def as_muon_sees(name, gradient):
    if name.endswith("experts.gate_up_proj"):
        return torch.cat([gradient[..., ::2], gradient[..., 1::2]], 2).mT
    return gradient.mT if name.endswith("experts.down_proj") else gradient


@pytest.mark.parametrize("family", MODELS)
def test_loss_gradients_routes_and_export(muond, tmp_path, family):
    model = random_model(family)
    job = job_for(model, tmp_path)
    assert "`model.type: transformers` trains" in muond.refusal(job)
    (tmp_path / "model/tokenizer.json").write_text("carried over")
    run = muond.train(changed(job, {"model.type": "transformers"}))
    assert run["warnings"] == []

    loss = model(INPUTS, labels=INPUTS, shift_labels=TARGETS.contiguous()).loss
    assert muond.metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)
    loss.backward()
    expected = {name: as_muon_sees(name, p.grad) for name, p in model.named_parameters()}
    ours = checkpoints.state(run["checkpoints"][0], "momentum")
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=2e-6)

    plan = json.loads(Path(run["run_dir"], "plan.json").read_text())["parameters"]
    assert all(
        (p["route"] == "muon") == ("proj" in p["name"] and "bias" not in p["name"]) for p in plan
    )
    for end, matrices in MATRICES.get(family, {}).items():
        own = next(p for p in plan if p["name"].endswith(end))["matrices"]
        assert [(m["count"], m["rows"], m["cols"]) for m in own] == matrices

    muond.ctl("export", run["id"], tmp_path / "export")
    assert (tmp_path / "export/tokenizer.json").read_text() == "carried over"
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)


def test_lora_trains_only_adapters_and_exports_them_merged_without_the_folder(muond, tmp_path):
    keys = {"model.type": "transformers", "model.lora": {"rank": 2, "targets": "qkv_proj"}}
    model = random_model("phi3")
    run = muond.train(job_for(model, tmp_path, keys))
    trained = checkpoints.state(run["checkpoints"][0], "momentum")
    assert sorted(trained) == [
        f"model.layers.{n}.self_attn.qkv_proj.lora_{half}.default.weight"
        for n in (0, 1)
        for half in "AB"
    ]
    shutil.rmtree(tmp_path / "model")
    muond.ctl("export", run["id"], tmp_path / "export")
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    for name, before in model.state_dict().items():
        assert merged[name].equal(before) != ("qkv_proj" in name)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt_oss"} | MODELS["gpt_oss"],
        pytest.param(
            {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2}, marks=pytest.mark.slow
        ),
    ],
    ids=["experts", "gpt2 with dropout"],
)
def test_from_a_config_sharded_weights_and_recomputation_move_no_bit(muond, config):
    model = {"type": "transformers", "config": config | {"vocab_size": 256, "hiden_size": 1}}
    job = changed(TINY_JOB, {"model": model, "training.steps": 4, "training.precision": "bf16"})
    alone = muond.train(job)
    assert "model.config.hiden_size is no key" in alone["warnings"][0]
    keys = {
        "resources.ranks": 2,
        "resources.weights": "sharded",
        "training.activation_checkpointing": True,
    }
    assert muond.trajectory(muond.train(changed(job, keys))) == muond.trajectory(alone)
