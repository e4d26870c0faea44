"""One input.json trains DPA4 on each of DeePMD-kit's back ends, as its own optimizer would."""

import functools
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from support import vectors
from support.daemon import changed
from support.deepmd_kit import INPUT, energy_error, prepare, python, two_tasks
from support.updates import DPA4, assert_same_bits, assert_same_changes

pytestmark = pytest.mark.deepmd

STEPS = 4
CONFIG = changed(
    INPUT,
    {
        # Its random numbers are in no checkpoint.
        "model.descriptor.random_gamma": False,
        "optimizer": {"type": "HybridMuon", "weight_decay": 0.1, "lr_adjust": 2, "momentum": 0.9},
        "training.numb_steps": STEPS,
        "training.save_freq": 2,
        "training.disp_training": False,
        "training.gradient_max_norm": 0,
    },
)
SAVED_HALF_WAY = {
    "pt": "model.ckpt-2.pt",
    "jax": "model.ckpt-2.jax",
    "tf2": "model.ckpt.tf2/model.ckpt-2",
}


@pytest.fixture(scope="module", params=[
    pytest.param(backend, marks=pytest.mark.xdist_group(backend)) for backend in SAVED_HALF_WAY
])  # fmt: skip
def backend(request):
    return request.param


def train(folder, backend, config, *flags):
    recorder = Path(__file__).with_name("record.py")
    python(prepare(folder, config), recorder, f"--{backend}", "train", "input.json", *flags)
    return pickle.loads((folder / "steps.pickle").read_bytes())


@pytest.fixture(scope="module")
def unbroken(backend, tmp_path_factory):
    folder = tmp_path_factory.mktemp(backend)
    return folder, train(folder, backend, CONFIG)


def upstreams_run(steps):
    """The weights after each step of DeePMD-kit's PyTorch optimizer, and its routes."""
    from deepmd.pt.optimizer import HybridMuonOptimizer

    weights = {name: torch.tensor(weight) for name, weight in steps[0]["before"].items()}
    block = {key: value for key, value in CONFIG["optimizer"].items() if key != "type"}
    optimizer, history = HybridMuonOptimizer(weights.values(), **block), []
    optimizer.set_param_names(weights.items())
    for step in steps:
        optimizer.param_groups[0]["lr"] = step["rate"]
        for name, weight in weights.items():
            given = step["gradients"].get(name)
            weight.grad = None if given is None else torch.tensor(given)
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        history.append({name: weight.numpy().copy() for name, weight in weights.items()})
    return history, {name: "momentum_buffer" in optimizer.state[w] for name, w in weights.items()}


def assert_is_upstreams_run(steps):
    expected, takes_muon = upstreams_run(steps)
    tolerance = vectors.Case("deepmd_no_gram_lr_adjust").about["tolerance"]
    for is_muon, rtol in ((True, tolerance["muon_rtol"]), (False, tolerance["adam_rtol"])):
        start = {name: w for name, w in steps[0]["before"].items() if takes_muon[name] == is_muon}
        assert len(start) > 10
        assert_same_changes(start, [step["after"] for step in steps], expected, rtol)


def test_each_step_is_that_of_deepmds_own_optimizer(unbroken):
    _, steps = unbroken
    assert [step["number"] for step in steps] == list(range(STEPS))
    assert_is_upstreams_run(steps)
    for name, weight in steps[-1]["after"].items():
        assert steps[-1]["gradients"][name].any() and (weight != steps[-1]["before"][name]).any()


@functools.cache
def pytorch_model(descriptor=None):
    from deepmd.pt.model.model import get_model
    from deepmd.utils.argcheck import normalize

    keys = {"model.descriptor": dict(descriptor), "model.fitting_net": {}} if descriptor else {}
    return get_model(normalize(changed(CONFIG, keys))["model"])


def test_the_parameters_and_routes_are_those_of_pytorchs_model(unbroken):
    def census(weights):
        gradients = {name: np.ones_like(weight) for name, weight in weights.items()}
        _, takes_muon = upstreams_run([{"before": weights, "gradients": gradients, "rate": 0}])
        return Counter(
            (name.split("atomic_model.")[1].split(".")[0], weight.shape, takes_muon[name])
            for name, weight in weights.items()
        )

    theirs = {name: own.detach().numpy() for name, own in pytorch_model().named_parameters()}
    assert census(unbroken[1][0]["before"]) == census(theirs)


def test_a_restart_takes_the_unbroken_runs_next_steps(backend, unbroken, tmp_path):
    folder, steps = unbroken
    resumed = train(tmp_path, backend, CONFIG, "--restart", folder / SAVED_HALF_WAY[backend])
    assert [step["number"] for step in resumed] == [2, 3]
    assert_same_bits(*([step["after"] for step in run] for run in (resumed, steps[2:])))


def test_dp_test_reads_the_trained_model(backend, unbroken):
    """The energies' mean is -1.4 eV an atom, so a model without its bias is far off."""
    folder, _ = unbroken
    model = {"pt": "model.ckpt.pt", "jax": "frozen.hlo", "tf2": "frozen.savedmodeltf"}[backend]
    if backend != "pt":
        saved = f"model.ckpt.{backend}"
        python(folder, "-m", "muond.deepmd", f"--{backend}", "freeze", "-c", saved, "-o", model)
    assert energy_error(folder, model) < 0.2


def test_tasks_update_what_they_share_once_and_leave_the_rest_alone(backend, tmp_path):
    steps = train(tmp_path, backend, two_tasks(CONFIG))
    names = steps[0]["before"].keys()
    assert len(names) == len(list(pytorch_model().parameters())) + 3, "a second fitting net"
    assert len({frozenset(step["gradients"]) for step in steps}) == 2, "both tasks had a turn"
    for step in steps:
        unused = names - step["gradients"].keys()
        assert len(unused) == 3 and all("fitting_net" in name for name in unused)
        assert_same_bits(
            *([{name: step[when][name] for name in unused}] for when in ("before", "after"))
        )
    assert_is_upstreams_run(steps)


def test_the_recorded_dpa4_is_this_releases():
    model = pytorch_model((("sel", 8),))
    shapes = {name: list(own.shape) for name, own in model.atomic_model.named_parameters()}
    assert shapes == {name: shape for name, (shape, _, _) in DPA4.items()}
