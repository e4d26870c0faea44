"""Takes the optimizer's groups and state through a step, and plans anew whenever they change."""

from __future__ import annotations

import zlib
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import distributed
from torch.distributed.tensor import DTensor

from muond.parameters.paths import is_flat
from muond.torch import _history, _plan, _state
from muond.torch._ddp import DdpFinder
from muond.torch._groups import Form
from muond.torch._layout import Layout, is_sharded, local, signature
from muond.torch._members import Group, Held, Member, Members
from muond.torch._native import Record
from muond.torch._outsiders import Outsiders
from muond.torch._plan import Sharding
from muond.torch._ranks import backends_of
from muond.torch._reports import Monitor
from muond.torch._session import Sessions
from muond.torch._state import LIKE_THE_PARAMETER, Entry

State = MutableMapping[torch.Tensor, Entry]


class Stepper:
    def __init__(
        self,
        members: Members,
        form: Form,
        record: Record,
        group: distributed.ProcessGroup | None,
        shards_state: bool,
        mirrors: bool,
    ) -> None:
        self._members, self._form, self._record = members, form, record
        self._group, self._shards_state, self._mirrors = group, shards_state, mirrors
        self._finder = DdpFinder(members.module)
        # Whether DDP's ranks take this step together, and whether they ever can.
        self._is_with_ddp, self._can_be_with_ddp = False, True
        self._signature: list[object] | None = None
        self._layout: Layout | None = None
        # None until the ranks have agreed on the layout.
        self._sessions: Sessions | None = None
        self._dealt: dict[Member, Sharding] = {}
        # The tensors under which `state` had each member's entry at the last look.
        self._keys: dict[Member, torch.Tensor] = {}
        self.outsiders = Outsiders(members)

    def __reduce__(self) -> Any:
        return Stepper, (self._members, self._form, self._record, None, False, self._mirrors)

    def start_anew(self) -> None:
        """For a state that has been replaced."""
        self._sessions, self._dealt, self._keys = None, {}, {}

    def has_dealt_state(self) -> bool:
        return bool(self._dealt)

    def check(self, groups: Sequence[Group]) -> None:
        """Raises now what the first step would."""
        held = self._members.held_in(groups)
        self._form.tunings(groups, held)
        if not any(tensor.is_meta for _, tensor, _ in held):
            self.layout_of(self.trained(held, {}))
            self.outsiders.find(held)

    def trained(self, held: Sequence[Held], state: State) -> list[Held]:
        """In the model's order: those that have state or need it.

        State follows a tensor that a trainer swaps for its shard. Any other new tensor starts anew.
        """
        for member, tensor, _ in held:
            if (key := self._keys.get(member, tensor)) is not tensor and key in state:
                entry = state.pop(key)
                if isinstance(tensor, DTensor) and not isinstance(key, DTensor):
                    state[tensor] = entry
        trained = [
            h
            for h in held
            if h.member.route.to != "frozen"
            and (h.tensor.requires_grad or h.tensor.grad is not None or state.get(h.tensor))
        ]
        return sorted(trained, key=lambda h: h.member.order)

    def layout_of(self, held: Sequence[Held]) -> Layout:
        return Layout(held, self._members.module, *self._partners(held), self._shards_state)

    def _partners(self, held: Sequence[Held]) -> tuple[Any, distributed.ProcessGroup | None]:
        """DDP's wrapper and the caller's group, where their ranks are sure to take this step."""
        if self._finder.is_joined() and self._shards_state:
            raise ValueError(
                "under DDP's join() each rank steps alone, and needs shard_state=False"
            )
        if self._shards_state or any(is_sharded(tensor) for _, tensor, _ in held):
            return self._finder.ddp, self._group
        group = None if self._finder.is_joined() else self._group
        return self._finder.ddp if self._is_with_ddp or group is not None else None, group

    def with_state(self, groups: Sequence[Group], state: State) -> list[Held]:
        """Makes the entries that are missing, so that a loader finds tensors to fill."""
        held = self._members.held_in(groups)
        trained = self.trained(held, state)
        if all(_is_placed(tensor) for _, tensor, _ in trained):
            self._entries(trained, state)
        return held

    def _entries(self, trained: Sequence[Held], state: State) -> list[Entry]:
        for member, tensor, _ in trained:
            if not state.get(tensor):
                state[tensor] = _state.new_entry(member, tensor, self._dealt.get(member))
        self._keys = {member: tensor for member, tensor, _ in trained}
        return [state[tensor] for _, tensor, _ in trained]

    def step(
        self,
        groups: Sequence[Group],
        state: State,
        monitor: Monitor,
        divisor: float,
        may_overflow: bool,
    ) -> None:
        """Collective."""
        held = self._members.held_in(groups)
        trained = self.trained(held, state)
        tunings = self._form.tunings(groups, trained)
        gradients = [_gradient(h, bool(groups[h.group].get("maximize"))) for h in trained]
        if any(gradient is None for gradient in gradients) or self.outsiders.have_moved_in():
            self.outsiders.find(held)
        self.outsiders.check()
        if not trained:
            return
        self._is_with_ddp = self._finder.look([h.tensor for h in trained]) and self._can_be_with_ddp
        layout = self._present_layout(trained)
        if _only_asks_for_state(trained, gradients, tunings, state, layout):
            self._entries(trained, state)
            return

        counts = groups[0]
        number = counts["steps"] + 1
        likeness = _likeness(trained, gradients, tunings, state, layout)
        are_stale, measures, steps, histories, likenesses = layout.world.table([
            self._sessions is None, monitor.measures(number), counts["steps"], counts["history"],
            likeness,
        ])  # fmt: skip
        are_alike = _history.are_the_same(steps, histories) and len(set(likenesses)) == 1
        if self._sessions is None or any(are_stale):
            self.outsiders.find(held)
            self._sessions = self._plan_or_go_alone(trained, state)

        entries = self._entries(trained, state)
        outcome = self._sessions.step(
            trained, gradients, entries, tunings, divisor, any(measures), are_alike
        )
        is_alone = self._sessions.world.size == 1 and distributed.is_initialized()
        apart = 0 if is_alone and distributed.get_world_size() > 1 else outcome.apart
        counts["steps"] = number
        counts["skipped_steps"] += bool(outcome.non_finite)
        counts["history"] = _history.after(counts["history"], outcome.grad_norm, apart)
        monitor.take_in(outcome, [member for member, _, _ in trained], number, may_overflow)
        if self._form.has_lost_a_rate(groups):
            monitor.warn_once(
                "Muon's group and AdamW's were given different rates, and now have the same. For a "
                "loop that writes one rate into all groups, make it as HybridMuon(model, lr=...)"
            )
        is_chosen = self._form.settings.rules or len(held) == 1 or "use_muon" in groups[0]
        if not (is_chosen or any(member.takes_muon for member, _, _ in held)):
            monitor.warn_once("no parameter takes Muon; explain() has the reasons")

    def _present_layout(self, trained: Sequence[Held]) -> Layout:
        now = [*signature(trained), *self._partners(trained)]
        if self._layout is None or now != self._signature:
            self._layout, self._signature, self._sessions = self.layout_of(trained), now, None
        return self._layout

    def _plan_or_go_alone(self, trained: Sequence[Held], state: State) -> Sessions:
        """DDP's ranks may each step other parameters, as under ZeroRedundancyOptimizer."""
        layout = self._present_layout(trained)
        try:
            return self._plan(trained, state, layout)
        except _plan.DifferentParametersError:
            self._is_with_ddp = self._can_be_with_ddp = False
            if (alone := self._present_layout(trained)) is layout:
                raise
            return self._plan(trained, state, alone)

    def _plan(self, trained: Sequence[Held], state: State, layout: Layout) -> Sessions:
        """Collective. If the weights have been moved, cast or sharded, the state follows."""
        shardings = _plan.agree(trained, layout, self._dealt if self._shards_state else None)
        pairs = list(zip(trained, shardings, strict=True))
        self._dealt = {h.member: sharding for h, sharding in pairs if sharding.is_dealt}
        for (member, tensor, _), sharding in pairs:
            if entry := state.get(tensor):
                _state.fit(entry, member, tensor, sharding)
        entries = self._entries(trained, state)
        if any(is_flat(tensor) for _, tensor, _ in trained):
            _fill_in_numbers(trained, entries, layout)
        return Sessions(trained, shardings, layout, self._record, self._mirrors)

    def gather(
        self, groups: Sequence[Group], state: State, to: int | None
    ) -> dict[torch.Tensor, Entry] | None:
        """Collective. The whole state, or None on a rank that has it or is not to get it."""
        trained = self.trained(self._members.held_in(groups), state)
        layout = self._present_layout(trained)
        world = layout.world
        if not (self._dealt or any(is_sharded(tensor) for _, tensor, _ in trained)):
            return None
        if to is not None and not 0 <= to < world.size:
            raise ValueError(f"there is no rank {to} among {world.size}")
        (are_stale,) = world.table([self._sessions is None])
        if self._sessions is None or any(are_stale):
            self._sessions = self._plan(trained, state, layout)
        wanting = world.members if to is None else [world.members[to]]
        gathered = {}
        for (member, tensor, _), entry, sharding in zip(
            trained, self._entries(trained, state), self._sessions.shardings, strict=True
        ):
            gathered[tensor] = dict(entry)
            for key in LIKE_THE_PARAMETER:
                if key in entry and (whole := sharding.gather(entry[key], wanting)) is not None:
                    gathered[tensor][key] = whole.view(member.route.shape)
        return gathered if world.members[world.rank] in wanting else None


def _gradient(held: Held, maximizes: bool) -> torch.Tensor | None:
    member, tensor, _ = held
    gradient = tensor.grad
    if gradient is None:
        return None
    if gradient.layout != torch.strided:
        raise ValueError(f"the gradient of {member.name} is sparse; give its layer sparse=False")
    # Sequence parallelism leaves a norm's gradient as partial sums.
    if isinstance(gradient, DTensor) and isinstance(tensor, DTensor):
        if gradient.placements != tensor.placements:
            gradient = gradient.redistribute(placements=tensor.placements)
        gradient = local(gradient)
    return (-gradient if maximizes else gradient).contiguous()


def _likeness(
    trained: Sequence[Held],
    gradients: Sequence[torch.Tensor | None],
    tunings: Sequence[tuple[float, ...]],
    state: State,
    layout: Layout,
) -> int:
    """A digest of what replicas must share: absent gradients, momenta and update counts."""
    if layout.world.size == 1:
        return 0
    found = [
        (gradient is None, momentum, float(state.get(tensor, {}).get("step", 0)))
        for (_, tensor, _), gradient, (_, _, momentum, *_), place in zip(
            trained, gradients, tunings, layout.places, strict=True
        )
        if len(place.copies) == layout.world.size
    ]
    return zlib.crc32(repr(found).encode())


def _is_placed(tensor: torch.Tensor) -> bool:
    """Accelerate asks for the state before it moves and shards the weights, which may be huge."""
    if tensor.is_cpu and not isinstance(tensor, DTensor) and distributed.is_initialized():
        return "cpu" in backends_of(None) or is_flat(tensor)
    return not tensor.is_meta


def _only_asks_for_state(
    trained: Sequence[Held],
    gradients: Sequence[torch.Tensor | None],
    tunings: Sequence[tuple[float, ...]],
    state: State,
    layout: Layout,
) -> bool:
    """Checkpointers have an optimizer make its state by a step at rate 0 on gradients of zeros.

    That must not count as a step. The ranks of a shard decide together, since one's part of a real
    gradient may be zeros.
    """
    if any(tuning[0] for tuning in tunings):
        return False
    is_real = any(
        gradient is not None and (bool(state.get(tensor)) or bool(gradient.any()))
        for (_, tensor, _), gradient in zip(trained, gradients, strict=True)
    )
    is_lacking = not all(state.get(tensor) for _, tensor, _ in trained)
    is_whole = all(place.shards.size == 1 for place in layout.places)
    real, lacking = (layout.alone if is_whole else layout.world).table([is_real, is_lacking])
    return any(lacking) and not any(real)


def _fill_in_numbers(trained: Sequence[Held], entries: Sequence[Entry], layout: Layout) -> None:
    """Collective. FSDP1 loads no state on a rank for a parameter of which that holds nothing."""
    everyone = layout.world.gather([
        {k: v for k, v in entry.items() if k not in LIKE_THE_PARAMETER} if tensor.numel() else {}
        for (_, tensor, _), entry in zip(trained, entries, strict=True)
    ])  # fmt: skip
    for index, ((_, tensor, _), entry) in enumerate(zip(trained, entries, strict=True)):
        if not tensor.numel():
            entry |= next((theirs[index] for theirs in everyone if theirs[index]), {})
