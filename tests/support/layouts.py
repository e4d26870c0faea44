"""A model whose gradients are given, under each of PyTorch's kinds of parallelism."""

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from muond.torch import HybridMuon

SHAPES = {
    "fused": (12, 4), "wide": (3, 4), "row": (1, 5), "tall": (18, 2), "bias": (1,),
    "experts": (4, 6, 8), "conv": (16, 1, 3, 3), "table": (10, 6), "attention": (72, 8),
    "norm": (7,), "unused": (4, 4),
}  # fmt: skip
ROUTES = [
    {"match": "fused", "to": "muon", "split": [4, 4, 2, 2]},
    {"match": "attention", "to": "muon", "heads": 3},
    {"match": "conv", "to": "muon", "view": "flat"},
    {"match": "table", "to": "adamw"},
    {"match": "row", "to": "muon"},
]
# Between them they use every kind of state, and every sum that crosses ranks.
VARIANTS = {
    "torch": ({"muon": {"lr": 0.02}, "max_grad_norm": 1.0}, torch.float32),
    "all": (
        {
            "muon": {"preset": "dion", "normuon_beta2": 0.9, "magma": True, "nesterov": True},
            "max_grad_norm": 1.0,
        },
        torch.bfloat16,
    ),
    "lines": ({"muon": {"fraction": 0.4, "hyperball": True, "lr": 0.02}}, torch.float32),
    "longer": ({"muon": {"normuon_beta2": 0.9, "normuon_side": "longer"}}, torch.float32),
}


def made_up(shapes, steps, seed=0):
    """Weights, and gradients by step. They have few bits, so a mean of equal ones is exact."""
    generator = torch.Generator().manual_seed(seed)

    def tensors():
        return {
            name: torch.randint(-15, 16, shape, generator=generator) / 64
            for name, shape in shapes.items()
        }

    return tensors(), [{k: g for k, g in tensors().items() if k != "unused"} for _ in range(steps)]


class Given(nn.Module):
    """Its loss has the gradients that `forward` is given."""

    def __init__(self, weights, dtype=torch.float32):
        super().__init__()
        self.shapes = {name: weight.shape for name, weight in weights.items()}
        for name, weight in weights.items():
            owner, (*path, leaf) = self, name.split(".")
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, nn.Parameter(weight.to(dtype, copy=True)))

    def forward(self, gradients):
        loss = 0
        for name, gradient in gradients.items():
            owner, _, leaf = name.rpartition(".")
            weight = whole(getattr(self.get_submodule(owner), leaf))
            loss = loss + (weight * gradient.to(weight)).sum()
        return loss


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _mean_of_the_sum(group, bucket):
    """DDP's own multiplies by 1/3 first, which is not exact."""
    total = distributed.all_reduce(bucket.buffer(), group=group, async_op=True).get_future()
    return total.then(lambda done: done.value()[0].div_(distributed.get_world_size(group)))


def _tensor_parallel(model, mesh, dim, evenly=False):
    for name, weight in list(model.named_parameters()):
        fits = weight.dim() > 1 and not (evenly and weight.shape[dim] % 4)
        if name != "norm":
            placed = distribute_tensor(weight.detach(), mesh, [Shard(dim) if fits else Replicate()])
            model.register_parameter(name, nn.Parameter(placed, weight.requires_grad))
    return model


def lay_out(layout, model, device="cpu"):
    ranks = distributed.get_world_size() if layout != "alone" else 1

    def line():
        return init_device_mesh(device, (ranks,))

    def square():
        return init_device_mesh(device, (2, ranks // 2), mesh_dim_names=("outer", "inner"))

    def fsdp1(**options):
        return FullyShardedDataParallel(
            model, use_orig_params=True, device_id=torch.device(device), **options
        )

    match layout:
        case "alone" | "replicas" | "replicas with shard_state":
            return model
        case "ddp" | "ddp with shard_state":
            wrapped = DistributedDataParallel(model, find_unused_parameters=True)
            wrapped.register_comm_hook(None, _mean_of_the_sum)
            return wrapped
        case "fsdp1":
            return fsdp1()
        case "fsdp1 hybrid":
            return fsdp1(device_mesh=square(), sharding_strategy=ShardingStrategy.HYBRID_SHARD)
        case "fsdp1 unsharded":
            return fsdp1(sharding_strategy=ShardingStrategy.NO_SHARD)
        case "fsdp2":
            return fully_shard(model, mesh=line())
        case "fsdp2 offloaded":
            return fully_shard(model, mesh=line(), offload_policy=CPUOffloadPolicy(device != "cpu"))
        case "fsdp2 hybrid":
            return fully_shard(model, mesh=square())
        case "rows" | "columns":
            return _tensor_parallel(model, line(), 0 if layout == "rows" else 1)
        case "replicas of columns":
            return _tensor_parallel(model, square()["inner"], 1)
        case "fsdp2 over rows" | "fsdp2 over columns":
            mesh = square()
            _tensor_parallel(model, mesh["inner"], int("columns" in layout), evenly=True)
            return fully_shard(model, mesh=mesh["outer"])
    raise ValueError(layout)


def weights_of(model):
    """Collective: whole copies, by name."""
    with FullyShardedDataParallel.summon_full_params(model, writeback=False):
        is_wrapped = isinstance(model, FullyShardedDataParallel | DistributedDataParallel)
        inner = model.module if is_wrapped else model
        return {name: whole(p.detach()).cpu().clone() for name, p in inner.named_parameters()}


def train(model, optimizer, steps):
    for gradients in steps:
        model(gradients).backward()
        for name, weight in model.named_parameters():
            # FSDP1 gives zeros to a parameter that took no part.
            if name.rpartition("module.")[2] not in gradients:
                weight.grad = None
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def start(layout, weights, variant, routes=ROUTES, device="cpu"):
    keys, dtype = VARIANTS[variant]
    model = lay_out(layout, Given(weights, dtype).to(device), device)
    return model, HybridMuon(model, routes=routes, **keys, **keywords_for(layout))


def keywords_for(layout):
    if layout == "replicas":
        return {"group": distributed.group.WORLD}
    return {"shard_state": layout.endswith("shard_state")}


def orthogonalizations(profile):
    """How many batches of matrices this rank took through Newton-Schulz."""
    return sum(
        event.name() == "newton_schulz" for event in profile.profiler.kineto_results.events()
    )


def assert_same_bits(ours, theirs, what=""):
    assert ours.keys() == theirs.keys(), what
    for key, value in ours.items():
        if isinstance(value, dict):
            assert_same_bits(value, theirs[key], f"{what} {key}")
        elif torch.is_tensor(value):
            assert (value.dtype, value.shape) == (theirs[key].dtype, theirs[key].shape), (what, key)
            bits = (t.detach().cpu().reshape(-1).view(torch.uint8) for t in (value, theirs[key]))
            assert torch.equal(*bits), (what, key)
        else:
            assert value == theirs[key], (what, key)
