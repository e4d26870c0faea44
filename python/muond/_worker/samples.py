"""A digest of a task's samples, by which a resume knows that they are still the run's own."""

import hashlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from muond._worker.seeds import seed_all

_SECONDS = 5
_READ_TWICE = 8
_DEPTH = 8


def _parts(value: Any, depth: int = 0) -> Iterator[bytes]:
    yield type(value).__name__.encode()
    inner: Any = ()
    if value is None or isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif isinstance(value, torch.Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        if value.layout == torch.strided:
            flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy().tobytes()
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        array = np.asarray(value)
        inner = array.tolist() if array.dtype.hasobject else ()
        yield str(array.shape).encode() + (b"" if array.dtype.hasobject else array.tobytes())
    elif isinstance(value, Mapping):
        inner = value.items()
    elif isinstance(value, Sequence):
        inner = value
    elif not callable(value):
        inner = getattr(value, "__dict__", {}).items()
    for part in inner if depth < _DEPTH else ():
        yield from _parts(part, depth + 1)


def _in_turn(sets: Sequence[Any]) -> Iterator[Any]:
    """Every sample once, such that any first few are spread over all of each set."""
    for place in range(max(map(len, sets))):
        for data in sets:
            if place < len(data):
                yield data[torch.ops.muond_rank.samples(place, 1, len(data), 0)[0]]


def _digest(sets: Sequence[Any], most: int) -> tuple[int, str]:
    seed_all(0)
    digest, count, end = hashlib.sha256(), 0, time.monotonic() + _SECONDS
    for sample in _in_turn(sets):
        digest.update(b"\0".join(_parts(sample)))
        count += 1
        if count == most or (most == 0 and time.monotonic() > end):
            break
    return count, digest.hexdigest()[:32]


def digest_samples(sets: Sequence[Any], most: int) -> tuple[int, str]:
    """As `Workload::digest_samples` in models/workload.h."""
    # A sum's rounding depends on the threads.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    repeats = _digest(sets, _READ_TWICE) == _digest(sets, _READ_TWICE)
    found = _digest(sets, most) if repeats else (0, "")
    torch.set_num_threads(threads)
    return found
