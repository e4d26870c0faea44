from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import reference
from support.core import HARDWARE, muond_core, settings

# With the band into which each takes singular values of at least 1% of the matrix's norm.
SCHEDULES = {
    "jordan": ({"ns_coefficients": "jordan"}, 0.68, 1.21),
    "you": ({"ns_coefficients": "you"}, 0.93, 1.04),
    "two_stage": ({"ns_coefficients": "two_stage"}, 0.99, 1.01),
    "polar 1.02": ({"ns_coefficients": "polar_express"}, 0.85, 1.15),
    "polar 1.05": ({"preset": "deepmd", "ns_coefficients": "polar_express"}, 0.84, 1.13),
}


def orthogonalize(matrix, muon, hardware="cpu fp32"):
    result, method = muond_core.orthogonalize(settings(muon), HARDWARE.index(hardware), matrix)
    return result.double(), method


def with_spectrum(values, cols, seed=0):
    numbers = torch.Generator().manual_seed(seed)
    left = torch.linalg.qr(torch.randn(len(values), len(values), generator=numbers)).Q
    right = torch.linalg.qr(torch.randn(cols, len(values), generator=numbers)).Q
    return (left * values) @ right.T


@pytest.mark.parametrize("ns_precision", ["fp32", "bf16", "fp16", "reference"])
@pytest.mark.parametrize("shape", [(1, 5), (7, 9), (24, 100), (300, 700)])
def test_tall_equals_transposed_wide(shape, ns_precision, device):
    wide = with_spectrum(torch.linspace(1, 0.5, shape[0]), shape[1]).to(device)
    muon = {"ns_precision": ns_precision}
    across, down = orthogonalize(wide, muon)[0], orthogonalize(wide.T, muon)[0]
    # The two sum their products in different orders.
    assert (across - down.T).norm() <= (1e-5 if ns_precision == "fp32" else 2e-2) * across.norm()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("cols", [64, 256])
def test_singular_values_land_in_the_band(schedule, cols, device):
    muon, low, high = SCHEDULES[schedule]
    matrix = with_spectrum(torch.logspace(0, -1.3, 64), cols).to(device)
    values = torch.linalg.svdvals(orthogonalize(matrix, muon | {"ns_precision": "fp32"})[0])
    assert low <= values.min() and values.max() <= high


@pytest.mark.parametrize("ns_precision", ["auto", "fp32", "bf16", "fp16", "reference"])
@pytest.mark.parametrize("preset", ["torch", "deepmd", "burn", "dion"])
def test_zero_stays_zero(preset, ns_precision, device):
    muon = {"preset": preset, "ns_precision": ns_precision}
    for shape in [(4, 4), (3, 40)]:
        assert not orthogonalize(torch.zeros(shape, device=device), muon)[0].any()


def hard_matrices():
    """Sizes on both sides of each threshold of `auto`."""
    for rows, cols in [(32, 128), (256, 256), (256, 768), (768, 2304)]:
        yield f"condition 1e6, {rows}x{cols}", with_spectrum(torch.logspace(0, -6, rows), cols)
        yield f"rank one, {rows}x{cols}", with_spectrum(torch.eye(rows)[0], cols)
    yield "tiny", 1e-6 * with_spectrum(1 / torch.arange(1.0, 257), 768)
    yield "huge", 1e12 * with_spectrum(1 / torch.arange(1.0, 257), 768)
    recorded = load_file(Path(__file__).parents[1] / "data" / "momentum.safetensors")
    yield from ((name, matrix.float()) for name, matrix in recorded.items())


def largest_singular_value(matrix):
    wide = (matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T).float()
    return torch.linalg.eigvalsh(wide @ wide.T)[-1].sqrt()


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])]
)
def test_auto_never_diverges(schedule, device):
    """Under the rule of every kind of processor, whichever this one is."""
    muon = reference.with_defaults(SCHEDULES[schedule][0] | {"enable_gram": False}, {})[0]
    for name, matrix in hard_matrices():
        matrix = matrix.to(device)
        exact = reference.newton_schulz(matrix, muon)
        plain_error = (reference.newton_schulz(matrix, muon, torch.bfloat16) - exact).norm()
        largest = largest_singular_value(exact)
        for hardware in HARDWARE:
            result, method = orthogonalize(matrix, muon, hardware)
            about = f"{name} by {method}"
            assert (result - exact).norm() <= max(0.06 * exact.norm(), 1.5 * plain_error), about
            if method == "fp32 gram 5":
                assert (result - exact).norm() <= 0.1 * plain_error, about
            assert largest_singular_value(result) <= 1.1 * largest, about


@pytest.mark.parametrize(
    ("hardware", "shape", "schedule", "method"),
    [
        ("cpu fp32", (768, 3072), "jordan", "fp32 gram 5"),
        ("cpu fp32", (768, 768), "jordan", "fp32 standard 5"),
        ("cpu bf16", (3072, 768), "jordan", "bf16 gram 1+2+2"),
        ("cpu bf16", (3072, 768), "you", "bf16 standard 5"),
        ("cpu bf16", (512, 2048), "jordan", "bf16 standard 5"),
        ("cpu bf16", (128, 384), "jordan", "fp32 gram 2+3"),
        ("gpu", (768, 3072), "jordan", "fp16 gram 2+3"),
    ],
)
def test_auto_takes_gram_where_it_is_cheaper_and_safe(hardware, shape, schedule, method):
    muon = {"ns_coefficients": schedule}
    assert orthogonalize(torch.zeros(shape), muon, hardware)[1] == method
