"""The settings in the optimizer's groups, in both of its forms, which each step reads anew."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from muond.optim.keys import refuse
from muond.optim.settings import Block, Settings, read_in_block, resolve
from muond.torch._members import Group, Held, Member

# torch.optim.AdamW's.
_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.01}
_IN_A_GROUP = ("lr", "weight_decay", "momentum", "eps")
_UNSUPPORTED = {
    "amsgrad": "muond does not have AMSGrad",
    "capturable": "a step waits for the device once, so no CUDA graph can hold it",
    "differentiable": "autograd cannot see into a step",
}


def with_two_rates(muon: Block | None, adamw: Block | None, routes: Any) -> Settings:
    return resolve(_with_plain_rate(muon), _with_plain_rate(adamw), routes)


def with_one_rate(given: Block, muon: Block | None, adamw: Block | None, routes: Any) -> Settings:
    """`given` has those of AdamW's arguments that the caller gave, and Muon's `momentum`."""
    if adamw is not None:
        refuse("adamw", "goes with a module and two rates; here, give lr, betas and eps themselves")
    muon = dict(muon or {})
    for key in muon.keys() & (_DEFAULTS.keys() | given.keys() & {"momentum"}):
        refuse(f"muon.{key}", f"here one {key} serves all of a group; give it as {key}=")
    shared = _with_plain_rate(_DEFAULTS | {key: given[key] for key in _DEFAULTS if key in given})
    if "lr_adjust" not in muon:
        muon.setdefault("adjust_lr_fn", "match_rms_adamw")
    muon |= {key: given[key] for key in given.keys() & {"momentum"}}
    of_adamw = {key: given[key] for key in given.keys() & {"betas", "eps"}}
    return resolve(muon | shared, of_adamw | shared, routes)


def _with_plain_rate(block: Any) -> Any:
    """A rate may come as a scalar tensor. Only a scheduler can make it a function of the step."""
    if not isinstance(block, Mapping) or "lr" not in block:
        return block
    rate = block["lr"]
    if hasattr(rate, "item"):
        return {**block, "lr": rate.item() if rate.reshape(-1).shape == (1,) else rate.tolist()}
    return {**block, "lr": repr(rate)} if callable(rate) else block


def check_switches(**switches: object) -> None:
    for key, is_on in switches.items():
        if is_on:
            refuse(key, _UNSUPPORTED[key])


def restore(group: Group, saved: Group) -> None:
    """Takes a saved group's values, and shares none with it."""
    values = {key: value for key, value in saved.items() if key not in ("params", "param_names")}
    group.update(copy.deepcopy(values))


@dataclass(frozen=True)
class Form:
    """With two rates, Muon and AdamW each have a group. With one, the groups are the caller's."""

    settings: Settings
    has_two_rates: bool

    def defaults(self, takes_muon: bool = True) -> Group:
        muon, adamw = self.settings.muon, self.settings.adamw
        values = {"lr": muon.lr, "momentum": muon.momentum, "weight_decay": muon.weight_decay}
        if not self.has_two_rates:
            return values | {"betas": adamw.betas, "eps": adamw.eps, "maximize": False}
        if takes_muon:
            return values
        rate = adamw.lr / self.settings.adamw_divisor
        return {"lr": rate, "momentum": adamw.betas[0], "weight_decay": adamw.weight_decay}

    def by_route(self, members: Mapping[torch.Tensor, Member]) -> list[Group]:
        """Muon's group and AdamW's, leaving out one without parameters."""
        groups = []
        for name in ("muon", "adamw"):
            chosen = {
                tensor: member.name
                for tensor, member in sorted(members.items(), key=lambda pair: pair[1].order)
                if member.route.to != "frozen" and member.takes_muon == (name == "muon")
            }
            group = {"params": [*chosen], "param_names": [*chosen.values()], "name": name}
            groups += [group | self.defaults(name == "muon")] if chosen else []
        return groups

    def regrouped(self, groups: list[Group], held: Sequence[Held]) -> list[Group]:
        """For members whose routes have changed. Groups that the caller made stay as they are."""
        ours = [i for i, group in enumerate(groups[:2]) if group.get("name") in ("muon", "adamw")]
        if not self.has_two_rates:
            return groups
        members = {tensor: member for member, tensor, group in held if group in ours}
        return self.by_route(members) + groups[len(ours) :]

    def spares_decay(self, member: Member) -> bool:
        """With one rate, a group's decay is AdamW's, and Hyperball has none."""
        return member.takes_muon and self.settings.muon.hyperball and not self.has_two_rates

    def tunings(self, groups: Sequence[Group], held: Sequence[Held]) -> list[tuple[float, ...]]:
        """For each member, the core's Tuning. Raises ValueError for a value out of range."""
        with_muon = {group for member, _, group in held if member.takes_muon}
        values = [self._read(group, i, i in with_muon) for i, group in enumerate(groups)]
        tunings = []
        for member, _, group in held:
            route = member.route
            lr, decay, *rest = values[group][not member.takes_muon]
            if route.weight_decay is not None or route.to == "adam" or self.spares_decay(member):
                decay = route.weight_decay or 0.0
            tunings.append((lr * route.lr_scale, decay, *rest))
        return tunings

    def _read(self, group: Group, index: int, has_muon: bool) -> list[tuple[float, ...]]:
        """The Tunings of its parameters under Muon and under AdamW, before any rule."""
        title = str(group.get("name", f"param_groups[{index}]"))
        muon, adamw = self.settings.muon, self.settings.adamw
        check_switches(**{key: group[key] for key in group.keys() & _UNSUPPORTED.keys()})
        for key in group.keys() & vars(muon).keys() - set(_IN_A_GROUP):
            if read_in_block("muon", title, key, group[key]) != getattr(muon, key):
                refuse(f"{title}.{key}", "is one for all groups; give it in `muon=`")

        given = self.defaults(has_muon) | _with_plain_rate(group)
        lr, decay, momentum = (read_in_block("muon", title, k, given[k]) for k in _IN_A_GROUP[:3])
        lr_adamw, betas = lr / self.settings.adamw_divisor, adamw.betas
        if self.has_two_rates and has_muon:
            # A group that was added with both routes keeps the ratio of the two rates.
            lr_adamw = lr_adamw * adamw.lr / muon.lr if muon.lr else lr_adamw
        elif self.has_two_rates:
            lr_adamw, betas = lr, (momentum, betas[1])
        betas = read_in_block("adamw", title, "betas", given.get("betas", betas))
        eps = read_in_block("adamw", title, "eps", given.get("eps", adamw.eps))
        return [(lr, decay, momentum, 0.0, 0.0), (lr_adamw, decay, *betas, eps)]

    def has_lost_a_rate(self, groups: Sequence[Group]) -> bool:
        """Whether a loop has written one rate into both groups, which were given two."""
        if not self.has_two_rates or [group.get("name") for group in groups[:2]] != [
            "muon",
            "adamw",
        ]:
            return False
        muon, adamw = groups[:2]
        # A scheduler may take both down to one floor, and then leaves their first rates in them.
        is_alike = all(muon.get(key) == adamw.get(key) for key in ("lr", "initial_lr"))
        return is_alike and muon["lr"] > 0 and self.defaults()["lr"] != self.defaults(False)["lr"]
