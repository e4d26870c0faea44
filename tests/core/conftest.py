import pytest
import torch

from support.core import DEVICES

torch.set_num_threads(1)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param
