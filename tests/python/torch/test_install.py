"""What a user meets first: the import, the install from source, and the example scripts."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.torch_version import TorchVersion

from support.daemon import ROOT, TINY_JOB, made_up_text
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


def test_the_core_takes_only_the_stable_abi_from_pytorch_and_exports_nothing():
    library = LIBRARIES / "libmuond_torch.so"
    section = subprocess.check_output(["readelf", "-d", library], text=True)
    needed = " ".join(re.findall(r"\(NEEDED\).*", section))
    assert "libtorch_cpu" in needed
    assert not re.search("python|mpi|grpc|proto|sqlite|libmuond_[^t]|libc10", needed)
    listed = subprocess.check_output(["nm", "--dynamic", "--demangle", library], text=True)
    kinds, names = zip(*re.findall(r"^.{16} (.) (.*)", listed, re.M), strict=True)
    assert set(kinds) <= set("Uwv") and "torch_call_dispatcher" in names
    assert not [name for name in names if re.search(r"\b(at|c10|caffe2|torch|muond)::", name)]


def test_without_the_core_muond_has_no_attribute_torch(tmp_path):
    code = "import muond; assert not hasattr(muond, 'torch'); muond.torch"
    printed = python("-c", code, status=1, env=os.environ | {"MUOND_LIBRARIES": str(tmp_path)})
    assert "AttributeError: muond.torch cannot be imported: this muond was installed" in printed


def test_a_core_that_cannot_serve_says_what_to_install(tmp_path, monkeypatch):
    from muond.torch._native import _load

    advice = f".*the binary wheel, or .*LibTorch_ROOT={Path(torch.__file__).parent} git"
    with pytest.raises(ImportError, match=f"installed without muond.torch's C{advice}"):
        _load(tmp_path)
    (tmp_path / "libmuond_torch.so").write_text("no library")
    with pytest.raises(ImportError, match=f"core does not load: {advice}"):
        _load(tmp_path)
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cu128"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.11 or later, and this is 2\.9\.1"):
        _load(LIBRARIES)


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (13, "13.2", None),
        (13, "12.8", "CUDA 13 and PyTorch for CUDA 12; install the PyTorch for CUDA 13, or with"),
        (None, "12.8", "built without CUDA; with an nvcc of CUDA 12 on PATH"),
    ],
)
def test_a_pytorch_for_another_cuda_says_what_to_install(monkeypatch, ours, theirs, message):
    from muond.torch import _native

    monkeypatch.setattr(_native, "_call", lambda _: ours)
    monkeypatch.setattr(torch.version, "cuda", theirs)
    found = _native.why_no_gpu.__wrapped__()
    assert found is None if message is None else message in found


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
    weights = load_file(tmp_path / "checkpoint-40/model.safetensors").values()
    shapes = [own["momentum"].shape for own in state["state"].values()]
    assert sorted(shapes) == sorted(weight.shape for weight in weights)


def install_from_git(folder, programs, *packages):
    """Into a new environment that sees PyTorch and what that needs, and only these programs."""
    python("-m", "venv", folder / "venv")
    (site,) = (folder / "venv").glob("lib/python*/site-packages")
    beside = Path(torch.__file__).parents[1]
    needs = "torch torchgen functorch nvidia typing_extensions.py sympy mpmath networkx filelock"
    for name in needs.split():
        if (beside / name).exists():
            (site / name).symlink_to(beside / name)
    (folder / "bin").mkdir()
    for name in ("git", "sh", "uname", *programs):
        (folder / "bin" / name).symlink_to(shutil.which(name))
    outside = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "MUOND"))}
    options = {
        "program": folder / "venv/bin/python",
        "env": outside | {"PATH": str(folder / "bin")},
        "cwd": folder,
    }
    python("-m", "pip", "install", "numpy", *packages, **options)
    before = python("-m", "pip", "freeze", **options).splitlines()
    python("-m", "pip", "install", "--no-cache-dir", f"git+file://{ROOT}", **options)
    assert set(before) < set(python("-m", "pip", "freeze", **options).splitlines())
    return options


@pytest.mark.slow
def test_the_git_url_compiles_the_core_beside_a_pytorch(tmp_path):
    options = install_from_git(tmp_path, ["gcc", "g++", "as", "ld"])
    first, *_, last = losses(python(EXAMPLES / "plain_loop.py", **options))
    assert last < first / 10


@pytest.mark.slow
def test_the_git_url_needs_no_compiler_and_replaces_no_old_protobuf(tmp_path, daemon):
    options = install_from_git(tmp_path, [], "protobuf==3.20.3")
    assert "installed without muond.torch" in python(
        "-c", "import muond.torch", status=1, **options
    )
    run = daemon.train(TINY_JOB)
    options["env"]["MUOND_HOME"] = str(daemon.home)
    code = f"""
import muond
client = muond.Client()
print(muond.table(client.list())["id"], len(muond.table(client.metrics("{run["id"]}"))["loss"]))
"""
    printed = python("-c", code, **options)
    assert run["id"] in printed and printed.split()[-1] == str(run["step"])
