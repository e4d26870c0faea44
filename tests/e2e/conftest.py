import pytest

from support.daemon import TINY_JOB, Daemon, changed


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
