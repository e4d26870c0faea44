import contextlib

import pytest

from support.device import device_daemon


@pytest.fixture(scope="session")
def muond(tmp_path_factory):
    """For jobs on one rank."""
    with contextlib.closing(device_daemon(tmp_path_factory.mktemp("one"))) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def three_ranks(tmp_path_factory):
    with contextlib.closing(device_daemon(tmp_path_factory.mktemp("three"), 3)) as daemon:
        yield daemon
