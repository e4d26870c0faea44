"""What the vectors and the random cases leave open about Dion2 and Hyperball."""

import pytest
import torch

from support.core import train

DION2 = {"fraction": 0.25, "nesterov": False, "lr": 1, "weight_decay": 0, "preset": "dion"}


def moved_lines(gradient, are_rows, ranks, device):
    """`gradient` is wide. Without `are_rows` it is given as its transpose."""
    gradient = (gradient if are_rows else gradient.T.contiguous()).to(device)
    result = train({"w": 0 * gradient}, [{"w": gradient}], DION2, ranks, layout="rows")
    return result.weights[0]["w"].any(int(are_rows)).nonzero().flatten().tolist()


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("are_rows", [True, False])
def test_a_tie_goes_to_the_earlier_line_and_the_least_term_breaks_it(are_rows, ranks, device):
    numbers = torch.Generator().manual_seed(0)
    values = torch.randn(4200, generator=numbers) * 2.0 ** torch.randint(
        -30, 1, (4200,), generator=numbers
    )
    values[0] = 0
    # Every line has the same terms in another order, and so the same sum only if that is exact.
    lines = torch.stack([values[torch.randperm(4200, generator=numbers)] for _ in range(40)])
    assert moved_lines(lines, are_rows, ranks, device) == [*range(10)]
    lines[31, lines[31] == 0] = 2.0**-44
    assert moved_lines(lines, are_rows, ranks, device) == [*range(9), 31]


@pytest.mark.parametrize(
    "muon",
    [DION2, DION2 | {"normuon_beta2": 0.9, "hyperball": True},
     {"normuon_beta2": 0.9, "normuon_side": "longer"}],
)  # fmt: skip
def test_a_step_that_is_not_finite_changes_nothing(muon, device):
    weights, good = ({"a": torch.randn(9, 20), "b": torch.randn(20, 9)} for _ in "wg")
    weights, good = ({k: v.to(device) for k, v in own.items()} for own in (weights, good))
    bad = good | {"b": good["b"] / 0}
    skipped, plain = (
        train(weights, steps, muon, 2, layout="rows") for steps in ([good, bad], [good])
    )
    torch.testing.assert_close(skipped.state, plain.state, rtol=0, atol=0)


def test_hyperball_keeps_each_norm_and_refuses_a_matrix_of_zeros(device):
    weights = {"w": torch.randn(3, 8, 12).to(device)}
    steps = [{"w": torch.randn(3, 8, 12).to(device)} for _ in range(20)]
    muon = {"hyperball": True, "lr": 0.3, "weight_decay": 0}
    last = train(weights, steps, muon, 2).weights[-1]["w"]
    torch.testing.assert_close(last.norm(dim=(1, 2)), weights["w"].norm(dim=(1, 2)))
    weights["w"][1] = 0
    with pytest.raises(RuntimeError, match="w has a matrix of zeros"):
        train(weights, steps, muon, 2)
