"""Finds the size of a head in the weights that make attention's queries, keys and values."""

import re
from typing import Any

from torch import nn

from muond.parameters.paths import Place

_PROJECTION = re.compile(
    r"(?:to_|w_?|c_|linear_)?([qkv]|query|key|value|kv|qkv|query_key_value|attn|in_proj)"
    r"(?:_b)?(?:_proj|_lin|_linear|_attn|_global)?"
)
_KINDS = {"q": "q", "query": "q", "k": "k", "key": "k", "v": "v", "value": "v"}
_SIZES = (
    "head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "dim_per_head",
    "dim_head", "d_head",
)  # fmt: skip
_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "nhead", "heads")


def _number(module: Any, names: tuple[str, ...]) -> int:
    return next((n for name in names if type(n := getattr(module, name, None)) is int), 0)


def _kind_of(name: str) -> str | None:
    """q, k, v or fused."""
    found = _PROJECTION.fullmatch(name.lower())
    return _KINDS.get(found[1], "fused") if found else None


def _rows_beside(owner: Any, kind: str) -> int:
    layers = (layer for name, layer in owner.named_children() if _kind_of(name) == kind)
    return next((getattr(layer, "out_features", 0) for layer in layers), 0)


def _share(rows: int, heads: int) -> int:
    return rows // heads if heads and rows % heads == 0 else 0


def head_size_of(place: Place, layout: dict[str, Any]) -> int:
    """0 for any other weight, and where it is not sure. `layout` has the weight's parts."""
    if isinstance(place.layers[0], nn.MultiheadAttention):
        return place.layers[0].head_dim if place.leaf.endswith("proj_weight") else 0
    # peft's second factor has the outputs of the layer that it adapts.
    if ".lora_B." in place.name and len(place.layers) > 2:
        place = Place(
            place.name.partition(".lora_B.")[0] + ".weight", place.shape, place.layers[2:]
        )
    kind, owner = _kind_of(place.layer_name), place.owner
    if len(place.shape) != 2 or kind is None or owner is None:
        return 0
    rows = place.shape[layout.get("outputs", (0,))[0]]
    heads, declared = _number(owner, _COUNTS), _number(owner, _SIZES)
    if kind == "fused":
        blocks = layout.get("blocks", ())
        if place.layer_name == "kv_b_proj":
            return _share(rows, heads)
        if not blocks:
            return declared if rows == 2 * heads * declared else 0
        return declared or _share(rows * blocks[0] // sum(blocks), heads)
    # `head_dim` may be that of the rotary part, or of the keys alone, so the count comes first.
    size = _share(rows if kind == "q" else _rows_beside(owner, "q"), heads) or declared
    if kind != "q" and declared and _rows_beside(owner, "q") == 2 * heads * declared:
        size = declared  # The queries have a gate beside them.
    if kind == "v" and (key_heads := _share(_rows_beside(owner, "k"), size)):
        return _share(rows, key_heads)
    return size
