"""What `cmake --install` and deploy/ give. test_stranger.py starts from a clone and a package."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from support.daemon import ROOT, TINY_JOB, Daemon, changed
from support.mpirun import mpirun
from support.network import free_address, listener

BUILD = Path(shutil.which("muon-worker")).parents[1]


def output_of(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after installing."""
    folder = tmp_path_factory.mktemp("install")
    output_of("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def test_installed_programs_train_with_no_part_of_the_checkout(prefix, tmp_path, muond):
    for path in [*prefix.glob("bin/*"), *prefix.glob("lib/*.so")]:
        assert str(ROOT) not in output_of("ldd", path)
    with contextlib.closing(Daemon(tmp_path)) as daemon:
        daemon.env = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "MUOND_HOME": str(daemon.home)}
        run = daemon.train(changed(TINY_JOB, {"resources.ranks": 2}))
    assert run["fingerprint"] == muond.train(TINY_JOB)["fingerprint"]


@pytest.fixture(scope="module")
def consumers(prefix, tmp_path_factory):
    """The programs in tests/consumer, built as another project."""
    tmp_path = tmp_path_factory.mktemp("consumers")
    compiler = re.search(r"CMAKE_CXX_COMPILER:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}", "-GNinja"]
    output_of("cmake", "-S", ROOT / "tests/consumer", "-B", tmp_path, *options)
    output_of("cmake", "--build", tmp_path)
    return tmp_path


def test_a_program_on_the_core_alone_trains_on_2_ranks_and_resumes_on_3(consumers, tmp_path):
    def weights(ranks, *arguments):
        done = mpirun(ranks, consumers / "ranks", *map(str, arguments))
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    whole = weights(1, tmp_path / "whole", 1, 8)
    assert len(set(whole)) > 100
    assert weights(2, tmp_path, 1, 4) != whole
    assert weights(3, tmp_path, 5, 8) == whole
    assert not re.search("grpc|sqlite|muond_models", output_of("ldd", consumers / "ranks"))
    assert "libmpi" not in output_of("ldd", consumers / "consumer")


def test_another_project_links_the_optimizer_and_gets_pytorchs_result(consumers):
    ours = torch.tensor([float(word) for word in output_of(consumers / "consumer").split()])

    inputs = torch.arange(128.0).square().sin().view(16, 8)
    targets = torch.arange(64.0).square().cos().view(16, 4)
    weight, bias = torch.zeros(4, 8, requires_grad=True), torch.zeros(4, requires_grad=True)
    optimizers = [torch.optim.Muon([weight], lr=0.02), torch.optim.AdamW([bias], lr=0.01)]
    for _ in range(6):
        (inputs @ weight.T + bias - targets).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # PyTorch's Newton-Schulz is in BF16.
    for own, theirs in ((ours[:32], weight.flatten()), (ours[32:], bias)):
        assert (own - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(prefix, tmp_path):
    unit = tmp_path / "muond.service"
    unit.write_text((ROOT / "deploy/muond.service").read_text().replace("/usr/local", str(prefix)))
    assert "muond" not in output_of("systemd-analyze", "verify", unit)


@pytest.mark.parametrize("choice", ["hosts", "launcher"])
def test_the_example_config_works_with_its_comments_taken_out(own_muond, choice):
    text = (ROOT / "deploy/muond.yaml").read_text()
    for part in text.split("\n\n"):
        if "\n#tcp:" in part or f"\n#{choice}:" in part:
            text = text.replace(part, re.sub(r"^#(\w|  )", r"\1", part, flags=re.M))
    tcp = listener(own_muond.home, free_address(), tls=True)
    for old, new in {
        "127.0.0.1:9465": free_address(),
        "10.0.0.1:7070": tcp["address"],
        "launch_agent: ssh": "launch_agent: /bin/true",
    }.items():
        text = text.replace(old, new)
    (own_muond.home / "muond.yaml").write_text(text)
    status = own_muond.json("status")
    expected = ("mpirun", 16) if choice == "hosts" else ("slurm", 0)
    assert (status["launcher"], status["slots"]["gpus"]) == expected
    assert status["tcp_address"] == tcp["address"]
