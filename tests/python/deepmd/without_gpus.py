"""`python -m muond.deepmd` for torchrun on CPUs. Upstream's processes each ask for a GPU."""

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from muond.deepmd.__main__ import main

start_group, wrap = distributed.init_process_group, DistributedDataParallel.__init__
distributed.init_process_group = lambda **_: start_group("gloo")
DistributedDataParallel.__init__ = lambda self, module, **given: wrap(
    self, module, **given | {"device_ids": None, "output_device": None}
)
torch.cuda.set_device = lambda _: None
main()
