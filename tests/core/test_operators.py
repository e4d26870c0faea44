"""The decoder's fused operators, against autograd on their plain forms in FP64."""

import os
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from support.core import muond_core
from support.daemon import AVX2

ANGLES = torch.rand(37, 5, generator=torch.Generator().manual_seed(0)) * 6
TARGETS = torch.arange(600) * 31 % 20_000 * (torch.arange(600) % 7 > 0) - 100 * (
    torch.arange(600) % 7 == 0
)

# The inputs' shapes, and then the other arguments.
CASES = {
    "linear": ([(3, 37, 19), (23, 19)], []),
    # Multiples of 64, which go to oneDNN on AMD.
    "linear-aligned": ([(2, 64, 256), (192, 256)], []),
    "rms_norm": ([(9, 37, 53), (53,)], [1e-6]),
    "rotate": ([(9, 37, 3, 10)], [ANGLES.cos(), ANGLES.sin()]),
    "swiglu": ([(301, 257), (301, 257)], []),
    "attend": ([(2, 256, 2, 64)] * 3, [0.0]),
    # Shared key heads, and a length and a width that fill no whole block.
    "attend-ragged": ([(2, 149, 6, 40), (2, 149, 2, 40), (2, 149, 2, 40)], [0.0]),
    "attend-short": ([(3, 2, 2, 8)] * 3, [0.0]),
    "head_loss": ([(600, 8), (20_000, 8)], [TARGETS]),
}


def plain_head_loss(x, weight, targets):
    return cross_entropy(x @ weight.T, targets, reduction="sum")


def with_gradients(function, inputs, others):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs, *others)
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return result, *torch.autograd.grad(result, inputs, seed.to(result))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradients(case, dtype, device):
    name = case.partition("-")[0]
    shapes, others = CASES[case]
    numbers = torch.Generator().manual_seed(2)
    inputs = [torch.randn(shape, generator=numbers).to(device, dtype) for shape in shapes]
    others = [x.to(device) if torch.is_tensor(x) else x for x in others]
    plain = getattr(muond_core, f"plain_{name}", plain_head_loss)
    for ours, unfused, exact in zip(
        with_gradients(getattr(muond_core, name), inputs, others),
        with_gradients(plain, inputs, others),
        with_gradients(plain, [x.double() for x in inputs], others),
        strict=True,
    ):
        # No further from FP64 than the plain form is in the same type, but for a last rounding.
        assert (ours - exact).norm() <= 1.5 * (unfused - exact).norm() + torch.finfo(
            dtype
        ).eps * exact.norm()


def test_the_gate_is_accurate_over_the_whole_range_and_keeps_nan():
    gate = torch.cat([torch.linspace(-60, 60, 10_001), torch.tensor([1e30, -200, torch.nan])])
    ours = muond_core.swiglu(gate, torch.ones_like(gate))
    torch.testing.assert_close(
        ours, torch.nn.functional.silu(gate), rtol=5e-7, atol=1e-30, equal_nan=True
    )


def test_attention_takes_huge_logits_keeps_nan_and_sees_no_later_position():
    queries, keys, values = torch.randn(3, 1, 130, 1, 8, generator=torch.Generator().manual_seed(0))
    ours = muond_core.attend(100 * queries, keys, values, 0.0)
    exact = muond_core.plain_attend(100 * queries.double(), keys.double(), values.double(), 0.0)
    torch.testing.assert_close(ours, exact.float(), rtol=0, atol=1e-3)
    keys[0, 70] = torch.nan
    spoilt = muond_core.attend(100 * queries, keys, values, 0.0)
    assert spoilt[0, :70].equal(ours[0, :70]) and spoilt[0, 70:].isnan().all()


def test_attention_passes_when_held_to_avx2():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "attend and not cuda"]
    result = subprocess.run(command, env=os.environ | AVX2, capture_output=True, text=True)
    assert "6 passed" in result.stdout, result.stdout
