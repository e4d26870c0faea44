"""DeePMD-kit's PyTorch trainer on two processes."""

from pathlib import Path

import pytest
import torch

from support.daemon import changed
from support.deepmd_kit import INPUT, prepare, python
from support.layouts import assert_same_bits

pytestmark = pytest.mark.deepmd

KEYS = {
    "model.descriptor.random_gamma": False,
    "training.numb_steps": 7,
    "training.save_freq": 2,
    "training.max_ckpt_keep": 9,
    "training.disp_training": False,
    "training.gradient_max_norm": 0,
}
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2
TORCHRUN += (Path(__file__).with_name("without_gpus.py"),)


def weights(folder, launcher, stage, *flags):
    config = changed(INPUT, KEYS | {"training.zero_stage": stage})
    python(
        prepare(folder, config),
        *launcher,
        "--pt",
        "train",
        "input.json",
        *flags,
    )
    saved = torch.load(folder / "model.ckpt-7.pt", weights_only=True)
    assert saved["optimizer"]["param_groups"][0]["steps"] == 7
    return {name: value for name, value in saved["model"].items() if torch.is_tensor(value)}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return weights(tmp_path_factory.mktemp("alone"), ("-m", "muond.deepmd"), 0)


@pytest.mark.xdist_group("processes")
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_with_one_batch_for_both_they_give_one_processs_weights_also_after_a_restart(
    alone, tmp_path, stage
):
    unbroken = weights(tmp_path / "unbroken", TORCHRUN, stage)
    restart = "--restart", tmp_path / "unbroken/model.ckpt-2.pt"
    assert_same_bits(weights(tmp_path / "restarted", TORCHRUN, stage, *restart), unbroken)
    assert_same_bits(unbroken, alone)
