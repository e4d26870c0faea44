"""One rank's part of a tensor, for shares that no DTensor can describe."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NoReturn

import torch

from muond.torch._native import ops

# Flat stretches of a tensor, by the number of their first element.
Parts = dict[int, torch.Tensor]

_aten = torch.ops.aten
_ON_EACH_PART = {
    _aten._to_copy, _aten.alias, _aten.clone, _aten.detach, _aten.empty_like, _aten.zeros_like,
    _aten._pin_memory,
}  # fmt: skip


class Pickled:
    """Counts the parts of a sharded state that this process has pickled, as torch.save does."""

    count: ClassVar[int] = 0


class Share(torch.Tensor):
    """It has the whole tensor's shape, and torch.distributed.checkpoint saves and fills its parts.

    It pickles as a plain dict, so that a file with one loads under `weights_only`.
    """

    parts: Parts

    @staticmethod
    def __new__(cls, shape: tuple[int, ...], parts: Parts, like: torch.Tensor) -> Share:
        share: Share = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=like.dtype, device=like.device
        )
        share.parts = parts
        return share

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Share:
        share, *rest = args
        if func.overloadpacket is _aten.copy_ and all(isinstance(x, Share) for x in args[:2]):
            for first, part in share.parts.items():
                part.copy_(rest[0].parts[first])
            return share  # type: ignore[no-any-return]
        if func.overloadpacket is _aten.new_empty:
            # The stager of an asynchronous save makes this, and then copies `parts` to it.
            return Share(tuple(rest[0]), {}, torch.empty(0, dtype=share.dtype, device="cpu"))
        if func.overloadpacket not in _ON_EACH_PART:
            raise TypeError(
                f"{func} needs a whole tensor, and this is one rank's share of the optimizer's "
                "state; call optimizer.consolidate_state_dict() on all ranks before state_dict()"
            )
        return share._map(lambda part: func(part, *rest, **(kwargs or {})))  # type: ignore[no-any-return]

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Share:
        like = change(torch.empty(0, dtype=self.dtype, device=self.device))
        return Share(tuple(self.shape), {k: change(v) for k, v in self.parts.items()}, like)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        stretches = ", ".join(f"{k}:{k + len(part)}" for k, part in self.parts.items())
        return f"Share(shape={list(self.shape)}, elements=[{stretches}])"

    def __deepcopy__(self, memo: object) -> Share:
        return self._map(torch.clone)

    def __reduce_ex__(self, protocol: object) -> Any:
        Pickled.count += 1
        return (
            OrderedDict,
            (),
            None,
            None,
            iter([("share_of", list(self.shape)), *self.parts.items()]),
        )

    def _blocks(self) -> dict[torch.Size, torch.Tensor]:
        """The parts as blocks of the whole, by their offsets."""
        blocks = {}
        for first, part in self.parts.items():
            boxes = ops.boxes(first, len(part), list(self.shape))
            runs = part.split([math.prod(box["sizes"]) for box in boxes])
            for box, run in zip(boxes, runs, strict=True):
                blocks[torch.Size(box["offsets"])] = run.view(box["sizes"])
        if self.numel() == 0:
            blocks[torch.Size([0] * self.dim())] = torch.empty(self.shape)
        return blocks

    # The three methods by which torch.distributed.checkpoint knows a sharded tensor.
    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(at, block.shape) for at, block in self._blocks().items()]

    def __create_write_items__(self, fqn: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        return [
            WriteItem(
                MetadataIndex(fqn, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> torch.Tensor:
        return self._blocks()[index.offset]


def parts_of(value: object) -> Parts | None:
    """Of a Share, live or unpickled."""
    if isinstance(value, Share):
        return value.parts
    if isinstance(value, Mapping) and "share_of" in value:
        return {first: part for first, part in value.items() if first != "share_of"}
    return None


class Label(dict[str, object]):
    """The value beside a share's rank. torch.save keeps that key, while
    torch.distributed.checkpoint, which would mix up the ranks' labels, skips an empty dict."""

    def __reduce__(self) -> Any:
        Pickled.count += 1
        return OrderedDict, ()


class FlatRanges(str):
    """Stops torch.distributed.checkpoint, which would keep only one rank's flat ranges."""

    def __create_write_items__(self, fqn: str, _: object) -> NoReturn:
        raise ValueError(
            "under FSDP1, save the state that torch.distributed.checkpoint.state_dict."
            "get_state_dict(model, optimizer) gives, as for any optimizer"
        )
