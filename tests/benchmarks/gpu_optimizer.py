"""The optimizer step on one GPU, against torch.optim.Muon with fused AdamW.

Both sides start from FP32 gradients on the device and end with FP32 weights, and both clip.
"""

import statistics
import sys
import time

import torch

from support.core import Rank, muond_core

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


def torch_step(weights, gradients, with_muon):
    parameters = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
    for name, parameter in parameters.items():
        parameter.grad = gradients[name]
    hidden = [p for name, p in parameters.items() if with_muon and "matrix" in name]
    rest = [p for name, p in parameters.items() if not (with_muon and "matrix" in name)]
    optimizers = [torch.optim.AdamW(rest, fused=True)] + (
        [torch.optim.Muon(hidden)] if hidden else []
    )

    def step():
        torch.nn.utils.clip_grad_norm_(parameters.values(), MAX_GRAD_NORM)
        for optimizer in optimizers:
            optimizer.step()

    return step


def muond_step(weights, gradients, with_muon):
    comm = muond_core.nccl_world(muond_core.thread_world(1)[0], torch.device("cuda", 0), 60.0)
    routes = [{"match": "embedding" if with_muon else "*", "to": "adamw"}]
    rank = Rank(comm, weights, {"max_grad_norm": MAX_GRAD_NORM}, routes=routes)
    lane = list(gradients.values())

    def step():
        rank.optimizer.add_round(lane, 1)
        rank.optimizer.step(*rank.rates)

    return step


def milliseconds(step):
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def compare(shapes, with_muon):
    weights, gradients = (
        {name: 0.02 * torch.randn(shape, device="cuda") for name, shape in shapes.items()}
        for _ in range(2)
    )
    steps, peaks = {}, {}
    for side in (torch_step, muond_step):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        steps[side] = side(weights, gradients, with_muon)
        for _ in range(3):
            steps[side]()
        peaks[side] = (torch.cuda.max_memory_allocated() - before) / 1e9
    times = {side: [] for side in steps}
    for _ in range(ROUNDS):
        for side, step in steps.items():
            times[side] += [milliseconds(step) for _ in range(STEPS_PER_ROUND)]
    theirs, ours = (statistics.median(times[side]) for side in steps)
    if "--profile" in sys.argv and with_muon:
        with torch.profiler.profile() as profile:
            steps[muond_step]()
        print(profile.key_averages().table("self_device_time_total", row_limit=16))
    return (
        f"PyTorch {theirs:.1f} ms, muond {ours:.1f} ms: {theirs / ours:.2f} times as fast; "
        f"weights, state and workspace {peaks[torch_step]:.2f} GB against {peaks[muond_step]:.2f} "
        "GB"
    )


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for model, shapes in MODELS.items():
        print(f"{model}, Muon + AdamW: {compare(shapes, True)}")
        muond_core.use_trial_kernels(True)
        print(f"{model}, with the trial kernels: {compare(shapes, True)}")
        muond_core.use_trial_kernels(False)
        print(f"{model}, AdamW alone: {compare(shapes, False)}")
