"""Prints the GFLOP/s of a 2048 x 2048 x 2048 matmul on one thread, by PyTorch's faster library.

matmul_peak.py fp32|bf16
"""

import statistics
import sys
import timeit

import torch

SIDE = 2048

torch.set_num_threads(1)
a, b = torch.randn(2, SIDE, SIDE).to(torch.bfloat16 if sys.argv[1] == "bf16" else torch.float32)
seconds = [
    statistics.median(
        timeit.repeat(lambda p=pair: torch.nn.functional.linear(*p), number=1, repeat=9)
    )
    for pair in ((a, b), (a.to_mkldnn(), b.to_mkldnn()))
]
print(2 * SIDE**3 / min(seconds) / 1e9)
