"""Gives DeePMD-kit's JAX trainer HybridMuon, and checkpoints that hold its state."""

import importlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optax
import orbax.checkpoint as ocp
from deepmd.dpmodel.descriptor.dpa4_nn import block as interaction
from deepmd.dpmodel.train import DEFAULT_TASK_KEY
from deepmd.jax.common import ArrayAPIVariable, flax_module
from deepmd.jax.env import jax, nnx
from deepmd.jax.train.trainer import DPTrainer
from deepmd.jax.utils.network import ArrayAPIParam

import muond.optax
from muond.deepmd import _dpa4
from muond.deepmd._release import no_state_in

_log = logging.getLogger("deepmd.muond")
_entry: Any = importlib.import_module("deepmd.jax.entrypoints.train")

Values = dict[str, Any]


def _flat(state: nnx.State) -> Values:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}


def _values(variables: Mapping[str, Any]) -> Values:
    return {name: variable.get_value() for name, variable in variables.items()}


def _without_empty_arrays(tree: Any) -> Any:
    """Orbax refuses them, and a model that is built anew has them already."""
    if not isinstance(tree, dict):
        return tree
    kept = (item for item in tree.items() if getattr(item[1], "size", 1))
    return {key: _without_empty_arrays(value) for key, value in kept}


@flax_module
class SeZMInteractionBlock(interaction.SeZMInteractionBlock):  # type: ignore[misc]
    """Upstream's block keeps a bound method, so each copy that Flax traces runs the original.

    Its weights then get no gradient, and the compiled step keeps their first values for ever.
    Defining this class, under upstream's name, makes the back end use it.
    """

    @property
    def _forward_impl(self) -> Any:
        return getattr(self, self._forward_name)

    @_forward_impl.setter
    def _forward_impl(self, method: Any) -> None:
        self._forward_name = method.__name__


class _Gradients(nnx.Module):  # type: ignore[misc]
    """Stands where the compiled step expects one task's optimizer, and keeps what it is given."""

    def __init__(self, model: Any) -> None:
        self.latest = nnx.Variable(_values(_flat(nnx.state(model, nnx.Param))))

    def update(self, model: Any, gradients: nnx.State, learning_rate: Any) -> None:
        self.latest.set_value(_values(_flat(gradients)))


class _Optimizer:
    """One state for all tasks. A parameter that they share goes by its first task's name."""

    def __init__(self, models: Mapping[str, Any], block: Values, max_norm: float) -> None:
        first_names: dict[int, str] = {}
        self.parameters: Values = {}
        self._names: dict[str, dict[str, str]] = {task: {} for task in models}
        for task, model in models.items():
            for path, parameter in _flat(nnx.state(model, nnx.Param)).items():
                name = first_names.setdefault(id(parameter), f"{task}.{path}")
                self.parameters[name], self._names[task][path] = parameter, name

        def update(weights: Values, state: Any, gradients: Values, rate: Any) -> Any:
            if max_norm > 0:
                gradients, _ = optax.clip_by_global_norm(max_norm).update(gradients, None)
            changes, state = muond.optax.from_deepmd(block, rate).update(gradients, state, weights)
            return optax.apply_updates(weights, changes), state

        self._update = jax.jit(update, donate_argnames="state")
        # The preset's routes go by name, so the state needs no record of them, and one template
        # fits the checkpoints of every release.
        transform = muond.optax.from_deepmd(block, 0.0, routes_of="0.2")
        self.state = transform.init(_values(self.parameters))
        _log.info("muond's HybridMuon:\n%s", transform.explain(_values(self.parameters)))

    def of_task(self, task: str, gradients: Values) -> Values:
        """A task's gradients by name, with None for the parameters of the other tasks."""
        named = {self._names[task][path]: gradient for path, gradient in gradients.items()}
        return dict.fromkeys(self.parameters) | named

    def step(self, gradients: Values, rate: float) -> None:
        weights, self.state = self._update(_values(self.parameters), self.state, gradients, rate)
        for name, weight in weights.items():
            self.parameters[name].set_value(weight)


class Trainer(DPTrainer):  # type: ignore[misc]
    def __init__(self, jdata: Values, **options: Any) -> None:
        self._block = jdata.get("optimizer", {})
        self.hybrid_muon: _Optimizer | None = None
        super().__init__(jdata, **options)

    def _setup_training(self, *data: Any) -> None:
        super()._setup_training(*data)
        if self._block.get("type") != "HybridMuon":
            return
        max_norm = self.training_param.get("gradient_max_norm") or 0.0
        self.hybrid_muon = _Optimizer(self.models, self._block, max_norm)
        self.optimizers = {task: _Gradients(model) for task, model in self.models.items()}
        self.optimizer = None
        if self.restart is not None:
            self.hybrid_muon.state = self._saved_state(self.hybrid_muon.state)

    def train_step(self, task: Any, step: int) -> Any:
        result = super().train_step(task, step)
        if self.hybrid_muon:
            latest = self.optimizers[task.key].latest.get_value()
            self.hybrid_muon.step(
                self.hybrid_muon.of_task(task.key, latest), self.learning_rate(step)
            )
        return result

    def _write_checkpoint(self, ckpt_path: Path, *, step: int) -> None:
        """Upstream's two items and the optimizer's, which Orbax commits together."""
        models = {
            task: _without_empty_arrays(nnx.to_pure_dict(nnx.state(model)))
            for task, model in self.models.items()
        }
        state = {"models": models} if self.multi_task else models[DEFAULT_TASK_KEY]
        items = {
            "state": ocp.args.StandardSave(state),
            "model_def_script": ocp.args.JsonSave(self.model_def_script | {"current_step": step}),
        }
        if self.hybrid_muon:
            items["hybrid_muon"] = ocp.args.StandardSave(self.hybrid_muon.state)
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(ckpt_path.absolute(), ocp.args.Composite(**items), force=True)

    def _saved_state(self, like: Any) -> Any:
        path = Path(self.restart).absolute()
        if not (path / "hybrid_muon").is_dir():
            raise no_state_in(self.restart)
        wanted = ocp.args.Composite(hybrid_muon=ocp.args.StandardRestore(like))
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            return checkpointer.restore(path, wanted)["hybrid_muon"]


class Entrypoint(_entry.JAXTrainEntrypoint):  # type: ignore[misc]
    def preprocess_config(self, config: Values, options: Any) -> Values:
        """The schema turns two DPA4 options on by default, which the JAX descriptor refuses."""
        config = super().preprocess_config(config, options)
        for model in config["model"].get("model_dict", {"": config["model"]}).values():
            descriptor = model.get("descriptor", {})
            if descriptor.get("type", model.get("type")) in _dpa4.MODEL_TYPES:
                for key in sorted({"random_gamma", "use_amp"} - descriptor.keys()):
                    _log.warning("DPA4 on JAX has no %s, so it defaults to false", key)
                    model.setdefault("descriptor", descriptor)[key] = False
        return config


# Once the blocks are traced, their layers ask a variable for its device, which a tracer lacks.
for _kind in (ArrayAPIParam, ArrayAPIVariable):
    _kind.device = property(lambda variable: getattr(variable.get_value(), "device", None))
_dpa4.register("jax", flax_module)
_entry.DPTrainer = Trainer
_entry.JAXTrainEntrypoint = Entrypoint
