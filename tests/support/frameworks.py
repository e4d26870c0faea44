"""One face for the optimizer of each framework: NumPy arrays by name go in, and come out.

Importing it gives JAX and TensorFlow several virtual devices, so it must precede their first use.
"""

from dataclasses import asdict

import jax
import numpy as np
import optax
import tensorflow as tf
import torch

import muond.keras
import muond.optax
import muond.torch
from muond.parameters import trees
from support import core
from support.layouts import Given
from support.updates import assert_same_changes

jax.config.update("jax_num_cpu_devices", 4)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def _tensors(arrays):
    return {name: torch.tensor(array) for name, array in arrays.items()}


def _arrays(tensors):
    return {name: np.asarray(tensor).copy() for name, tensor in tensors.items()}


def _matrices(routes):
    return {p.name: (p.to, list(p.matrix_rows), p.cols if p.matrix_rows else 0) for p in routes}


def _specs(shapes):
    return list(map(asdict, trees.describe([(n, tuple(shape)) for n, shape in shapes.items()])))


class Core:
    """The C++ optimizer. It takes its settings resolved, by the tests' own table of presets.

    Its parameters are described as a tree's are.
    """

    @staticmethod
    def train(weights, steps, muon, adamw=None, routes=()):
        steps = list(map(_tensors, steps))
        result = core.train(
            _tensors(weights),
            steps,
            muon,
            adamw=adamw,
            routes=routes,
            specs=_specs({n: w.shape for n, w in weights.items()}),
        )
        return [{name: w.numpy() for name, w in own.items()} for own in result.weights]

    @staticmethod
    def route(shapes, muon, routes=()):
        specs = _specs(shapes)
        return {
            name: (p.route, p.matrix_rows, p.cols if p.matrix_rows else 0)
            for name, p in zip(shapes, core.route(specs, muon, routes), strict=True)
        }


class Torch:
    @staticmethod
    def train(weights, steps, muon, adamw=None, routes=()):
        model = Given(_tensors(weights))
        parameters = dict(model.named_parameters())
        optimizer = muond.torch.HybridMuon(model, muon=muon, adamw=adamw, routes=routes)
        history = []
        for gradients in map(_tensors, steps):
            for name, parameter in parameters.items():
                parameter.grad = gradients.get(name)
            optimizer.step()
            history.append(_arrays({name: own.detach() for name, own in parameters.items()}))
        return history

    @staticmethod
    def route(shapes, muon, routes=()):
        model = Given({name: torch.zeros(shape) for name, shape in shapes.items()})
        return {
            own.name: (
                own.to,
                [m.rows for m in own.matrices],
                max((m.cols for m in own.matrices), default=0),
            )
            for own in muond.torch.HybridMuon(model, muon=muon, routes=routes).routes.values()
        }


class Jax:
    @staticmethod
    def train(weights, steps, muon, adamw=None, routes=()):
        transform = muond.optax.hybrid_muon(muon, adamw, routes)

        @jax.jit
        def step(weights, state, gradients):
            updates, state = transform.update(gradients, state, weights)
            return optax.apply_updates(weights, updates), state

        state, history = jax.jit(transform.init)(weights), []
        for gradients in steps:
            weights, state = step(weights, state, dict.fromkeys(weights) | gradients)
            history.append(_arrays(weights))
        return history

    @staticmethod
    def route(shapes, muon, routes=()):
        params = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
        return _matrices(muond.optax.hybrid_muon(muon, routes=routes).routes(params))


def tf_variables(weights):
    return {name: tf.Variable(array, name=name) for name, array in weights.items()}


class Keras:
    @staticmethod
    def train(weights, steps, muon, adamw=None, routes=()):
        variables = tf_variables(weights)
        optimizer = muond.keras.HybridMuon(muon, adamw, routes)
        optimizer.build(list(variables.values()))
        history = []
        for gradients in steps:
            optimizer.apply([tf.constant(g) for g in gradients.values()],
                            [variables[name] for name in gradients])  # fmt: skip
            history.append(_arrays(variables))
        return history

    @staticmethod
    def route(shapes, muon, routes=()):
        variables = tf_variables({name: np.zeros(shape, "f") for name, shape in shapes.items()})
        optimizer = muond.keras.HybridMuon(muon, routes=routes)
        return _matrices(optimizer.routes(list(variables.values())))


FRAMEWORKS = {"c++": Core, "pytorch": Torch, "jax": Jax, "keras": Keras}


def assert_tiny_steps_count(weights, steps, history, muon):
    """Holds FP64 steps that FP32 could not store to the core's larger ones. It needs no decay."""
    zeros = {name: np.zeros(weight.shape, "f") for name, weight in weights.items()}
    narrow = [{name: gradient.astype("f") for name, gradient in own.items()} for own in steps]
    moved = [{name: (own[name] - weights[name]) / muon["lr"] for name in own} for own in history]
    assert_same_changes(zeros, moved, Core.train(zeros, narrow, muon | {"lr": 1}))
