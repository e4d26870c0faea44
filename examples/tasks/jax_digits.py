"""A perceptron in JAX, on scikit-learn's handwritten digits."""

from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_digits

import muond


def dense(inputs: int, outputs: int) -> dict[str, Any]:
    kernel = np.random.randn(inputs, outputs) / inputs**0.5
    return {"kernel": kernel.astype("float32"), "bias": np.zeros(outputs, "float32")}


def loss(parameters: Any, batch: Any, key: Any) -> tuple[Any, dict[str, Any]]:
    x, labels = batch
    if key is not None:
        x = x + 0.1 * jax.random.normal(key, x.shape)
    for layer in parameters["hidden"]:
        x = jax.nn.gelu(x @ layer["kernel"] + layer["bias"])
    logits = x @ parameters["head"]["kernel"] + parameters["head"]["bias"]
    losses = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, 10)).sum(1)
    return losses.mean(), {"accuracy": (logits.argmax(1) == labels).mean()}


def build(width: int) -> muond.Task:
    pixels, labels = load_digits(return_X_y=True)
    samples = list(zip((pixels / 16).astype("float32"), labels.astype("int32"), strict=True))
    parameters = {"hidden": [dense(64, width), dense(width, width)], "head": dense(width, 10)}
    return muond.JaxTask(
        parameters, samples[:1500], samples[1500:], loss=loss, has_aux=True, heads=["head"]
    )
