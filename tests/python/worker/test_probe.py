"""Which losses may be taken over a part of the batch at a time."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import muond
from muond._worker.probe import why_batches_stay_whole


def errors(net, x):
    return (net(x) - x).square().mean((1, 2))


def contrastive(net, x, noise=0.0):
    a, b = (F.normalize(net(x + noise * torch.randn_like(x)).mean(1)) for _ in "ab")
    return F.cross_entropy(a @ b.T, torch.arange(len(x)))


def masked(net, x):
    return (net(x) - x).square()[x > 0]


def diffusion(net, x):
    noise = torch.randn_like(x)
    return (net(x + torch.rand(len(x), 1, 1) * noise) - noise).square().mean((1, 2))


def plain():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 8))


def attention():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)


def normalized_with_zero_head():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(8, 8))
    nn.init.zeros_(net[1].weight)
    return net


def zero_head():
    net = plain()
    nn.init.zeros_(net[-1].weight)
    return net


def pairs(net, x):
    labels, points = (x[:, 0, 0] * 100).round(), net(x).mean(1)
    distances = (points[:, None] - points).square().sum(2)
    return errors(net, x).mean() + (distances * (labels[:, None] == labels)).sum() / len(x)


def weighted(net, x):
    labels = (x[:, 0, 0] > 4).long()
    return F.cross_entropy(net(x)[:, 0, :2], labels, weight=torch.tensor([1.0, 15.0]))


def rarely_weighted(net, x):
    weights = 1 + 99 * (x[:, 0, 0] > 9).float()
    return (errors(net, x) * weights).sum() / weights.sum().clamp_min(1)


def with_accuracy(net, x):
    muond.log(accuracy=(net(x) > 0).sum() / (x > -9).sum())
    return errors(net, x).mean() / torch.tensor(8.0).sqrt()


def late_term(net, x):
    return errors(net, x).mean() + (muond.step().number > 10) * 0.01 * net(x).var(0).mean()


INDEPENDENT = {
    "mean": (plain, lambda net, x: errors(net, x).mean()),
    "attention": (attention, lambda net, x: errors(net, x).mean()),
    "sum and count": (plain, lambda net, x: (masked(net, x).sum(), (x > 0).sum())),
    "noise": (plain, lambda net, x: diffusion(net, x).mean()),
    "decay": (plain, lambda net, x: errors(net, x).mean() + net[0].weight.square().sum()),
    "logs a ratio": (plain, with_accuracy),
    "bf16": (lambda: plain().bfloat16(), lambda net, x: errors(net, x.bfloat16()).mean()),
}
JOINED = {
    "contrastive": (plain, contrastive),
    "contrastive with noise": (plain, lambda net, x: contrastive(net, x, 0.1)),
    "batch norm": (normalized_with_zero_head, lambda net, x: errors(net, x).mean()),
    "mean under a mask": (plain, lambda net, x: masked(net, x).mean()),
    "root": (plain, lambda net, x: errors(net, x).mean().sqrt()),
    "sum": (plain, lambda net, x: errors(net, x).sum()),
    "sum with noise": (plain, lambda net, x: diffusion(net, x).sum()),
    "pairs of one label": (plain, pairs),
    "class weights": (plain, weighted),
    "weights of a rare class": (plain, rarely_weighted),
    "behind a zero head": (zero_head, lambda net, x: errors(net, x).mean() + net(x).var(0).mean()),
    "late term": (plain, late_term),
    "hardest 16": (plain, lambda net, x: errors(net, x).topk(16).values.mean()),
}


@pytest.mark.parametrize("name", INDEPENDENT | JOINED)
def test_only_a_mean_over_independent_samples_is_cut(name, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", sys.breakpointhook)
    make, loss = (INDEPENDENT | JOINED)[name]
    for seed in range(5):
        torch.manual_seed(seed)
        samples = list(torch.randn(64, 3, 8))
        task, training = muond.Task(make(), samples, loss=loss), {"steps": 100, "batch_size": 64}
        why = why_batches_stay_whole(task, lambda count, own=samples: own[:count], training)
        assert (why == "") == (name in INDEPENDENT), why
        assert ("could not be tried" in why) == (name == "hardest 16"), why
