"""torch.optim.Muon works in BF16, which a processor with AVX2 alone emulates many times slower.

A ratio against that says little about muond, so with PEER_MUON=fp32 the benchmarks' baseline does
the same products in FP32.
"""

import os

import torch
from torch.optim import _muon


def _in_fp32(gradient, coefficients, steps, eps):
    is_tall = gradient.shape[0] > gradient.shape[1]
    x = gradient.T if is_tall else gradient
    x = x / x.norm().clamp(min=eps)
    linear, cubic, quintic = coefficients
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x


def choose_precision():
    if os.environ.get("PEER_MUON") == "fp32":
        _muon._zeropower_via_newtonschulz = _in_fp32
