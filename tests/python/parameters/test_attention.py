"""The size of a head, against each model's own."""

import pytest
import torch
import transformers
from torch import nn

from muond.parameters import trees
from muond.parameters.modules import describe

SMALL = {"vocab_size": 64, "hidden_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
LATENT = {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12, "q_lora_rank": None}


def sizes_of(model):
    told = describe(model).values()
    return {".".join(own.name.split(".")[-3:-1]): own.head_size for own in told if own.head_size}


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("llama", {"num_key_value_heads": 2, "head_dim": 16},
         {f"self_attn.{part}_proj": 16 for part in "qkv"}),
        ("deepseek_v2", LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
         {"self_attn.q_proj": 24, "self_attn.kv_b_proj": 28}),
        ("gpt2", {"add_cross_attention": True},
         dict.fromkeys(["attn.c_attn", "crossattention.c_attn", "crossattention.q_attn"], 24)),
        ("bloom", {}, {"self_attention.query_key_value": 24}),
    ],
)  # fmt: skip
def test_a_model_of_transformers(family, keys, expected):
    config = transformers.AutoConfig.for_model(family, **SMALL | keys)
    with torch.device("meta"):
        assert sizes_of(transformers.AutoModelForCausalLM.from_config(config)) == expected


@pytest.mark.parametrize(
    ("rows", "declared", "expected"),
    [
        ({"q": 64, "k": 64, "v": 128}, {}, {"q": 16, "k": 16, "v": 32}),
        ({"q": 64, "k": 32, "v": 64}, {"head_dim": 16}, {"q": 16, "k": 16, "v": 32}),
        ({"qkv": 288}, {}, {"qkv": 24}),
        # Each head has 16, 16 and 32 rows, which nothing tells.
        ({"qkv": 256}, {}, {}),
    ],
)
def test_a_module_of_ones_own(rows, declared, expected):
    attention = nn.ModuleDict({name: nn.Linear(96, count) for name, count in rows.items()})
    attention.update({"proj": nn.Linear(96, 96), "mix": nn.Linear(4, 4)})
    vars(attention).update(declared, num_heads=4)
    assert sizes_of(attention) == expected


def test_a_narrow_key_of_keras_is_no_output_head():
    shapes = {"gqa.query.kernel": (64, 4, 8), "gqa.key.kernel": (64, 2, 8), "up.kernel": (64, 64)}
    _, key, _ = trees.describe([*shapes.items()])
    assert (key.role, key.head_size) == ("hidden", 8)
