"""Finds which ranks work together, and which part of each parameter this one holds.

Nothing here communicates. Whatever cannot be treated raises ValueError.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from muond.parameters.paths import is_flat
from muond.torch._ddp import reduced_by
from muond.torch._members import Held, Member
from muond.torch._native import why_no_gpu
from muond.torch._ranks import Group, Ranks

# Offsets and sizes.
Box = tuple[tuple[int, ...], tuple[int, ...]]

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Place:
    """Where a parameter lies."""

    # The ranks that hold its different parts.
    shards: Ranks
    # The global ranks that are known to hold the same part as this one.
    copies: frozenset[int]
    # Only their values can tell whether ranks outside its mesh have this parameter or another.
    is_in_doubt: bool = False
    # This rank's block, or None if the ranks hold consecutive ranges of its elements.
    block: Box | None = None


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) or is_flat(tensor)


def signature(held: Sequence[Held]) -> list[object]:
    """While this stays the same, so does the layout."""
    return [
        (member, t.dtype, t.device, t.shape, getattr(t, "placements", None), is_flat(t))
        for member, t, _ in held
    ]


class Layout:
    """`world` has the ranks that step together, and `places` one entry for each of `held`."""

    def __init__(
        self,
        held: Sequence[Held],
        module: nn.Module | None,
        ddp: DistributedDataParallel | None,
        group: Group | None,
        shards_state: bool,
    ) -> None:
        if group is not None and not isinstance(group, Group):
            raise ValueError("group must be a process group that this rank is a member of")
        tensors = [tensor for _, tensor, _ in held]
        for member, tensor, _ in held:
            _check(member, tensor)
        _check_fsdp1(module, {tensor: member for member, tensor, _ in held})
        self.home = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
        self._ranks = functools.cache(functools.partial(Ranks, self.home))
        self.alone = self._ranks()
        self._on_mesh = functools.cache(functools.partial(_ranks_on_mesh, self._ranks))

        self._fsdp1 = self._fsdp1_groups(module, group) if any(map(is_flat, tensors)) else {}
        meshes = dict.fromkeys(t.device_mesh for t in tensors if isinstance(t, DTensor))
        sets = [self._on_mesh(mesh, tuple(range(mesh.ndim))) for mesh in meshes]
        sets += self._fsdp1.values()
        are_all_whole = all(ranks.size == 1 for ranks in sets)
        self.world = self._largest([*sets, *([self._ranks((ddp.process_group,))] if ddp else [])])
        if group is not None:
            self.world = self._ranks((group,))
        elif shards_state and self.world.size == 1 and distributed.is_initialized():
            self.world = self._ranks((distributed.group.WORLD,))

        reduced = reduced_by(ddp) if ddp else set(tensors) if are_all_whole else set()
        self.places = [self._place(member, tensor, tensor in reduced) for member, tensor, _ in held]
        for (member, _, _), place in zip(held, self.places, strict=True):
            if not set(place.shards.members) <= set(self.world.members):
                raise ValueError(f"{member.name} is sharded over ranks that are not in `group`")

    def _largest(self, sets: Sequence[Ranks]) -> Ranks:
        largest = max(sets, key=lambda ranks: ranks.size, default=self.alone)
        if all(set(ranks.members) <= set(largest.members) for ranks in sets):
            return largest
        return self._ranks((distributed.group.WORLD,))

    def _fsdp1_groups(self, module: nn.Module | None, group: Group | None) -> dict[Any, Ranks]:
        """By flat parameter. Under None are those of a wrapper that was put around `module`."""
        found: dict[Any, Ranks] = {}
        for wrapper in _fsdp1_modules(module):
            groups = (wrapper.process_group,) if wrapper._handle.uses_sharded_strategy else ()
            found |= dict.fromkeys(wrapper._handle.flat_param._params, self._ranks(groups))
        found[None] = next(iter(found.values()), self._ranks((group or distributed.group.WORLD,)))
        return found

    def _place(self, member: Member, tensor: torch.Tensor, is_reduced: bool) -> Place:
        if is_flat(tensor):
            shards = self._fsdp1.get(tensor, self._fsdp1[None])
            # If `world` has other groups of shards, they are replicas of this one.
            return Place(shards, frozenset({self.world.members[0]} - {*shards.members}))
        if not isinstance(tensor, DTensor):
            copies = self.world if is_reduced else self.alone
            return Place(self.alone, frozenset(copies.members), copies.size < self.world.size)
        block, placements = block_of(member.name, tensor), tensor.placements
        cut = tuple(dim for dim, placement in enumerate(placements) if not placement.is_replicate())
        uncut = tuple(dim for dim in range(len(placements)) if dim not in cut)
        shards, copies = (self._on_mesh(tensor.device_mesh, dims) for dims in (cut, uncut))
        is_in_doubt = shards.size * copies.size < self.world.size
        return Place(shards, frozenset(copies.members), is_in_doubt, block)


def _ranks_on_mesh(make: Any, mesh: Any, dims: tuple[int, ...]) -> Ranks:
    """Those that differ from this rank only along these of the mesh's axes."""
    at = [slice(None) if dim in dims else index for dim, index in enumerate(mesh.get_coordinate())]
    members = sorted(mesh.mesh[tuple(at)].flatten().tolist())
    return make(tuple(map(mesh.get_group, dims)), tuple(members))  # type: ignore[no-any-return]


def block_of(name: str, tensor: DTensor) -> Box:
    """This rank's part, if the tensor is cut as torch.chunk would."""
    mesh, placements = tensor.device_mesh, tensor.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"rank {distributed.get_rank()} is not in the mesh of {name}")
    sizes = list(tensor.shape) or [1]
    offsets = [0] * len(sizes)
    # FSDP2 over tensor parallelism cuts the rows that are already cut, and marks that as strided.
    plain = [dim for dim, cut in enumerate(placements) if type(cut) is Shard]
    strided = [dim for dim, cut in enumerate(placements) if hasattr(cut, "split_factor")]
    cuts = [1] * len(sizes)
    is_known = len(plain) + len(strided) + placements.count(Replicate()) == len(placements)
    for mesh_dim in plain + strided[::-1]:
        placement: Any = placements[mesh_dim]
        dim = placement.dim
        is_known &= getattr(placement, "split_factor", cuts[dim]) == cuts[dim]
        cuts[dim] *= mesh.size(mesh_dim)
        chunk = -(-sizes[dim] // mesh.size(mesh_dim))
        start = min(sizes[dim], chunk * coordinate[mesh_dim])
        offsets[dim] += start
        sizes[dim] = min(chunk, sizes[dim] - start)
    if not is_known:
        raise ValueError(
            f"{name} has the placements {placements}; each rank must hold one block of it, by "
            "Shard and Replicate"
        )
    return tuple(offsets), tuple(sizes)


def part_of(whole: torch.Tensor, box: Box) -> torch.Tensor:
    """A view. A box of one dimension is a range of the elements, which must be contiguous."""
    offsets, sizes = box
    ranges = (slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
    return (whole.view(-1) if len(sizes) == 1 else whole)[tuple(ranges)]


def count_of(box: Box) -> int:
    return math.prod(box[1])


def _check(member: Member, tensor: torch.Tensor) -> None:
    name, kind = member.name, type(local(tensor))
    if tensor.dtype not in _TYPES:
        raise ValueError(
            f"{name} is {tensor.dtype}, and muond's FP32 update would round it; convert the model "
            "with .float(), or freeze this parameter"
            if tensor.is_floating_point()
            else f"{name} is {tensor.dtype}, and muond trains only real floating-point numbers"
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(tensor, "ds_id"):
        what = "partitioned by DeepSpeed" if hasattr(tensor, "ds_id") else f"a {kind.__name__}"
        raise ValueError(f"{name} is {what}; only dense tensors and DTensors are supported")
    if hasattr(tensor, "_st_info"):
        raise ValueError(f"{name} is a DTensor's part that DDP hides; use fully_shard in its place")
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be dense and on the CPU or a CUDA device: {tensor.device}")
    if tensor.is_cuda and why_no_gpu():
        raise ValueError(f"{name} is on a GPU, and {why_no_gpu()}")
    if not is_flat(tensor) and tuple(tensor.shape) != member.route.shape:
        raise ValueError(f"{name} had the shape {member.route.shape}, and now has {tensor.shape}")
    if is_flat(tensor) and not member.was_contiguous:
        raise ValueError(f"{name} is not contiguous, so FSDP1 has flattened it in another order")


def _fsdp1_modules(model: nn.Module | None) -> Iterator[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if model is not None and fsdp is not None else ():
        if isinstance(module, fsdp.FullyShardedDataParallel) and module._handle:  # type: ignore[union-attr]
            yield module


def _check_fsdp1(model: nn.Module | None, trained: dict[torch.Tensor, Member]) -> None:
    for module in _fsdp1_modules(model):
        flat = module._handle.flat_param
        if flat._params is None:
            raise ValueError("FSDP1 has replaced the parameters; wrap with use_orig_params=True")
        for tensor, is_contiguous, extension in zip(
            flat._params, flat._contiguities, flat._param_extensions, strict=True
        ):
            if tensor in trained and (extension is not None or not is_contiguous):
                what = "a DTensor" if is_contiguous else "not contiguous"
                raise ValueError(f"{trained[tensor].name} is {what}, which FSDP1 then hides")
