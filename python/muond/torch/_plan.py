"""What the ranks agree on before they step: who holds which elements, and who has the same ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from muond.torch._layout import Box, Layout, Place, count_of, is_sharded, local, part_of
from muond.torch._members import Held, Member
from muond.torch._ranks import Ranks

_SAMPLES = 64
# Far above what kernels of unfixed order give, and far below what other data gives.
_MOST_DIFFERENCE = 0.01


@dataclass(frozen=True)
class Sharding:
    """How a parameter's state lies. `shape` and `boxes` are those of the core's TrainerLayout."""

    shards: Ranks
    shape: tuple[int, ...]
    boxes: tuple[Box, ...]
    # Every rank of the world is known to have all of it.
    is_replicated: bool = False
    # This rank's part counts in the gradient's norm, which has each value once.
    is_counted: bool = True
    # The weight is replicated, and only its state is sharded, as `shard_state` asks.
    is_dealt: bool = False

    @property
    def box(self) -> Box:
        return self.boxes[self.shards.rank]

    def gather(self, values: torch.Tensor, to: Sequence[int]) -> torch.Tensor | None:
        """Collective. The whole, flat and on the CPU, for the global ranks `to`."""
        shards, mine = self.shards, local(values).contiguous()
        wanting = [peer for peer, rank in enumerate(shards.members) if rank in to]
        parts = {}
        if shards.rank in wanting:
            parts = {peer: mine.new_empty(box[1]) for peer, box in enumerate(self.boxes)}
            parts[shards.rank] = mine
        sends = [(peer, mine) for peer in wanting if peer != shards.rank]
        shards.exchange(sends, [pair for pair in parts.items() if pair[0] != shards.rank])
        if not parts:
            return None
        whole = torch.empty(self.shape, dtype=mine.dtype, device="cpu")
        for peer, part in parts.items():
            part_of(whole, self.boxes[peer]).copy_(part.view(self.boxes[peer][1]))
        return whole.view(-1)


class DifferentParametersError(ValueError):
    pass


class _Offer(NamedTuple):
    """What a rank tells the others of a parameter."""

    name: str
    about: tuple[str, torch.dtype]
    elements: int
    block: Box | None
    # Samples of its part, where they are needed.
    weights: list[float]
    gradient: list[float]

    def is_like(self, other: _Offer) -> bool:
        return self[:4] == other[:4] and all(map(_are_close, self[4:], other[4:]))


def agree(
    held: Sequence[Held], layout: Layout, dealt: Mapping[Member, Sharding] | None
) -> list[Sharding]:
    """Collective. With `shard_state`, `dealt` has the ranges that earlier plans gave out.

    All ranks raise ValueError if their parameters do not fit together.
    """
    world = layout.world
    offers = [
        _offer(member, tensor, place, place.is_in_doubt)
        for (member, tensor, _), place in zip(held, layout.places, strict=True)
    ]
    everyone: list[list[_Offer]] = world.gather(offers)
    for rank, theirs in enumerate(everyone):
        _check_alike(everyone[0], theirs, rank, layout.places)
    shardings = [
        _sharding(member, place, world, [theirs[index] for theirs in everyone])
        for index, ((member, _, _), place) in enumerate(zip(held, layout.places, strict=True))
    ]
    if dealt is None or world.size == 1:
        return shardings
    replicated = [
        index
        for index, sharding in enumerate(shardings)
        if sharding.is_replicated and not is_sharded(held[index].tensor)
    ]
    members = [held[index].member for index in replicated]
    for index, sharding in zip(replicated, _deal(members, world, dealt), strict=True):
        shardings[index] = sharding
    return shardings


def _offer(member: Member, tensor: torch.Tensor, place: Place, with_samples: bool) -> _Offer:
    def sample(values: torch.Tensor) -> list[float]:
        flat = local(values).detach().flatten()
        return flat[:: len(flat) // _SAMPLES + 1].tolist()

    weights = sample(tensor) if with_samples else []
    has_gradient = tensor.grad is not None and local(tensor.grad).shape == local(tensor).shape
    gradient = sample(tensor.grad) if weights and has_gradient else [0.0] * len(weights)  # type: ignore[arg-type]
    about = member.route_text, tensor.dtype
    return _Offer(member.name, about, local(tensor).numel(), place.block, weights, gradient)


def _check_alike(
    first: Sequence[_Offer], theirs: Sequence[_Offer], rank: int, places: Sequence[Place]
) -> None:
    """A rank's own experts may have names of their own."""
    differing = [
        ours.name
        for ours, other, place in zip(first, theirs, places, strict=False)
        if not place.is_in_doubt and ours[:2] != other[:2]
    ]
    if differing or len(first) != len(theirs):
        extra = {offer.name for offer in first} ^ {offer.name for offer in theirs}
        raise DifferentParametersError(
            f"ranks 0 and {rank} differ in {(differing or sorted(extra) or ['their number'])[0]}. "
            "Ranks with different parameters, such as pipeline stages, each need `group=`, with "
            "the ranks that share theirs"
        )


def _are_close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    """Values that are not finite tell nothing."""
    return not math.dist(ours, theirs) > _MOST_DIFFERENCE * math.hypot(*ours)


def _sharding(member: Member, place: Place, world: Ranks, offers: Sequence[_Offer]) -> Sharding:
    are_copies = [rank in place.copies for rank in world.members]
    is_replicated = all(are_copies) and place.shards.size == 1 < world.size
    if place.is_in_doubt:
        # A wrong guess here moves only the norm, and that on all ranks alike.
        mine = offers[world.rank]
        are_copies = [
            is_known or (rank not in place.shards.members and other.is_like(mine))
            for is_known, rank, other in zip(are_copies, world.members, offers, strict=True)
        ]
    parts = [offers[world.members.index(rank)] for rank in place.shards.members]
    is_counted = not any(are_copies[: world.rank])
    return Sharding(place.shards, *_boxes(member, parts), is_replicated, is_counted)


def _boxes(member: Member, parts: Sequence[_Offer]) -> tuple[tuple[int, ...], tuple[Box, ...]]:
    """Blocks of whole rows become ranges, in which the core updates rows where they lie."""
    shape = member.route.shape or (1,)
    total, counts = math.prod(shape), [part.elements for part in parts]
    if sum(counts) != total:
        raise ValueError(
            f"the ranks hold {sum(counts)} elements of {member.name}, which has {total}; under "
            "FSDP1, give the outermost FSDP module, or as `group=` the ranks that it shards over"
        )
    blocks = [part.block for part in parts if part.block is not None]
    is_by_rows = all(sizes[1:] == shape[1:] for _, sizes in blocks)
    if blocks and counts == list(map(count_of, blocks)):
        if not is_by_rows:
            return shape, tuple(blocks)
        row = math.prod(shape[1:])
        return (total,), tuple(((at[0] * row,), (sizes[0] * row,)) for at, sizes in blocks)
    if not is_by_rows or blocks != sorted(blocks):
        raise ValueError(f"the shards of {member.name} are not those of its placements")
    return (total,), _ranges(counts)


def _ranges(counts: Sequence[int]) -> tuple[Box, ...]:
    firsts = accumulate(counts, initial=0)
    return tuple(((first,), (count,)) for first, count in zip(firsts, counts, strict=False))


def _deal(
    members: Sequence[Member], world: Ranks, kept: Mapping[Member, Sharding]
) -> list[Sharding]:
    """Evens out the state. A matrix stays whole where it fits, so that its rows need not travel."""
    if any(sharding.shards.members != world.members for sharding in kept.values()):
        raise ValueError("the state is sharded over other ranks than the model now has")
    found = {member: kept[member] for member in members if member in kept}
    loads = [
        sum(
            count_of(sharding.boxes[rank]) * len(member.kinds) for member, sharding in found.items()
        )
        for rank in range(world.size)
    ]
    sizes = {member: math.prod(member.route.shape) for member in members}
    even_share = -(-sum(size * len(member.kinds) for member, size in sizes.items()) // world.size)
    for member in sorted(members, key=lambda member: (not member.takes_muon, -sizes[member])):
        if member in found:
            continue
        counts, left, cols = [0] * world.size, sizes[member], member.route.cols
        while left > 0:
            rank = loads.index(min(loads))
            rows = max(1, -(-(even_share - loads[rank]) // (cols * len(member.kinds))))
            count = min(left, rows * cols)
            counts[rank] += count
            loads[rank] += count * len(member.kinds)
            left -= count
        found[member] = Sharding(world, (sizes[member],), _ranges(counts), is_dealt=True)
    return [found[member] for member in members]
