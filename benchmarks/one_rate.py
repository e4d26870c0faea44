"""The README's HybridMuon against AdamW, in a loop that writes one rate into every group.

    one_rate.py TEXT

The model, the batch and the settings are those that nanoGPT gives for a CPU, on the bytes of TEXT.
"""

import math
import statistics
import sys
import warnings
from pathlib import Path

import torch
import transformers

from muond.torch import HybridMuon
from support.manual import block

STEPS, WARMUP, PEAK, FLOOR = 300, 30, 1e-3, 1e-4
SEEDS = 1, 2, 3
MODEL = {"vocab_size": 256, "n_positions": 64, "n_embd": 128, "n_layer": 4, "n_head": 4}
MODEL |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), PEAK, weight_decay=0.1, betas=(0.9, 0.95))


def readme(model):
    scope = {"model": model, "HybridMuon": HybridMuon}
    lines = block("README.md", "python", "HybridMuon").splitlines()
    exec(next(line for line in lines if line.startswith("optimizer =")), scope)
    return scope["optimizer"]


def two_rates(model):
    return HybridMuon(model, muon={"lr": 0.02}, adamw={"lr": 3e-3})


def rate_at(step):
    if step < WARMUP:
        return PEAK * (step + 1) / WARMUP
    return FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def validation_loss(make, seed, train, validation):
    torch.manual_seed(seed)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**MODEL))
    optimizer = make(model)
    for step in range(STEPS):
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step)
        tokens = train[torch.randint(len(train), (12,))]
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return float(model(validation, labels=validation).loss)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "HybridMuon: Muon's group and AdamW's")
    transformers.logging.set_verbosity_error()
    text = torch.tensor(list(Path(sys.argv[1]).read_bytes()))
    split = len(text) * 9 // 10
    data = text[:split].unfold(0, 64, 1), text[split:].unfold(0, 64, 256)
    for make in (adamw, readme, two_rates):
        losses = [validation_loss(make, seed, *data) for seed in SEEDS]
        spread = f"{min(losses):.3f} to {max(losses):.3f}"
        print(f"{make.__name__}: {statistics.mean(losses):.3f} ({spread})")
