"""Finds which ranks work together, and which part of each parameter each of them holds."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import accumulate
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from muond.torch._native import REBUILD, ops
from muond.torch._routing import Trained

# Offsets and sizes.
Box = tuple[tuple[int, ...], tuple[int, ...]]

_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Form(Enum):
    """How `state_dict` gives a tensor of a parameter's state."""

    WHOLE = "a plain tensor"
    DTENSOR = "a DTensor, sharded as the parameter is"
    FLAT = "FSDP1's flat range"
    SHARE = "a Share"


@dataclass(frozen=True)
class Place:
    """`shape` and `boxes` are those of the core's TrainerLayout."""

    form: Form
    shape: tuple[int, ...]
    boxes: tuple[Box, ...] = ()

    def range_of(self, rank: int) -> tuple[int, int]:
        """The first element and the count, for every form but SHARE."""
        (first,), (count,) = self.boxes[rank] if self.boxes else ((0,), self.shape)
        return first, count


def local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def signature(tensors: Sequence[torch.Tensor]) -> list[object]:
    """While this stays the same, so does the layout."""
    return [(t.dtype, t.device, getattr(t, "placements", None), _is_flat(t)) for t in tensors]


class Layout:
    """Of the `tensors` of the `trained` parameters. Raises ValueError for one that it cannot treat.

    With `collective` the ranks tell each other what they hold. Without, nothing is sent, and the
    result is right for this rank's own share of a state that is still all zeros.
    """

    def __init__(
        self,
        trained: Sequence[Trained],
        tensors: Sequence[torch.Tensor],
        model: nn.Module | None,
        group: distributed.ProcessGroup | None,
        collective: bool,
    ) -> None:
        for parameter, tensor in zip(trained, tensors, strict=True):
            _check(parameter, tensor, trained[0], tensors[0])
        _check_fsdp1(model, dict(zip(tensors, trained, strict=True)))
        self.signature = signature(tensors)
        self.device = tensors[0].device
        if group is None and distributed.is_initialized():
            group = _default_group(model, tensors)
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise ValueError("group must be a process group that this rank is a member of")
        self.group = group if group is not None and group.size() > 1 else None
        self.rank, self.ranks = (self.group.rank(), self.group.size()) if self.group else (0, 1)

        counts = [local(tensor).numel() for tensor in tensors]
        held = self._agree(trained, tensors, counts) if collective else None
        self.places = [
            self._place(parameter, tensor, [theirs[index] for theirs in held] if held else None)
            for index, (parameter, tensor) in enumerate(zip(trained, tensors, strict=True))
        ]

    @property
    def label(self) -> str:
        return f"rank {self.rank} of {self.ranks}"

    def has(self, form: Form) -> bool:
        return any(place.form is form for place in self.places)

    def from_all_ranks(self, value: Any) -> list[Any]:
        """Collective."""
        found = [value] * self.ranks
        if self.group is not None:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                distributed.all_gather_object(found, value, group=self.group)
        return found

    def _agree(
        self, trained: Sequence[Trained], tensors: Sequence[torch.Tensor], counts: list[int]
    ) -> list[list[int]]:
        about = {
            parameter.name: (parameter.saved_route, t.dtype)
            for parameter, t in zip(trained, tensors, strict=True)
        }
        everyone = self.from_all_ranks((about, counts))
        first = everyone[0][0]
        for rank, (theirs, _) in enumerate(everyone):
            if list(theirs.items()) != list(first.items()):
                names = [name for name in first | theirs if first.get(name) != theirs.get(name)]
                raise ValueError(
                    f"ranks 0 and {rank} differ in {names[0] if names else 'their order'}. Ranks "
                    "with different parameters, such as pipeline stages, each need `group=`, with "
                    "the ranks that share theirs"
                )
        return [theirs for _, theirs in everyone]

    def _place(self, parameter: Trained, tensor: torch.Tensor, held: list[int] | None) -> Place:
        total = math.prod(parameter.route.shape)
        if _is_flat(tensor):
            return Place(Form.FLAT, (total,), self._flat_ranges(parameter, tensor, held))
        if not isinstance(tensor, DTensor):
            return Place(Form.SHARE if self.group else Form.WHOLE, (total,))

        members = distributed.get_process_group_ranks(self.group) if self.group else None
        boxes = [_box(parameter.name, tensor, rank) for rank in members or [distributed.get_rank()]]
        counts = [math.prod(sizes) for _, sizes in boxes]
        if sum(math.prod(sizes) for _, sizes in set(boxes)) != total:
            raise ValueError(f"{parameter.name} is sharded over ranks that are not in `group`")
        shape = parameter.route.shape or (1,)
        is_by_rows = all(sizes[1:] == shape[1:] for _, sizes in boxes)
        is_partition = is_by_rows and sum(counts) == total
        if held is not None and held != counts:
            if not is_partition or sum(held) != total or boxes != sorted(boxes):
                raise ValueError(f"the shards of {parameter.name} are not those of its placements")
            # PyTorch would misplace state that is cut unlike torch.chunk, so it is no DTensor.
            return Place(Form.SHARE, (total,), _ranges(held))
        if not is_by_rows:
            return Place(Form.SHARE, shape, tuple(boxes))
        row = math.prod(shape[1:])
        ranges = tuple(((at[0] * row,), (size[0] * row,)) for at, size in boxes)
        return Place(Form.DTENSOR if is_partition else Form.SHARE, (total,), ranges)

    def _flat_ranges(
        self, parameter: Trained, tensor: torch.Tensor, held: list[int] | None
    ) -> tuple[Box, ...]:
        total = math.prod(parameter.route.shape)
        if held is None:
            held = [0] * self.ranks
            held[self.rank - 1] = total - tensor.numel()
            held[self.rank] = tensor.numel()
        if sum(held) != total:
            raise ValueError(
                f"FSDP1's ranks hold {sum(held)} elements of {parameter.name}, which has "
                f"{total}; give the outermost FSDP module, or as `group=` the ranks that it "
                "shards over"
            )
        return _ranges(held)


def _ranges(counts: Sequence[int]) -> tuple[Box, ...]:
    firsts = accumulate(counts, initial=0)
    return tuple(((first,), (count,)) for first, count in zip(firsts, counts, strict=False))


def _is_flat(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "_fsdp_flattened")


def _check(
    parameter: Trained, tensor: torch.Tensor, first: Trained, first_tensor: torch.Tensor
) -> None:
    name, kind = parameter.name, type(local(tensor))
    if tensor.dtype not in _TYPES:
        raise ValueError(
            f"{name} is {tensor.dtype}, and muond's FP32 update would round it; convert the model "
            "with .float(), or freeze this parameter"
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or hasattr(tensor, "ds_id"):
        what = "partitioned by DeepSpeed" if hasattr(tensor, "ds_id") else f"a {kind.__name__}"
        raise ValueError(f"{name} is {what}; only dense tensors and DTensors are supported")
    if tensor.layout != torch.strided or tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be dense and on the CPU or a CUDA device: {tensor.device}")
    if tensor.device != first_tensor.device:
        raise ValueError(
            f"{name} is on {tensor.device} and {first.name} on {first_tensor.device}; give each "
            "device's parameters an optimizer of their own"
        )
    if tensor.is_cuda and not ops.has_cuda():
        raise ValueError(
            f"{name} is on a GPU, and this muond was built without CUDA; with an nvcc on PATH of "
            f"PyTorch's major version of CUDA, {REBUILD} builds it"
        )
    if not _is_flat(tensor) and tuple(tensor.shape) != parameter.route.shape:
        raise ValueError(
            f"{name} had the shape {parameter.route.shape}, and now has {tensor.shape}"
        )
    if _is_flat(tensor) and not parameter.was_contiguous:
        raise ValueError(f"{name} is not contiguous, so FSDP1 has flattened it in another order")


def _fsdp1_modules(model: nn.Module | None) -> Iterator[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if model is not None and fsdp is not None else ():
        if isinstance(module, fsdp.FullyShardedDataParallel) and module._handle:  # type: ignore[union-attr]
            yield module


def _check_fsdp1(model: nn.Module | None, trained: dict[torch.Tensor, Trained]) -> None:
    for module in _fsdp1_modules(model):
        flat = module._handle.flat_param
        if flat._params is None:
            raise ValueError("FSDP1 has replaced the parameters; wrap with use_orig_params=True")
        for tensor, path, is_contiguous, extension in zip(
            flat._params, flat._fqns, flat._contiguities, flat._param_extensions, strict=True
        ):
            if tensor.requires_grad and tensor not in trained:
                raise ValueError(
                    f"{path} is frozen by a rule, and FSDP1 could then not save the state; use "
                    "requires_grad_(False) before wrapping"
                )
            if tensor in trained and (extension is not None or not is_contiguous):
                what = "a DTensor" if is_contiguous else "not contiguous"
                raise ValueError(f"{trained[tensor].name} is {what}, which FSDP1 then hides")


def _default_group(
    model: nn.Module | None, tensors: Sequence[torch.Tensor]
) -> distributed.ProcessGroup | None:
    """The ranks over which the weights are sharded, so that replicas need not talk."""
    fsdp1 = list(_fsdp1_modules(model))
    groups = [module.process_group for module in fsdp1 if module._handle.uses_sharded_strategy]
    if fsdp1 and not groups:
        return None
    for mesh, placements in {
        (t.device_mesh, t.placements) for t in tensors if isinstance(t, DTensor)
    }:
        groups += [
            mesh.get_group(dim)
            for dim, placement in enumerate(placements)
            if not placement.is_replicate() and mesh.size(dim) > 1
        ]
    if len({tuple(distributed.get_process_group_ranks(group)) for group in groups}) == 1:
        return min(groups, key=lambda group: group.group_name)  # type: ignore[no-any-return]
    for module in model.modules() if model is not None and not groups else ():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return module.process_group
    return distributed.group.WORLD


def _coordinate(name: str, mesh: Any, rank: int) -> list[int]:
    # A slice of a larger mesh lists only the ranks of this rank's own slice.
    slices = mesh.mesh[None] if rank in mesh.mesh else mesh._layout.remap_to_tensor(mesh._rank_map)
    found = (slices == rank).nonzero()
    if len(found) != 1:
        raise ValueError(f"rank {rank} is not in the mesh of {name}; give its ranks as `group=`")
    return list(found[0, 1:].tolist())


def _box(name: str, tensor: DTensor, rank: int) -> Box:
    mesh, placements = tensor.device_mesh, tensor.placements
    coordinate = _coordinate(name, mesh, rank)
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
