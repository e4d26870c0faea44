"""The binary wheel, installed in a fresh virtual environment: `./dev test -m wheel`.

Each command runs where the checkout and the build cache are hidden, which takes root.
"""

import fcntl
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.daemon import ROOT, made_up_text
from support.driver import old_driver
from support.manual import shell_block

pytestmark = pytest.mark.wheel
CACHE = Path(os.environ.get("CCACHE_DIR", "")).parent
OUTSIDE = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "MUOND"))}
# Debian's Open MPI, for a host that has none.
NO_MPI = "for f in /usr/bin/orterun /usr/lib/*/libmpi.so.40; do mount --bind /dev/null $f; done;"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """For the oldest PyTorch and the newest. Its muond.torch is the newest one's build."""
    env = OUTSIDE | {"MUOND_CACHE": str(CACHE)}
    # All of xdist's workers take one build.
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    with (shared / "wheel.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(shared.glob("*.whl")):
            command = [ROOT / "dev", "wheel", "--cuda", "--torch", "2.11,2"]
            shutil.copy(subprocess.check_output(command, env=env, text=True).strip(), shared)
    return shutil.copy(next(shared.glob("*.whl")), tmp_path_factory.mktemp("wheel"))


class User:
    def __init__(self, folder, venv):
        self.folder = folder
        self.env = OUTSIDE | {"PATH": f"{venv}/bin:/usr/bin", "MUOND_HOME": f"{folder}/home"}
        (folder / "input.txt").write_text(made_up_text(50_000))

    def shell(self, script, status=0, hiding="", **env):
        """Runs the script, and stops the daemon that it started."""
        hide = f"mount -t tmpfs none {ROOT}; mount -t tmpfs none {CACHE}; {hiding}"
        script = f"{hide} trap 'muonctl shutdown 2>/dev/null || true' EXIT; {script}"
        done = subprocess.run(
            ["unshare", "--mount", "bash", "-euc", script],
            cwd=self.folder, env=self.env | env, capture_output=True, text=True,
        )  # fmt: skip
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr


def make_venv(folder, *packages):
    subprocess.run(["/usr/bin/python3", "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], env=OUTSIDE, check=True)
    return folder


def pretend_torch(folder, version):
    (folder / "torch").mkdir(parents=True)
    (folder / "torch/__init__.py").touch()
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}")


@pytest.fixture(scope="module")
def venv(tmp_path_factory, wheel):
    """Filled as the README says, from the wheel that is already built."""
    folder = make_venv(tmp_path_factory.mktemp("venv"), "pip")
    script = shell_block("README.md", "pip install").replace("./dev wheel", f"echo {wheel}")
    User(Path(wheel).parent, folder).shell(script)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def old_venv(tmp_path_factory, wheel):
    """A project on the oldest PyTorch and other old packages, in which the wheel changes none."""
    old = "torch==2.11.0", "protobuf==4.21.12", "grpcio==1.51.3", "numpy==1.26.4"
    folder = make_venv(tmp_path_factory.mktemp("old"), *old)
    user = User(tmp_path_factory.mktemp("user"), folder)
    before, after = (
        set(user.shell(f"{first} pip freeze").splitlines())
        for first in ("", f"pip install -q {wheel};")
    )
    assert before < after and [line.split()[0] for line in after - before] == ["muond"]
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(params=["venv", "old_venv"])
def any_user(tmp_path, request):
    return User(tmp_path, request.getfixturevalue(request.param))


@pytest.fixture
def user(tmp_path, venv):
    return User(tmp_path, venv)


def test_the_quick_start_needs_no_mpi_and_several_ranks_name_the_package(user):
    assert "succeeded" in user.shell(shell_block("README.md", "muonctl init"), hiding=NO_MPI)
    assert (user.folder / "my-model/model.safetensors").exists()
    refusal = user.shell("muonctl submit job.yaml --set resources.ranks=2", 2, hiding=NO_MPI)
    assert "openmpi-bin" in refusal


def test_open_mpi_4_and_5_give_one_ranks_fingerprint(user, tmp_path):
    five = tmp_path / "mpi"
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", five, "-c", "conda-forge", "openmpi=5"], check=True
    )
    for version, path in (("4.1", user.env["PATH"]), ("5.", f"{five}/bin:{user.env['PATH']}")):
        found = json.loads(
            user.shell("muonctl doctor --json", PATH=path, hiding=NO_MPI * (version != "4.1"))
        )
        by_topic = {finding["topic"]: finding for finding in found["findings"]}
        assert f"Open MPI {version}" in by_topic["MPI"]["text"]
        assert by_topic["cpu, 2 ranks"]["verdict"] == "ok"


def test_an_mpich_from_pip_does_not_hide_open_mpi(user, tmp_path):
    path = f"{make_venv(tmp_path / 'other', 'mpich')}/bin:{user.env['PATH']}"
    assert "HYDRA" in user.shell("mpirun --version", PATH=path)
    submit = "muonctl submit job.yaml --set resources.ranks=2 --until 1 --wait"
    user.shell(f"muonctl init --data input.txt; {submit}", PATH=path)


def test_the_python_client_starts_the_wheels_daemon_without_path(any_user):
    code = 'import muond; c = muond.Client(); print(c.wait(c.submit("job.yaml", until=3)).step)'
    any_user.shell("muonctl init --data input.txt")
    assert (
        any_user.shell(f"python=$(command -v python); PATH=/usr/bin $python -c '{code}'") == "3\n"
    )


def test_muond_torch_trains_with_no_daemon_and_no_mpi(any_user):
    shutil.copy(ROOT / "examples/pytorch/plain_loop.py", any_user.folder)
    assert "step 300: loss 0.0" in any_user.shell("python plain_loop.py", hiding=NO_MPI)


def test_muond_torch_passes_its_own_tests(any_user, tmp_path):
    """These hold it to AdamW's habits, and to the bits of the same wheel's worker."""
    tests = shutil.copytree(ROOT / "tests", tmp_path / "tests")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tools = "pytest pytest-xdist pyyaml safetensors transformers"
    files = "tests/python/torch/test_{conformance,failures,layouts}.py"
    any_user.shell(
        f"pip install -q {tools}; python -m pytest -q -n 2 {files}", PYTHONPATH=str(tests)
    )


def test_a_python_task_trains_in_the_interpreter_that_it_names(user, old_venv):
    for name in ("force_field.py", "force_field.yaml"):
        shutil.copy(ROOT / "examples/tasks" / name, user.folder)
    submit = "muonctl submit force_field.yaml --set training.steps=3 --wait --json 2>/dev/null"
    one, two = (json.loads(user.shell(f"{submit} --set resources.ranks={n}")) for n in (1, 2))
    assert one["state"] == "succeeded" and one["fingerprint"] == two["fingerprint"]
    old = json.loads(user.shell(f"{submit} --set model.python={old_venv}/bin/python"))
    assert old["state"] == "succeeded"
    assert "2.11.0" in old["environment"]["build"] and "2.11.0" not in one["environment"]["build"]


@pytest.mark.parametrize("tool", ["pipx", "uv tool"])
def test_a_tool_environment_trains_beside_a_project_with_another_pytorch(tmp_path, wheel, tool):
    project = make_venv(tmp_path / "project", tool.split()[0])
    (packages,) = project.glob("lib/python*/site-packages")
    pretend_torch(packages, "2.9.1+cu128")
    user = User(tmp_path, project)
    user.env |= {"PIPX_HOME": f"{tmp_path}/tools", "UV_TOOL_DIR": f"{tmp_path}/tools"}
    user.env |= {"PIPX_BIN_DIR": f"{tmp_path}/bin", "UV_TOOL_BIN_DIR": f"{tmp_path}/bin"}
    user.env["PATH"] += f":{tmp_path}/bin"
    script = shell_block("docs/install.md", "pipx install").replace("pipx", tool, 1)
    user.shell(script, wheel=wheel)
    assert "succeeded" in user.shell(shell_block("README.md", "muonctl init"))
    shutil.rmtree(tmp_path / "tools")


def test_a_driver_that_is_too_old_is_named_and_the_cpu_is_not_taken_in_its_place(user):
    driver = old_driver(user.folder)
    refusal = user.shell("muonctl init --data input.txt; muonctl submit job.yaml", 2, **driver)
    assert "driver is for CUDA 12.2" in refusal and "resources.device: cpu" in refusal
    assert "upgrade the driver" in user.shell("muonctl doctor", 1, **driver)
    user.shell("muonctl submit job.yaml --set resources.device=cpu --until 1 --wait", **driver)


def test_it_brings_no_pytorch_unasked_and_says_which_it_needs(tmp_path, wheel):
    user = User(tmp_path, make_venv(tmp_path / "venv", wheel))
    assert "torch" not in user.shell("pip list; muonctl init --data input.txt")
    assert "has none; " in user.shell("muonctl submit job.yaml", 1)
    pretend_torch(tmp_path / "other", "2.9.1+cu128")
    refusal = user.shell("muonctl doctor", 1, PYTHONPATH=f"{tmp_path}/other")
    assert "on PyTorch 2.11.0 or " in refusal and "has 2.9.1+cu128; " in refusal
    assert "pipx install" in refusal
