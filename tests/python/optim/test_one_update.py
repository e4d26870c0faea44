"""One optimizer in every framework: upstream's vectors, the routes, and the core's own updates."""

import numpy as np
import pytest
import torch

from support import recipes, vectors
from support.frameworks import Core, Jax, Keras, Torch
from support.updates import DPA4, DPA4_SHAPES, assert_same_changes, random_run

D = np.diag([3, 4]).astype("f")
NS_OF_D = np.diag([0.7229, 1.1192])
PLAIN = {"lr": 1, "momentum": 0, "weight_decay": 0, "ns_precision": "fp32"}


@pytest.mark.parametrize(
    "ns_precision", ["fp32", pytest.param("reference", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", vectors.NAMES)
def test_the_reference_vectors(framework, name, ns_precision):
    case = vectors.Case(name)

    def arrays(prefix):
        found = (key for key in case.tensors if key.startswith(prefix))
        return {key.removeprefix(prefix): case.tensors[key].numpy() for key in found}

    muon, adamw = case.groups()
    steps = [arrays(f"grad/{step}/") for step in range(1, case.steps + 1)]
    muon = muon | {"ns_precision": ns_precision}
    history = framework.train(arrays("param/"), steps, muon, adamw, case.routes())
    case.check([{n: torch.tensor(w) for n, w in own.items()} for own in history], ns_precision)


def upstreams(route, view):
    count, rows, cols = view or (0, 0, 0)
    return route, [rows] * count, cols


@pytest.mark.parametrize("name", [name for name in vectors.NAMES if name.startswith("deepmd")])
def test_the_routes_of_the_vectors(framework, name):
    case = vectors.Case(name)
    found = framework.route({p["name"]: p["shape"] for p in case.params}, case.groups()[0])
    assert found == {p["name"]: upstreams(p["route"], p.get("matrix_view")) for p in case.params}


def test_the_routes_of_dpa4(framework):
    expected = {name: upstreams(route, view) for name, (_, route, view) in DPA4.items()}
    assert framework.route(DPA4_SHAPES, {"preset": "deepmd"}) == expected


def test_the_update_of_dpa4(port):
    one_of_each = {shape: name for name, shape in DPA4_SHAPES.items()}
    weights, steps = random_run({name: shape for shape, name in one_of_each.items()}, steps=2)
    muon = {"preset": "deepmd", "lr": 0.01, "ns_precision": "fp32"}
    assert_same_changes(weights, port.train(weights, steps, muon), Core.train(weights, steps, muon))


SHAPES = {
    "a.w": (12, 4), "b.w": (12, 4), "a.v": (5, 7), "stack": (2, 3, 1, 8), "row": (1, 6),
    "a.b": (6,), "adamw_gain": (3, 5), "one": (), "empty": (0, 3),
}  # fmt: skip
RULES = [
    [],
    [{"match": "[ab].w", "to": "muon", "heads": 2}, {"match": "*.?", "to": "frozen"}],
    [{"match": "[^a].w", "to": "muon", "split": [3, 3, 6]}, {"match": "a\\.v", "to": "adam"}],
    [{"match": "stack", "to": "muon", "view": "flat"}, {"match": "row", "to": "muon"}],
    [{"match": "stack", "to": "muon", "view": "slice"}, {"match": "adamw_*", "to": "muon"}],
]


@pytest.mark.parametrize("mode", [{}, *({"muon_mode": mode} for mode in ("slice", "flat", "2d"))])
@pytest.mark.parametrize("preset", ["torch", "deepmd"])
def test_rules_and_modes_route_as_in_the_core(port, preset, mode):
    muon = {"preset": preset} | mode
    for rules in RULES:
        assert port.route(SHAPES, muon, rules) == Core.route(SHAPES, muon, rules), rules


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"match": "*.x", "to": "adamw"}, r"\*\.x.* matches no parameter.*a\.w"),
        ({"match": "a.*", "to": "muon"}, r"a\.b to Muon.*\[6\]"),
        ({"match": "a.w", "to": "muon", "split": [4, 2, 2]}, r"adds up to 8.*a\.w has 12"),
        ({"match": "a.w", "to": "muon", "heads": 5}, "5, which does not divide the 12"),
        ({"match": "stack", "to": "muon", "heads": 1}, "stack, whose shape .* is not one matrix"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused_with_the_names(framework, rule, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        framework.route(SHAPES, {}, [rule])


def test_a_rule_behind_a_wider_one_is_warned_of(port, recwarn):
    wide, narrow = {"match": "a.*", "to": "adamw"}, {"match": "a.w", "to": "muon"}
    port.route(SHAPES, {}, [narrow, wide])
    assert not [own for own in recwarn if "no effect" in str(own.message)]
    with pytest.warns(RuntimeWarning, match=r'HybridMuon: routes\[1\] \("a.w"\) has no effect'):
        port.route(SHAPES, {}, [wide, narrow])


@pytest.mark.parametrize(
    ("muon", "adamw", "rules"),
    [
        ({"preset": "burn", "dampening": 0.3, "cautious_weight_decay": True, "weight_decay": 0.5},
         {"weight_decay": 0.5}, RULES[1]),
        ({"preset": "deepmd", "ns_coefficients": "polar_express", "enable_gram": False},
         {"betas": [0, 0]}, RULES[2]),
        ({"magma": True, "nesterov": False, "ns_coefficients": [2, -1.5, 0.5], "ns_steps": 3},
         {"lr": 0.1}, RULES[2]),
        ({"preset": "dion", "enable_gram": True, "adjust_lr_fn": "none"}, {}, RULES[3]),
        ({"ns_coefficients": [[3, -3, 1], [2, -1.5, 0.5]], "eps": 10}, {"eps": 0.1}, RULES[4]),
        ({"fraction": 0.4, "nesterov": False, "magma": True, "hyperball": True,
          "weight_decay": 0.2}, {}, [*RULES[2], {"match": "stack", "lr_scale": 3}]),
    ],
)  # fmt: skip
def test_settings_that_no_vector_has_update_as_in_the_core(port, muon, adamw, rules):
    weights, steps = random_run(SHAPES, steps=4)
    # Absent at first, so that its own count matters; then absent or zero within a batch.
    del steps[0]["a.b"], steps[0]["b.w"], steps[2]["a.w"]
    steps[3]["b.w"] *= 0
    settings = muon | {"lr": 0.05, "ns_precision": "fp32"}, adamw, rules
    ours, theirs = (own.train(weights, steps, *settings) for own in (port, Core))
    assert_same_changes(weights, ours, theirs)


@pytest.mark.parametrize(("ns_precision", "error"), [("auto", 1e-3), ("fp16", 0.01), ("bf16", 0.1)])
def test_each_slice_is_orthogonalized_alone_whatever_its_size(framework, ns_precision, error):
    gradient = np.stack([D, 1e5 * D, 0 * D])
    muon = PLAIN | {"ns_precision": ns_precision}
    ((_, weights),) = framework.train({"w": 0 * gradient}, [{"w": gradient}], muon)[0].items()
    np.testing.assert_allclose(weights[:2], [-NS_OF_D] * 2, atol=error)
    assert not weights[2].any()


@pytest.mark.parametrize("scale", [2.0**62, 2.0**-80])
@pytest.mark.parametrize("muon", [{}, {"magma": True}, {"fraction": 0.5}])
def test_an_update_has_no_scale_even_where_the_momentums_square_leaves_fp32(framework, muon, scale):
    weights, steps = random_run({"w": (6, 8)}, steps=4)
    steps = [{"w": (w := own["w"] + 2 * steps[0]["w"]) * 3 / np.linalg.norm(w)} for own in steps]
    muon = muon | {"preset": "burn", "lr": 0.05, "ns_precision": "fp32", "eps": 1e-30}
    # Magma has a floor for small gradients.
    usual = 2.0**-40 if "magma" in muon and scale < 1 else 1
    scaled = ([{"w": own["w"] * np.float32(by)} for own in steps] for by in (scale, usual))
    assert_same_changes(weights, *(framework.train(weights, own, muon) for own in scaled))


@pytest.mark.filterwarnings("ignore:.*a step was skipped")
@pytest.mark.parametrize("name", ["a.w", "a.b"])
def test_a_gradient_whose_square_overflows_is_skipped(framework, name):
    weights, steps = random_run({"a.w": (6, 8), "a.b": (6,)}, steps=2)
    huge = steps[0] | {name: steps[0][name] * np.float32(1e25)}
    history = framework.train(weights, [huge, *steps], {"lr": 0.05})
    np.testing.assert_equal(history, [weights, *framework.train(weights, steps, {"lr": 0.05})])


@pytest.mark.parametrize("preset", ["torch", "burn"])
def test_rates_and_decay_by_route_and_momentum_warmup(port, preset):
    def arrays(tensors):
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    muon = recipes.MUON | {"preset": preset}
    steps = list(map(arrays, recipes.STEPS))
    history = port.train(arrays(recipes.START), steps, muon, recipes.ADAMW, recipes.ROUTES)
    for ours, expected in zip(history, recipes.plain_loop(muon), strict=True):
        recipes.assert_near({name: np.array(own) for name, own in ours.items()}, expected)


def test_hyperball_refuses_a_matrix_of_zeros(framework):
    with pytest.raises((ValueError, RuntimeError), match="w has a matrix of zeros"):
        framework.train({"w": np.stack([D, 0 * D])}, [{"w": np.stack([D, D])}], {"hyperball": True})


@pytest.mark.parametrize("port", [Jax, Keras])
@pytest.mark.parametrize("muon", [{"fraction": 0.5}, {"normuon_side": "longer"}])
def test_lines_are_those_of_a_transposed_or_flattened_matrix(port, muon):
    weights, steps = random_run(SHAPES)
    rules = [{"match": "a.[vw]", "to": "muon", "axes": {"outputs": [1]}}, *RULES[3]]
    settings = muon | {"normuon_beta2": 0.9, "lr": 0.05, "ns_precision": "fp32"}, {}, rules
    assert_same_changes(weights, *(own.train(weights, steps, *settings) for own in (port, Torch)))


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_a_lines_sum_does_not_depend_on_the_order_of_its_terms(port, scale):
    numbers = np.random.default_rng(0)
    values = numbers.normal(size=4200) * 2.0 ** numbers.integers(-30, 1, 4200) * scale
    values[0] = 0
    lines = np.stack([numbers.permutation(values) for _ in range(40)]).astype("f")
    lines[31, lines[31] == 0] = 2.0**-44 * scale
    muon = PLAIN | {"fraction": 0.25}
    weights = port.train({"w": 0 * lines}, [{"w": lines}], muon)[0]["w"]
    assert np.flatnonzero(weights.any(1)).tolist() == [*range(9), 31]
