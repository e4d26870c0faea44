"""Plain `dp` with muond installed beside it, on a descriptor that compiles in seconds."""

import shutil

import pytest

from support.daemon import changed
from support.deepmd_kit import INPUT, prepare, python

pytestmark = pytest.mark.deepmd

SMALL = changed(
    INPUT,
    {
        "model": {
            "type_map": ["O", "H"],
            "descriptor": {"type": "se_e2_a", "sel": [2, 4], "rcut": 3.0, "neuron": [4, 8],
                           "axis_neuron": 2, "type_one_side": True, "seed": 1},
            "fitting_net": {"neuron": [8], "seed": 2},
        },
        "training.numb_steps": 4, "training.save_freq": 2, "training.disp_freq": 1,
    },
)  # fmt: skip
ADAM = changed(SMALL, {"optimizer": {"type": "Adam"}})
DP = "-m", "deepmd"
TABLE = "muond's HybridMuon:"


@pytest.mark.parametrize(("backend", "is_ours"), [("jax", True), ("tf2", True), ("pt", False)])
def test_dp_finds_the_optimizer_where_it_has_none(installed, tmp_path, backend, is_ours):
    words = *DP, f"--{backend}", "train", "input.json"
    assert (TABLE in python(prepare(tmp_path, SMALL), *words, env=installed)) == is_ours


@pytest.mark.parametrize("backend", ["jax", "tf2"])
def test_adam_still_trains_and_is_no_start_for_a_restart(installed, tmp_path, backend):
    words = *DP, f"--{backend}", "train", "input.json"
    assert TABLE not in python(prepare(tmp_path / "adam", ADAM), *words, env=installed)
    saved = tmp_path / "adam" / f"model.ckpt.{backend}"
    folder = prepare(tmp_path / "muon", SMALL)
    refusal = python(folder, *words, "--restart", saved, env=installed, status=1)
    assert "no state of muond's HybridMuon to restart from; --init-model" in refusal
    assert TABLE in python(folder, *words, "--init-model", saved, env=installed)


def test_another_release_is_refused_and_never_trains_with_adam(installed, tmp_path):
    (tmp_path / "deepmd_kit-3.3.0.dist-info").mkdir()
    (tmp_path / "deepmd_kit-3.3.0.dist-info/METADATA").write_text(
        "Name: deepmd-kit\nVersion: 3.3.0"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{installed['PYTHONPATH']}"}
    folder = prepare(tmp_path / "muon", SMALL)
    for program in (DP, ("-m", "muond.deepmd")):
        refusal = python(folder, *program, "--jax", "train", "input.json", env=env, status=1)
        assert "needs deepmd-kit 3.2.0, and this is 3.3.0" in refusal
    assert not (folder / "lcurve.out").exists()
    python(prepare(tmp_path / "adam", ADAM), *DP, "--jax", "train", "input.json", env=env)


@pytest.mark.parametrize(
    ("backend", "saved"),
    [
        ("pt", "model.ckpt-2.pt"),
        ("jax", "model.ckpt-2.jax"),
        ("tf2", "model.ckpt.tf2/model.ckpt-2"),
    ],
)
def test_upstream_does_not_resume_the_order_of_its_data_with_adam_either(tmp_path, backend, saved):
    """At a rate too small to move a weight, a step's loss tells its frame."""
    rates = {"learning_rate.start_lr": 1e-30, "learning_rate.stop_lr": 1e-30}
    folder = prepare(tmp_path / "unbroken", changed(ADAM, rates), frames=16)
    resumed = shutil.copytree(folder, tmp_path / "resumed")
    python(folder, *DP, f"--{backend}", "train", "input.json")
    python(resumed, *DP, f"--{backend}", "train", "input.json", "--restart", folder / saved)

    def force_errors(folder):
        rows = (line.split() for line in (folder / "lcurve.out").read_text().splitlines())
        return {row[0]: row[3] for row in rows if row[0] in ("3", "4")}

    assert force_errors(resumed).keys() == force_errors(folder).keys() == {"3", "4"}
    assert force_errors(resumed) != force_errors(folder)
