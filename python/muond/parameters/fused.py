"""Where a PyTorch layer stores several matrices in one tensor, or one as [inputs, outputs]."""

from typing import Any

from torch import nn

from muond.parameters import Numbers
from muond.parameters.paths import Place

# Fields of a Description. It is empty for a plain [outputs, inputs].
Layout = dict[str, Any]

# Under these names, keys and values may have fewer heads than queries.
_GROUPED_QKV = ("qkv_proj", "c_attn", "wqkv")


def layout_of(place: Place) -> Layout:
    layer = place.layers[0]
    if len(place.shape) < 2:
        return {}
    if isinstance(layer, nn.modules.conv._ConvNd):
        return {"outputs": (1,)} if layer.transposed and layer.groups == 1 else {}
    if ".lora_" in f".{place.name}" and (layout := _of_experts_adapter(place)):
        return layout
    if ".lora_B." in f".{place.name}":
        return _of_adapter(place)
    if layout := of_transformers(place):
        return layout
    sides = getattr(layer, "in_features", None), getattr(layer, "out_features", None)
    if place.leaf == "weight" and place.shape[-2:] == sides != sides[::-1]:
        return _layout(place.shape, (), transposed=True)
    if type(layer).__name__ == "XLNetRelativeAttention" and place.leaf in "qkvro":
        return {"outputs": (0,) if place.leaf == "o" else (1, 2)}
    if place.layer_name == "wqkv" and hasattr(place.owner, "heads_per_kv"):
        # torchtitan keeps each key's and value's head beside their queries.
        head = place.owner.head_dim
        return _layout(place.shape, (place.owner.heads_per_kv * head, head, head))
    return {"blocks": by_config(place) or _by_name(place)}


def _by_name(place: Place) -> Numbers:
    """The parts of a linear layer, where its name and its attention's output projection agree."""
    if len(place.shape) != 2 or place.owner is None:
        return ()
    name, (rows, cols) = place.layer_name.lower().removeprefix("to_"), place.shape
    if name == "gate_up_proj" and rows % 2 == 0:
        return (rows // 2,) * 2
    others = [
        m for m in place.owner.modules() if isinstance(m, nn.Linear) and m not in place.layers
    ]
    queries = next((m.in_features for m in others[::-1] if m.out_features == cols), cols)
    if name in ("kv", "kv_proj") and rows == 2 * queries:
        return queries, queries
    keys, odd = divmod(rows - queries, 2)
    if name in _GROUPED_QKV and keys > 0 and not odd and queries % keys == 0:
        return queries, keys, keys
    is_in_thirds = name in ("qkv", *_GROUPED_QKV) and rows in (3 * queries, 3 * cols)
    return (rows // 3,) * 3 if is_in_thirds else ()


def by_config(place: Place) -> Numbers:
    """The parts of PyTorch's attention, and of layers that a transformers config vouches for."""
    if len(place.shape) < 2:
        return ()
    rows, cols = place.shape[-2:]
    if isinstance(place.layers[0], nn.MultiheadAttention) and place.leaf == "in_proj_weight":
        return (rows // 3,) * 3
    configs = (getattr(layer, "config", None) for layer in place.layers)
    config = next((config for config in configs if hasattr(config, "hidden_size")), None)
    if config is None or cols != config.hidden_size:
        return ()
    if place.name.endswith("qkv_proj.weight") and hasattr(config, "num_key_value_heads"):
        size = getattr(config, "head_dim", None) or cols // config.num_attention_heads
        blocks = (config.num_attention_heads * size, *[config.num_key_value_heads * size] * 2)
        return blocks if sum(blocks) == rows else ()
    return (rows // 2,) * 2 if place.name.endswith("gate_up_proj.weight") and rows % 2 == 0 else ()


def of_transformers(place: Place) -> Layout:
    """Checkpoints of format 2 hold these weights reordered, so a new case goes in `layout_of`."""
    layer, shape = place.layers[0], place.shape
    if len(shape) < 2 or not (_is_transformers(layer) or _is_transformers(place.owner)):
        return {}
    rows, cols = shape[-2:]
    if type(layer).__name__ == "Conv1D":
        is_qkv = place.layer_name == "c_attn" and cols == 3 * rows
        return _layout(shape, (rows,) * 3 if is_qkv else (), transposed=True)
    # transformers marks every stack of experts so, but Llama 4's.
    if hasattr(layer, "is_transposed") or type(layer).__name__ == "Llama4TextExperts":
        return _of_experts(place) if len(shape) == 3 else {}
    if place.layer_name == "input_linear" and hasattr(place.owner, "activation"):
        return _layout(shape, (rows // 2,) * 2)
    return _layout(shape, _of_attention(place.layer_name, place.owner, rows, cols))


def _is_transformers(module: nn.Module | None) -> bool:
    # FSDP2 gives a module a class of its own, below the one that it had.
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def _layout(shape: Numbers, parts: Numbers, transposed: bool = False) -> Layout:
    """The outputs are groups, each with so many of the first part's, then of the second's."""
    if not all(parts) or shape[-1 if transposed else -2] % (sum(parts) or 1):
        return {}
    layout: Layout = {"blocks": parts, "is_interleaved": True} if parts else {}
    if transposed:
        layout |= {"stack": tuple(range(len(shape) - 2)), "outputs": (len(shape) - 1,)}
    return layout


def _of_attention(layer: str, owner: Any, rows: int, cols: int) -> Numbers:
    """`layer` is the name under which `owner` holds the projection."""
    if layer in ("query_key_value", "c_attn"):
        head: int = getattr(owner, "head_dim", 0) or getattr(owner, "head_size", 0)
        if getattr(owner, "new_decoder_architecture", False):
            return owner.num_heads // owner.num_kv_heads * head, head, head
        if getattr(owner, "multi_query", False):
            return rows - 2 * head, head, head
        return (head,) * 3
    if layer == "Wqkv":
        return cols, *[(rows - cols) // 2] * 2
    if layer == "qkv_proj" and type(owner).__name__ == "CodeGenAttention":
        # It has four groups, one for each core of the TPU that trained it.
        return (cols // 4,) * 3
    if layer == "in_proj_qkvz":
        values = owner.num_v_heads // owner.num_k_heads * owner.head_v_dim
        return owner.head_k_dim, owner.head_k_dim, values, values
    return ()


def _of_experts(place: Place) -> Layout:
    layer = place.layers[0]
    transposed = bool(getattr(layer, "is_transposed", True))
    if place.leaf == "gate_up_proj":
        half = place.shape[2 if transposed else 1] // 2
        is_concatenated = getattr(layer, "is_concatenated", True)
        return _layout(place.shape, (half, half) if is_concatenated else (1, 1), transposed)
    return _layout(place.shape, (), transposed)


def _of_experts_adapter(place: Place) -> Layout:
    """peft stacks the experts' first factors, and interleaves the columns of their second."""
    experts = getattr(place.layers[2], "num_experts", 1) if len(place.layers) > 2 else 1
    if experts == 1 or not hasattr(place.layers[2], "parameter_name"):
        return {}
    if ".lora_A." in f".{place.name}":
        return {"blocks": (place.shape[0] // experts,) * experts}
    return _layout(place.shape, (1,) * experts, transposed=True) | {"is_turned": True}


def _of_adapter(place: Place) -> Layout:
    """peft's second factor has the outputs of the layer that it adapts, and so their parts."""
    base: Any = getattr(place.layers[2], "base_layer", None) if len(place.layers) > 2 else None
    if not hasattr(base, "weight") or base.weight.dim() != 2:
        return {}
    above = place.name[: place.name.rindex("lora_B.")]
    layout = layout_of(Place(f"{above}weight", tuple(base.weight.shape), [base, *place.layers[3:]]))
    return {key: layout[key] for key in ("blocks", "is_interleaved") if key in layout}
