"""How a Hugging Face config.json is read, against the config classes of `transformers`."""

import json

import pytest
import transformers

from support.families import FAMILIES, job_for, random_model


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
    given |= {"moe_intermediate_size": 8} if family == "qwen3_moe" else {}
    config = transformers.AutoConfig.for_model(family, **given)
    job = job_for(transformers.AutoModelForCausalLM.from_config(config), tmp_path)
    whole = plan_with(muond, job, lambda saved: saved)
    unknown = [note for note in whole["notes"] if "balancing loss" not in note]
    assert unknown == [], "every key that transformers writes is known"
    bare = plan_with(muond, job, lambda _: given | {"model_type": family})
    assert bare["job"]["model"] == whole["job"]["model"]


@pytest.mark.parametrize("family", FAMILIES)
def test_missing_sizes_are_those_of_transformers(muond, tmp_path, family):
    job = job_for(random_model(family), tmp_path)
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": family}))
    config = transformers.AutoConfig.for_model(family)
    refusal = muond.refusal(job)
    assert f"not [{config.vocab_size}, {config.hidden_size}]" in refusal


def test_an_unknown_key_is_named_and_a_null_is_no_missing_key(muond, tmp_path):
    job = job_for(random_model("qwen2", num_key_value_heads=4), tmp_path)
    extra = {"final_logit_softcapping": 30.0, "unset_novelty": None, "num_key_value_heads": None}
    plan = plan_with(muond, job, lambda saved: saved | extra)
    (note,) = plan["notes"]
    assert "passes over: final_logit_softcapping." in note
    assert plan["job"]["model"]["num_key_value_heads"] == 4
    assert note in muond.train(job)["warnings"]
