"""The exact sum and the singular values, against Python's and PyTorch's own."""

import math
import random

import pytest
import torch

from support import reference
from support.core import muond_core


def test_an_exact_sum_is_the_nearest_double():
    draw = random.Random(0)

    def term(spread):
        return draw.randint(-(2**48), 2**48) * 2.0 ** draw.randint(-spread - 48, spread - 48)

    cases = [[], [1.0, -1.0], [2.0**-298], [-(2.0**250)] * 9]
    # Ties, and what breaks them from far below.
    cases += [[sign, sign * 2.0**-53, rest] for sign in (1, -1) for rest in (0, 2.0**-200)]
    cases += [[term(spread) for _ in range(20)] for spread in (0, 40, 240) for _ in range(300)]
    assert list(map(muond_core.exact_sum, cases)) == list(map(math.fsum, cases))
    assert all(math.isnan(muond_core.exact_sum([1, bad])) for bad in (math.inf, math.nan))


@pytest.mark.parametrize(
    ("shape", "limit"),
    [((1, 9), 1e-3), ((24, 8), 1e-3), ((40, 40), 2e-3), ((256, 1024), 2e-3), ((600, 600), 0.02)],
    ids=str,
)
def test_the_singular_range_of_updates(shape, limit, device):
    torch.manual_seed(0)
    side = min(shape)
    falling = torch.randn(shape[0], side) / torch.arange(1, side + 1) @ torch.randn(side, shape[1])
    low_rank = torch.randn(shape[0], 2) @ torch.randn(2, shape[1])
    settings = reference.with_defaults({"ns_precision": "fp32"}, {})[0]
    updates = [
        reference.newton_schulz(x, settings) for x in (torch.randn(shape), falling, low_rank)
    ]
    batch = torch.stack([*updates, torch.zeros(shape), torch.eye(*shape)]).float()
    expected = torch.linalg.svdvals(batch.double())[:, [-1, 0]]
    found = muond_core.singular_range(batch.to(device))
    torch.testing.assert_close(found, expected, rtol=0, atol=limit if device == "cuda" else 2e-3)
