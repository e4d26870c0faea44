"""Reads the state of torch.optim.Muon and AdamW, and of Dion's Muon and NorMuon."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from muond.torch import _state
from muond.torch._members import Group, Member
from muond.torch._state import Entry


def entry_from(
    theirs: Mapping[str, Any],
    group: Group,
    member: Member,
    tensor: torch.Tensor,
    momentum_weight: float,
) -> Entry:
    """`momentum_weight` is what a gradient is multiplied by when it enters muond's momentum."""
    entry = _state.new_entry(member, tensor)
    if not theirs:
        return entry
    name = member.name
    if "max_exp_avg_sq" in theirs:
        raise ValueError(f"{name} was trained with amsgrad, which muond does not have")
    algorithm = _algorithm(theirs, group)
    if algorithm not in ("muon", "normuon", "adamw"):
        raise ValueError(f"{name} was trained by {algorithm}, which muond does not have")
    if (algorithm != "adamw") != member.takes_muon:
        there = "AdamW" if algorithm == "adamw" else "Muon"
        raise ValueError(
            f"{name} was trained by {there}, and here takes {member.route.to}; add a route"
        )
    if algorithm == "normuon" and member.kinds.get("variance") != "neuron_variance":
        raise ValueError(f"{name} was trained by NorMuon; give muon a normuon_beta2, by rows")

    if "momentum_buffer" in theirs:
        # PyTorch's momentum is an average. It counts no steps, and only the first differs here.
        factor = momentum_weight / (1 - group["momentum"])
        step, found = 1, {"momentum": theirs["momentum_buffer"].float() * factor}
    elif "exp_avg" in theirs:
        step = theirs["step"]
        found = {"momentum": theirs["exp_avg"], "variance": theirs["exp_avg_sq"]}
    elif algorithm == "adamw":
        step = theirs.get("step_dev", group["step"])
        found = {"momentum": theirs["momentum"], "variance": theirs["variance"]}
    else:
        # Dion's momentum is a sum.
        step, found = group["step"], {"momentum": theirs["momentum"].float() * momentum_weight}
        if algorithm == "normuon":
            found["variance"] = _by_element(theirs["variance_neuron"], member)
    for key, value in found.items():
        entry[key] = _state.fitted(key, value, member, tensor, None, copy=True)
    return entry | {"step": _state.number(step)}


def _algorithm(theirs: Mapping[str, Any], group: Group) -> str:
    if "algorithm" in group:
        return str(group["algorithm"])
    if "momentum_buffer" in theirs and "ns_steps" in group:
        return "muon"
    return "adamw" if "exp_avg_sq" in theirs else "an optimizer with the state " + ", ".join(theirs)


def _by_element(variance: Any, member: Member) -> torch.Tensor:
    """Dion has one number for each run along the last axis."""
    route = member.route
    if route.axes or route.neuron_size != route.shape[-1]:
        raise ValueError(f"{member.name} has other neurons here than in Dion's NorMuon")
    whole = variance.full_tensor() if hasattr(variance, "full_tensor") else variance
    return whole.expand(route.shape)  # type: ignore[no-any-return]
