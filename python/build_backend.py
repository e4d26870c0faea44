"""The build backend: Hatchling, after compiling muond.torch's core if a PyTorch is in sight.

One is in sight only under `pip install --no-build-isolation`. Pip then brings no build tools, so
this fetches those that are missing into a temporary folder, and leaves the environment as it is.
"""

import contextlib
import importlib
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH = (2, 11)
WITHOUT = "without --no-build-isolation, pip installs all of the package but muond.torch"


def _version(text: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, found.groups())) if found else ()


def _version_of(program: str | None) -> tuple[int, ...]:
    if program is None:
        return ()
    return _version(subprocess.run([program, "--version"], capture_output=True, text=True).stdout)


@contextlib.contextmanager
def _tools(with_cmake: bool = False) -> Iterator[Path]:
    """Gives a scratch folder. Within it, all tools can be imported or are on PATH."""
    is_missing = {
        "hatchling": importlib.util.find_spec("hatchling") is None,
        "grpcio-tools>=1.70": importlib.util.find_spec("grpc_tools") is None,
        "cmake>=3.25": with_cmake and _version_of(shutil.which("cmake")) < (3, 25),
        "ninja": with_cmake and shutil.which("ninja") is None,
    }
    missing = [name for name, is_so in is_missing.items() if is_so]
    with tempfile.TemporaryDirectory() as scratch:
        tools = Path(scratch, "tools")
        if missing:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(tools)]
            if subprocess.run([*pip, *missing]).returncode != 0:
                sys.exit(f"muond could not fetch its build tools; install {' '.join(missing)}")
            sys.path.insert(0, str(tools))
            folders = [tools / "cmake/data/bin", tools / "bin", os.environ.get("PATH", "")]
            os.environ["PATH"] = os.pathsep.join(map(str, folders))
        yield Path(scratch)


def _cuda_options(torch: Path, cuda: str | None) -> list[str]:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc", path=os.pathsep.join([os.environ.get("PATH", ""), str(toolkit)]))
    if cuda is None or _version_of(nvcc)[:1] != _version(cuda)[:1]:
        print(f"muond.torch is built for the CPU alone: PyTorch's CUDA is {cuda}, nvcc is {nvcc}")
        return []
    nccl = torch.parent / "nvidia/nccl"
    options = ["-DMUOND_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DNCCL_ROOT={nccl}"]
    if architectures := os.environ.get("CUDAARCHS"):
        options.append(f"-DCMAKE_CUDA_ARCHITECTURES={architectures}")
    return options


def _compile_core(torch: Path, scratch: Path) -> Path:
    """Returns a folder with what goes into the package."""
    about = runpy.run_path(str(torch / "version.py"))
    if _version(about["__version__"]) < OLDEST_TORCH:
        sys.exit(f"muond.torch needs PyTorch 2.11 or later, not {about['__version__']}; {WITHOUT}")
    if not (os.environ.get("CXX") or shutil.which("c++") or shutil.which("g++")):
        sys.exit(
            f"muond.torch needs a C++20 compiler, such as g++ 12, on PATH or as $CXX; {WITHOUT}"
        )
    # Conda keeps the libraries and the headers in its prefix, and links to them from here.
    libtorch = (torch / "lib/libtorch_cpu.so").resolve().parents[1]
    build = scratch / "build"
    options = [
        "-DMUOND_SERVICE=OFF", "-DMUOND_TESTS=OFF", "-DMUOND_WHEEL=ON",
        "-DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON", "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
        f"-DLibTorch_ROOT={libtorch}", *_cuda_options(torch, about["cuda"]),
    ]  # fmt: skip
    # Each compiler takes over a gigabyte.
    jobs = str(min(len(os.sched_getaffinity(0)), 16))
    subprocess.run(["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", build, "--target", "muond_torch", "-j", jobs], check=True)
    libraries = scratch / "core/lib"
    libraries.mkdir(parents=True)
    for file in (build / "lib").iterdir():
        if not file.is_symlink():
            shutil.copy(file, libraries)
    return libraries.parent


def _hatchling() -> Any:
    return importlib.import_module("hatchling.build")


def build_wheel(*arguments: Any, **keywords: Any) -> Any:
    found = importlib.util.find_spec("torch")
    torch = Path(found.origin).parent if found and found.origin else None
    with _tools(with_cmake=torch is not None) as scratch:
        if torch is not None:
            os.environ["MUOND_TORCH_CORE"] = str(_compile_core(torch, scratch))
        return _hatchling().build_wheel(*arguments, **keywords)


def build_sdist(*arguments: Any, **keywords: Any) -> Any:
    with _tools():
        return _hatchling().build_sdist(*arguments, **keywords)


def build_editable(*arguments: Any, **keywords: Any) -> Any:
    with _tools():
        return _hatchling().build_editable(*arguments, **keywords)


def get_requires_for_build_editable(config_settings: object = None) -> list[str]:
    return ["editables"]
