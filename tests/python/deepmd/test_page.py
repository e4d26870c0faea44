"""The commands of docs/frameworks.md, as they are written, on its example made short."""

import json
import os
import re
import shutil
import subprocess
from contextlib import closing

import pytest

from support.daemon import Daemon, changed
from support.deepmd_kit import EXAMPLE, INPUT
from support.manual import shell_block

pytestmark = pytest.mark.deepmd


def test_the_example_trains_on_three_back_ends_and_under_the_daemon(installed, tmp_path):
    example = shutil.copytree(EXAMPLE, tmp_path / "examples/deepmd")
    (example / "input.json").write_text(json.dumps(changed(INPUT, {"training.numb_steps": 4})))
    script = "".join(shell_block("docs/frameworks.md", own) for own in ("dp --jax", "dp test"))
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
