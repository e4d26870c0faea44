"""Newton-Schulz's matmuls, whichever kernel forms them, against the plain matmul in FP64."""

import pytest
import torch

from support.core import muond_core


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("rows", "depth"),
    [
        *[(1, 1), (1, 6), (7, 3), (16, 32), (49, 17), (300, 1101), (1100, 40), (401, 1026)],
        # Hopper's large and small tiles, with ragged edges and more terms than its slots hold.
        *[(568, 328), (392, 264)],
    ],
)
def test_every_layout_is_rounded_once(rows, depth, symmetric, dtype, device):
    numbers = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(2, *shape, generator=numbers).to(device, dtype)

    a, cols = draw(rows, depth), rows if symmetric else rows + 19
    b, addend = a.mT if symmetric else draw(depth, cols), draw(rows, cols)
    addend = addend + addend.mT if symmetric else addend
    sizes = a.double().abs() @ b.double().abs() + addend.double().abs()
    for left in (a, a.mT.contiguous().mT):
        for right in (b.contiguous(), b.mT.contiguous().mT):
            for term, beta in ((None, 0), (addend, -2)):
                out = torch.full_like(addend, torch.nan)
                muond_core.multiply(out, left, right, 0.5, term, beta, symmetric)
                exact = 0.5 * a.double() @ b.double() + beta * addend.double()
                # Half a unit in the last place, and FP32's error in the sum.
                limit = torch.finfo(dtype).eps / 2 * exact.abs() + 2**-20 * sizes + 2**-24
                assert ((out - exact).abs() <= limit).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_beside_a_matrix_stays_out_and_nothing_beside_the_result_is_written(dtype):
    def framed(rows, cols):
        frame = torch.full((1, rows + 2, cols + 40), torch.nan, dtype=dtype)
        return frame, frame[:, 1:-1, 3 : 3 + cols].copy_(torch.randint(-2, 3, (1, rows, cols)))

    for a in (framed(21, 35)[1], framed(35, 21)[1].mT):
        for b in (framed(35, 50)[1], framed(50, 35)[1].mT):
            frame, out = framed(21, 50)
            muond_core.multiply(out, a, b, 1, None, 0, False)
            assert out.float().equal(a.float() @ b.float())
            assert frame.isnan().sum() == frame.numel() - out.numel()
