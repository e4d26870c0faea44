"""Joins the files that release 0.2.0 saved on each rank, each with a share of the state."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import distributed

from muond.torch._layout import Layout
from muond.torch._ranks import Ranks


def joined(state_dict: Mapping[str, Any], layout: Layout) -> dict[str, Any]:
    """Collective. If the files are not those of one save, all ranks raise ValueError."""
    (label,) = state_dict["share"]
    sets = [layout.world, *(place.shards for place in layout.places)]
    if distributed.is_initialized():
        sets.append(Ranks(layout.home, [distributed.group.WORLD]))  # type: ignore[list-item]
    ranks = next((ranks for ranks in sets if label.endswith(f" of {ranks.size}")), layout.world)
    everyone = ranks.gather((label, state_dict["param_groups"][0]["steps"]))
    for rank, (theirs, steps) in enumerate(everyone):
        if theirs != f"rank {rank} of {ranks.size}":
            raise ValueError(
                f"the state is incomplete: it is the share of {theirs}, and this is rank {rank} of "
                f"{ranks.size}. Give each rank its own"
            )
        if steps != everyone[0][1]:
            raise ValueError("the ranks' shares are of different steps")

    def whole(share: Mapping[Any, Any]) -> torch.Tensor:
        mine = {first: part.cpu() for first, part in share.items() if first != "share_of"}
        parts = {first: part for theirs in ranks.gather(mine) for first, part in theirs.items()}
        if sum(map(len, parts.values())) != math.prod(share["share_of"]):
            raise ValueError("the ranks' shares lack rows")
        return torch.cat([torch.empty(0), *map(parts.__getitem__, sorted(parts))])

    state = {
        key: {
            name: whole(value) if isinstance(value, Mapping) and "share_of" in value else value
            for name, value in entry.items()
        }
        for key, entry in state_dict["state"].items()
    }
    return {"state": state, "param_groups": state_dict["param_groups"]}
