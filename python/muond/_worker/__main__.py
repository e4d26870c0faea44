"""The program that worker/python_process.cpp starts."""

import ctypes
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import NoReturn

from muond._failure import fail


def _refuse(problem: str) -> NoReturn:
    fail(f"{sys.executable} {problem}, or name another interpreter in model.python", "model.python")


def _by_torch_version(library: Path, torch_version: str) -> dict[str, Path]:
    """A wheel has the library once for each PyTorch, as workers/VERSION/lib/NAME."""
    if library.parents[1].name != torch_version:
        return {torch_version: library}
    workers = sorted(library.parents[2].iterdir())
    return {worker.name: worker / "lib" / library.name for worker in workers}


def main(library: str, version: str, torch_version: str, *command: str) -> None:
    # A rank has its own share of the host, and of one GPU.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        import torch
    except ImportError as error:
        _refuse(f"cannot import PyTorch ({error}); install torch=={torch_version} there")
    libraries = _by_torch_version(Path(library).resolve(), torch_version)
    if not (chosen := libraries.get(torch.__version__.partition("+")[0])):
        built_for = " or ".join(libraries)
        _refuse(f"has PyTorch {torch.__version__}; install {built_for}, which muond was built for")
    # A checkout on PYTHONPATH has no version.
    for installed in metadata.distributions(name="muond"):
        if installed.version != version:
            _refuse(f"has muond {installed.version}; install {version}, as the daemon has")
        break

    from muond._worker.calls import Calls, register

    worker = ctypes.CDLL(str(chosen))
    operators = torch.library.Library("muond_rank", "IMPL")
    register(operators, Calls())
    sys.argv[1:] = []
    words = (ctypes.c_char_p * len(command))(*map(os.fsencode, command))
    worker.muond_worker_main(len(command), words, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
