"""Gives each tensor in the optimizer's groups its route, and keeps the two together."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from muond.optim import routes as router
from muond.optim import variants
from muond.optim.routes import Parameter
from muond.optim.settings import Settings
from muond.optim.variants.variant import Variant
from muond.parameters import Description, release_0_2
from muond.parameters.modules import describe
from muond.parameters.paths import Model, is_flat

Group = dict[str, Any]
# A tensor's identity, and its shape unless FSDP1 has flattened it.
_Id = tuple[int, torch.Size | None]


@dataclass(frozen=True, eq=False)
class Member:
    """What the optimizer knows of a parameter. It has no tensor, since a trainer may swap that."""

    route: Parameter
    # Its place in the model. Norms are added in this order, as they are in a job.
    order: int
    variants: Sequence[Variant]
    # Whether it lay in memory row by row when it joined.
    was_contiguous: bool

    @property
    def name(self) -> str:
        return self.route.name

    @property
    def takes_muon(self) -> bool:
        return self.route.to == "muon"

    def states_per(self, unit: str) -> list[str]:
        """The kinds of its variants' state that have a number for each matrix, or neuron."""
        return [v.state for v in self.variants if v.per == unit] if self.takes_muon else []

    @functools.cached_property
    def kinds(self) -> dict[str, str]:
        """Its tensors of state beside a master: by their keys, their names in the core."""
        second = self.states_per("neuron") if self.takes_muon else ["variance"]
        return {"momentum": "momentum"} | ({"variance": second[0]} if second else {})

    @functools.cached_property
    def route_text(self) -> str:
        """All that gives its state a meaning."""
        shape = "x".join(map(str, self.route.shape))
        return " ".join([self.route.encoded(), shape, *self.states_per("neuron")])


class Held(NamedTuple):
    """A member as the groups hold it now."""

    member: Member
    tensor: torch.Tensor
    group: int


class Members:
    """`module` has the layers that tell the roles. Every method raises ValueError for bad input."""

    def __init__(
        self,
        settings: Settings,
        module: nn.Module | None,
        heads: Sequence[str],
        as_in_0_2: bool,
        had_roles_in_0_2: bool,
    ) -> None:
        self.settings, self.module, self.as_in_0_2 = settings, module, as_in_0_2
        self._had_roles_in_0_2 = had_roles_in_0_2
        # Those of the two-rate form that are in no group.
        self.left_out: list[Member] = []
        self._heads = heads
        self._by_group: list[list[Member]] = []
        # Weak references would do better, but torch.utils.swap_tensors refuses their targets.
        self._ids: list[list[_Id]] = []
        self._choices: list[object] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": None, "_ids": []}

    def __iter__(self) -> Iterator[Member]:
        grouped = [member for members in self._by_group for member in members]
        names = {member.name for member in grouped}
        left_out = [member for member in self.left_out if member.name not in names]
        return iter(sorted(grouped + left_out, key=lambda member: member.order))

    def of_model(self, model: Model) -> dict[torch.Tensor, Member]:
        """For the two-rate form, in which what the model has frozen stays so."""
        described = describe(model, self._heads)
        if self.as_in_0_2:
            routes = self._routes_in_0_2(model)
        else:
            routes = router.route([*described.values()], self.settings)
        pairs = enumerate(zip(described, routes, strict=True))
        found = {tensor: self._member(route, order, tensor) for order, (tensor, route) in pairs}
        self.left_out = [member for member in found.values() if member.route.to == "frozen"]
        return found

    def routes_in_0_2(self, held: Sequence[Held]) -> dict[str, Parameter]:
        """By name, as that release would have routed them."""
        pairs = [(name, h.tensor) for h in held for name in h.member.route.described.names]
        routes = self._routes_in_0_2(pairs if self.module is None else self.module)
        return {route.name: route for route in routes}

    def _routes_in_0_2(self, model: Model) -> router.Routes:
        described = release_0_2.describe(model, self._heads, self._had_roles_in_0_2)
        return router.routes_of_release_0_2(described, self.settings)

    def assign(self, groups: Sequence[Group], members: Mapping[torch.Tensor, Member]) -> None:
        self._by_group = [[members[tensor] for tensor in group["params"]] for group in groups]
        self._ids = [list(map(_id, group["params"])) for group in groups]
        self._choices = [group.get("use_muon") for group in groups]

    def held_in(self, groups: Sequence[Group]) -> list[Held]:
        """In the groups' order. It routes new tensors, and follows any that were swapped."""
        ids = [list(map(_id, group["params"])) for group in groups]
        if ids != self._ids:
            self.assign(groups, self._matched(groups, ids))
        if [group.get("use_muon") for group in groups] != self._choices:
            raise ValueError("a group's use_muon has changed, and a parameter is routed only once")
        return [
            Held(member, tensor, index)
            for index, (group, members) in enumerate(zip(groups, self._by_group, strict=True))
            for member, tensor in zip(members, group["params"], strict=True)
        ]

    def _matched(self, groups: Sequence[Group], ids: list[list[_Id]]) -> dict[torch.Tensor, Member]:
        tensors = [tensor for group in groups for tensor in group["params"]]
        if len(set(tensors)) != len(tensors):
            raise ValueError("a parameter is in the groups twice")
        members = [member for group in self._by_group for member in group]
        numbers = (number for group in self._ids for number, _ in group)
        before, now = dict(zip(numbers, members, strict=False)), set(map(id, tensors))
        is_by_place = len(before) < len(members) or not (
            now >= before.keys() or now <= before.keys()
        )
        if is_by_place and list(map(len, ids)) == list(map(len, self._by_group)):
            # Accelerate puts the sharded tensors in the places of the whole ones.
            found = dict(zip(tensors, members, strict=True))
        else:
            found = {tensor: before[id(tensor)] for tensor in tensors if id(tensor) in before}
        known = {t: m for t, m in found.items() if _id(t)[1] in (None, m.route.shape)}
        names = {tensor: member.name for tensor, member in found.items()}
        return known | self._routed(groups, known, names) if len(known) < len(tensors) else known

    def _routed(
        self,
        groups: Sequence[Group],
        known: Mapping[torch.Tensor, Member],
        earlier_names: Mapping[torch.Tensor, str],
    ) -> dict[torch.Tensor, Member]:
        """The tensors that are not `known`. One that is frozen for now may be trained later."""
        described = {} if self.module is None else describe(self.module, self._heads)
        named = {tensor: name for tensor, name in earlier_names.items() if tensor not in described}
        # Beside these, a bare vector can only take AdamW. Alone, it may be a matrix made flat.
        has_routed_ones = bool(known) or any(t in described for g in groups for t in g["params"])
        choices, bare = {}, {}
        for index, group in enumerate(groups):
            names = group.get("param_names") or [None] * len(group["params"])
            for place, (tensor, name) in enumerate(zip(group["params"], names, strict=True)):
                if tensor in known:
                    continue
                choices[tensor] = group.get("use_muon")
                if tensor in described or tensor in named:
                    continue
                if name is not None:
                    named[tensor] = name
                elif choices[tensor] is None and (tensor.dim() > 1 or not has_routed_ones):
                    raise ValueError(self._why_not_routed(index, place))
                else:
                    role = "convolution" if tensor.dim() > 3 else "undeclared"
                    bare[tensor] = Description(f"{index}.{place}", tuple(tensor.shape), role)
        heads = self._heads if self.module is None else ()
        described |= describe([(name, tensor) for tensor, name in named.items()], heads) | bare

        unfrozen = [replace(told, frozen=False) for told in described.values()]
        found, orders = {}, {member.order for member in known.values()}
        for order, (tensor, route) in enumerate(
            zip(described, router.route(unfrozen, self.settings), strict=True)
        ):
            if tensor not in choices:
                continue
            if choices[tensor] is not None:
                route = router.as_chosen(route, bool(choices[tensor]), self.settings)
            while order in orders:
                order += 1
            orders.add(order)
            found[tensor] = self._member(route, order, tensor)
        return found

    def _why_not_routed(self, group: int, place: int) -> str:
        advice = (
            "give the module, or (name, tensor) pairs, or beside the groups `module=`"
            if self.module is None
            else "it is not the module's. Give the module's own tensors, and not copies; under "
            "FSDP2, before any forward pass or after model.reshard(). Give any other a name"
        )
        return (
            f"nothing tells whether parameter {place} of group {group} takes Muon; {advice}, or in "
            "its group `use_muon`"
        )

    def _member(self, route: Parameter, order: int, tensor: torch.Tensor) -> Member:
        return Member(route, order, variants.chosen_by(self.settings.muon), tensor.is_contiguous())


def _id(tensor: torch.Tensor) -> _Id:
    return id(tensor), None if is_flat(tensor) or nn.parameter.is_lazy(tensor) else tensor.shape
