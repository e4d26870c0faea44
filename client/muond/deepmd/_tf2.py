"""Gives DeePMD-kit's TF2 trainer HybridMuon."""

import importlib
import logging
import re
from collections.abc import Mapping
from typing import Any

from deepmd.tf2.common import tf2_module
from deepmd.tf2.env import tf
from deepmd.tf2.train import trainer

import muond.keras
from muond.deepmd import _dpa4

_log = logging.getLogger("deepmd.muond")
_entry: Any = importlib.import_module("deepmd.tf2.entrypoints.train")


def _parameters(models: Mapping[str, Any]) -> dict[str, Any]:
    """By attribute path, as a variable's own name is only the last part. Shared ones recur."""

    def is_parameter(leaf: object) -> bool:
        return isinstance(leaf, tf.Variable) and bool(leaf.trainable)

    return {
        re.sub(r"_tf2_(\w+)_variables?", r"\1", ".".join(map(str, (task, *path)))): variable
        for task, model in models.items()
        for path, variable in model._flatten(predicate=is_parameter, with_path=True)
    }


class Trainer(trainer.Trainer):  # type: ignore[misc]
    def _build_optimizer(self, optimizer_params: Mapping[str, Any]) -> Any:
        if optimizer_params.get("type") != "HybridMuon":
            return super()._build_optimizer(optimizer_params)
        # Each step assigns the rate, and hands over only the variables that its task reaches.
        optimizer = muond.keras.from_deepmd(optimizer_params, self.learning_rate(0))
        parameters = _parameters(self.models)
        optimizer.build(list(parameters.values()), names=list(parameters))
        _log.info("muond's HybridMuon:\n%s", optimizer.explain())
        return optimizer


_dpa4.register("tf2", tf2_module)
_entry.DPTrainer = Trainer
# The neighbour statistics look the type up in the NumPy back end's table.
for _type in _dpa4.MODEL_TYPES:
    _entry.BaseModel.register(_type)(_entry.BaseModel.get_class_by_type("dpa4_ener"))
