"""Finds a PyTorch model's parameters, and the layers that hold them, through any wrappers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from muond.parameters import Numbers

Model = nn.Module | Iterable[tuple[str, torch.Tensor]]
Modules = dict[str, nn.Module]

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
# What weight_norm, spectral_norm and pruning make of a layer's tensor.
_PARAMETRIZED = re.compile(r"(?:^|\.)parametrizations\.(\w+)\.original\d*$")
_HOOKED = re.compile(r"(weight\w*?)_(?:orig|g|v)")


@dataclass(frozen=True)
class Place:
    """One of the places that hold a parameter."""

    # Without wrappers.
    name: str
    shape: Numbers
    # The module that holds it, its parent, and so on, without wrappers. Pairs have none.
    layers: list[nn.Module]

    def unwrapped(self) -> Place:
        """As it was before a parametrization took its tensor."""
        if found := _PARAMETRIZED.search(self.name):
            name = f"{self.name[: found.start()]}.{found[1]}".lstrip(".")
            return Place(name, self.shape, self.layers[2:])
        above, dot, leaf = self.name.rpartition(".")
        if (found := _HOOKED.fullmatch(leaf)) and self.layers and hasattr(self.layers[0], found[1]):
            return Place(above + dot + found[1], self.shape, self.layers)
        return self

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def layer_name(self) -> str:
        """Under which its module is held. An adapter's base layer goes by the adapter's."""
        return self.name.rpartition(".")[0].removesuffix(".base_layer").rpartition(".")[2]

    @property
    def owner(self) -> Any:
        """The module that holds its layer, or None."""
        above = self.layers[2 if self.name.endswith(f".base_layer.{self.leaf}") else 1 :]
        return above[0] if above else None


def places_of(model: Model) -> dict[torch.Tensor, list[Place]]:
    """In the model's order. Raises ValueError."""
    is_module = isinstance(model, nn.Module)
    root = model if isinstance(model, nn.Module) else nn.Module()
    # Some wrappers override this, and give names that are no paths to their modules.
    named = (
        nn.Module.named_parameters(model, remove_duplicate=False)
        if isinstance(model, nn.Module)
        else _pairs(model)
    )
    modules, shapes = dict(root.named_modules(remove_duplicate=False)), _shapes_before_fsdp(root)
    places: dict[torch.Tensor, list[Place]] = {}
    for path, tensor in named:
        name = plain_name(path, modules)
        layers = _layers_above(path, modules) if is_module else []
        place = Place(name, shapes.get(tensor) or _shape(name, tensor), layers)
        places.setdefault(tensor, []).append(place)
    return places


def named_tensors(model: Model) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors as they are now, under the names that `places_of` gives them."""
    if not isinstance(model, nn.Module):
        return iter(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    return (
        (plain_name(path, modules), tensor) for path, tensor in nn.Module.named_parameters(model)
    )


def is_flat(tensor: torch.Tensor) -> bool:
    """Whether FSDP1 has made it this rank's range of its elements."""
    return hasattr(tensor, "_fsdp_flattened")


def outermost(module: nn.Module) -> nn.Module:
    """The model within wrappers such as DDP's and torch.compile's."""
    while len(children := list(module.children())) == 1:
        module = children[0]
    return module


def _pairs(given: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for pair in given:
        match pair:
            case (str() as name, torch.Tensor() as tensor):
                yield name, tensor
            case _:
                raise ValueError(
                    "routes go by name, so give the module, or (name, tensor) pairs such as "
                    f"model.named_parameters(), or `module=` beside these; this holds a "
                    f"{type(pair).__name__}"
                )


def plain_name(path: str, modules: Modules) -> str:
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


def _layers_above(path: str, modules: Modules) -> list[nn.Module]:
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
    if is_flat(tensor) and tensor.dim() > 0:
        raise ValueError(f"FSDP1 has flattened {name}; give the outermost FSDP module")
    if nn.parameter.is_lazy(tensor):
        raise ValueError(f"{name} has no shape yet; run the model once first")
    return tuple(tensor.shape)
