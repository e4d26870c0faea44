"""Watches the model's tensors that are in none of the optimizer's groups."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from muond.parameters.paths import is_flat, named_tensors
from muond.torch._members import Held, Member, Members


class Outsiders:
    def __init__(self, members: Members) -> None:
        self._members = members
        # By name, the tensors of `members.left_out`.
        self._left_out: dict[str, torch.Tensor] = {}
        # By member: the layer's table of parameters and the key under which it had the tensor.
        self._slots: dict[Member, tuple[Mapping[str, object], str, torch.Tensor]] = {}

    def have_moved_in(self) -> bool:
        """Whether the model has another tensor where it had a member's. It is quick."""
        return any(table.get(key) is not tensor for table, key, tensor in self._slots.values())

    def find(self, held: Sequence[Held]) -> None:
        """Looks through the model, and refuses one that took a member's place."""
        if self._members.module is None:
            return
        tensors, names = {h.tensor for h in held}, {h.member.name: h.tensor for h in held}
        others = {n: t for n, t in named_tensors(self._members.module) if t not in tensors}
        self._left_out = {
            m.name: others[m.name] for m in self._members.left_out if m.name in others
        }
        self._find_slots(held, self._members.module)
        for member, tensor, _ in held:
            name = member.name
            # A replaced tensor may still have its last gradient.
            is_idle = tensor.grad is None or member in self._slots
            if is_idle and name in others and others[name].grad is not None:
                raise ValueError(
                    f"the model's {name} is no longer the tensor that HybridMuon was given; make "
                    "the optimizer after sharding the model or loading it with assign=True, and "
                    "under FSDP2 before any forward pass or after model.reshard()"
                )
        for member in self._members:
            shown = others.get(member.name, names.get(member.name))
            is_frozen = member.route.to == "frozen" and not member.route.described.frozen
            if is_frozen and shown is not None and shown.requires_grad and is_flat(shown):
                raise ValueError(
                    f"{member.name} is frozen by a rule, and FSDP1 could then not save the state; "
                    "use requires_grad_(False) before wrapping"
                )

    def _find_slots(self, held: Sequence[Held], model: nn.Module) -> None:
        now = {
            id(tensor): (layer._parameters, key, tensor)
            for layer in model.modules()
            for key, tensor in layer._parameters.items()
            if tensor is not None
        }
        slots = {id(slot[2]): slot for slot in self._slots.values()} | now
        self._slots = {h.member: slots[id(h.tensor)] for h in held if id(h.tensor) in slots}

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
