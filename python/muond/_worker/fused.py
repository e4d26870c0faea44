"""Where transformers stores several matrices in one tensor, or a matrix as [inputs, outputs]."""

from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from muond._worker.tensors import Layout


def _of_attention(layer: str, owner: Any, rows: int, cols: int) -> Layout | None:
    """`layer` is the name under which `owner` holds the projection."""
    if layer in ("query_key_value", "c_attn"):
        head: int = getattr(owner, "head_dim", 0) or getattr(owner, "head_size", 0)
        if getattr(owner, "new_decoder_architecture", False):
            return Layout(parts=(owner.num_heads // owner.num_kv_heads * head, head, head))
        if getattr(owner, "multi_query", False):
            return Layout(parts=(rows - 2 * head, head, head))
        return Layout(parts=(head,) * 3)
    if layer == "Wqkv":
        return Layout(parts=(cols, *[(rows - cols) // 2] * 2))
    if layer == "qkv_proj" and type(owner).__name__ == "CodeGenAttention":
        # In four groups, one for each core of the TPU that trained it.
        return Layout(parts=(cols // 4,) * 3)
    if layer == "in_proj_qkvz":
        values = owner.num_v_heads // owner.num_k_heads * owner.head_v_dim
        return Layout(parts=(owner.head_k_dim, owner.head_k_dim, values, values))
    return None


def _of_experts(leaf: str, module: nn.Module, stack: torch.Tensor) -> Layout:
    transposed = bool(getattr(module, "is_transposed", True))
    if leaf != "gate_up_proj":
        return Layout(transposed)
    half = stack.shape[2 if transposed else 1] // 2
    return Layout(transposed, (half, half) if getattr(module, "is_concatenated", True) else (1, 1))


def _layout(path: str, tensor: torch.Tensor, modules: dict[str, nn.Module]) -> Layout | None:
    place, _, leaf = path.rpartition(".")
    above, _, layer = place.removesuffix(".base_layer").rpartition(".")
    module, owner = modules[place], modules[above]
    rows, cols = tensor.shape[-2:]
    if isinstance(module, Conv1D):
        return Layout(True, (rows,) * 3 if layer == "c_attn" and cols == 3 * rows else ())
    # transformers marks every stack of experts so, but Llama 4's.
    if hasattr(module, "is_transposed") or type(module).__name__ == "Llama4TextExperts":
        return _of_experts(leaf, module, tensor) if tensor.dim() == 3 else None
    if layer == "input_linear" and hasattr(owner, "activation"):
        return Layout(parts=(rows // 2,) * 2)
    return _of_attention(layer, owner, rows, cols)


def layouts(model: nn.Module) -> dict[torch.Tensor, Layout]:
    modules = dict(model.named_modules())
    found: dict[torch.Tensor, Layout] = {}
    for path, tensor in model.named_parameters():
        layout = _layout(path, tensor, modules) if tensor.dim() > 1 else None
        if layout is not None and layout.fits(tensor.shape):
            found[tensor] = layout
    return found
