"""Prints the median GFLOP/s of a 2048 x 2048 x 2048 FP32 product on one thread."""

import statistics
import timeit

import torch

SIDE = 2048

torch.set_num_threads(1)
a, b, out = torch.randn(3, SIDE, SIDE)
seconds = timeit.repeat(lambda: torch.mm(a, b, out=out), number=1, repeat=15)
print(2 * SIDE**3 / statistics.median(seconds) / 1e9)
