"""A set of ranks, and all that the optimizer and its core send among them."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import distributed

from muond.torch._native import callback

Group = distributed.ProcessGroup
# A peer's place among the ranks, and a contiguous tensor.
Transfer = tuple[int, torch.Tensor]

# Far from the small tags of the trainer's own transfers.
_FIRST_TAG = 0x6D750000
_BY_NUMBER: weakref.WeakValueDictionary[int, Ranks] = weakref.WeakValueDictionary()


class Ranks:
    """This rank with others: those of one process group, or of a mesh that has one for each axis.

    `members` are their global ranks. `home` is the device on which NCCL takes this rank's tensors.
    Every method is collective, but for `exchange`, in which only the peers take part.
    """

    def __init__(
        self, home: torch.device, groups: Sequence[Group] = (), members: Sequence[int] = ()
    ) -> None:
        me = distributed.get_rank() if distributed.is_initialized() else 0
        groups = [group for group in groups if group.size() > 1]
        if len(groups) > 1 and len(members) == distributed.get_world_size():
            groups = [distributed.group.WORLD]  # type: ignore[list-item]
        if len(groups) < 2:
            members = distributed.get_process_group_ranks(groups[0]) if groups else [me]
        self.members = tuple(members)
        self.rank, self.size = self.members.index(me), len(self.members)
        self._groups, self._home = groups, home
        _BY_NUMBER[id(self)] = self

    def for_the_core(self) -> list[int]:
        return [id(self), self.rank, self.size]

    def add_up(self, values: torch.Tensor) -> None:
        """In place. They are integers, so the order of the sum does not matter."""
        for group in self._groups if values.numel() else ():
            on_wire = values.to(self._wire(group, values.device))
            distributed.all_reduce(on_wire, group=group)
            if on_wire is not values:
                values.copy_(on_wire)

    def table(self, numbers: Sequence[int]) -> list[tuple[int, ...]]:
        """For each of these integers, its value on every rank."""
        if self.size == 1:
            return [(number,) for number in numbers]
        found = torch.zeros(len(numbers), self.size, dtype=torch.int64, device="cpu")
        found[:, self.rank] = torch.tensor(numbers, device="cpu")
        self.add_up(found)
        return list(map(tuple, found.tolist()))

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which must be one that pickles."""
        found = {self.rank: value}
        for group in self._groups:
            parts: list[Any] = [None] * group.size()
            with torch.cuda.device(self._home if self._home.type == "cuda" else -1):
                distributed.all_gather_object(parts, found, group=group)
            found = {rank: theirs for part in parts for rank, theirs in part.items()}
        return [found[rank] for rank in range(self.size)]

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        """A rank's kth send to a peer fills that peer's kth receive from it."""
        if not (sends or receives):
            return
        is_direct = len(self._groups) == 1
        group: Any = self._groups[0] if is_direct else distributed.group.WORLD
        wire = self._wire(group, (sends or receives)[0][1].device)
        # Both ends of a transfer are in the same round, which has at most two for a peer.
        rounds: dict[int, list[tuple[bool, int, torch.Tensor]]] = defaultdict(list)
        arrivals = []
        for is_send, transfers in ((False, receives), (True, sends)):
            earlier: Counter[int] = Counter()
            for peer, tensor in transfers:
                if not tensor.numel():
                    continue
                on_wire = tensor
                if tensor.device != wire:
                    on_wire = tensor.to(wire) if is_send else torch.empty_like(tensor, device=wire)
                    arrivals += [] if is_send else [(tensor, on_wire)]
                place = peer if is_direct else self.members[peer]
                rounds[earlier[peer]].append((is_send, place, on_wire))
                earlier[peer] += 1

        pending = []
        for number in sorted(rounds):
            if wire.type == "cpu":
                pending += [
                    (group.send if is_send else group.recv)([tensor], peer, _FIRST_TAG + number)
                    for is_send, peer, tensor in rounds[number]
                ]
                continue
            # Apart, NCCL's sends and receives would wait for each other.
            pending += distributed.batch_isend_irecv([
                distributed.P2POp(
                    distributed.isend if is_send else distributed.irecv,
                    tensor, group=group, group_peer=peer,
                )
                for is_send, peer, tensor in rounds[number]
            ])  # fmt: skip
        for work in pending:
            work.wait()
        for tensor, arrived in arrivals:
            tensor.copy_(arrived)

    def _wire(self, group: Group, device: torch.device) -> torch.device:
        """Where the group takes a tensor that lies on `device`. Gloo sends only from the CPU."""
        backends = backends_of(group)
        if "cpu" in backends and (device.type == "cpu" or backends.get("cuda", "gloo") == "gloo"):
            return torch.device("cpu")
        if self._home.type == "cuda":
            return self._home
        return torch.device("cuda", torch.cuda.current_device())


def backends_of(group: Group | None) -> dict[str, str]:
    """By the type of device."""
    pairs = (pair.split(":") for pair in distributed.get_backend_config(group).split(","))
    return {kind: backend for kind, backend in pairs}


# python/native/python_ranks.cpp calls these two.
@callback("exchange(int ranks, int[] to, Tensor[] sends, int[] sources, Tensor(a!)[] receives)")
def _exchange(
    number: int,
    to: list[int],
    sends: list[torch.Tensor],
    sources: list[int],
    receives: list[torch.Tensor],
) -> None:
    _BY_NUMBER[number].exchange(
        [*zip(to, sends, strict=True)], [*zip(sources, receives, strict=True)]
    )


@callback("sum(int ranks, Tensor(a!) values)")
def _sum(number: int, values: torch.Tensor) -> None:
    _BY_NUMBER[number].add_up(values)
