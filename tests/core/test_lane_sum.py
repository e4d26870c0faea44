"""The exact order in which lanes are added, against NumPy."""

import functools

import numpy as np
import pytest
import torch

from support.core import train


def sum_in_order(terms):
    return functools.reduce(np.add, terms)


@pytest.mark.parametrize("layout", ["owner", "rows"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("lanes", [3, 4, 7])
def test_lanes_are_added_one_by_one_from_the_first(device, lanes, ranks, layout):
    numbers = np.random.default_rng(lanes)
    shape = (lanes, 13, 40)
    # Magnitudes far apart, so that any other order rounds differently.
    terms = (numbers.normal(size=shape) * 10.0 ** numbers.integers(-3, 4, shape)).astype(np.float32)
    expected = sum_in_order(terms)
    assert not np.array_equal(expected, sum_in_order(terms[::-1]))
    assert not np.array_equal(expected, terms[0] + sum_in_order(terms[1:]))

    step = [{"w": torch.from_numpy(term).to(device)} for term in terms]
    weights = {"w": torch.zeros(13, 40, device=device)}
    # With no momentum, the state after a step is that step's gradient.
    result = train(weights, [step], {"momentum": 0}, ranks=ranks, layout=layout)
    assert np.array_equal(result.state["momentum", "w"].cpu().numpy(), expected)
