"""Keeps a TF2 model's statistics of its data, such as the energy bias, in its checkpoints.

Upstream holds them as constants, which TensorFlow does not save, and does not compute them again
on a restart. They go into one extra variable, which a reader that does not know it passes over.
"""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from deepmd.tf2.env import tf, xp

_KEY = "model/statistics/.ATTRIBUTES/VARIABLE_VALUE"
_ATTRIBUTES = (
    *("out_bias", "out_std", "bias_atom_e", "davg", "dstd", "mean", "stddev"),
    *("fparam_avg", "fparam_inv_std", "aparam_avg", "aparam_inv_std"),
)


def _places(models: Mapping[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Each statistic's name, its module and its attribute."""
    for task, model in enumerate(models.values()):
        modules = model._flatten(
            predicate=lambda layer: isinstance(layer, tf.Module), with_path=True
        )
        for path, module in modules:
            for attribute in _ATTRIBUTES:
                if isinstance(vars(module).get(attribute), xp.Array):
                    yield ".".join(map(str, (task, *path, attribute))), module, attribute


def attach(models: Mapping[str, Any], container: Any) -> None:
    """`container` is the module that the checkpoint saves as `model`."""
    packed = io.BytesIO()
    places = _places(models)
    np.savez(packed, **{name: getattr(layer, key).unwrap().numpy() for name, layer, key in places})
    container.statistics = tf.Variable(packed.getvalue(), trainable=False)


def restore(models: Mapping[str, Any], checkpoint: str) -> None:
    reader = tf.train.load_checkpoint(checkpoint)
    if not reader.has_tensor(_KEY):
        return  # DeePMD-kit wrote it alone.
    saved = np.load(io.BytesIO(reader.get_tensor(_KEY)))
    for name, module, attribute in list(_places(models)):
        setattr(module, attribute, saved[name])
