"""A job and the installed library are one optimizer, and a run knows the build that made it."""

import re
import shutil
import subprocess

import pytest
import torch

from support import checkpoints
from support.core import assert_same_bits, muond_core, specs_of
from support.daemon import ROOT, TINY_JOB


@pytest.mark.parametrize(
    ("dialect", "preset"), list(enumerate(["torch", "deepmd", "burn", "dion"]))
)
def test_a_preset_gives_the_same_bits_in_a_job_and_in_the_library(muond, tmp_path, dialect, preset):
    torch.manual_seed(dialect)
    shapes = {"bias": (7,), "matrix": (12, 40), "stack": (3, 8, 16)}
    weights, *steps = ({name: torch.randn(s) for name, s in shapes.items()} for _ in range(4))
    job = checkpoints.record(
        tmp_path / "replay", weights, steps, optimizer="muon", muon={"preset": preset}
    )
    run = muond.train(job)

    settings, routing, *rates = muond_core.preset(dialect)
    optimizer = muond_core.Optimizer(
        specs_of(weights), list(weights.values()), settings, routing, None
    )
    for gradients in steps:
        optimizer.step(list(gradients.values()), *rates)
    assert_same_bits(weights, checkpoints.state(run["checkpoints"][-1]))


def test_a_run_records_its_commit_and_libraries(muond):
    run = muond.train(TINY_JOB)
    build = run["environment"]["build"]
    assert checkpoints.manifest(run["checkpoints"][-1])["environment"]["build"] == build
    assert re.search(r"commit [0-9a-f]{10}, sources [0-9a-f]{10}", build)
    assert f"LibTorch {torch.__version__.partition('+')[0]}" in build


def run_script(name, root, *options):
    command = ["cmake", f"-DROOT={root}", *options, "-P", ROOT / "cmake" / name]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def sources(tmp_path):
    for folder in ("core", "models", "server", "worker"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    return tmp_path


def test_any_edit_of_the_sources_makes_another_build(sources):
    stamps = set()
    for edit in ("", "\n"):
        with (sources / "core/ops/element_ops.h").open("a") as file:
            file.write(edit)
        run_script("BuildStamp.cmake", sources, f"-DOUT={sources}/stamp").check_returncode()
        stamps.add((sources / "stamp").read_text())
    assert len(stamps) == 2


def test_the_build_refuses_an_include_that_points_back(sources):
    assert run_script("Layers.cmake", sources).returncode == 0
    back_arrows = {
        "core/session.cpp": "muond/v1/job.pb.h",
        "core/kernels/kernels.cpp": "core/optim/routing.h",
        "models/workload.cpp": "common/formats/json.h",
        "models/data/corpus.cpp": "models/decoder/ops.h",
        "server/launch/hosts.cpp": "server/runs/scheduling/scheduler.h",
    }
    for path, included in back_arrows.items():
        (sources / path).write_text(f'#include "{included}"\n')
    refused = run_script("Layers.cmake", sources)
    assert refused.returncode != 0
    for path, included in back_arrows.items():
        assert f"{path} includes {included}" in " ".join(refused.stderr.split())
