"""How `type: transformers` reads a config, and which models it packs conversations for."""

import pytest
import transformers

from muond._worker.failures import Refusal
from muond._worker.language import LanguageModel

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
}  # fmt: skip
LINEAR = {"rope_type": "linear", "factor": 2.0}


def built(model, trains=False):
    job = {
        "model": model,
        "data": {"sequence_length": 64},
        "training": {"activation_checkpointing": False},
        "resources": {"weights": "replicated"},
    }
    return LanguageModel(job, trains)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (
            {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
            {"rope_type": "dynamic", "factor": 4},
        ),
        ({"rope_parameters": {"factor": 4.0}}, {"factor": 4}),
        ({"rope_theta": 5.0}, {"rope_theta": 5}),
    ],
)
def test_an_override_leaves_its_neighbours(tmp_path, given, wanted):
    rope = LINEAR | {"rope_theta": 1e6}
    transformers.LlamaConfig(**SIZES, rope_parameters=dict(rope)).save_pretrained(tmp_path)
    found = built({"from": str(tmp_path), "config": given}).runner.root.config.rope_parameters
    assert {key: found[key] for key in rope} == rope | wanted


@pytest.mark.parametrize(
    ("family", "keys", "packs"),
    [
        ("mistral", {"sliding_window": 20}, True),
        (
            "llama4_text",
            {"attention_chunk_size": 24, "moe_layers": [], "intermediate_size_mlp": 8},
            False,
        ),
    ],
)
def test_packing_is_checked_past_a_window_or_a_chunk(family, keys, packs):
    model = built({"config": {"model_type": family} | SIZES | keys}, trains=True)
    try:
        model.check_packing()
    except Refusal:
        assert not packs
    else:
        assert packs
