"""A model's routes and settings, finished by muond.optim, as the core's library takes them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from muond.optim import explain, variants
from muond.optim.routes import Parameter, Routes
from muond.optim.settings import Keys, Settings
from muond.optim.variants.variant import Variant
from muond.torch._native import ops
from muond.torch._reports import Matrix, Route

# In bytes. A longer one does not load under `weights_only`.
_LONGEST_INT = 255


def is_of_release_0_2(saved: object) -> bool:
    return isinstance(saved, int) and saved < 2**32


def text_of(saved: object) -> str:
    """Of a `saved_route`, or empty for anything else."""
    if not isinstance(saved, int) or is_of_release_0_2(saved):
        return saved if isinstance(saved, str) else ""
    try:
        return zlib.decompress(saved.to_bytes((saved.bit_length() + 7) // 8, "big")).decode()
    except (zlib.error, UnicodeError):
        raise ValueError("a route in the state is damaged") from None


@dataclass(frozen=True)
class Trained:
    """A parameter that is not frozen."""

    route: Parameter
    # Its place among all parameters.
    index: int
    variants: Sequence[Variant]
    # Whether it lay in memory row by row when the optimizer was made.
    was_contiguous: bool

    @property
    def name(self) -> str:
        return self.route.name

    @property
    def cols(self) -> int:
        """The elements in a row of its state."""
        return self.route.cols

    @property
    def group(self) -> str:
        return "muon" if self.route.to == "muon" else "adamw"

    def states_per(self, unit: str) -> list[str]:
        """The kinds of its variants' state that have a number for each matrix, or neuron."""
        return [variant.state for variant in self.variants if variant.per == unit]

    @property
    def saved_route(self) -> int | str:
        """All that gives its state a meaning. `text_of` reads it.

        It is text packed into an int, since a flattened distributed checkpoint holds no text.
        """
        shape = "x".join(map(str, self.route.shape))
        text = " ".join([self.route.encoded(), shape, *self.states_per("neuron")])
        packed = zlib.compress(text.encode())
        return int.from_bytes(packed, "big") if len(packed) < _LONGEST_INT else text

    @property
    def digest_of_release_0_2(self) -> int:
        """What that release saved in place of the route."""
        cuts = [(rows, self.cols) for rows in self.route.matrix_rows]
        neuron_size = self.route.neuron_size if self.states_per("neuron") else None
        about = (self.name, self.route.shape, self.route.to, cuts, neuron_size)
        return zlib.crc32(repr(about).encode())

    def kinds(self, dtype: torch.dtype) -> dict[str, str]:
        """The tensors of its state: by their names in a `state_dict`, those in the core."""
        kinds = {"momentum": "momentum"}
        for kind in ["variance"] if self.group == "adamw" else self.states_per("neuron"):
            kinds["variance"] = kind
        return kinds if dtype == torch.float32 else kinds | {"master": "master"}


class Routing:
    """It keeps no tensor, since a framework may put others in their place."""

    def __init__(
        self, routes: Routes, settings: Settings, max_grad_norm: float, contiguous: Sequence[bool]
    ) -> None:
        self.routes, self.settings = routes, settings
        self._max_grad_norm, self._contiguous = max_grad_norm, contiguous
        self._record = _flat("muon", settings.muon) | _flat("adamw", settings.adamw)
        self._record["max_grad_norm"] = float(max_grad_norm)
        chosen = variants.chosen_by(settings.muon)
        trained = [
            Trained(route, index, chosen if route.to == "muon" else (), contiguous[index])
            for index, route in enumerate(routes)
            if route.to != "frozen"
        ]
        if not trained:
            raise ValueError("every parameter is frozen, so there is nothing to optimize")
        # The names that a rule has frozen, though the model gives them gradients.
        self.ruled_out = {r.name for r in routes if r.to == "frozen" and not r.described.frozen}
        # In the order of the optimizer's groups.
        self.trained = sorted(trained, key=lambda parameter: parameter.group != "muon")
        self.averages_momentum: bool = settings.conventions.averages_momentum

    def with_routes(self, routes: Routes) -> Routing:
        return Routing(routes, self.settings, self._max_grad_norm, self._contiguous)

    def first_values(self) -> dict[str, dict[str, float]]:
        """By group, what a step reads from it."""
        muon, adamw = self.settings.muon, self.settings.adamw
        return {
            "muon": {"lr": muon.lr, "momentum": muon.momentum, "weight_decay": muon.weight_decay},
            "adamw": {
                "lr": adamw.lr / self.settings.adamw_divisor,
                "momentum": adamw.betas[0],
                "weight_decay": adamw.weight_decay,
            },
        }

    def record(self, groups: dict[str, Any] | None = None) -> tuple[tuple[str, Any], ...]:
        """The core's Record, with the present values of `groups`, by their names."""
        muon, adamw = ((self.first_values() | (groups or {}))[name] for name in ("muon", "adamw"))
        now = {
            "muon.momentum": float(muon["momentum"]),
            "muon.weight_decay": float(muon["weight_decay"]),
            "adamw.betas": (float(adamw["momentum"]), self.settings.adamw.betas[1]),
            "adamw.weight_decay": float(adamw["weight_decay"]),
        }
        return tuple((self._record | now).items())

    def parameters(self) -> tuple[tuple[Any, ...], ...]:
        """As `parameter_of` in python/native/torch_library.cpp reads them."""
        return tuple(
            (
                *(r.name, r.shape, r.to, math.prod(r.shape) // r.cols, r.cols),
                *(r.axes, r.interleaved_axis, r.interleaved, r.matrix_rows),
                *(r.neuron_size, r.neuron_group, r.scales_as_transposed),
                *(r.lr_scale, r.weight_decay),
            )
            for r in self.routes
        )

    def routes_on(self, device: torch.device) -> list[Route]:
        """The device decides only the Newton-Schulz methods."""
        shown = []
        for route in self.routes:
            matrices: list[Matrix] = []
            for rows, count in route.runs():
                scale = route.scale(self.settings, rows)
                method = ops.method(self.record(), device, rows, route.cols)
                matrices += [Matrix(rows, route.cols, scale, method)] * count
            known = route.name, route.described.aliases, route.shape, route.to, route.reason
            shown.append(Route(*known, tuple(matrices), route.lr_scale, route.decay(self.settings)))
        return shown

    def table(self, device: torch.device) -> str:
        def method(rows: int, cols: int) -> str:
            return str(ops.method(self.record(), device, rows, cols))

        return explain.table(self.routes, self.settings, "name it in `heads`", method)


def _flat(prefix: str, block: Keys) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in vars(block).items():
        if isinstance(value, Keys):
            record |= _flat(f"{prefix}.{key}", value)
        elif isinstance(value, tuple):
            lists = (item if isinstance(item, tuple) else (item,) for item in value)
            record[f"{prefix}.{key}"] = tuple(number for item in lists for number in item)
        elif value is not None:
            record[f"{prefix}.{key}"] = value if isinstance(value, bool | str) else float(value)
    return record
