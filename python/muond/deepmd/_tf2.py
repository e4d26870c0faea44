"""Gives DeePMD-kit's TF2 trainer HybridMuon, and checkpoints that hold the whole model."""

import importlib
import logging
import re
from collections.abc import Mapping
from typing import Any

from deepmd.tf2.common import tf2_module
from deepmd.tf2.env import tf
from deepmd.tf2.train import trainer
from deepmd.tf2.utils import serialization

import muond.keras
from muond.deepmd import _dpa4, _tf2_statistics
from muond.deepmd._release import no_state_in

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

    def _restore_model(self, checkpoint_path: str) -> None:
        super()._restore_model(checkpoint_path)
        _tf2_statistics.restore(self.models, self._resolve_checkpoint_path(checkpoint_path))

    def _restore_checkpoint(self, checkpoint_path: str) -> Any:
        path = self._resolve_checkpoint_path(checkpoint_path)
        has_state = any(
            key.startswith("optimizer/_counts/") for key, _ in tf.train.list_variables(path)
        )
        if isinstance(self.optimizer, muond.keras.HybridMuon) and not has_state:
            raise no_state_in(checkpoint_path)
        _tf2_statistics.restore(self.models, path)
        return super()._restore_checkpoint(checkpoint_path)

    def save_checkpoint(self, step: int) -> None:
        _tf2_statistics.attach(self.models, self.model_container)
        super().save_checkpoint(step)

    def _write_checkpoint_directory(self, directory: Any, *, step: int) -> None:
        _tf2_statistics.attach(self.models, self.model_container)
        super()._write_checkpoint_directory(directory, step=step)


_models_without_statistics = serialization._restore_models_from_checkpoint


def _restore_models(checkpoint_path: str, *definition: Any) -> Any:
    """How `freeze` and `--finetune` read a checkpoint."""
    models = _models_without_statistics(checkpoint_path, *definition)
    _tf2_statistics.restore(models, checkpoint_path)
    return models


_dpa4.register("tf2", tf2_module)
_entry.DPTrainer = Trainer
serialization._restore_models_from_checkpoint = _restore_models
# The neighbour statistics look the type up in the NumPy back end's table.
for _type in _dpa4.MODEL_TYPES:
    _entry.BaseModel.register(_type)(_entry.BaseModel.get_class_by_type("dpa4_ener"))
