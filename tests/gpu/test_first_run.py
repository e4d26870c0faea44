"""What a new user does first, with the daemon's default config."""

import contextlib
import subprocess

import pytest
import transformers

from support.device import DEVICE, IS_SIMULATED, device_daemon
from support.manual import shell_block

pytestmark = pytest.mark.gpu


@pytest.fixture
def muond(tmp_path):
    with contextlib.closing(device_daemon(tmp_path)) as daemon:
        (daemon.home / "muond.yaml").unlink()
        yield daemon


def test_doctor(muond):
    report = muond.ctl("doctor", status=None)
    print(report.stdout)
    assert report.returncode == 0
    for trial in {"cpu, 2 ranks", f"{DEVICE}, 1 rank"}:
        assert f"ok       {trial}" in report.stdout
    assert report.stdout.count("simulated GPU (") == (4 if IS_SIMULATED else 0)


@pytest.mark.slow
def test_the_readmes_quick_start(muond):
    script = shell_block("README.md", "muonctl init")
    subprocess.run(["bash", "-euc", script], cwd=muond.folder, env=muond.env, check=True)
    (listed,) = muond.json("list")["runs"]
    run = muond.json("inspect", listed["id"])
    assert (run["state"], run["environment"]["device"]) == ("succeeded", DEVICE)
    assert ("simulat" in run["environment"]["processor"]) == IS_SIMULATED
    assert run["job"]["training"]["precision"] == ("bf16" if DEVICE == "cuda" else "fp32")
    assert run["val_loss"] < 0.6 * muond.metrics(run)[0]["loss"]
    model = transformers.AutoModelForCausalLM.from_pretrained(muond.folder / "my-model")
    assert model.config.hidden_size == 64
