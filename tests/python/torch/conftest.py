import pytest
import torch

from support.daemon import Daemon

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def daemon(tmp_path_factory):
    own = Daemon(tmp_path_factory.mktemp("daemon"))
    yield own
    own.close()
