"""Becomes the wheel's worker, on the libraries of this interpreter's PyTorch.

It does not import PyTorch, which would take seconds.
"""

import importlib.util
import os
import sys

from muond._failure import fail

HERE = os.path.dirname(os.path.abspath(__file__))


def find_torch() -> str:
    with open(os.path.join(HERE, "torch-version")) as file:
        wanted = file.read().strip()
    problem = f"this muond was built for PyTorch {wanted}, and {sys.executable} has"
    advice = f"`{sys.executable} -m pip install torch=={wanted}` brings it, as does muond[torch]"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        fail(f"{problem} none; {advice}")
    folder = os.path.dirname(spec.origin)
    about: dict[str, str] = {}
    with open(os.path.join(folder, "version.py")) as file:
        exec(file.read(), about)
    # What follows the plus names a variant, such as cpu or cu130.
    if about["__version__"].partition("+")[0] != wanted:
        fail(f"{problem} {about['__version__']}; {advice}")
    return folder


def main() -> None:
    torch = find_torch()
    # NVRTC, with which PyTorch compiles some operators as it runs, opens a library there by name.
    cuda = os.path.join(os.path.dirname(torch), "nvidia", "cu13", "lib")
    folders = [os.path.join(torch, "lib"), cuda, os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    worker = os.path.join(os.path.dirname(HERE), "libexec", "muon-worker")
    os.execv(worker, [worker, *sys.argv[1:]])


if __name__ == "__main__":
    main()
