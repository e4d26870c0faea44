"""The router in Python against the core's, and the generated tables against the daemon's keys."""

import dataclasses
import random
import subprocess

import pytest

from muond.optim.matrices import FullRoute
from muond.optim.routes import route
from muond.optim.settings import resolve
from muond.parameters import Description
from support import core
from support.daemon import ROOT

ROLES = "undeclared hidden convolution embedding head norm bias router table scale".split()  # noqa: SIM905
RULES = [
    {"to": "muon"},
    {"to": "adam"},
    {"to": "frozen"},
    {"lr_scale": 2},
    {"to": "muon", "heads": 2},
    {"to": "muon", "split": [2, 4]},
    {"to": "muon", "view": "flat"},
    {"to": "muon", "view": "slice"},
    {"to": "muon", "axes": {"outputs": [-1]}},
    {"to": "muon", "axes": {"stack": [0], "outputs": [2]}},
    {"to": "muon", "axes": {"stack": [1], "outputs": [0]}, "heads": 2},
]


def drawn_case(draw):
    shape = tuple(draw.choices([1, 4, 6, 12], k=draw.randint(0, 4)))
    axes = draw.sample(range(len(shape)), len(shape))
    stack = draw.randint(0, max(0, len(shape) - 2))
    has_axes, blocks = len(shape) > 1 and draw.random() < 0.5, draw.choice([(), (), (2, 1), (1, 1)])
    described = Description(
        draw.choice(["a.weight", "a.b", "adamw_x.0"]),
        shape,
        draw.choice(ROLES + ROLES[:3] * 4),
        aliases=("tied",) * (draw.random() < 0.2),
        blocks=blocks,
        frozen=draw.random() < 0.1,
        stack=tuple(axes[:stack]) * has_axes,
        outputs=tuple(axes[stack : stack + 1]) * has_axes,
        inputs=tuple(axes[stack + 1 :]) * (has_axes and draw.random() < 0.5),
        is_interleaved=bool(blocks) and draw.random() < 0.5,
        has_unclear_axes=draw.random() < 0.1,
        is_turned=draw.random() < 0.1,
        head_size=draw.choice([0, 2, 3]),
        is_inferred=draw.random() < 0.5,
    )
    muon = {"preset": draw.choice(["torch", "deepmd", "burn", "dion"])}
    muon |= draw.choice([{}, {}, *({"muon_mode": mode} for mode in ("slice", "flat", "2d"))])
    muon |= {"per_head": draw.random() < 0.2}
    rules = [{"match": draw.choice(["*", "a*"])} | draw.choice(RULES)] * (draw.random() < 0.5)
    return described, muon, rules


def test_both_routers_give_the_same_routes_and_refuse_the_same():
    draw, outcomes = random.Random(0), set()
    for _ in range(5000):
        described, muon, rules = case = drawn_case(draw)
        try:
            (theirs,) = core.route([dataclasses.asdict(described)], muon, rules)
        except RuntimeError:
            with pytest.raises(ValueError):
                route([described], resolve(muon, {}, rules))
            outcomes.add("refused")
            continue
        (ours,) = route([described], resolve(muon, {}, rules))
        axes, axis, interleaved = theirs.order
        full = FullRoute(
            *(theirs.route, theirs.cols, tuple(theirs.matrix_rows)),
            *(tuple(axes), axis, tuple(interleaved)),
            *(theirs.neuron_size, theirs.neuron_group, theirs.scales_as_transposed),
        )
        assert FullRoute.decode(ours.encoded()) == full, case
        assert ours.reason == theirs.reason.removeprefix("training."), case
        outcomes |= {ours.to, "interleaved" * bool(interleaved), "moved" * bool(axes)}
    assert outcomes > {"refused", "muon", "adamw", "adam", "frozen", "interleaved", "moved"}


@pytest.mark.parametrize(
    ("flag", "path"),
    [
        ("--optimizer-tables", "python/muond/optim/tables.json"),
        ("--key-ranges", "core/optim/key_ranges.inc"),
    ],
)
def test_a_generated_file_is_current(flag, path):
    generated = subprocess.check_output(["muond", flag], text=True)
    assert (ROOT / path).read_text() == generated, f"run `./dev exec muond {flag} > {path}`"
