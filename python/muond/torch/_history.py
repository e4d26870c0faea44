"""Tells whether the ranks' states belong together, by a digest of the steps that made each.

The first group keeps it as `history`. It is negative if the last step was not taken with the other
ranks, as under DDP's `join()`: such ranks' states differ by design, as they would under AdamW.
"""

import zlib
from collections.abc import Sequence


def after(history: int, grad_norm: float, apart: int | None) -> int:
    digest = zlib.crc32(repr((history, grad_norm, apart)).encode())
    return digest if apart is None else -1 - digest


def are_the_same(steps: Sequence[int], histories: Sequence[int]) -> bool:
    """From each rank's numbers. Raises ValueError for states that differ by mistake."""
    states = list(zip(steps, histories, strict=True))
    rank = next((rank for rank, state in enumerate(states) if state != states[0]), 0)
    if rank and min(histories) >= 0:
        how = "runs" if steps[0] == steps[rank] else f"steps, {steps[0]} and {steps[rank]}"
        raise ValueError(
            f"the states of ranks 0 and {rank} are of different {how}; load one save on all ranks"
        )
    return not rank
