"""Fits a small network with HybridMuon: python plain_loop.py"""

import torch
from torch import nn

from muond.torch import HybridMuon

STEPS = 300

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = HybridMuon(model, muon={"lr": 0.02}, adamw={"lr": 3e-3}, heads=["4"], max_grad_norm=1)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
print(optimizer.explain())

for step in range(1, STEPS + 1):
    inputs = torch.randn(128, 16)
    loss = nn.functional.mse_loss(model(inputs), inputs[:, :4].sin().sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    if step == 1 or step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
print(optimizer.health()["2.weight"])
