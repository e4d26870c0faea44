"""Random weights and gradients, and the reference vectors' way to compare two runs."""

import json
from pathlib import Path

import numpy as np

DPA4 = json.loads((Path(__file__).parents[1] / "data" / "dpa4.json").read_text())
DPA4_SHAPES = {name: tuple(shape) for name, (shape, _, _) in DPA4.items()}
# The vectors' tolerance for FP32 Newton-Schulz, and for the rounding of stored weights.
RTOL, FLOOR = 2e-4, 2.0**-22


def random_arrays(shapes, seed=0, dtype="float32"):
    draw = np.random.default_rng(seed)
    return {name: np.asarray(draw.normal(0, 0.1, shape), dtype) for name, shape in shapes.items()}


def random_run(shapes, steps=3, dtype="float32"):
    """Weights, and each step's gradients."""
    weights, *gradients = (random_arrays(shapes, seed, dtype) for seed in range(steps + 1))
    return weights, gradients


def assert_same_changes(start, ours, theirs, rtol=RTOL):
    """Each step of each parameter, as `ours` and `theirs` list the weights after it."""
    for name in start:
        paths = [[np.asarray(w[name], "float64") for w in (start, *run)] for run in (ours, theirs)]
        changes = zip(*(np.diff(path, axis=0) for path in paths), paths[1][1:], strict=True)
        for step, (change, expected, weight) in enumerate(changes, 1):
            limit = rtol * np.linalg.norm(expected) + FLOOR * np.linalg.norm(weight)
            assert np.linalg.norm(change - expected) <= limit, f"{name} at step {step}"


def assert_same_bits(ours, theirs):
    for step, (own, expected) in enumerate(zip(ours, theirs, strict=True), 1):
        assert own.keys() == expected.keys()
        for name, weight in own.items():
            assert weight.tobytes() == expected[name].tobytes(), f"{name} at step {step}"
