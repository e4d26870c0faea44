"""A small random model of each family, saved by `transformers`, and a job that trains it."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from support.daemon import changed

VOCAB, LENGTH, BATCH = 61, 12, 4
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GATED = SIZES | {"intermediate_size": 40, "num_key_value_heads": 2}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": GATED
    | {"attention_bias": True, "mlp_bias": True, "pad_token_id": 5, "rope_parameters": LLAMA3},
    "mistral": GATED
    | {"sliding_window": 5, "max_position_embeddings": 256, "rope_parameters": YARN},
    "qwen2": GATED | {"tie_word_embeddings": True, "hidden_act": "gelu"},
    "qwen3": GATED
    | {
        "head_dim": 10,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "qwen3_moe": GATED
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 40,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.5,
        "output_router_logits": True,
    },
    "deepseek_v3": GATED
    | {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "n_routed_experts": 12,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 8,
        "attention_bias": True,
        "q_lora_rank": 10,
        "kv_lora_rank": 14,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 8,
        "v_head_dim": 4,
        "rms_norm_eps": 1e-3,
        "max_position_embeddings": 256,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "gpt2": SIZES | {"n_positions": 16, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}
MIXTURES = ("qwen3_moe", "deepseek_v3")
TOKENS = torch.randint(VOCAB, (BATCH * LENGTH + 1,), generator=torch.Generator().manual_seed(0))
INPUTS, TARGETS = TOKENS[:-1].view(BATCH, LENGTH), TOKENS[1:].view(BATCH, LENGTH)


def random_model(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        biases = (own for name, own in model.named_buffers() if name.endswith("correction_bias"))
        for parameter in (*model.parameters(), *biases):
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def job_for(model, folder, keys=None, **saving):
    """Every step's batch is all of the data, in one micro-batch. Validation ends in a short row."""
    model.save_pretrained(folder / "model", **saving)
    np.save(folder / "train.npy", TOKENS.numpy())
    np.save(folder / "validation.npy", TOKENS[:18].numpy())
    job = {
        "model": {"from": str(folder / "model")},
        "data": {
            "train": str(folder / "train.npy"),
            "validation": str(folder / "validation.npy"),
            "sequence_length": LENGTH,
        },
        "training": {
            "steps": 2,
            "batch_size": BATCH,
            "optimizer": "muon",
            "muon": {"lr": 0.05, "momentum": 0},
            "adamw": {"betas": [0, 0.9]},
        },
        "checkpoint": {"every": 1},
        "resources": {"device": "cpu"},
    }
    return changed(job, keys or {})


def as_stored(name, tensor):
    """muond holds GPT-2's matrices as [outputs, inputs]."""
    return tensor.T if ".h." in name and tensor.dim() == 2 else tensor


def stored_gradients(model, folder):
    """In muond's names and layout, which they get by being saved in place of the weights."""
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "gradients")
    saved = load_file(folder / "gradients" / "model.safetensors")
    return {name: as_stored(name, own) for name, own in saved.items() if "correction" not in name}


def summed_loss(model, inputs, targets):
    return torch.nn.functional.cross_entropy(
        model(inputs).logits.flatten(0, 1), targets.flatten(), reduction="sum"
    )


def validation_loss(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [TOKENS[None, : LENGTH + 1], TOKENS[None, LENGTH:18]]
    return sum(summed_loss(model, row[:, :-1], row[:, 1:]).item() for row in rows) / 17
