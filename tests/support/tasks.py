"""A small task as a user's file, with room for a test's own lines."""

import textwrap

from support.daemon import changed

START = """
import random, sys
import numpy as np, torch
from torch import nn
import muond

class Net(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.first = nn.Linear(4, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)[:, 0]

def samples(count=24):
    rows = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return [(x, x.sum().sin()) for x in rows]

def loss(net, batch):
    return (net(batch[0]) - batch[1]).square().mean()

def build(**arguments):
    return muond.Task(Net(**arguments), samples(), samples(5), loss=loss,
                      heads="head", blocks="layers.*")
"""


def task_job(folder, lines="", keys=None):
    """Later definitions in `lines` replace those above."""
    (folder / "mine.py").write_text(START + textwrap.dedent(lines))
    job = {
        "model": {"type": "python", "entry": f"{folder}/mine.py:build"},
        "training": {"steps": 4, "batch_size": 6, "micro_batch_size": 2, "optimizer": "muon"},
        "resources": {"device": "cpu"},
    }
    return changed(job, keys or {})
