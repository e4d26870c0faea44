"""Runs a step in the core, with one of its sessions for each set of ranks and each device."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from muond.optim.settings import Keys, Settings
from muond.torch._layout import Layout, local, part_of
from muond.torch._members import Held
from muond.torch._native import Record, Session, has_sound_symmetric_matmul
from muond.torch._plan import Sharding
from muond.torch._state import Entry

Tensors = list[torch.Tensor | None]

# So many elements of so many gradients are compared among the ranks at each step.
_SAMPLES = 32


@dataclass(frozen=True)
class Outcome:
    """The core's StepReport over all sessions. It names a parameter by its place in `held`."""

    grad_norm: float
    clip_factor: float
    non_finite: list[int]
    collapsed: list[int]
    health: list[dict[str, Any]]
    # If ranks that should be replicas are not: a digest of this rank's gradients.
    apart: int | None


class Sessions:
    """They keep buffers between steps, and no state. `shardings` goes with `held`."""

    def __init__(
        self,
        held: Sequence[Held],
        shardings: Sequence[Sharding],
        layout: Layout,
        record: Record,
        mirrors: bool,
    ) -> None:
        self.shardings, self._layout, self.world = shardings, layout, layout.world
        kinds = (kind for m, _, _ in held for kind in [*m.kinds.values(), *m.states_per("matrix")])
        self._kinds = sorted({"master", *kinds})
        alike: dict[object, list[int]] = defaultdict(list)
        for index, ((_, tensor, _), sharding) in enumerate(zip(held, shardings, strict=True)):
            alike[sharding.shards.members, tensor.device, sharding.is_replicated].append(index)
        self._sessions = [
            (self._session(held, indices, record, mirrors), indices) for indices in alike.values()
        ]
        self._are_replicated = [sharding.is_replicated for sharding in shardings]

        # Those whose gradient every rank should have whole.
        self._copied = [i for i, s in enumerate(shardings) if s.is_replicated or s.is_dealt]

        def column(values: Sequence[int]) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int64, device="cpu")[:, None].to(layout.home)

        self._counted = column([sharding.is_counted for sharding in shardings])
        # Odd factors that differ by parameter, so that a change in any one moves the digest.
        self._factors = column([(2 * i + 1) * flag for i, flag in enumerate(self._are_replicated)])

    def _session(
        self, held: Sequence[Held], indices: Sequence[int], record: Record, mirrors: bool
    ) -> Session:
        first, device = self.shardings[indices[0]], held[indices[0]].tensor.device
        if mirrors and device.type == "cuda" and not has_sound_symmetric_matmul(device):
            raise RuntimeError(
                f"muond's symmetric matmul differs from PyTorch's on {device}; give HybridMuon "
                'kernels="plain"'
            )
        session, own = Session(record), set(indices)
        for index, ((member, tensor, _), sharding) in enumerate(
            zip(held, self.shardings, strict=True)
        ):
            if index in own:
                session.add(member.route, tensor.dtype, sharding.shape, sharding.boxes)
            else:
                session.skip()
        replicas = self.world if first.is_replicated else self._layout.alone
        ranks = first.shards.for_the_core(), replicas.for_the_core()
        session.start(self._kinds, device, *ranks, mirrors)
        return session

    def step(
        self,
        held: Sequence[Held],
        gradients: Tensors,
        entries: Sequence[Entry],
        tunings: Sequence[tuple[float, ...]],
        divisor: float,
        measures: bool,
        are_alike: bool,
    ) -> Outcome:
        """Collective. With `are_alike`, replicas have one state, and miss the same gradients."""
        weights = [local(tensor).detach() for _, tensor, _ in held]
        # The core reads rows, so a channels_last weight is updated through a copy.
        in_rows = [weight.contiguous() for weight in weights]
        state, scores = _state_by_kind(self._kinds, held, entries)
        counts = [entry["step"] for entry in entries]
        numbers = [value for tuning in tunings for value in tuning]
        tensors = self._own_parts(in_rows), self._own_parts(gradients), counts
        try:
            sums = [session.begin_step(*tensors, state) for session, _ in self._sessions]
            total, apart = self._add_up(sums, gradients, are_alike)
            reports = [
                session.finish_step(
                    numbers, total, divisor, measures,
                    apart is None and self._are_replicated[indices[0]],
                )
                for session, indices in self._sessions
            ]  # fmt: skip
        finally:
            for session, _ in self._sessions:
                session.release()

        self._send_dealt_rows(in_rows, gradients)
        for weight, updated in zip(weights, in_rows, strict=True):
            if updated is not weight:
                weight.copy_(updated)
        for single, joined in scores:
            torch._foreach_copy_(single, list(joined.unbind()))
        torch.autograd.graph.increment_version(
            [weight for weight, g in zip(weights, gradients, strict=True) if g is not None]
        )
        return Outcome(
            grad_norm=reports[0].grad_norm,
            clip_factor=reports[0].clip_factor,
            non_finite=reports[0].non_finite,
            collapsed=[index for report in reports for index in report.collapsed],
            health=[stats for report in reports for stats in report.health],
            apart=apart,
        )

    def _own_parts(self, tensors: Sequence[torch.Tensor | None]) -> Tensors:
        return [
            part_of(tensor, sharding.box) if sharding.is_dealt and tensor is not None else tensor
            for tensor, sharding in zip(tensors, self.shardings, strict=True)
        ]

    def _add_up(
        self, sums: list[torch.Tensor], gradients: Tensors, are_alike: bool
    ) -> tuple[torch.Tensor, int | None]:
        """Collective. The exact squares of each parameter's gradient, and `Outcome.apart`."""
        world = self.world
        mine = functools.reduce(torch.add, (part.to(self._layout.home) for part in sums))
        if world.size == 1:
            return mine, None
        counted = mine * self._counted
        # The last word counts values that are not finite, which stop all ranks wherever they are.
        counted[:, -1] = mine[:, -1]
        if not self._copied:
            world.add_up(counted)
            return counted, None
        digests = mine.new_zeros(world.size)
        digests[world.rank] = (mine * self._factors).cumsum(1).sum() + self._sample(gradients)
        both = torch.cat([counted.view(-1), digests])
        world.add_up(both)
        total, found = both[: -world.size].view_as(mine), both[-world.size :].tolist()
        if are_alike and len(set(found)) == 1:
            return total, None
        if any(sharding.is_dealt for sharding in self.shardings):
            raise ValueError(
                "the ranks have different gradients or states, and with shard_state each reads "
                "only its share. Step only on gradients that DistributedDataParallel has reduced, "
                "or leave out shard_state"
            )
        return mine if all(self._are_replicated) else total, found[world.rank]

    def _sample(self, gradients: Tensors) -> torch.Tensor | int:
        """A digest of a few elements. Squares miss signs, and a share's miss the other shares."""
        present = [g for index in self._copied if (g := gradients[index]) is not None]
        samples = [
            g.view(-1)[:: g.numel() // _SAMPLES + 1].to(self._layout.home, torch.float32)
            for g in present[:: len(present) // _SAMPLES + 1]
        ]
        return torch.cat(samples).view(torch.int32).cumsum(0).sum() if samples else 0

    def _send_dealt_rows(self, weights: Sequence[torch.Tensor], gradients: Tensors) -> None:
        sends, receives, me = [], [], self.world.rank
        for weight, gradient, sharding in zip(weights, gradients, self.shardings, strict=True):
            for peer, box in enumerate(sharding.boxes if sharding.is_dealt else ()):
                if peer != me and gradient is not None:
                    sends.append((peer, part_of(weight, sharding.box)))
                    receives.append((peer, part_of(weight, box)))
        self.world.exchange(sends, receives)


def _state_by_kind(
    kinds: Sequence[str], held: Sequence[Held], entries: Sequence[Entry]
) -> tuple[list[Tensors], list[tuple[list[torch.Tensor], torch.Tensor]]]:
    """As the core takes it; and each parameter's numbers per matrix, apart and as it has them."""
    state: dict[str, Tensors] = {kind: [None] * len(held) for kind in kinds}
    scores = []
    for index, ((member, _, _), entry) in enumerate(zip(held, entries, strict=True)):
        try:
            for key, kind in member.kinds.items():
                state[kind][index] = local(entry[key])
            if "master" in entry:
                state["master"][index] = local(entry["master"])
            if not (torch.is_tensor(entry["step"]) and entry["step"].is_cpu):
                entry["step"] = torch.as_tensor(entry["step"], dtype=torch.float32, device="cpu")
            for kind in member.states_per("matrix"):
                single = list(entry[kind].values())
                # A tensor without elements has no matrix.
                joined = torch.stack(single) if single else torch.empty(0, dtype=torch.float32)
                state[kind][index] = joined = joined.cpu()
                scores += [(single, joined)] if single else []
        except KeyError as error:
            raise ValueError(f"the state lacks the {error.args[0]} of {member.name}") from None
    return list(state.values()), scores


def record_of(settings: Settings, max_grad_norm: float) -> Record:
    """The core's Record."""
    keys = _flat("muon", settings.muon) | _flat("adamw", settings.adamw)
    return keys | {"max_grad_norm": float(max_grad_norm)}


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
