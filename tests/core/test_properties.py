"""Seeded random models, options and partitions."""

import random
from itertools import pairwise

import pytest
import torch

from support import reference
from support.core import assert_same_bits, train

STEPS = 4


def random_options(draw):
    muon = {
        "preset": draw.choice(["torch", "deepmd", "burn", "dion"]),
        "lr": draw.choice([0.02, 0.1]),
        "weight_decay": draw.choice([0.0, 0.3]),
        "momentum": draw.choice([0.0, 0.7, 0.95]),
    }
    choices = {
        "nesterov": [True, False],
        "dampening": [0.25],
        "adjust_lr_fn": ["original", "match_rms_adamw", "spectral_unclamped", "none"],
        "ns_coefficients": [
            "jordan",
            "you",
            "polar_express",
            "two_stage",
            [1.5, -0.5, 0.0],
            [[3.0, -3.2, 1.2], [2.0, -1.5, 0.5]],
        ],
        "enable_gram": [True, False],
        "magma": [True, False],
        "normuon_beta2": [0.8],
        "cautious_weight_decay": [True],
    }
    muon |= {key: draw.choice(v) for key, v in choices.items() if draw.random() < 0.4}
    if draw.random() < 0.4:
        muon |= {"fraction": draw.choice([0.01, 0.25, 0.6]), "nesterov": False}
    elif draw.random() < 0.3:
        muon |= {"normuon_beta2": 0.8, "normuon_side": "longer"}
    if draw.random() < 0.3:
        muon |= {"hyperball": True, "cautious_weight_decay": False}
    return muon


def random_model(draw):
    """By name: the stored shape, the rule, and the shapes of the matrices in storage order."""
    model = {}
    for index in range(draw.randint(3, 7)):
        rows, cols, count = draw.randint(2, 19), draw.randint(2, 70), draw.randint(2, 4)
        model[f"p{index}"] = draw.choice(
            [
                ((rows, cols), {"to": "muon"}, [(rows, cols)]),
                ((cols, rows), {"to": "muon"}, [(cols, rows)]),
                ((1, cols), {"to": "muon"}, [(1, cols)]),
                ((count, rows, cols), {"to": "muon", "view": "slice"}, [(rows, cols)] * count),
                ((count * rows, cols), {"to": "muon", "heads": count}, [(rows, cols)] * count),
                (
                    (rows + 5, cols),
                    {"to": "muon", "split": [3, rows, 2]},
                    [(3, cols), (rows, cols), (2, cols)],
                ),
                ((rows, cols), {"to": "adamw"}, None),
                ((cols,), {"to": "adam"}, None),
                ((), {"to": "adamw"}, None),
                ((rows, cols), {"to": "frozen"}, None),
            ]
        )
    return model


def random_case(seed, device, lanes):
    draw, numbers = random.Random(seed), torch.Generator().manual_seed(seed)
    model = random_model(draw)

    def tensors(share=1.0):
        shapes = {name: shape for name, (shape, _, _) in model.items() if draw.random() < share}
        return {
            name: torch.randn(shape, generator=numbers).to(device) for name, shape in shapes.items()
        }

    steps = [[tensors(0.8) for _ in range(lanes)] for _ in range(STEPS)]
    routes = [{"match": name, **rule} for name, (_, rule, _) in model.items()]
    return draw, model, routes, tensors(), steps


@pytest.mark.parametrize("seed", range(60))
def test_equals_the_whole_matrix_reference(seed, device):
    draw, model, routes, weights, steps = random_case(seed, device, lanes=1)
    options = random_options(draw) | {"ns_precision": "fp32"}
    result = train(weights, steps, options, draw.randint(1, 5), routes=routes, layout="rows")

    muon, adamw = reference.with_defaults(options, {})
    for name, (_, rule, matrices) in model.items():

        def cut(tensor, matrices=matrices):
            parts = tensor.reshape(-1).split([r * c for r, c in matrices]) if matrices else [tensor]
            return (
                [p.reshape(s) for p, s in zip(parts, matrices, strict=True)] if matrices else parts
            )

        parts = [
            reference.MuonMatrix(part, muon)
            if matrices
            else reference.AdamTensor(
                part, adamw, rule["to"] == "adamw", muon["cautious_weight_decay"]
            )
            for part in cut(weights[name])
        ]
        for (gradients,) in steps:
            if name in gradients and rule["to"] != "frozen":
                for part, gradient in zip(parts, cut(gradients[name]), strict=True):
                    part.step(gradient)
        start = weights[name].double().reshape(-1)
        expected = torch.cat([part.weight.reshape(-1) for part in parts])
        error = (result.weights[-1][name].reshape(-1) - expected).norm()
        assert error <= 2e-4 * (expected - start).norm() + 2**-22 * STEPS * start.norm(), name


@pytest.mark.parametrize("seed", range(60))
def test_topology_never_moves_a_bit(seed, device):
    draw, model, routes, weights, steps = random_case(seed, device, lanes=5)
    muon = random_options(draw) | {
        "ns_precision": draw.choice(["auto", "fp32", "bf16", "fp16", "reference"]),
        "max_grad_norm": draw.choice([0.0, 1.0]),
    }
    common = {"routes": routes, "dtype": draw.choice([torch.float32, torch.bfloat16])}
    common |= draw.choice([{}, {"batch_elements": 2000}])
    alone = train(weights, steps, muon, **common)

    ranks = draw.randint(2, 7)
    partitions = {}
    for index, (shape, _, matrices) in enumerate(model.values()):
        rows = sum(r for r, _ in matrices) if matrices else (shape or (1,))[0]
        edges = [0, *sorted(draw.choices([0, rows, *range(rows)], k=ranks - 1)), rows]
        partitions[index] = [end - start for start, end in pairwise(edges)]
    for sharding in (
        {"layout": "owner"},
        {"layout": draw.choice(["owner", "rows"]), "weights": "sharded", "partial_sums": "all"},
        {"layout": "rows", "buffer_elements": 100},
        {"fixed_rows": partitions, "buffer_elements": 500},
    ):
        sharded = train(weights, steps, muon, ranks, **common, **sharding)
        assert_same_bits(sharded.state, alone.state)
        assert_same_bits(sharded.weights[-1], alone.weights[-1])
        assert sharded.shared == alone.shared
        assert [r.grad_norm for r in sharded.reports] == [r.grad_norm for r in alone.reports]


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
@pytest.mark.parametrize("layout", ["owner", "rows"])
def test_each_rank_holds_its_share_of_the_state(ranks, layout):
    shapes = [(64, 48)] * 2 + ([(48, 48)] * 4 + [(192, 48)] * 2 + [(48, 192), (48,), (48,)]) * 2
    weights = {f"p{index}": torch.zeros(shape) for index, shape in enumerate(shapes)}
    routes = [{"match": "p[01]", "to": "adamw"}]
    held = train(weights, [], {}, ranks, routes=routes, layout=layout).state_bytes
    # A master and one moment for Muon, and two for AdamW.
    floats = [3 if i < 2 or len(shape) == 1 else 2 for i, shape in enumerate(shapes)]
    assert sum(held) == 4 * sum(
        w.numel() * n for w, n in zip(weights.values(), floats, strict=True)
    )
    assert max(held) <= 1.15 * sum(held) / ranks


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(5))
def test_adamw_on_cuda_has_the_bits_of_the_cpu_wherever_its_state_lies(seed):
    def run(device, ranks, **options):
        _, _, _, weights, steps = random_case(seed, device, lanes=3)
        routes = [{"match": "*", "to": "adamw"}]
        return train(weights, steps, {"max_grad_norm": 1.0}, ranks, routes=routes, **options).state

    on_host = run("cuda", 2, state_on_host=True)
    assert all(values.is_cpu for values in on_host.values())
    assert_same_bits(on_host, run("cpu", 1))
    assert_same_bits(on_host, {key: values.cpu() for key, values in run("cuda", 3).items()})
