"""How release 0.2.0 described a PyTorch model, for the states that it saved without routes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import nn

from muond.parameters import Description, Numbers, fused
from muond.parameters.names import is_named
from muond.parameters.paths import EMBEDDINGS, Model, Place, outermost, places_of


def describe(model: Model, heads: Sequence[str], has_roles: bool) -> list[Description]:
    """For muond.torch. Without `has_roles` it went by names and shapes alone."""
    has_roles = has_roles and isinstance(model, nn.Module)
    head_modules = set(_head_modules(model)) if isinstance(model, nn.Module) else set()

    def role_of(place: Place) -> str:
        is_in_a_head = has_roles and head_modules.intersection(place.layers)
        if is_in_a_head or any(is_named(place.name, pattern) for pattern in heads):
            return "head"
        return _role(place) if has_roles else "undeclared"

    described = []
    for tensor, places in places_of(model).items():
        name, *aliases = dict.fromkeys(place.name for place in places)
        role = min(map(role_of, places), key=lambda role: role not in ("embedding", "head"))
        blocks = _blocks(places[0]) if has_roles else ()
        known = name, places[0].shape, role, tuple(aliases), blocks, not tensor.requires_grad
        described.append(Description(*known, is_inferred=False))
    return described


def reordered(model: nn.Module) -> list[Description]:
    """The weights of a transformers model that a job's checkpoint held in Muon's order."""
    found = (
        (Description(place.name, place.shape, "hidden"), fused.of_transformers(place))
        for place, *_ in places_of(model).values()
    )
    return [replace(plain, **layout) for plain, layout in found if layout]


def _head_modules(root: nn.Module) -> Iterator[nn.Module]:
    for module in root.modules():
        if hasattr(type(module), "base_model_prefix"):
            body = vars(module)["_modules"].get(module.base_model_prefix)
            if body is not None:
                yield from (child for child in module.children() if child is not body)
    linears = [module for module in root.modules() if isinstance(module, nn.Linear)]
    sizes = {module.num_embeddings for module in root.modules() if isinstance(module, EMBEDDINGS)}
    if linears and (last := linears[-1]).out_features in sizes:
        is_square = last.out_features == last.in_features
        if not is_square or last in outermost(root).children():
            yield last


def _role(place: Place) -> str:
    layers, leaf = place.layers, place.leaf
    layer = layers[0]
    kind = type(layer).__name__
    parent = layers[1] if len(layers) > 1 else None
    if leaf.endswith("bias"):
        return "bias"
    if isinstance(layer, EMBEDDINGS) or isinstance(getattr(parent, "base_layer", 0), EMBEDDINGS):
        return "embedding"
    if kind.endswith("Embeddings"):
        return "embedding"
    if "Norm" in kind and not isinstance(layer, nn.Linear):
        return "norm"
    gates = [getattr(parent, name, None) for name in ("gate", "router", "shared_expert_gate")]
    is_router = kind.endswith("Router") or type(parent).__name__.endswith("TopKGating")
    if is_router or (hasattr(parent, "experts") and layer in gates):
        return "router"
    if isinstance(layer, nn.modules.conv._ConvNd):
        return "convolution"
    is_linear = isinstance(layer, nn.Linear | nn.MultiheadAttention) or kind == "Conv1D"
    return "hidden" if is_linear and leaf.endswith("weight") else "undeclared"


def _blocks(place: Place) -> Numbers:
    if blocks := fused.by_config(place):
        return blocks
    is_gate_over_up = place.shape[1:2] == (2 * getattr(place.layers[0], "intermediate_dim", 0),)
    if place.leaf == "gate_up_proj" and is_gate_over_up and len(place.shape) == 3:
        return (place.shape[1] // 2,) * 2
    return ()
