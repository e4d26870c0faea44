"""Small jobs of both mixtures, for the tests of experts across ranks."""

from support.daemon import TINY_JOB, changed

STEPS = 4
# Its widths are no multiples of a vector, so that rows lie at every alignment.
QWEN = changed(
    TINY_JOB,
    {
        "model": {
            "type": "qwen3_moe", "hidden_size": 30, "intermediate_size": 40, "num_hidden_layers": 3,
            "mlp_only_layers": [1], "num_attention_heads": 3, "num_key_value_heads": 1,
            "head_dim": 8, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 18,
        },
        "training.steps": STEPS, "training.batch_size": 14, "training.eval_every": 2,
        "training.muon.schedule": None,
    },
)  # fmt: skip
DEEPSEEK = changed(
    QWEN,
    {
        "model": {
            "type": "deepseek_v3", "hidden_size": 32, "intermediate_size": 40,
            "num_hidden_layers": 3, "first_k_dense_replace": 1, "num_attention_heads": 2,
            "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8,
            "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 72,
            "router_bias_rate": 0.02,
        },
        "training.muon.qk_clip": 0.02,
    },
)  # fmt: skip


def across(ranks, group, **resources):
    """The keys for groups of so many ranks."""
    chosen = {"ranks": ranks, "expert_ranks": group} | resources
    return {f"resources.{key}": value for key, value in chosen.items()}
