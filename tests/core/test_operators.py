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
EIGHT_ANGLES = torch.rand(37, 8, generator=torch.Generator().manual_seed(0)) * 6
TARGETS = torch.arange(600) * 31 % 20_001 * (torch.arange(600) % 7 > 0) - 100 * (
    torch.arange(600) % 7 == 0
)

# The inputs' shapes, and then the other arguments.
CASES = {
    "rms_norm": ([(9, 37, 53), (53,)], [1e-6]),
    "rotate": ([(9, 37, 3, 10), (9, 37, 60, 10)], [ANGLES.cos(), ANGLES.sin()]),
    # Rows of whole vectors, which a GPU reads eight elements at a time.
    "rotate-eights": ([(2, 37, 3, 16), (2, 37, 60, 16)], [EIGHT_ANGLES.cos(), EIGHT_ANGLES.sin()]),
    "swiglu-eights": ([(31, 2600), (31, 2600)], []),
    "swiglu": ([(301, 257), (301, 257)], []),
    "attend": ([(2, 256, 2, 64)] * 3, [0.0]),
    # Shared key heads, and a length and a width that fill no whole block.
    "attend-ragged": ([(2, 149, 6, 40), (2, 149, 2, 40), (2, 149, 2, 40)], [0.0]),
    # On Hopper these take muond's own kernels, and more tiles than their slots hold.
    "attend-long": ([(1, 650, 2, 64), (1, 650, 1, 64), (1, 650, 1, 64)], [0.0]),
    "attend-wide": ([(1, 450, 2, 128), (1, 450, 1, 128), (1, 450, 1, 128)], [0.0]),
    "attend-short": ([(3, 2, 2, 8)] * 3, [0.0]),
}


def draw(shapes, device, dtype):
    numbers = torch.Generator().manual_seed(2)
    return [torch.randn(shape, generator=numbers).to(device, dtype) for shape in shapes]


def assert_as_near_as_plain(all_ours, all_unfused, all_exact, dtype):
    """No further from FP64 than the plain form is in the same type, but for a last rounding."""
    for ours, unfused, exact in zip(all_ours, all_unfused, all_exact, strict=True):
        allowed = 1.5 * (unfused - exact).norm() + torch.finfo(dtype).eps * exact.norm()
        assert (ours - exact).norm() <= allowed


def with_gradients(function, inputs, others):
    inputs = [x.clone().requires_grad_() for x in inputs]
    result = function(*inputs, *others)
    result = torch.cat([x.flatten() for x in result]) if isinstance(result, list) else result
    seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    seed = seed if result.dim() > 0 else torch.ones(())
    return [result, *torch.autograd.grad(result, inputs, seed.to(result), allow_unused=True)]


def assert_sums_are_gradients(fused, plain, inputs, sums):
    """The second input is the matrix, and two passes add to its sums."""
    with_gradients(fused, inputs, [])
    ours = with_gradients(fused, inputs, [])
    assert ours[2] is None and sums.values[0].dtype == torch.float32
    ours[2] = torch.cat(sums.values) / 2
    exact = with_gradients(plain, [x.double() for x in inputs], [])
    assert_as_near_as_plain(ours, with_gradients(plain, inputs, []), exact, inputs[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_value_and_gradients(case, dtype, device):
    name = case.partition("-")[0]
    shapes, others = CASES[case]
    inputs = draw(shapes, device, dtype)
    others = [x.to(device) if torch.is_tensor(x) else x for x in others]
    plain = getattr(muond_core, f"plain_{name}")
    assert_as_near_as_plain(
        with_gradients(getattr(muond_core, name), inputs, others),
        with_gradients(plain, inputs, others),
        with_gradients(plain, [x.double() for x in inputs], others),
        dtype,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 37, 19), (23, 19)],
        [(3, 37, 19), (23, 19), (23,)],
        # More than a block of the matmul along every side, and a residual stream.
        [(2, 420, 530), (801, 530), (2, 420, 801)],
        [(600, 8), (20_001, 8)],
    ],
    ids=["linear", "with a bias", "with a residual", "head"],
)
@pytest.mark.parametrize("kernels", ["fused", "plain"])
def test_a_matrixs_gradients_add_up_in_its_fp32_sum(shapes, dtype, device, kernels):
    inputs, targets = draw(shapes, device, dtype), TARGETS.to(device)
    total = muond_core.Sums(shapes[1][:1], kernels == "plain")
    is_head = len(shapes[0]) == 2

    def fused(x, weight, addend=None):
        function = muond_core.head_loss if is_head else muond_core.linear
        return function(x, weight, total, targets if is_head else addend)

    def plain(x, weight, addend=0):
        y = x @ weight.T + addend
        return cross_entropy(y, targets, reduction="sum") if is_head else y

    assert_sums_are_gradients(fused, plain, inputs, total)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_joined_matrices_feed_rope_and_swiglu_where_their_results_lie(dtype, device):
    rows, angles = [30, 10, 20, 300, 300], [x.to(device) for x in CASES["rotate"][1]]
    sums = muond_core.Sums(rows, False)

    def block(results, rotate, swiglu):
        queries, keys, values, gate, up = results
        heads = (x.unflatten(2, (-1, 10)) for x in (queries, keys))
        return [*rotate(*heads, *angles), values, swiglu(gate, up)]

    def fused(x, matrix):
        return block(muond_core.linears(x, matrix, sums), muond_core.rotate, muond_core.swiglu)

    def plain(x, matrix):
        results = (x @ matrix.T).split(rows, 2)
        return block(results, muond_core.plain_rotate, muond_core.plain_swiglu)

    inputs = draw([(3, 37, 4), (sum(rows), 4)], device, dtype)
    assert_sums_are_gradients(fused, plain, inputs, sums)


@pytest.mark.gpu
def test_each_group_of_rows_meets_its_own_expert():
    counts, sums = [5, 0, 131, 1, 0], muond_core.Sums([16, 24] * 5, False)

    def fused(x, matrix):
        return muond_core.grouped_linears(x, matrix, sums, torch.tensor(counts, device="cuda"))

    def plain(x, matrix):
        pairs = zip(x.split(counts), matrix.chunk(5), strict=True)
        return list(torch.cat([rows @ expert.T for rows, expert in pairs]).split([16, 24], 1))

    inputs = draw([(sum(counts), 32), (200, 32)], "cuda", torch.bfloat16)
    assert_sums_are_gradients(fused, plain, inputs, sums)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("sequences", "width", "parts", "window"),
    [
        (1, 16, [130, 1, 19], 0),
        (2, 16, [], 33),
        (1, 12, [70, 80], 7),
        (1, 200, [149, 1], 1),
        (1, 8, [1] * 150, 0),
        (1, 64, [70, 1, 79], 0),
        (2, 64, [], 9),
        (1, 128, [3, 147], 66),
    ],
    ids=[
        "packed",
        "window",
        "both, and narrow heads",
        "wide heads",
        "single tokens",
        "packed, of 64",
        "window, of 64",
        "both, of 128",
    ],
)
def test_attention_stays_in_its_part_and_window(sequences, width, parts, window, dtype, device):
    inputs = draw([(sequences, 150, heads, width) for heads in (4, 2, 2)], device, dtype)
    part = torch.repeat_interleave(torch.tensor(parts or [150])).to(device)
    back = torch.arange(150, device=device).unsqueeze(1) - torch.arange(150, device=device)
    hidden = (part != part.unsqueeze(1)) | (back < 0) | (back >= (window or 150))

    def logits(queries, keys):
        found = torch.einsum("bqhn,bkhn->bhqk", queries, keys.repeat_interleave(2, 2))
        return (found / width**0.5).masked_fill(hidden, -torch.inf)

    def plain(queries, keys, values):
        weights = logits(queries, keys).softmax(3)
        return torch.einsum("bhqk,bkhn->bqhn", weights, values.repeat_interleave(2, 2))

    ours = with_gradients(lambda *x: muond_core.attend_within(*x, parts, window)[0], inputs, [])
    exact = with_gradients(plain, [x.double() for x in inputs], [])
    # A query that sees one key has a gradient of exactly 0, so the bound is not relative.
    limit = 40 * torch.finfo(dtype).eps if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    torch.testing.assert_close([x.double() for x in ours], exact, atol=limit, rtol=limit)
    largest = muond_core.attend_within(*inputs, parts, window)[1]
    expected = logits(inputs[0].float(), inputs[1].float()).amax((0, 2, 3))
    torch.testing.assert_close(largest, expected)


def test_the_largest_logits_are_by_head_and_leave_out_the_future_and_the_padding(device):
    queries, keys = draw([(2, 149, 6, 40), (2, 149, 2, 40)], device, torch.float32)
    queries[:, :, 0], keys[:, :, 0] = queries[:, :, 0].abs(), -keys[:, :, 0].abs()
    logits = torch.einsum("bqhn,bkhn->hbqk", queries, keys.repeat_interleave(3, 2)) / 40**0.5
    future = torch.ones(149, 149, dtype=torch.bool, device=device).triu(1)
    expected = logits.masked_fill(future, -torch.inf).amax((1, 2, 3))
    assert expected[0] < 0
    torch.testing.assert_close(muond_core.largest_logits(queries, keys), expected)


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


def test_they_pass_when_held_to_avx2():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "(attend or fp32_sum) and not cuda and not plain",
    ]
    result = subprocess.run(command, env=os.environ | AVX2, capture_output=True, text=True)
    assert "18 passed" in result.stdout, result.stdout
