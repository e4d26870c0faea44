"""Trains under FSDP2, and goes on from its checkpoint on any rank count.

torchrun --standalone --nproc-per-node 2 fsdp2.py FOLDER
"""

import os
import sys
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import fully_shard

from muond.torch import HybridMuon

folder = sys.argv[1]
device = "cuda" if torch.cuda.is_available() else "cpu"
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(3))).to(device)
for part in (*model, model):
    fully_shard(part)
optimizer = HybridMuon(model, muon={"lr": 0.02}, adamw={"lr": 3e-3})


def checkpoint() -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


if os.path.exists(f"{folder}/.metadata"):
    saved = checkpoint()
    load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

first = optimizer.param_groups[0]["steps"] + 1
for step in range(first, first + 40):
    torch.manual_seed(step * distributed.get_world_size() + distributed.get_rank())
    inputs = torch.randn(64, 32, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1).tanh())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if distributed.get_rank() == 0 and (step == first or step % 20 == 0):
        print(f"step {step}: loss {loss.item():.3f}")

save(checkpoint(), checkpoint_id=folder)
distributed.destroy_process_group()
