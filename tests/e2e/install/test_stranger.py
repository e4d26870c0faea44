"""From a clone of the last commit, as a new user: `./dev test -m stranger`, as root on Debian."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.daemon import ROOT, Daemon
from support.manual import block, shell_block

pytestmark = pytest.mark.stranger
BARE = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "CCACHE", "MUOND"))}
BARE["PATH"] = "/usr/sbin:/usr/bin:/sbin:/bin"


def shell(script, folder, **variables):
    subprocess.run(["bash", "-euc", script], cwd=folder, env=BARE | variables, check=True)


@pytest.fixture
def clone(tmp_path):
    shell(f"git clone --quiet file://{ROOT} clone", tmp_path)
    return tmp_path / "clone"


def assert_first_run_works(prefix, folder):
    with contextlib.closing(Daemon(folder)) as daemon:
        daemon.env = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "MUOND_HOME": str(daemon.home)}
        shutil.copy(folder / "text.txt", folder / "input.txt")
        shell(shell_block("README.md", "muonctl init"), folder, **daemon.env)
        assert daemon.json("list")["runs"][0]["state"] == "succeeded"


def test_the_system_route_builds_runs_the_demo_and_installs(clone, tmp_path):
    home = str(tmp_path / "demo")
    shell("./dev demo && ./dev exec muonctl shutdown", clone, MUOND_HOME=home)
    shell(f"./dev install {tmp_path}/prefix", clone)
    assert (clone / "build/system").exists()
    shutil.rmtree(clone)
    assert_first_run_works(tmp_path / "prefix", tmp_path / "work")


def test_the_conda_package_builds_and_runs(clone, tmp_path):
    tools = f"{Path(shutil.which('micromamba')).parent}:{BARE['PATH']}"
    script = shell_block("docs/install.md", "rattler-build")
    shell(script, clone, PATH=tools, HOME=str(tmp_path))
    shutil.rmtree(clone)
    assert_first_run_works(tmp_path / "muond-env", tmp_path / "work")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_python_package_installs(clone, tmp_path, muond, source):
    shell(f"{sys.executable} -m venv venv", tmp_path)
    if source == "wheel":
        shell("venv/bin/pip wheel --quiet --no-deps ./clone", tmp_path)
    what = "*.whl" if source == "wheel" else f"'git+file://{clone}{source[3:]}'"
    shell(f"venv/bin/pip install --quiet {what}", tmp_path)
    shutil.rmtree(clone)
    muond.ctl("init", tmp_path / "job.yaml", "--data=text.txt")
    muond.ctl("status")
    code = 'c = muond.Client(); assert c.wait(c.submit("job.yaml", until=3)).step == 3'
    shell(f"venv/bin/python -c 'import muond; {code}'", tmp_path, MUOND_HOME=str(muond.home))


def test_the_optax_extra_is_all_that_its_page_needs(clone, tmp_path):
    shell(f"{sys.executable} -m venv venv", tmp_path)
    path = f"{tmp_path}/venv/bin:{BARE['PATH']}"
    shell(shell_block("docs/frameworks.md", "[optax]"), clone, PATH=path)
    shutil.rmtree(clone)
    start = 'import jax\nparams = gradients = {"head": {"kernel": jax.numpy.eye(4)}}\n'
    (tmp_path / "page.py").write_text(start + block("docs/frameworks.md", "python", "muond.optax"))
    shell("python page.py | grep head.kernel && ! python -c 'import torch'", tmp_path, PATH=path)
