"""The backups of every release are restored, and their runs go on."""

import contextlib
import json

import pytest

from support.daemon import ROOT, Daemon
from support.released import RELEASE

FORMAT_1 = ROOT / "tests/data/backup-format-1"


@pytest.fixture
def daemon(tmp_path):
    with contextlib.closing(Daemon(tmp_path)) as made:
        yield made


@pytest.mark.parametrize("kind", ["folder", "store"])
def test_a_backup_of_format_1(daemon, kind):
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    (run,) = daemon.json("restore", FORMAT_1 / kind)["runs"]
    assert daemon.resume(run, {}, "--until=3")["fingerprint"] == expected["fingerprint"]
    losses = [row["loss"] for row in daemon.metrics(daemon.resume(run))]
    assert losses == pytest.approx(expected["losses"], rel=2e-5)


def test_a_backup_of_release_0_2(daemon):
    """It has no data, and no mark of a backup."""
    restored = {run["name"]: run for run in daemon.json("restore", RELEASE / "home")["runs"]}
    for name, expected in json.loads((RELEASE / "expected.json").read_text()).items():
        (*_, newest) = daemon.json("verify", restored[name]["id"])["checkpoints"]
        assert newest["fingerprint"] == expected["fingerprint"]
