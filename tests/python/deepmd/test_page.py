"""The commands of docs/deepmd.md, as they are written."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing

import numpy as np
import pytest

from support.daemon import Daemon, changed
from support.deepmd_kit import EXAMPLE, INPUT
from support.manual import shell_block

pytestmark = pytest.mark.deepmd


def test_the_example_learns_on_three_back_ends_and_trains_under_the_daemon(installed, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "examples/deepmd")
    (tmp_path / "short.json").write_text(json.dumps(changed(INPUT, {"training.numb_steps": 4})))
    alone, under_the_daemon = (shell_block("docs/deepmd.md", w) for w in ("dp --jax", "dp test"))
    # Each back end writes its curve to the same file.
    alone = re.sub(r"--(\w+) train input.json", r"\g<0>; mv lcurve.out \1.curve", alone)
    script = f"{alone}mv short.json input.json\n{under_the_daemon}"
    # The package is installed without a compiler, so muond.torch takes the build's core.
    env = installed | {"MUOND_LIBRARIES": os.environ["MUOND_LIBRARIES"]}
    with closing(Daemon(tmp_path)) as daemon:
        done = subprocess.run(
            ["bash", "-euc", f'dp() {{ python -m deepmd "$@"; }}\n{script}'],
            cwd=tmp_path, env=daemon.env | env | {"NUM_WORKERS": "0", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip
    assert done.returncode == 0, done.stdout[-6000:]
    assert done.stdout.count("muond's HybridMuon:") == 3
    assert re.search(r"Energy RMSE/Natoms\s*: \d", done.stdout)
    for backend in ("jax", "tf2", "pt"):
        curve = np.genfromtxt(tmp_path / f"{backend}.curve", names=True)
        forces = curve[next(name for name in curve.dtype.names if name.startswith("rmse_f"))]
        assert forces[-3:].mean() < forces[0] / 3, (backend, forces)
