"""Describes a PyTorch module's parameters. It needs no native code."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from muond.parameters import Description, fused, trees
from muond.parameters.attention import head_size_of
from muond.parameters.heads import head_layers
from muond.parameters.names import check_heads, is_named, is_router_name, role_of_bare
from muond.parameters.paths import EMBEDDINGS, Model, Place, places_of

_LINEAR = (nn.Linear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
# A tensor that has one of these roles under any of its names has it under all.
_PREVAILING = ("embedding", "head", "table", "router")


def describe(model: Model, heads: Sequence[str] = ()) -> dict[torch.Tensor, Description]:
    """Each tensor once, in the model's order, under the first of its names.

    `heads` are globs over parameters or modules that are output heads, beside those that the model
    shows by itself. (name, tensor) pairs have no layers, and go by their names. Raises ValueError.
    """
    places = places_of(model)
    check_heads(heads, [place.name for found in places.values() for place in found])
    head_modules = head_layers(model) if isinstance(model, nn.Module) else set()
    by_name = {} if isinstance(model, nn.Module) else _roles_by_name(places)

    described = {}
    for tensor, found in places.items():
        name, *aliases = dict.fromkeys(place.name for place in found)
        first = found[0].unwrapped()
        is_given = any(is_named(place.name, pattern) for place in found for pattern in heads)
        roles = [by_name.get(place.name) or _role(place, head_modules) for place in found]
        role = "head" if is_given else min(roles, key=lambda role: role not in _PREVAILING)
        # A transformers model declares its parts, as a built-in one does.
        is_declared = is_given or any(hasattr(type(m), "base_model_prefix") for m in first.layers)
        layout = fused.layout_of(first) if first.layers and role != "scale" else {}
        described[tensor] = Description(
            name,
            first.shape,
            role,
            tuple(aliases),
            frozen=not tensor.requires_grad,
            is_inferred=not is_declared,
            head_size=head_size_of(first, layout) if first.layers else 0,
            **layout,
        )
    return described


def _roles_by_name(places: Mapping[torch.Tensor, Sequence[Place]]) -> dict[str, str]:
    """As for a tree, of which only the roles hold here: PyTorch has the outputs first."""
    shapes = [(place.name, place.shape) for found in places.values() for place in found]
    roles = {told.name: told.role for told in trees.describe(shapes)}
    for name, shape in shapes:
        if roles[name] in ("hidden", "convolution"):
            is_filter = name.endswith("weight") and (len(shape) > 3 or roles[name] == "convolution")
            roles[name] = "convolution" if is_filter else "undeclared"
    return roles


def _role(wrapped: Place, head_modules: set[nn.Module]) -> str:
    place = wrapped.unwrapped()
    layer, leaf, shape = place.layers[0], place.leaf, place.shape
    if head_modules.intersection(place.layers):
        return "head"
    if leaf.endswith("bias") or leaf.startswith("bias"):
        return "bias"
    if place != wrapped and wrapped.leaf.endswith(("_g", "original0")):
        return "scale"  # These are weight_norm's gains.
    # The second is an adapter of peft's on an embedding.
    base = getattr(place.layers[1], "base_layer", None) if len(place.layers) > 1 else None
    if isinstance(layer, EMBEDDINGS) or isinstance(base, EMBEDDINGS):
        return "embedding"
    is_linear = isinstance(layer, _LINEAR) or type(layer).__name__ == "Conv1D"
    is_convolution = isinstance(layer, nn.modules.conv._ConvNd)
    if "Norm" in type(layer).__name__ and not (is_linear or is_convolution):
        return "norm"
    if len(shape) > 1 and _is_router(place):
        return "router"
    if is_convolution and leaf == "weight":
        return "convolution"
    if is_linear and len(shape) > 1 and "weight" in leaf:
        return "hidden"
    return _role_of_bare(place)


def _is_router(place: Place) -> bool:
    """Whether the layer, or a module just above it, is a mixture's choice of experts."""
    names = place.name.split(".")[::-1]
    for name, module, parent in zip(names[1:4], place.layers, place.layers[1:], strict=False):
        if type(module).__name__.endswith(("Router", "TopKGating", "MoEGate")):
            return True
        if is_router_name(name) and _has_experts(parent):
            return True
    return is_router_name(place.leaf) and _has_experts(place.layers[0])


def _has_experts(module: Any) -> bool:
    """By name, or as stacks of matrices."""
    stacks = [weight for weight in module.parameters(recurse=False) if weight.dim() == 3]
    return len(stacks) > 1 or any("experts" in n for n in (*module._modules, *module._parameters))


def _role_of_bare(place: Place) -> str:
    layer: Any = place.layers[0]
    # A list or dict of parameters goes by its own name.
    is_listed = isinstance(layer, nn.ParameterList | nn.ParameterDict)
    role = role_of_bare(place.layer_name if is_listed else place.leaf, place.shape)
    if role != "undeclared" or len(place.shape) < 2:
        return role
    kind = type(place.owner if is_listed else layer).__name__
    if kind.endswith(("Embedding", "Embeddings")):
        return "embedding"
    if _is_spared_decay(place):
        return "table"
    return "hidden" if hasattr(layer, "is_transposed") or "Expert" in kind else "undeclared"


def _is_spared_decay(place: Place) -> bool:
    """timm's models list their tokens and tables so."""
    parts = place.name.split(".")
    for depth, module in enumerate(place.layers, 1):
        if callable(getattr(type(module), "no_weight_decay", None)):
            spared: Any = module
            if ".".join(parts[-depth:]) in spared.no_weight_decay():
                return True
    return False
