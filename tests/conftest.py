import os

import pytest


def pytest_runtest_setup(item):
    """The kit's rehearsal names the CPU as the device, and runs whole jobs on that."""
    if not item.get_closest_marker("gpu") or "MUOND_TEST_DEVICE" in os.environ:
        return
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU; `./dev test --simulated-gpu` runs this on the simulator")
