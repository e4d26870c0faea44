"""Checks a whole `state_dict` against an optimizer, before anything of that optimizer changes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from muond.optim import routes as router
from muond.torch import _groups, _saved, _shares_0_2
from muond.torch._groups import Form
from muond.torch._members import Group, Held, Member, Members
from muond.torch._state import Entry
from muond.torch._stepper import State, Stepper


@dataclass(frozen=True)
class Loaded:
    entries: dict[torch.Tensor, Entry]
    # On the saved routes; `rerouted` are those for which today's defaults differ.
    held: Sequence[Held]
    rerouted: Sequence[Member]
    groups: list[Group]
    saved_groups: Sequence[Group]
    has_other_group_count: bool

    def into_groups(self, members: Members) -> list[Group]:
        """Gives the members their saved routes, and the groups their saved settings."""
        members.assign(self.groups, {tensor: member for member, tensor, _ in self.held})
        self.groups[0]["history"] = 0
        for group, saved in zip(self.groups, self.saved_groups, strict=True):
            _groups.restore(group, saved)
        self.groups[0]["route_texts"] = ""
        return self.groups

    def warn(self, form: Form) -> None:
        router.warn_of_other_defaults(tuple(m.route for m in self.rerouted), form.settings)
        if self.has_other_group_count:
            router.warn(
                "the state has another number of groups, which a scheduler that exists already "
                'may not bear; give HybridMuon routes_of="0.2", or make the scheduler now'
            )


def read(
    state_dict: dict[str, Any],
    form: Form,
    members: Members,
    live_groups: list[Group],
    live: State,
    stepper: Stepper,
) -> Loaded:
    """Raises ValueError for a state that does not fit."""
    saved_groups = _saved.groups_in(state_dict, form.settings.conventions.averages_momentum)
    before = members.held_in(live_groups)
    if "share" in state_dict:
        state_dict = _shares_0_2.joined(state_dict, stepper.layout_of(before))
    saved = _saved.entries_in(state_dict["state"], saved_groups, before, form.has_two_rates)
    held = _saved.on_saved_routes(members, before, saved)
    rerouted = [now.member for now, then in zip(held, before, strict=True) if now[0] != then[0]]
    groups = form.regrouped(live_groups, held) if rerouted else live_groups
    is_begun = saved_groups[0]["steps"] > 0 or any(entry.get("step") for entry in saved)
    for (member, tensor, _), entry in zip(held, saved, strict=True):
        # torch.distributed.checkpoint drops the state of a parameter that is frozen for now.
        is_due = form.has_two_rates and is_begun and tensor.requires_grad
        if entry or (is_due and not _saved.holds_none(tensor)):
            _saved.check(entry, member)
    sizes = [[len(group["params"]) for group in some] for some in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(f"the state's groups have {sizes[0]} parameters, and these {sizes[1]}")

    # Before a first step there is nothing to take, and the weights may not be placed yet.
    entries = {
        tensor: _saved.for_training(entry, member, tensor, live.get(tensor, {}))
        for (member, tensor, _), entry in zip(held, saved, strict=True)
        if entry and is_begun
    }
    return Loaded(entries, held, rerouted, groups, saved_groups, len(groups) != len(live_groups))
