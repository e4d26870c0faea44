import pytest

from support.frameworks import FRAMEWORKS


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture(params=[name for name in FRAMEWORKS if name != "c++"])
def port(request):
    """Each framework but the C++ core, to which it is held."""
    return FRAMEWORKS[request.param]
