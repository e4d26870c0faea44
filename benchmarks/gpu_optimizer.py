"""The optimizer step on one GPU, against fused AdamW with torch.optim.Muon, eager or compiled.

Both sides start from FP32 gradients on the device and end with FP32 weights, and both clip.
"""

import functools
import sys
import time

import torch

from support.core import Rank, muond_core
from support.peer_muon import Muon
from support.turns import in_turns, ratios, spread

ROUNDS = 5
# So high that the gradients, which both sides share, stay as they are.
MAX_GRAD_NORM = 1e9
STEPS_PER_ROUND = 5


def decoder(layers, width, vocab, matrices):
    shapes = {"embedding": (vocab, width)}
    for layer in range(layers):
        shapes |= {f"{layer}.matrix{i}": shape for i, shape in enumerate(matrices)}
        shapes |= {f"{layer}.norm{i}": (width,) for i in range(2)}
    return shapes


MODELS = {
    "GPT-2 small": decoder(12, 768, 50257, [(2304, 768), (768, 768), (3072, 768), (768, 3072)]),
    "Llama 1B": decoder(
        16,
        2048,
        128256,
        [
            (2048, 2048),
            (512, 2048),
            (512, 2048),
            (2048, 2048),
            (8192, 2048),
            (8192, 2048),
            (2048, 8192),
        ],
    ),
}


def torch_step(weights, gradients, with_muon, compiled=False):
    parameters = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
    for name, parameter in parameters.items():
        parameter.grad = gradients[name]
    hidden = [p for name, p in parameters.items() if with_muon and "matrix" in name]
    rest = [p for name, p in parameters.items() if not (with_muon and "matrix" in name)]
    adamw = torch.optim.AdamW(rest, fused=True)
    muon = Muon(hidden) if hidden else None

    def step():
        torch.nn.utils.clip_grad_norm_(parameters.values(), MAX_GRAD_NORM)
        adamw.step()
        if muon:
            muon.step(compiled)

    return step


def muond_step(weights, gradients, with_muon):
    comm = muond_core.nccl_world(muond_core.thread_world(1)[0], torch.device("cuda", 0), 60.0)
    routes = [{"match": "embedding" if with_muon else "*", "to": "adamw"}]
    rank = Rank(comm, weights, {"max_grad_norm": MAX_GRAD_NORM}, routes=routes)
    lane = list(gradients.values())

    def step():
        rank.optimizer.add_round(lane)
        rank.optimizer.step(*rank.rates)

    return step


def timed(step):
    def measure():
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            step()
            torch.cuda.synchronize()
        return {"ms": (time.perf_counter() - start) * 1000 / STEPS_PER_ROUND}

    return measure


def compare(shapes, with_muon):
    weights, gradients = (
        {name: 0.02 * torch.randn(shape, device="cuda") for name, shape in shapes.items()}
        for _ in range(2)
    )
    makers = {"eager": torch_step, "muond": muond_step}
    if with_muon:
        makers["compiled"] = functools.partial(torch_step, compiled=True)
    steps, peaks = {}, {}
    for side, make in makers.items():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        steps[side] = make(weights, gradients, with_muon)
        for _ in range(3):
            steps[side]()
        peaks[side] = (torch.cuda.max_memory_allocated() - before) / 1e9
    found = in_turns({side: timed(step) for side, step in steps.items()}, ROUNDS)
    ours = found.pop("muond")
    fastest = min(found, key=lambda side: found[side].median("ms"))
    if "--profile" in sys.argv and with_muon:
        with torch.profiler.profile() as profile:
            steps["muond"]()
        print(profile.key_averages().table("self_device_time_total", row_limit=16))
    return (
        f"PyTorch, {fastest}, {found[fastest].median('ms'):.1f} ms, muond {ours.median('ms'):.1f} "
        f"ms: {spread(ratios(found[fastest], ours, 'ms'))} times as fast; weights, state and "
        f"workspace {peaks[fastest]:.2f} GB against {peaks['muond']:.2f} GB"
    )


if __name__ == "__main__":
    torch.compiler.config.recompile_limit = 64
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for model, shapes in MODELS.items():
        print(f"{model}, Muon + AdamW: {compare(shapes, True)}")
        print(f"{model}, AdamW alone: {compare(shapes, False)}")
