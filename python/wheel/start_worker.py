"""Becomes the wheel's worker for this interpreter's PyTorch, on that PyTorch's libraries.

It does not import PyTorch, which would take seconds.
"""

import importlib.util
import os
import sys

from muond._failure import fail

WORKERS = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "workers")


def find_torch() -> tuple[str, str]:
    """Its folder, and its version, for which there is a worker."""
    carried = sorted(os.listdir(WORKERS), key=lambda name: [*map(int, name.split("."))])
    problem = f"this muond trains jobs on PyTorch {' or '.join(carried)}, and {sys.executable} has"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        fail(f"{problem} none; `{sys.executable} -m pip install torch=={carried[-1]}` brings it")
    folder = os.path.dirname(spec.origin)
    about: dict[str, str] = {}
    with open(os.path.join(folder, "version.py")) as file:
        exec(file.read(), about)
    # What follows the plus names a variant, such as cpu or cu130.
    version = about["__version__"].partition("+")[0]
    if version not in carried:
        fail(
            f"{problem} {about['__version__']}; give the programs an environment of their own "
            "with `pipx install 'WHEEL[torch]'`, where WHEEL is the path of muond's wheel, or "
            f"build one with `./dev wheel --torch {version}`"
        )
    return folder, version


def main() -> None:
    torch, version = find_torch()
    # A job's own interpreter may have another PyTorch, and gets this path back.
    given = os.environ["MUOND_GIVEN_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")
    # NVRTC, with which PyTorch compiles some operators as it runs, opens a library there by name.
    cuda = os.path.join(os.path.dirname(torch), "nvidia", "cu13", "lib")
    folders = [os.path.join(torch, "lib"), cuda, given]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    worker = os.path.join(WORKERS, version, "bin", "muon-worker")
    os.execv(worker, [worker, *sys.argv[1:]])


if __name__ == "__main__":
    main()
