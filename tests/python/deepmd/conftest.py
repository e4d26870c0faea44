import os

import pytest

from support.daemon import ROOT
from support.deepmd_kit import python


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """An environment that has the package as pip installs it, and not the checkout's."""
    target = tmp_path_factory.mktemp("installed")
    python(target, "-m", "pip", "install", "--no-deps", "--target", target, ROOT)
    others = [own for own in os.environ["PYTHONPATH"].split(":") if not own.startswith(str(ROOT))]
    return {"PYTHONPATH": ":".join([str(target), *others])}
