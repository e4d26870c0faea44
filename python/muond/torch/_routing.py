"""Hands a job's keys and a model's parameters to the core, which checks and routes them."""

from __future__ import annotations

import numbers
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from muond.parameters.modules import Spec
from muond.torch._native import ops
from muond.torch._reports import Matrix, Route

Keys = Mapping[str, Any]


@dataclass(frozen=True)
class Trained:
    """A parameter that is not frozen."""

    route: Route
    # Its place among all parameters.
    index: int
    # The elements in a row of its state, and with NorMuon in a neuron.
    cols: int
    neuron_size: int | None
    # Whether it lay in memory row by row when the optimizer was made.
    was_contiguous: bool

    @property
    def name(self) -> str:
        return self.route.name

    @property
    def group(self) -> str:
        return "muon" if self.route.to == "muon" else "adamw"

    @property
    def digest(self) -> int:
        """Of all that gives its state a meaning. Every framework's checkpoint can hold an int."""
        cuts = [(matrix.rows, matrix.cols) for matrix in self.route.matrices]
        about = (self.name, self.route.shape, self.route.to, cuts, self.neuron_size)
        return zlib.crc32(repr(about).encode())

    def kinds(self, dtype: torch.dtype) -> dict[str, str]:
        """The tensors of its state: by their names in a `state_dict`, those in the core."""
        kinds = {"momentum": "momentum"}
        if self.group == "adamw" or self.neuron_size:
            kinds["variance"] = "neuron_variance" if self.neuron_size else "variance"
        return kinds if dtype == torch.float32 else kinds | {"master": "master"}


class Routing:
    """It keeps no tensor, since a framework may put others in their place."""

    def __init__(
        self,
        specs: Sequence[Spec],
        muon: Keys,
        adamw: Keys,
        routes: Sequence[Keys],
        max_grad_norm: float,
    ) -> None:
        if isinstance(routes, Mapping | str):
            raise ValueError("routes must be a list of rules, such as [{'match': ..., 'to': ...}]")
        rules = tuple(_pairs(f"routes[{index}]", rule) for index, rule in enumerate(routes))
        self.keys = (_pairs("muon", muon), _pairs("adamw", adamw), rules, _plain(max_grad_norm))
        self.specs = tuple((s.name, s.shape, s.role, s.aliases, s.blocks, s.frozen) for s in specs)

        self.resolved: dict[str, Any] = ops.resolve(self.keys, self.specs, torch.device("cpu"))
        for warning in self.resolved["warnings"]:
            message = warning.removeprefix("training.")
            warnings.warn(f"HybridMuon: {message}", RuntimeWarning, stacklevel=3)
        routed = zip(self.routes_on(torch.device("cpu")), self.resolved["routes"], strict=True)
        trained = [
            Trained(route, i, own["cols"], own["neuron_size"], specs[i].tensor.is_contiguous())
            for i, (route, own) in enumerate(routed)
            if route.to != "frozen"
        ]
        if not trained:
            raise ValueError("every parameter is frozen, so there is nothing to optimize")
        # The names that a rule has frozen, though the model gives them gradients.
        self.ruled_out = {s.name for s in specs if not s.frozen} - {own.name for own in trained}
        # In the order of the optimizer's groups.
        self.trained = sorted(trained, key=lambda own: own.group != "muon")

    def routes_on(self, device: torch.device) -> list[Route]:
        """The device decides only the Newton-Schulz methods."""
        found = ops.resolve(self.keys, self.specs, device)["routes"]
        return [
            Route(name, aliases, shape, own["to"], own["reason"], _matrices(own["matrices"]))
            for (name, shape, _, aliases, *_), own in zip(self.specs, found, strict=True)
        ]


def _matrices(records: list[dict[str, Any]]) -> tuple[Matrix, ...]:
    return tuple(Matrix(**record) for record in records)


def _pairs(name: str, keys: object) -> tuple[tuple[str, object], ...]:
    if not isinstance(keys, Mapping):
        raise ValueError(f"{name} must be a dict of a job's keys, not {keys!r}")

    def plain(key: str, value: Any) -> object:
        is_block = key == "momentum_warmup" and value is not None
        return _pairs(f"{name}.{key}", value) if is_block else _plain(value)

    return tuple((str(key), plain(key, value)) for key, value in keys.items())


def _plain(value: Any) -> object:
    """As python/native/keys.h takes it. What no key takes goes as text, for the core to refuse."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    return float(value) if isinstance(value, numbers.Real) else repr(value)
