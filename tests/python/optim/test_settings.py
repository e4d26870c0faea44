"""The pure-Python presets and checks, against what a real daemon makes of the same blocks."""

import json
import re
import subprocess
import sys

import pytest

from muond.optim.settings import deepmd_blocks, resolve
from support.daemon import TINY_JOB, Daemon


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("settings"))

    def planned(training, status=0, **more):
        job = TINY_JOB | {"training": {"steps": 1, "batch_size": 2} | training} | more
        return daemon.ctl("plan", daemon.write(job), "--json", status=status)

    yield planned
    daemon.close()


def assert_same_values(settings, planned):
    training = json.loads(planned.stdout)["job"]["training"]
    for group in ("muon", "adamw"):
        ours = json.loads(json.dumps(getattr(settings, group).given()))
        del training[group]["schedule"]
        assert ours == {key: value for key, value in training[group].items() if value is not None}


@pytest.mark.parametrize(
    ("muon", "adamw"),
    [
        *(({"preset": preset}, {}) for preset in ("torch", "deepmd", "burn", "dion")),
        ({"preset": "DeePMD", "lr": "1e-2", "weight_decay": 0, "lr_adjust": 10}, {"eps": 0}),
        ({"preset": "deepmd", "ns_coefficients": "jordan", "magma": "off"}, {"lr": 0.1}),
        ({"preset": "dion", "ns_coefficients": [[1, 2, 3]], "lr": 1}, {"weight_decay": 0.5}),
        ({"ns_coefficients": [1, 2, 3], "ns_steps": 99.0, "dampening": 1}, {"betas": (0, 0.5)}),
        ({"normuon_beta2": "0.9", "momentum_warmup": {"steps": 7}, "nesterov": "No"}, {}),
    ],
)
def test_blocks_resolve_as_a_jobs_do(plan, muon, adamw):
    planned = plan({"optimizer": "muon", "muon": muon, "adamw": json.loads(json.dumps(adamw))})
    assert_same_values(resolve(muon, adamw, []), planned)


@pytest.mark.parametrize(
    "block",
    [
        {},
        {"muon_momentum": 0.9, "adam_beta2": 0.99, "weight_decay": -1, "muon_mode": "FLAT"},
        {"adam_beta1": 0.5, "lr_adjust": 5, "lr_adjust_coeff": 0.3, "flash_muon": False},
        {"momentum": 0.8, "weight_decay": 0.1, "enable_gram": False, "magma_muon": False},
    ],
)
def test_deepmds_block_resolves_as_in_a_job(plan, block):
    block = {"type": "HybridMuon"} | block
    planned = plan({}, optimizer=block | {"lr": 0.25})
    assert_same_values(resolve(*deepmd_blocks(block, 0.25, {}), []), planned)


BAD_MUON = [
    {"preset": "adam"}, {"lr": -1}, {"lr": float("nan")}, {"lr": True}, {"lr": None}, {"lr": "x"},
    {"learning_rate": 1}, {"weight_decay": -1}, {"momentum": 1}, {"nesterov": "maybe"},
    {"dampening": 1.5}, {"adjust_lr_fn": None}, {"adjust_lr_fn": "None"}, {"lr_adjust_coeff": -1},
    {"ns_coefficients": "newton"}, {"ns_coefficients": [1, 2]}, {"ns_coefficients": []},
    {"ns_coefficients": [[1, 2, 3], 4]}, {"ns_coefficients": [[1, 2, 3]] * 100}, {"ns_steps": 100},
    {"ns_steps": 1.5}, {"ns_steps": 6, "ns_coefficients": "you"}, {"ns_precision": "fp8"},
    {"eps": 0}, {"muon_mode": "3d"}, {"magma": 1}, {"lr_adjust": float("inf")},
]  # fmt: skip
BAD_ADAMW = [{"betas": [0.9]}, {"betas": 0.9}, {"betas": [0.9, 1]}, {"eps": -1}, {"amsgrad": True}]
BAD_RULES = [
    {"to": "sgd"}, {"to": "muon", "heads": 0}, {"to": "muon", "split": [4, 0]}, {},
    {"to": "muon", "view": "2d"}, {"to": "adamw", "heads": 2}, {"to": "muon", "num_heads": 2},
    {"to": "muon", "heads": 2, "view": "flat"}, {"to": "muon", "axes": {"stack": [0]}},
    {"to": "adamw", "axes": {"outputs": [0]}}, {"to": "frozen", "lr_scale": 2},
    {"to": "muon", "axes": {"outputs": [0]}, "view": "flat"}, {"to": "adam", "weight_decay": 0},
]  # fmt: skip


@pytest.mark.parametrize(
    "blocks",
    [{"muon": block} for block in BAD_MUON]
    + [{"adamw": block} for block in BAD_ADAMW]
    + [{"routes": [{"match": "*q_proj.weight"} | rule]} for rule in BAD_RULES],
    ids=lambda blocks: str(blocks)[:60],
)
def test_what_a_job_refuses_is_refused_under_the_same_key(plan, blocks):
    with pytest.raises(ValueError) as refusal:
        resolve(*map(blocks.get, ("muon", "adamw", "routes")))
    key = re.sub(r"(\[\d+\])*: .*", "", str(refusal.value))
    assert f"training.{key}" in plan({"optimizer": "muon"} | blocks, status=2).stderr


@pytest.mark.parametrize(
    "change",
    [{"type": "LKF"}, {"adam_beta1": 1}, {"momentum": 0.5, "muon_momentum": 0.5}, {"nesterov": 1}],
)
def test_a_bad_deepmd_block_is_refused_as_in_a_job(plan, change):
    block = {"type": "HybridMuon"} | change
    with pytest.raises(ValueError, match=f"optimizer.{next(iter(change))}"):
        deepmd_blocks(block, 0.1, {})
    assert next(iter(change)) in plan({}, optimizer=block, status=2).stderr


def test_a_keyword_may_not_repeat_deepmds_block():
    with pytest.raises(ValueError, match="magma: is already set"):
        deepmd_blocks({"type": "HybridMuon", "magma_muon": True}, 0.1, {"magma": False})


@pytest.mark.parametrize("muon", [{"qk_clip": 100}, {"schedule": {}}])
def test_a_key_that_only_jobs_have_is_refused(muon):
    with pytest.raises(ValueError, match=f"muon.{next(iter(muon))}: is for jobs"):
        resolve(muon, {}, [])


@pytest.mark.parametrize(
    ("module", "allowed"), [("muond.optim.update", set()), ("muond.optax", {"jax"})]
)
def test_no_other_framework_is_imported(module, allowed):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"torch", "jax", "keras", "tensorflow"}.intersection(loaded) == allowed
