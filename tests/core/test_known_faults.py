"""Faults that other sharded optimizers have had, most of them without any error."""

import math

import pytest
import torch

from support.core import assert_same_bits, train

PLAIN = {"lr": 1.0, "momentum": 0.0, "weight_decay": 0.0, "ns_precision": "fp32"}
D = torch.diag(torch.tensor([3.0, 4.0]))
NS_OF_D = torch.diag(torch.tensor([0.7229, 1.1192]))


@pytest.fixture
def one_step(device):
    """The weights after one step from zero, with a gradient per lane."""

    def run(*gradients, muon=PLAIN, **options):
        lanes = [{"w": gradient.to(device)} for gradient in gradients]
        result = train({"w": torch.zeros_like(lanes[0]["w"])}, [lanes], muon, **options)
        return result.weights[0]["w"].cpu().float()

    return run


def close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def random_tensors(shapes, device, seed):
    numbers = torch.Generator().manual_seed(seed)
    return {name: torch.randn(s, generator=numbers).to(device) for name, s in shapes.items()}


def test_a_matrix_split_over_ranks_is_orthogonalized_whole_and_reduced(one_step):
    close(one_step(D, ranks=2, layout="rows"), -NS_OF_D)
    close(one_step(D, 0 * D, ranks=2, layout="rows"), -NS_OF_D)
    close(one_step(D * torch.tensor([[1], [0]]), D * torch.tensor([[0], [1]]), ranks=2), -NS_OF_D)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ns_precision", ["auto", "fp32", "bf16", "fp16", "reference"])
@pytest.mark.parametrize("size", [1, 1000])
def test_the_smallest_job_is_muon_too(one_step, size, ns_precision, dtype):
    result = one_step(size * D, muon=PLAIN | {"ns_precision": ns_precision}, dtype=dtype)
    # In 16 bits the iteration moves within its band, far from the 3 and 4 of a plain step.
    close(result, -NS_OF_D, 1e-3 if (ns_precision, dtype) == ("fp32", torch.float32) else 0.06)


def test_shapes_need_not_divide_the_world(device):
    shapes = {"a": (3, 4), "b": (1, 5), "c": (18, 2), "bias": (1,)}
    weights, *steps = (random_tensors(shapes, device, seed) for seed in range(4))
    alone = train(weights, steps, {"lr": 0.1})
    assert {name for kind, name in alone.state if kind == "variance"} == {"bias"}
    for ranks in range(2, 6):
        for layout in ("owner", "rows"):
            assert_same_bits(
                train(weights, steps, {"lr": 0.1}, ranks, layout=layout).state, alone.state
            )


def test_a_fused_matrix_equals_its_parts(one_step):
    gradient, split = torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), [4, 4, 2, 2]
    muon = PLAIN | {"adjust_lr_fn": "spectral_unclamped"}
    fused = one_step(gradient, muon=muon, ranks=5, layout="rows",
                     routes=[{"match": "w", "to": "muon", "split": split}])  # fmt: skip
    close(fused, torch.cat([one_step(part, muon=muon) for part in gradient.split(split)]), 1e-5)


def test_halves_of_a_fused_matrix_do_not_share_a_norm(one_step):
    result = one_step(torch.cat([D, 100 * D]), routes=[{"match": "w", "to": "muon", "heads": 2}])
    close(result, -torch.cat([NS_OF_D, NS_OF_D]))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("rule", "factor"), [("original", 4 / 3), ("match_rms_adamw", 0.8)])
def test_a_convolution_is_scaled_by_its_whole_flat_shape(one_step, ranks, rule, factor):
    gradient = torch.randn(16, 1, 3, 3, generator=torch.Generator().manual_seed(0))
    unscaled = one_step(gradient.reshape(16, 9), muon=PLAIN | {"adjust_lr_fn": "none"})
    result = one_step(gradient, muon=PLAIN | {"adjust_lr_fn": rule}, ranks=ranks, layout="rows",
                      routes=[{"match": "w", "to": "muon", "view": "flat"}])  # fmt: skip
    close(result.reshape(16, 9), factor * unscaled, 1e-5)


@pytest.mark.parametrize("name", ["w", "experts.gate_up_proj", "conv1d.weight"])
def test_a_stack_is_sliced_whatever_its_name(name, device):
    gradient = torch.stack([D, 100 * D, 0 * D]).to(device)
    result = train({name: 0 * gradient}, [{name: gradient}], PLAIN, 2).weights[0][name].cpu()
    close(result[:2], -torch.stack([NS_OF_D, NS_OF_D]))
    assert not result[2].any()


def test_ranks_agree_on_which_parameters_took_part(device):
    weights = {"a": torch.zeros(2, 2, device=device), "b": torch.ones(2, 2, device=device)}
    muon = PLAIN | {"weight_decay": 0.5, "momentum": 0.5, "magma": True}
    result = train(weights, [[{"a": D.to(device)}, {}]] * 5, muon, 2, layout="rows")
    close(result.weights[0]["a"].cpu(), -0.595 * NS_OF_D)
    assert torch.equal(result.weights[-1]["b"], weights["b"])
    assert not result.state["momentum", "b"].any()
    assert result.shared["b"] == (0, {"magma_scores": [0.5]})
    assert result.state.keys() == train(weights, [], muon).state.keys()


def test_a_zero_gradient_is_an_ordinary_step(device):
    weights = {"w": torch.ones(2, 3, device=device), "bias": torch.ones(3, device=device)}
    zeros = {name: 0 * weight for name, weight in weights.items()}
    for preset in ("torch", "deepmd", "burn", "dion"):
        muon = {"preset": preset, "lr": 0.5, "weight_decay": 0.5, "normuon_beta2": 0.9}
        result = train(weights, [zeros], muon)
        assert torch.equal(result.weights[0]["w"], 0.75 * weights["w"])
        assert all(values.isfinite().all() for values in result.state.values())
        assert not result.reports[0].collapsed


def test_clipping_sees_the_whole_gradient(device):
    muon = PLAIN | {"max_grad_norm": 1.0}
    result = train({"w": 0 * D.to(device)}, [{"w": D.to(device)}], muon, 2, layout="rows")
    assert result.reports[0].grad_norm == 5
    assert result.reports[0].clip_factor == pytest.approx(0.2)
    close(result.state["momentum", "w"].cpu(), 0.2 * D, 1e-6)
    close(result.weights[0]["w"].cpu(), -NS_OF_D)


def test_clipping_saves_a_gradient_whose_square_fp32_cannot_hold(device):
    muon = PLAIN | {"max_grad_norm": 1.0}
    result = train({"w": 0 * D.to(device)}, [{"w": 1e25 * D.to(device)}], muon, 2, layout="rows")
    assert result.reports[0].non_finite == []
    close(result.weights[0]["w"].cpu(), -NS_OF_D)


@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan, 1e25])
@pytest.mark.parametrize("victim", ["w", "bias"])
def test_a_gradient_that_is_not_finite_touches_nothing(victim, poison, device):
    shapes = {"w": (6, 4), "bias": (6,)}
    weights = random_tensors(shapes, device, 0)
    steps = [[random_tensors(shapes, device, 2 * s + lane) for lane in (1, 2)] for s in range(4)]
    steps[2][1][victim].view(-1)[0] = poison
    muon = {"lr": 0.1, "magma": True, "normuon_beta2": 0.9}
    result = train(weights, steps, muon, 2, layout="rows")
    without = train(weights, steps[:2] + steps[3:], muon)
    assert [r.non_finite for r in result.reports] == [[], [], [list(shapes).index(victim)], []]
    assert_same_bits(result.state, without.state)
    assert result.shared == without.shared


def test_newton_schulz_does_not_normalise_the_momentum_in_place(device):
    ones = {"w": torch.ones(3, 4, device=device)}
    result = train(ones, [ones], PLAIN | {"lr": 0.0, "momentum": 0.9, "nesterov": False})
    close(result.state["momentum", "w"].cpu(), torch.full((3, 4), 0.1), 1e-7)


def test_an_update_that_epsilon_swallows_is_reported(device):
    gradients = {"fine": D.to(device), "faint": 1e-10 * D.to(device)}
    result = train({name: 0 * g for name, g in gradients.items()}, [gradients], PLAIN, 2)
    assert result.reports[0].collapsed == [1]


def test_masters_keep_what_bf16_weights_round_away(device):
    weights = {"w": torch.full((2, 2), 1 + 2**-12, device=device)}
    result = train(weights, [{"w": D.to(device)}], PLAIN | {"lr": 0.0}, 2, dtype=torch.bfloat16)
    assert torch.equal(result.state["master", "w"], weights["w"])
    assert torch.equal(result.weights[0]["w"], weights["w"].bfloat16())
