"""Watches the model's tensors that are in none of the optimizer's groups."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from muond.parameters.paths import is_flat, named_tensors
from muond.torch._members import Held, Members


class Outsiders:
    def __init__(self, members: Members) -> None:
        self._members = members
        # By name, the tensors of `members.left_out`.
        self._left_out: dict[str, torch.Tensor] = {}

    def find(self, held: Sequence[Held]) -> None:
        """Looks through the model, and refuses one that took a member's place."""
        if self._members.module is None:
            return
        tensors, names = {h.tensor for h in held}, {h.member.name: h.tensor for h in held}
        others = {n: t for n, t in named_tensors(self._members.module) if t not in tensors}
        self._left_out = {
            m.name: others[m.name] for m in self._members.left_out if m.name in others
        }
        for name in others:
            if name in names and others[name].grad is not None and names[name].grad is None:
                raise ValueError(
                    f"the model's {name} is no longer the tensor that HybridMuon was given; make "
                    "the optimizer after sharding the model or loading it with assign=True, and "
                    "under FSDP2 before any forward pass or after model.reshard()"
                )
        for member in self._members:
            tensor = others.get(member.name, names.get(member.name))
            is_frozen = member.route.to == "frozen" and tensor is not None and tensor.requires_grad
            if is_frozen and is_flat(tensor) and not member.route.described.frozen:  # type: ignore[arg-type]
                raise ValueError(
                    f"{member.name} is frozen by a rule, and FSDP1 could then not save the state; "
                    "use requires_grad_(False) before wrapping"
                )

    def check(self) -> None:
        """Refuses a step that would pass over a parameter that has thawed."""
        for member in self._members.left_out:
            tensor = self._left_out.get(member.name)
            if tensor is None or not member.route.described.frozen or member.route.is_sent:
                continue
            if tensor.requires_grad and tensor.grad is not None:
                raise ValueError(
                    f"{member.name} was frozen when HybridMuon was made, and now has a gradient; "
                    "to train it from now on, give it to add_param_group"
                )

    def ruled_out(self) -> list[torch.Tensor]:
        """The tensors that a rule keeps out of the groups, though they get gradients."""
        names = (member.name for member in self._members.left_out if member.route.is_sent)
        return [self._left_out[name] for name in names if name in self._left_out]
