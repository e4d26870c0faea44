"""`model.type: transformers`, against each model's own loss."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

from muond.optim.routes import route
from muond.optim.settings import resolve
from muond.parameters.modules import describe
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


@pytest.mark.parametrize(
    "family",
    [name if name == "gpt_oss" else pytest.param(name, marks=pytest.mark.slow) for name in MODELS],
)
def test_loss_gradients_routes_and_export(muond, tmp_path, family):
    model = random_model(family)
    job = job_for(model, tmp_path)
    if family != "mistral":  # That one is built in too.
        assert "`model.type: transformers` trains" in muond.refusal(job)
    (tmp_path / "model/tokenizer.json").write_text("carried over")
    run = muond.train(changed(job, {"model.type": "transformers"}))
    assert run["warnings"] == []

    loss = model(INPUTS, labels=INPUTS, shift_labels=TARGETS.contiguous()).loss
    assert muond.metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=1e-6)
    loss.backward()
    expected = {
        name: as_muon_sees(name, p.grad).reshape(p.shape) for name, p in model.named_parameters()
    }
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
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert exported.generate(INPUTS[:1], min_new_tokens=3, max_new_tokens=3).shape[1] == LENGTH + 3


FEW = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 24}


@pytest.mark.parametrize(
    ("family", "keys", "layer", "pair"),
    [
        ("gpt_neox", {"intermediate_size": 8}, "query_key_value", (0, 1)),
        ("bloom", {}, "query_key_value", (0, 1)),
        ("falcon", {}, "query_key_value", (0, 1)),
        ("falcon", {"multi_query": False}, "query_key_value", (0, 1)),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, "key_value", (0, 1)),
        ("gpt2", {}, "c_attn", (0, 1)),
        ("gpt_bigcode", {}, "c_attn", (0, 1)),
        ("gpt_bigcode", {"multi_query": False}, "c_attn", (0, 1)),
        ("mpt", {}, "Wqkv", (0, 1)),
        ("codegen", {"rotary_dim": 4}, "qkv_proj", (0, 2)),
        ("qwen3_next", {"num_experts": 0, "intermediate_size": 8}, "in_proj_qkvz", (2, 3)),
        ("granitemoe", FEW, "input_linear|gate_up_proj", (0, 1)),
        ("jetmoe", FEW | {"num_key_value_heads": 2, "kv_channels": 8}, "mlp.input_linear", (0, 1)),
        ("llama4_text", FEW | {"num_key_value_heads": 2}, "experts.gate_up_proj", (0, 1)),
    ],
)
def test_a_fused_projection_is_cut_where_the_model_cuts_it(family, keys, layer, pair):
    """The model multiplies two of the parts, so zeros in either have the same effect."""
    sizes = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes | keys)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    (weight,) = (
        p for name, p in model.named_parameters() if re.search(layer, name) and p.dim() > 1
    )
    described, start = describe(model), weight.clone()
    (read,) = route([replace(described[weight], frozen=False)], resolve({}, {}, []))
    # The stored place of each element, in Muon's order.
    places = torch.arange(weight.numel()).view(weight.shape)
    if read.interleaved:
        groups = places.unflatten(axis := read.interleaved_axis, (-1, sum(read.interleaved)))
        parts = groups.split(read.interleaved, axis + 1)
        places = torch.cat([part.flatten(axis, axis + 1) for part in parts], axis)
    places = places.permute(read.axes) if read.axes else places
    blocks = places.reshape(-1, read.cols).split(read.matrix_rows)

    def logits_without(part):
        weight.copy_(start)
        for block in blocks[part :: len(read.described.blocks)] if part is not None else ():
            weight.view(-1)[block] = 0
        return model(torch.arange(6)[None], use_cache=False).logits

    first, second, whole = map(logits_without, (*pair, None))
    assert weight.equal(start) and not first.allclose(whole, atol=1e-3)
    torch.testing.assert_close(first, second)
    assert {d.role for d in described.values() if ".router." in d.name} <= {"router", "bias"}


@pytest.mark.slow
def test_lora_trains_only_adapters_and_exports_them_merged_with_a_moved_base(muond, tmp_path):
    keys = {"model.type": "transformers", "model.lora": {"rank": 2, "targets": "qkv_proj"}}
    model = random_model("phi3")
    run = muond.train(job_for(model, tmp_path, keys))
    trained = checkpoints.state(run["checkpoints"][0], "momentum")
    assert sorted(trained) == [
        f"model.layers.{n}.self_attn.qkv_proj.lora_{half}.default.weight"
        for n in (0, 1)
        for half in "AB"
    ]
    moved = shutil.move(tmp_path / "model", tmp_path / "moved")
    muond.ctl("export", run["id"], tmp_path / "export", f"--base={moved}")
    assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export").state_dict()
    for name, before in model.state_dict().items():
        assert merged[name].equal(before) != ("qkv_proj" in name)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt_oss"} | MODELS["gpt_oss"],
        {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2},
    ],
    ids=["experts", "gpt2 with dropout"],
)
@pytest.mark.slow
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


@pytest.mark.slow
def test_an_adapters_folder_trains_on_and_is_exported_as_peft_loads_it(muond, tmp_path):
    model = random_model("phi3")
    job = job_for(model, tmp_path, {"model.from": str(tmp_path / "adapter")})
    config = peft.LoraConfig(
        r=2, lora_alpha=5, target_modules=["o_proj"], use_rslora=True, init_lora_weights=False
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    run = muond.resume(muond.train(changed(job, {"training.steps": 2}), "--until=1"))
    before = muond.json("eval", run["id"], "--step=0")["val_loss"]
    assert before == pytest.approx(validation_loss(tmp_path / "adapter"), rel=1e-6)
    assert before != pytest.approx(validation_loss(tmp_path / "model"), rel=1e-3)
    for flags in ([], ["--adapter"]):
        muond.ctl("export", run["id"], tmp_path / "export", *flags)
        assert validation_loss(tmp_path / "export") == pytest.approx(run["val_loss"], rel=1e-6)
    refusal = muond.ctl("export", run["id"], tmp_path / "adapter", "--force", status=1).stderr
    assert "which this export would change" in refusal
