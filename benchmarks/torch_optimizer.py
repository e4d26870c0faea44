"""muond.torch.HybridMuon's step, with the sides in turns.

On the CPU: at 2 ranks, against torch.optim.Muon with fused AdamW under DDP and FSDP2, both with
clipping. With --gpu: on one GPU, against the step of a job's optimizer.
"""

import argparse
import time

import torch
import transformers
from torch import distributed
from torch.distributed.fsdp import fully_shard

from muond.torch import HybridMuon
from support import peer_muon
from support.ranks import on_ranks
from support.turns import in_turns, ratios, report, spread

# The optimizer shapes of cpu.py.
LLAMA = {
    "vocab_size": 256,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def llama_with_gradients(layout):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **LLAMA))
    if layout == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        for part in (*model.model.layers, model):
            fully_shard(part)
    tokens = torch.randint(256, (1, 64)) // (1 + distributed.get_rank())
    model(tokens, labels=tokens).loss.backward()
    return model


def theirs(model):
    peer_muon.choose_precision()
    hidden = [p for name, p in model.named_parameters() if "_proj" in name]
    rest = [p for name, p in model.named_parameters() if "_proj" not in name]
    optimizers = [torch.optim.Muon(hidden), torch.optim.AdamW(rest, fused=True)]

    def step():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()

    def state_bytes():
        tensors = (t for own in optimizers for state in own.state.values() for t in state.values())
        return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors)

    return step, state_bytes


def ours(model):
    # These steps have no pass between them, from which the optimizer would learn DDP's group.
    optimizer = HybridMuon(model, max_grad_norm=1.0, group=distributed.group.WORLD)
    return optimizer.step, optimizer.state_bytes


def timed(step, state_bytes=lambda: 0, wait=distributed.barrier):
    """The first step, which allocates, is not counted. The slower rank's time is."""
    step()

    def measure():
        wait()
        start = time.perf_counter()
        step()
        wait()
        return {"ms": 1000 * (time.perf_counter() - start), "state_bytes": state_bytes()}

    return measure


def compare(layout, rounds):
    sides = {side.__name__: timed(*side(llama_with_gradients(layout))) for side in (theirs, ours)}
    return in_turns(sides, rounds)


def on_the_cpu(rounds):
    for layout in ("DDP", "FSDP2"):
        ranks = on_ranks(2, compare, layout, rounds)
        report(f"optimizer step under {layout}", ranks[0]["theirs"], ranks[0]["ours"], "ms")
        share = max(ratios(own["ours"], own["theirs"], "state_bytes")[0] for own in ranks)
        print(f"  the fuller rank holds {share:.1%} of their state")


def on_a_gpu(rounds):
    from gpu_optimizer import MAX_GRAD_NORM, MODELS, muond_step

    for model, shapes in MODELS.items():
        weights, gradients = (
            {name: 0.02 * torch.randn(shape, device="cuda") for name, shape in shapes.items()}
            for _ in range(2)
        )
        parameters = {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
        for name, parameter in parameters.items():
            parameter.grad = gradients[name]
        routes = [{"match": "embedding", "to": "adamw"}]
        optimizer = HybridMuon(
            parameters.items(), routes=routes, max_grad_norm=MAX_GRAD_NORM, stats_every=0
        )
        steps = {"job": muond_step(weights, gradients, with_muon=True), "torch": optimizer.step}
        sides = {name: timed(step, wait=torch.cuda.synchronize) for name, step in steps.items()}
        found = in_turns(sides, rounds)
        print(
            f"{model}: HybridMuon takes {found['torch'].median('ms'):.1f} ms, "
            f"{spread(ratios(found['torch'], found['job'], 'ms'))} times a job's optimizer step"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    (on_a_gpu if arguments.gpu else on_the_cpu)(arguments.rounds)
