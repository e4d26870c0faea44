"""Describes a PyTorch module's parameters as the router takes them. It needs no native code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

Model = nn.Module | Iterable[tuple[str, torch.Tensor]]

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Spec:
    """The fields of the core's ParameterSpec, and the tensor. The shape is the unsharded one."""

    name: str
    shape: tuple[int, ...]
    role: str
    aliases: tuple[str, ...]
    blocks: tuple[int, ...]
    frozen: bool
    tensor: torch.Tensor


def describe(model: Model, heads: Sequence[str] = (), roles: bool = True) -> list[Spec]:
    """One spec for each tensor, in the model's order, under the first of its names.

    `heads` are globs over parameters or modules that are output heads, beside those that the model
    shows by itself. (name, tensor) pairs have no roles, nor has a module without `roles`.
    Raises ValueError.
    """
    root = model if isinstance(model, nn.Module) else nn.Module()
    # Some wrappers override this, and give names that are no paths to their modules.
    named = (
        nn.Module.named_parameters(model, remove_duplicate=False)
        if isinstance(model, nn.Module)
        else _pairs(model)
    )
    paths: dict[torch.Tensor, list[str]] = {}
    for path, tensor in named:
        paths.setdefault(tensor, []).append(path)
    modules = dict(root.named_modules(remove_duplicate=False))
    names = {path: plain_name(path, modules) for own in paths.values() for path in own}
    for pattern in heads:
        if not any(_is_named(name, pattern) for name in names.values()):
            raise ValueError(f"heads: {pattern} matches no parameter or module")
    shapes = _shapes_before_fsdp(root)
    head_modules = set(_head_modules(root))
    has_roles = roles and root is model

    def role_of(path: str) -> str:
        if any(_is_named(names[path], pattern) for pattern in heads):
            return "head"
        if not has_roles:
            return "undeclared"
        layers = _layers_above(path, modules)
        return "head" if head_modules.intersection(layers) else _role(names[path], layers)

    specs = []
    for tensor, own in paths.items():
        name, *aliases = dict.fromkeys(names[path] for path in own)
        shape = shapes.get(tensor) or _shape(name, tensor)
        # A tensor that is an embedding or a head under any of its names stays on AdamW.
        role = min(map(role_of, own), key=lambda role: role not in ("embedding", "head"))
        blocks = _blocks(name, shape, _layers_above(own[0], modules)) if has_roles else ()
        frozen = not tensor.requires_grad
        specs.append(Spec(name, shape, role, tuple(aliases), blocks, frozen, tensor))
    return specs


def named_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors as they are now, under the names that `describe` gives them."""
    if not isinstance(model, nn.Module):
        return iter(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    return (
        (plain_name(path, modules), tensor) for path, tensor in nn.Module.named_parameters(model)
    )


def _pairs(given: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for pair in given:
        match pair:
            case (str() as name, torch.Tensor() as tensor):
                yield name, tensor
            case _:
                raise ValueError(
                    "routes go by name, so give the module, or (name, tensor) pairs such as "
                    f"model.named_parameters(); this holds a {type(pair).__name__}"
                )


def _is_named(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")


def plain_name(path: str, modules: dict[str, nn.Module]) -> str:
    """A layer of the user's own may be called `module`, so that goes only below a wrapper."""
    kept: list[str] = []
    parts = path.split(".")
    for index, part in enumerate(parts[:-1]):
        parent = modules.get(".".join(parts[:index]))
        is_wrapper = isinstance(parent, nn.parallel.DistributedDataParallel | nn.DataParallel)
        # Pairs have lost their modules.
        leads_a_pair = len(modules) == 1 and not kept
        if part not in _WRAPPERS and not (part == "module" and (is_wrapper or leads_a_pair)):
            kept.append(part)
    return ".".join([*kept, parts[-1]])


def _layers_above(path: str, modules: dict[str, nn.Module]) -> list[nn.Module]:
    """The module that holds the parameter, its parent, and so on, without wrappers."""
    parts = path.split(".")
    return [
        modules[".".join(parts[:end])]
        for end in reversed(range(len(parts)))
        if parts[end] not in _WRAPPERS
    ]


def _shapes_before_fsdp(root: nn.Module) -> dict[torch.Tensor, tuple[int, ...]]:
    """FSDP1 flattens its parameters, and keeps their shapes in each wrapper."""
    shapes: dict[torch.Tensor, tuple[int, ...]] = {}
    for module in root.modules():
        handle = vars(module).get("_handle")
        flat: Any = getattr(handle, "flat_param", None)
        if flat is not None and flat._params is not None:
            shapes |= dict(zip(flat._params, map(tuple, flat._shapes), strict=True))
    return shapes


def _shape(name: str, tensor: torch.Tensor) -> tuple[int, ...]:
    if hasattr(tensor, "_is_flat_param"):
        raise ValueError(f"{name} is FSDP1's flat parameter; wrap with use_orig_params=True")
    if hasattr(tensor, "_fsdp_flattened") and tensor.dim() > 0:
        raise ValueError(f"FSDP1 has flattened {name}; give the outermost FSDP module")
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet; run the model once first")
    return tuple(tensor.shape)


def _head_modules(root: nn.Module) -> Iterator[nn.Module]:
    # A transformers model is a base model and its heads.
    for module in root.modules():
        if hasattr(type(module), "base_model_prefix"):
            body = vars(module)["_modules"].get(module.base_model_prefix)
            if body is not None:
                yield from (child for child in module.children() if child is not body)
    # Any other language model ends in a projection to its vocabulary.
    linears = [module for module in root.modules() if isinstance(module, nn.Linear)]
    sizes = {module.num_embeddings for module in root.modules() if isinstance(module, _EMBEDDINGS)}
    if linears and (last := linears[-1]).out_features in sizes:
        # A square one inside a block is hidden, and its size is a coincidence.
        is_square = last.out_features == last.in_features
        if not is_square or last in _outermost(root).children():
            yield last


def _outermost(module: nn.Module) -> nn.Module:
    """The model within wrappers such as DDP's and torch.compile's."""
    while len(children := list(module.children())) == 1:
        module = children[0]
    return module


def _role(name: str, layers: list[nn.Module]) -> str:
    layer, leaf = layers[0], name.rpartition(".")[2]
    kind = type(layer).__name__
    parent = layers[1] if len(layers) > 1 else None
    if leaf.endswith("bias"):
        return "bias"
    # The second is an adapter of peft's on an embedding.
    if isinstance(layer, _EMBEDDINGS) or isinstance(getattr(parent, "base_layer", 0), _EMBEDDINGS):
        return "embedding"
    if kind.endswith("Embeddings"):
        return "embedding"
    if "Norm" in kind and not isinstance(layer, nn.Linear):
        return "norm"
    gates = [getattr(parent, own, None) for own in ("gate", "router", "shared_expert_gate")]
    is_router = kind.endswith("Router") or type(parent).__name__.endswith("TopKGating")
    if is_router or (hasattr(parent, "experts") and layer in gates):
        return "router"
    if isinstance(layer, nn.modules.conv._ConvNd):
        return "convolution"
    is_linear = isinstance(layer, nn.Linear | nn.MultiheadAttention) or kind == "Conv1D"
    return "hidden" if is_linear and leaf.endswith("weight") else "undeclared"


def _blocks(name: str, shape: tuple[int, ...], layers: list[nn.Module]) -> tuple[int, ...]:
    """The row counts of a fused matrix's parts, where its layer tells them for certain."""
    if len(shape) < 2:
        return ()
    rows, layer = shape[-2], layers[0]
    if isinstance(layer, nn.MultiheadAttention) and name.endswith("in_proj_weight"):
        return (rows // 3,) * 3
    # The rest are transformers' conventions, which its `config` vouches for.
    configs = (getattr(own, "config", None) for own in layers)
    config = next((own for own in configs if hasattr(own, "hidden_size")), None)
    if config is None or shape[-1] != config.hidden_size:
        return ()
    if name.endswith("qkv_proj.weight") and hasattr(config, "num_key_value_heads"):
        size = getattr(config, "head_dim", None) or shape[-1] // config.num_attention_heads
        blocks = (config.num_attention_heads * size, *[config.num_key_value_heads * size] * 2)
        return blocks if sum(blocks) == rows else ()
    if name.endswith("gate_up_proj.weight") and rows % 2 == 0:
        return (rows // 2,) * 2
    is_gate_over_up = rows == 2 * getattr(layer, "intermediate_dim", 0)
    if name.endswith("gate_up_proj") and is_gate_over_up and len(shape) == 3:
        return (rows // 2,) * (2 * shape[0])
    return ()
