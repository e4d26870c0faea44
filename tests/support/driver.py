"""A stand-in for NVIDIA's driver, for what muond does before it would use a card."""

import subprocess


def old_driver(folder):
    """The variables under which programs find a driver for CUDA 12.2."""
    source = "int cuDriverGetVersion(int* version) { *version = 12020; return 0; }"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
