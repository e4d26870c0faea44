"""Loads the C++ core, which serves only the PyTorch that it was built against."""

import os
import re
import sys
from pathlib import Path
from typing import Any

REBUILD = (
    f"`{sys.executable} -m pip install --no-build-isolation --no-cache-dir --force-reinstall "
    "--no-deps git+URL`, with muond's repository as URL,"
)

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError("muond.torch needs PyTorch; the extra muond[torch] brings it") from None


def _load(folder: Path) -> None:
    advice = f"{REBUILD} builds it against this PyTorch, and leaves out the wheel's programs"
    if not (folder / "libmuond_torch.so").exists():
        raise ImportError(f"this muond was installed without muond.torch's C++ core; {advice}")
    built_for = (folder / "libmuond_torch.version").read_text().strip()
    # What follows the numbers names a variant, such as +cu130.
    if re.findall(r"\d+", torch.__version__)[:3] != built_for.split("."):
        raise ImportError(
            f"muond.torch was built for PyTorch {built_for}, and this is {torch.__version__}; "
            f"{advice}"
        )
    try:
        torch.ops.load_library(str(folder / "libmuond_torch.so"))
    except OSError as error:
        cause = error.__cause__ or error
        raise ImportError(f"muond.torch's C++ core does not load: {cause}; {advice}") from error


_load(Path(os.environ.get("MUOND_LIBRARIES") or Path(__file__).parents[1] / "lib"))

# See python/native/torch_library.cpp.
ops: Any = torch.ops.muond
Session: Any = torch.classes.muond.Session
