"""torch.optim.Muon, as the benchmarks' baseline.

It works in BF16, which a processor with AVX2 alone emulates many times slower. A ratio against
that says little about muond, so with PEER_MUON=fp32 it does the same products in FP32.
"""

import functools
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


class Muon:
    """torch.optim.Muon, which sees a stack of experts as its matrices.

    Compiled, it is that optimizer's whole update of one matrix. That is done once for each shape,
    where compiling `step` would take minutes for every hundred matrices.
    """

    def __init__(self, parameters):
        self.parameters = parameters
        self.matrices = [m for p in parameters for m in p.detach().view(-1, *p.shape[-2:])]
        self.optimizer = torch.optim.Muon(self.matrices)
        keys = {key: value for key, value in self.optimizer.defaults.items() if key != "params"}
        update = functools.partial(_muon._single_tensor_muon, has_complex=False, **keys)
        self.update = torch.compile(update, dynamic=False)

    @torch.no_grad()
    def step(self, compiled):
        gradients = [g for p in self.parameters for g in p.grad.view(-1, *p.shape[-2:])]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        if compiled and self.optimizer.state:
            for matrix in self.matrices:
                momentum = self.optimizer.state[matrix]["momentum_buffer"]
                self.update([matrix.detach()], [matrix.grad.detach()], [momentum])
        else:
            self.optimizer.step()
        self.optimizer.zero_grad()


class ShardedMuon:
    """torch.optim.Muon under FSDP2. A rank's shard of stacked experts is whole matrices, which it
    updates alone."""

    def __init__(self, parameters):
        self.stacks = [p for p in parameters if p.dim() > 2]
        self.experts = [m for p in self.stacks for m in p.detach().to_local()]
        kinds = ([p for p in parameters if p.dim() == 2], self.experts)
        self.optimizers = [torch.optim.Muon(own) for own in kinds if own]

    def step(self):
        gradients = [g for p in self.stacks for g in p.grad.to_local()]
        for matrix, gradient in zip(self.experts, gradients, strict=True):
            matrix.grad = gradient
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
