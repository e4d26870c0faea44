"""The entries of `optimizer.state`.

An entry's tensors are FP32, and either shaped and placed like the parameter or single numbers.
Those are what DDP's, FSDP1's and FSDP2's checkpoints all know how to carry.
"""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from muond.torch._layout import block_of, count_of, local, part_of
from muond.torch._members import Member
from muond.torch._plan import Sharding

Entry = dict[str, Any]

LIKE_THE_PARAMETER = ("momentum", "variance", "master")


def number(value: Any) -> torch.Tensor:
    return torch.tensor(float(value), dtype=torch.float32, device="cpu")


def digest_of(route_text: str) -> int:
    """Stands for a route in an entry, all of whose values are tensors. FP32 holds it."""
    return zlib.crc32(route_text.encode()) % 2**24


def route_digest(member: Member) -> int:
    return digest_of(member.route_text)


def new_entry(member: Member, tensor: torch.Tensor, sharding: Sharding | None = None) -> Entry:
    entry: Entry = {"step": number(0), "routing": number(route_digest(member))}
    for key in member.kinds:
        entry[key] = _empty(tensor, sharding)
        local(entry[key]).zero_()
    if tensor.dtype != torch.float32:
        entry["master"] = fitted("master", tensor.detach(), member, tensor, sharding, copy=True)
    for variant in member.variants if member.takes_muon else ():
        if variant.per == "matrix":
            places = range(len(member.route.matrix_rows))
            entry[variant.state] = {str(place): number(variant.start) for place in places}
    return entry


def fit(entry: Entry, member: Member, tensor: torch.Tensor, sharding: Sharding) -> None:
    """Makes an entry follow a weight that has been moved, cast or sharded."""
    found = entry.get("routing")
    # Zeros are of a trainer that starts the state anew.
    if torch.is_tensor(found) and float(found) not in (0, route_digest(member)):
        raise ValueError(
            f"the state of {member.name} was filled in from another route, or rounded; load it "
            "with load_state_dict"
        )
    entry["routing"] = number(route_digest(member))
    if tensor.dtype == torch.float32:
        entry.pop("master", None)
    else:
        entry.setdefault("master", tensor.detach())
    for key in LIKE_THE_PARAMETER:
        if key in entry:
            entry[key] = fitted(key, entry[key], member, tensor, sharding)


def fitted(
    key: str,
    value: torch.Tensor,
    member: Member,
    tensor: torch.Tensor,
    sharding: Sharding | None,
    copy: bool = False,
) -> torch.Tensor:
    """From the whole or from this rank's part. Without `sharding`, it may have to stay whole.

    It is collective for a DTensor that is sharded otherwise than the parameter.
    """
    is_dealt = sharding is not None and sharding.is_dealt
    count = count_of(sharding.box) if sharding else local(tensor).numel()
    if isinstance(value, DTensor):
        is_alike = isinstance(tensor, DTensor) and value.placements == tensor.placements
        if is_alike and value.device_mesh.get_coordinate() != tensor.device_mesh.get_coordinate():  # type: ignore[attr-defined]
            raise ValueError(
                f"the state is incomplete: it has another rank's part of the {key} of "
                f"{member.name}. Give each rank its own, or save the whole after "
                "consolidate_state_dict()"
            )
        value = value if is_alike and not is_dealt else value.full_tensor()

    values = local(value)
    if values.numel() != count:
        if values.numel() != math.prod(member.route.shape):
            raise ValueError(f"the {key} of {member.name} is neither whole nor this rank's")
        box = sharding.box if sharding else None
        if box is None and isinstance(tensor, DTensor):
            box = block_of(member.name, tensor)
        if box is None or count_of(box) != count:
            return values.to(torch.float32, copy=copy)
        value = values = part_of(values.contiguous().view(member.route.shape or (1,)), box)
        copy = True

    shape = (count,) if is_dealt else local(tensor).shape
    is_placed = isinstance(value, DTensor) == (isinstance(tensor, DTensor) and not is_dealt)
    is_like = (values.dtype, values.device, values.shape) == (torch.float32, tensor.device, shape)
    if is_placed and is_like and values.is_contiguous() and not copy:
        return value
    result = _empty(tensor, sharding)
    local(result).copy_(values.reshape(shape))
    return result


def _empty(tensor: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
    if sharding is not None and sharding.is_dealt:
        return torch.empty(sharding.box[1], dtype=torch.float32, device=tensor.device)
    return torch.empty_like(tensor, dtype=torch.float32, memory_format=torch.contiguous_format)


def bytes_of(entry: Entry) -> int:
    return sum(local(entry[key]).nbytes for key in LIKE_THE_PARAMETER if key in entry)
