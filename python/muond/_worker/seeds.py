"""Makes the random numbers that follow a function of the job's seed and of what they are for."""

import contextlib
import hashlib
import random

import torch


def derive(*parts: object) -> int:
    """63 bits."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big") >> 1


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seeds the CPU's generators, and that of `device`, which must be the current one."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed % 2**32)
