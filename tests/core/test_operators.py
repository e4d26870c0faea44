"""The decoder's fused operators, against autograd on their plain forms in FP64."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from support.core import muond_core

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
