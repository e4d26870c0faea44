"""The models and loops of the optimizer states in tests/data/release-*.

Each model has parameters whose default routes have changed since. Never alter one: add another.
"""

import numpy as np
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from muond.torch import HybridMuon
from support import layouts
from support.daemon import ROOT

RELEASE = ROOT / "tests/data/release-0.2.0"
# A state is saved after the first two of these steps.
BEFORE, AFTER = (1, 2), (3, 4)
TREE_KEYS = {"muon": {"lr": 0.05, "magma": True}, "adamw": {"lr": 0.01}}
TORCH_KEYS = {
    "variants": {"muon": TREE_KEYS["muon"] | {"normuon_beta2": 0.9, "ns_precision": "fp32"}},
    "burn": {
        "muon": {"preset": "burn", "lr": 0.05, "ns_precision": "fp32"},
        "routes": [{"match": "attn.c_attn.weight", "to": "muon", "heads": 2, "lr_scale": 2}],
    },
}
TREE_SHAPES = {
    "pos_embedding": (1, 5, 8),
    "layers": {
        "query": {"kernel": (3, 8, 2, 4), "bias": (3, 2, 4)},
        "up": {"kernel": (3, 8, 12), "bias": (3, 12)},
    },
    "dense": {"kernel": (8, 6)},
    "lm_head": {"kernel": (6, 11)},
}


def values(shape, step, number):
    """The `number`th parameter at step 0, and else its gradient."""
    return np.random.default_rng([step, number]).normal(0, 0.1, shape).astype("f")


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.empty(1, 5, 8))
        self.embed = nn.Embedding(13, 8)
        self.conv = nn.utils.parametrizations.spectral_norm(nn.Conv2d(2, 4, 3))
        self.up = nn.ConvTranspose1d(4, 8, 2)
        self.attention = nn.MultiheadAttention(8, 2)
        self.attn = nn.ModuleDict({"c_attn": Conv1D(24, 8), "c_proj": Conv1D(8, 8)})
        self.wide = nn.Linear(8, 20)
        self.head = nn.Linear(20, 3)
        for number, parameter in enumerate(self.parameters()):
            parameter.data = torch.tensor(values(parameter.shape, 0, number))


def torch_steps(model, optimizer, steps):
    for step in steps:
        for number, parameter in enumerate(model.parameters()):
            parameter.grad = torch.tensor(values(parameter.shape, step, number))
        optimizer.step()
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


SHARDED = "fsdp1", "fsdp2", "columns"
SHARDED_START, SHARDED_STEPS = layouts.made_up(layouts.SHAPES, 4)


def sharded(layout, weights=SHARDED_START, **more):
    model = layouts.lay_out(layout, layouts.Given(weights))
    return model, HybridMuon(model, routes=layouts.ROUTES, **TORCH_KEYS["variants"], **more)


def tree_at(step):
    import jax

    shapes, structure = jax.tree.flatten(TREE_SHAPES, lambda node: isinstance(node, tuple))
    return structure.unflatten(values(shape, step, n) for n, shape in enumerate(shapes))


def optax_steps(transform, params, state, steps):
    import jax
    import optax

    for step in steps:
        updates, state = jax.jit(transform.update)(tree_at(step), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def keras_model():
    import keras

    inputs = keras.Input((4, 4, 6))
    x = keras.layers.DepthwiseConv2D(3, name="block_1_depthwise")(inputs)
    x = keras.layers.Dense(10, name="hidden")(keras.layers.Flatten()(x))
    model = keras.Model(inputs, keras.layers.Dense(3, name="predictions")(x))
    for number, variable in enumerate(model.trainable_weights):
        variable.assign(values(variable.shape, 0, number))
    return model


def keras_steps(model, optimizer, steps):
    import keras

    variables = model.trainable_weights
    for step in steps:
        gradients = [values(variable.shape, step, n) for n, variable in enumerate(variables)]
        optimizer.apply(list(map(keras.ops.convert_to_tensor, gradients)), variables)
    return {str(number): variable.numpy() for number, variable in enumerate(variables)}
