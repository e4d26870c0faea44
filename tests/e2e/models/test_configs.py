"""How a Hugging Face config.json is read, against the config classes of `transformers`."""

import json

import pytest
import torch
import transformers

from support import checkpoints
from support.families import FAMILIES, INPUTS, MIXTURES, TARGETS, job_for, random_model


def plan_with(muond, job, change):
    path = job["model"]["from"] + "/config.json"
    with open(path) as file:
        config = change(json.load(file))
    with open(path, "w") as file:
        json.dump(config, file)
    return muond.json("plan", muond.write(job))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_key_takes_its_familys_own_default(muond, tmp_path, family):
    given = {"hidden_size": 96 if family == "gpt2" else 64, "num_hidden_layers": 1}
    given |= {} if family == "gpt2" else {"intermediate_size": 8}
    given |= {"moe_intermediate_size": 8} if family in MIXTURES else {}
    if family == "deepseek_v3":
        given |= {"num_hidden_layers": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(family, **given)
    job = job_for(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    whole = plan_with(muond, job, lambda saved: saved)
    bare = plan_with(muond, job, lambda _: given | {"model_type": family})
    assert bare["job"]["model"] == whole["job"]["model"]


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_sizes_are_those_of_transformers(muond, tmp_path, family):
    job = job_for(random_model(family), tmp_path)
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": family}))
    config = transformers.AutoConfig.for_model(family)
    refusal = muond.refusal(job)
    assert f"not [{config.vocab_size}, {config.hidden_size}]" in refusal


def test_an_unknown_key_is_refused_and_a_null_is_no_missing_key(muond, tmp_path):
    job = job_for(random_model("qwen2", num_key_value_heads=4), tmp_path)
    extra = {"unset_novelty": None, "num_key_value_heads": None}
    plan = plan_with(muond, job, lambda saved: saved | extra)
    assert plan["job"]["model"]["num_key_value_heads"] == 4
    plan_with(muond, job | {"rules_of": "0.2"}, lambda saved: saved | {"logit_cap": 30.0})
    assert "logit_cap. `model.type: transformers` trains" in muond.refusal(job)


def test_deepseeks_config_may_ask_for_the_routers_logits(muond, tmp_path):
    """Later releases of transformers save this key, and form no loss from it."""
    job = job_for(random_model("deepseek_v3"), tmp_path)
    plain = plan_with(muond, job, lambda saved: saved)
    asked = plan_with(muond, job, lambda saved: saved | {"output_router_logits": True})
    assert asked["job"]["model"] == plain["job"]["model"]


@pytest.mark.parametrize(
    "kind", ["qwen3_moe", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_a_folders_config_or_the_job_turns_the_balancing_loss_on(muond, tmp_path, kind):
    weight = "model." + "config." * (kind == "transformers") + "router_aux_loss_coef"
    for in_config, keys in [(False, {}), (True, {}), (False, {weight: 0.5})]:
        model = random_model("qwen3_moe", output_router_logits=in_config)
        run = muond.train(job_for(model, tmp_path, keys | {"model.type": kind}), "--until=1")
        balances = in_config or bool(keys)
        targets = {"labels": INPUTS, "shift_labels": TARGETS.contiguous()}
        model(INPUTS, **targets, output_router_logits=balances).loss.backward()
        name = "model.layers.0.mlp.gate.weight"
        found = checkpoints.state(run["checkpoints"][0], "momentum")[name]
        torch.testing.assert_close(found, model.get_parameter(name).grad, rtol=1e-4, atol=2e-6)
