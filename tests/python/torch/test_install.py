"""What a user meets first: the import, the install from source, and the example scripts."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.daemon import ROOT, made_up_text
from support.manual import block

EXAMPLES = ROOT / "examples/pytorch"
LIBRARIES = Path(os.environ["MUOND_LIBRARIES"])


def python(*words, status=0, program=sys.executable, **options):
    done = subprocess.run([program, *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def torchrun(ranks, script, *words):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", ranks]
    return python(*launcher, EXAMPLES / script, *words)


def losses(output):
    return [float(found) for found in re.findall(r"\bloss\W+(\d+\.\d+)", output)]


def test_muond_imports_no_framework_and_muond_torch_no_other():
    code = """
import sys, muond
assert "torch" not in sys.modules
muond.torch.HybridMuon
assert not {"grpc", "transformers", "lightning", "google.protobuf"} & sys.modules.keys()
assert "libmuond_mpi" not in open("/proc/self/maps").read()
"""
    python("-c", code)
    needed = subprocess.check_output(["readelf", "-d", LIBRARIES / "libmuond_torch.so"], text=True)
    assert "libmuond_optimizer" in needed and not re.search("python|mpi|grpc|proto|sqlite", needed)


def test_without_the_core_muond_has_no_attribute_torch(tmp_path):
    code = "import muond; assert not hasattr(muond, 'torch'); muond.torch"
    printed = python("-c", code, status=1, env=os.environ | {"MUOND_LIBRARIES": str(tmp_path)})
    assert "AttributeError: muond.torch cannot be imported: this muond was installed" in printed


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (None, "installed without muond.torch's C++ core"),
        ("2.9.1", f"built for PyTorch 2.9.1, and this is {torch.__version__}"),
        (torch.__version__.partition("+")[0], "core does not load: "),
    ],
)
def test_a_missing_or_mismatched_core_says_how_to_rebuild(tmp_path, version, message):
    from muond.torch._native import _load

    if version:
        (tmp_path / "libmuond_torch.so").write_text("no library")
        (tmp_path / "libmuond_torch.version").write_text(version)
    with pytest.raises(
        ImportError, match=f"{re.escape(message)}.*pip install --no-build-isolation"
    ):
        _load(tmp_path)


def test_the_plain_loop_and_the_readmes_lines_train(capsys):
    scope = {}
    exec((EXAMPLES / "plain_loop.py").read_text(), scope)
    first, *_, last = losses(capsys.readouterr().out)
    assert last < first / 10

    lines = block("README.md", "python", "HybridMuon")
    model = scope["model"]
    before = model[2].weight.clone()
    exec(lines, {"model": model, "loss": model(scope["inputs"]).sum()})
    assert not torch.equal(model[2].weight, before)


@pytest.mark.slow
def test_the_fsdp2_script_trains_and_goes_on_with_another_rank_count(tmp_path):
    first, *_, last = losses(torchrun(2, "fsdp2.py", tmp_path))
    resumed = torchrun(3, "fsdp2.py", tmp_path)
    assert last < first / 2 and "step 41: " in resumed and losses(resumed)[0] < first / 2


@pytest.mark.slow
def test_the_trainer_script_trains_and_saves_the_whole_state(tmp_path):
    (tmp_path / "text").write_text(made_up_text(50_000))
    first, *_, last = losses(torchrun(2, "trainer.py", tmp_path / "text", tmp_path))
    assert last < 0.8 * first
    state = torch.load(tmp_path / "checkpoint-40/optimizer.pt", weights_only=True)
    assert state["state"][0]["momentum"].shape == (64, 64)


@pytest.mark.slow
def test_the_git_url_builds_the_core_against_the_pytorch_at_hand(tmp_path):
    """The new environment sees PyTorch and what that needs, and no build tool but pip."""
    python("-m", "venv", tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    beside = Path(torch.__file__).parents[1]
    needs = "torch torchgen functorch nvidia typing_extensions.py sympy mpmath networkx filelock"
    for name in needs.split():
        if (beside / name).exists():
            (packages / name).symlink_to(beside / name)
    (tmp_path / "bin").mkdir()
    for name in ("git", "gcc", "g++", "as", "ld", "sh", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    outside = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "MUOND"))}
    options = {
        "program": tmp_path / "venv/bin/python",
        "env": outside | {"PATH": str(tmp_path / "bin"), "CUDA_HOME": "/nonexistent"},
        "cwd": tmp_path,
    }
    python("-m", "pip", "install", "--no-build-isolation", f"git+file://{ROOT}", **options)
    first, *_, last = losses(python(EXAMPLES / "plain_loop.py", **options))
    assert last < first / 10
    assert "hatchling" not in python("-m", "pip", "list", **options)
