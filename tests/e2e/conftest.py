import contextlib
import subprocess

import pytest

from support.daemon import TINY_JOB, Daemon, changed
from support.network import Hosts
from support.s3 import S3


@pytest.fixture(scope="session")
def muond(tmp_path_factory):
    """Shared by the tests that leave a daemon as they found it."""
    daemon = Daemon(tmp_path_factory.mktemp("shared"))
    yield daemon
    daemon.close()


@pytest.fixture
def own_muond(tmp_path):
    daemon = Daemon(tmp_path)
    yield daemon
    daemon.close()


@pytest.fixture(scope="session")
def long_job():
    """Long enough to be hit while it trains."""
    return changed(
        TINY_JOB,
        {
            "training.steps": 400,
            "training.batch_size": 4,
            "model.num_hidden_layers": 1,
            "checkpoint.every": 25,
            "resources.ranks": 2,
        },
    )


@pytest.fixture(scope="session")
def undisturbed(muond, long_job):
    return muond.trajectory(muond.train(changed(long_job, {"resources.ranks": 1})))


@pytest.fixture
def hosts():
    """Two of them."""
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(Hosts(2))
        except FileNotFoundError:
            pytest.skip("the `ip` program is not installed")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr}")
        yield made


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()
