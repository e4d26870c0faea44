"""A task's samples as text, and as a digest by which a resume knows that they are the run's."""

import hashlib
import reprlib
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from muond._worker.seeds import seed_all

_SECONDS = 5
_READ_TWICE = 8
_DEPTH = 8
_SHOWN = 32
_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring, _SHORT.maxother = _SHOWN, 200, 200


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
        inner = _by_key(value)
    elif isinstance(value, Sequence):
        inner = value
    elif not callable(value):
        inner = _by_key(getattr(value, "__dict__", {}))
    for part in inner if depth < _DEPTH else ():
        yield from _parts(part, depth + 1)


def _by_key(mapping: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
    """A loader that fills a dict from threads, or from a set, gives its keys in any order."""
    return sorted(mapping.items(), key=lambda item: tuple(_parts(item[0])))


def digest_of(samples: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(b"\0".join(_parts(sample)))
    return digest.hexdigest()[:32]


def text_of(sample: Any, tokenizer: Any = None, depth: int = 0) -> str:
    """For a person to read. With a `tokenizer`, a sample's `input_ids` show as their text."""
    if isinstance(sample, str):
        return sample if depth == 0 else repr(sample)
    if isinstance(sample, Mapping) and depth < _DEPTH:
        decode = getattr(tokenizer, "decode", None)
        if decode and depth == 0 and "input_ids" in sample:
            hidden = ("input_ids", "attention_mask", "token_type_ids")
            rest = {key: value for key, value in sample.items() if key not in hidden}
            return f"{decode(sample['input_ids'])}\n{text_of(rest)}".strip()
        return ", ".join(f"{key}: {text_of(own, None, depth + 1)}" for key, own in sample.items())
    if isinstance(sample, tuple) and depth < _DEPTH:
        return ", ".join(text_of(part, None, depth + 1) for part in sample)
    if isinstance(sample, torch.Tensor) and sample.layout == torch.strided:
        sample = (sample.float() if sample.is_floating_point() else sample).numpy(force=True)
    if not isinstance(sample, np.ndarray):
        return _SHORT.repr(sample)
    if sample.size <= _SHOWN or not np.issubdtype(sample.dtype, np.floating):
        return np.array2string(sample, 10**6, 4, threshold=_SHOWN, edgeitems=8).replace("\n", "")
    return f"{list(sample.shape)} from {sample.min():.4g} to {sample.max():.4g}"


def _in_turn(sets: Sequence[Any]) -> Iterator[Any]:
    """Every sample once, such that any first few are spread over all of each set."""
    for place in range(max(map(len, sets), default=0)):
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
