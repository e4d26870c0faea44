"""The hybrid Muon + AdamW optimizer for Keras 3. It needs no compiled part."""

import functools
import re
from collections.abc import Sequence
from typing import Any

try:
    import keras
    import numpy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error}; run `pip install keras tensorflow`", name=error.name
    ) from error

import numpy

from muond.optim import explain
from muond.optim import routes as router
from muond.optim.arrays import Array, Arrays
from muond.optim.matrices import FullRoute, are_the_same
from muond.optim.routes import Routes
from muond.optim.settings import Block, Keys, deepmd_blocks, resolve
from muond.optim.update import Slot, Step, Work, check_start, slots_of

__all__ = ["HybridMuon", "from_deepmd"]

# Keras's, or a plain tf.Variable.
Variable = Any


def _type_of(array: Array) -> str:
    return str(keras.backend.standardize_dtype(array.dtype))


def _cast(array: Array, dtype: str) -> Array:
    return array if _type_of(array) == dtype else keras.ops.cast(array, dtype)


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # Keras rounds a matmul to its factors' type, and the 16-bit iterations bear only one rounding.
    return keras.ops.einsum(subscripts, _cast(left, "float32"), _cast(right, "float32"))


_ARRAYS = Arrays(keras.ops, _cast, _matmul)


def _dense(value: Any) -> Array:
    """A variable's value, or a sparse gradient with its zeros."""
    return keras.ops.convert_to_tensor(value, sparse=False)


def _values_of(variable: Variable) -> Array:
    """Also while TensorFlow traces the step that builds the optimizer."""
    if keras.backend.backend() != "tensorflow":
        return keras.ops.convert_to_numpy(variable)
    import tensorflow

    with tensorflow.init_scope():
        return variable.numpy()


def _name_of(variable: Variable) -> str:
    path: str = getattr(variable, "path", None) or variable.name.removesuffix(":0")
    return path.replace("/", ".")


def _unnumbered(name: str) -> list[str]:
    """The layer's kind and the variable's. Loading may also drop the models above from a path."""
    return re.sub(r"_\d+\b", "", name).split(".")[-2:]


@keras.saving.register_keras_serializable(package="muond")
class HybridMuon(keras.optimizers.Optimizer):  # type: ignore[misc]
    """Muon for hidden matrices and AdamW for the rest, set by a job's keys.

    An `lr` may be a Keras schedule. `learning_rate` is Muon's rate, and AdamW's keeps its ratio to
    that where both are numbers, so that Keras's callbacks move both. Keywords are those of every
    Keras optimizer, such as `global_clipnorm`. With `routes_of="0.2"` it has that release's default
    routes, so that a `tf.train.Checkpoint` of then fits.
    """

    def __init__(
        self,
        muon: Block | None = None,
        adamw: Block | None = None,
        routes: Sequence[Block] | None = None,
        *,
        routes_of: str | None = None,
        **keywords: Any,
    ) -> None:
        for keyword, key in (("learning_rate", "lr"), ("weight_decay", "weight_decay")):
            if keyword in keywords:
                raise ValueError(f"{keyword}: each group has its own; give muon and adamw a {key}")
        settings = resolve(muon, adamw, routes)
        for group, rate in (("muon", settings.muon.lr), ("adamw", settings.adamw.lr)):
            if not (callable(rate) or isinstance(rate, float)):
                raise ValueError(f"{group}.lr: takes a number or a schedule, not {rate!r}")
        super().__init__(learning_rate=settings.muon.lr, **keywords)
        self._settings, self._is_0_2 = settings, router.is_release_0_2(routes_of)
        self._saved_names: Sequence[str] = ()

    def build(self, variables: Sequence[Variable], names: Sequence[str] | None = None) -> None:
        """Makes the state. `names` stands in for the paths, which plain tf.Variables lack."""
        if self.built:
            return
        variables, routes = self._route(variables, names)
        slots = self._slots(variables, routes)
        for variable, parameter in zip(variables, routes, strict=True):
            check_start(numpy, self._settings, parameter, functools.partial(_values_of, variable))
        super().build(variables)
        self._counts = self.add_variable((len(variables),), dtype="int32", name="counts")
        self._add_state(routes, slots)

    def _slots(self, variables: Sequence[Variable], routes: Routes) -> list[dict[str, Slot]]:
        return [
            {}
            if self._overwrite_variable_with_gradient(variable)
            else slots_of(self._settings, parameter, _type_of(variable))
            for variable, parameter in zip(variables, routes, strict=True)
        ]

    def _add_state(self, routes: Routes, slots: Sequence[dict[str, Slot]]) -> None:
        # Behind a function, which neither Keras nor TensorFlow walks in search of state.
        self._routes = lambda: routes
        self._state = [
            {
                kind: self.add_variable(
                    slot.shape,
                    keras.initializers.Constant(slot.start),
                    slot.dtype,
                    layout=getattr(variable, "_layout", None) if slot.shape == p.shape else None,
                    name=f"{p.name.replace('.', '_').replace('/', '_')}_{kind}",
                )
                for kind, slot in kinds.items()
            }
            for variable, p, kinds in zip(self._trainable_variables, routes, slots, strict=True)
        ]
        # It comes last, since the files of release 0.2.0 lack it, and go by the variables' order.
        if not self._is_0_2:
            self.skipped_steps = self.add_variable((), dtype="int32", name="skipped_steps")

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.built:
            text = " ".join(parameter.encoded() for parameter in self._routes())
            store["routes"] = numpy.frombuffer(text.encode(), numpy.uint8)

    def load_own_variables(self, store: Any) -> None:
        """The state goes on under the routes that it was saved with."""
        arrays = {key: store[key] for key in store.keys()}  # noqa: SIM118
        text = arrays.pop("routes", None)
        if self.built and (text is not None or len(arrays) > self._first_slot()):
            self._take_routes(self._saved_routes(text))
            count = len(self.variables)
            if len(arrays) == count - 1 and not self._is_0_2:
                arrays[str(count - 1)] = numpy.zeros((), numpy.int32)
            elif len(arrays) == count + 1 and self._is_0_2:
                del arrays[str(count)]
        super().load_own_variables(arrays)

    def _first_slot(self) -> int:
        return next(i for i, variable in enumerate(self.variables) if variable is self._counts) + 1

    def _saved_routes(self, text: Any) -> Sequence[FullRoute]:
        if text is not None:
            return [FullRoute.decode(word) for word in bytes(text[:]).decode().split(" ")]
        shapes = [(parameter.name, parameter.shape) for parameter in self._routes()]
        return router.route_tree(shapes, self._settings, as_in_0_2=True)

    def _take_routes(self, saved: Sequence[FullRoute]) -> None:
        now = self._routes()
        if are_the_same(saved, now):
            return
        if len(saved) != len(now):
            raise ValueError(f"the state is for {len(saved)} parameters, not {len(now)}")
        routes = router.on_saved_routes([p.described for p in now], saved, self._settings)
        slots = self._slots(self._trainable_variables, routes)
        self._tracker.unlock()
        for variable in self.variables[self._first_slot() :]:
            self._tracker.untrack(variable)
        self._add_state(routes, slots)
        self._tracker.lock()
        router.warn_of_other_defaults(routes, self._settings)

    def routes(self, variables: Sequence[Variable] | None = None) -> Routes:
        """For each parameter: `name`, `shape`, its route `to`, the `reason`, and its matrices."""
        if variables is not None:
            return self._route(variables, None)[1]
        if not self.built:
            raise ValueError("the optimizer has met no variables yet; give model.trainable_weights")
        return self._routes()

    def explain(self, variables: Sequence[Variable] | None = None) -> str:
        """The routes as a table."""
        return explain.table(self.routes(variables), self._settings)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        raise ValueError('HybridMuon decays by route; give these variables {"to": "adam"}')

    def get_config(self) -> dict[str, Any]:
        def block(keys: Keys) -> dict[str, Any]:
            return {
                key: keras.saving.serialize_keras_object(value) if callable(value) else value
                for key, value in keys.given().items()
            }

        config: dict[str, Any] = super().get_config()
        del config["learning_rate"], config["weight_decay"]
        return config | {
            "muon": block(self._settings.muon),
            "adamw": block(self._settings.adamw),
            "routes": [block(rule) for rule in self._settings.rules],
            "names": [parameter.name for parameter in self._routes()] if self.built else [],
        }

    @classmethod
    def from_config(cls, config: Block, custom_objects: Any = None) -> "HybridMuon":
        def revived(block: Block) -> Block:
            rate = keras.saving.deserialize_keras_object(block["lr"], custom_objects)
            return {**block, "lr": rate}

        keywords = {**config, "muon": revived(config["muon"]), "adamw": revived(config["adamw"])}
        names = keywords.pop("names", ())
        optimizer = cls(**keywords)
        optimizer._saved_names = tuple(names)
        return optimizer

    def _route(
        self, variables: Sequence[Variable], names: Sequence[str] | None
    ) -> tuple[list[Variable], Routes]:
        """A variable that is listed twice is one parameter, under its first name."""
        unique: dict[Any, tuple[Variable, str]] = {}
        names = names or [_name_of(variable) for variable in variables]
        # A loaded model numbers its unnamed layers anew, and the rules must still find them.
        if list(map(_unnumbered, names)) == list(map(_unnumbered, self._saved_names)):
            names = self._saved_names
        for variable, name in zip(variables, names, strict=True):
            unique.setdefault(self._var_key(variable), (variable, name))
        shapes = [(name, tuple(variable.shape)) for variable, name in unique.values()]
        routes = router.route_tree(shapes, self._settings, self._is_0_2)
        return [variable for variable, _ in unique.values()], routes

    # Keras's own hook takes one variable at a time, which would rule out batching.
    def _backend_update_step(
        self, grads: Sequence[Array], variables: Sequence[Variable], learning_rate: Array
    ) -> None:
        if keras.backend.backend() == "tensorflow":
            # It adds the replicas' gradients, and goes on below.
            super()._backend_update_step(grads, variables, learning_rate)
        else:
            self._step(grads, variables, learning_rate)

    def _distributed_tf_update_step(
        self, distribution: Any, pairs: Sequence[tuple[Array, Variable]], learning_rate: Array
    ) -> None:
        import tensorflow as tf

        grads, variables = zip(*pairs, strict=True)

        # This runs once for each device, where every variable stands for its copy on that device.
        def step(_: Variable, device_grads: Sequence[Array], rate: Array) -> None:
            # A traced gradient, above all a sparse one, may not know its shape.
            shaped = [
                tf.ensure_shape(_dense(gradient), variable.shape)
                for gradient, variable in zip(device_grads, variables, strict=True)
            ]
            self._step(shaped, variables, rate)

        # Nothing in it branches on a tensor, and AutoGraph would take seconds to rewrite it.
        plain = tf.autograph.experimental.do_not_convert(step)
        arguments = grads, learning_rate
        distribution.extended.update(self._counts.value, plain, arguments, group=False)

    def _step(self, grads: Sequence[Array], variables: Sequence[Variable], rate: Array) -> None:
        works: dict[int, Work] = {}
        for gradient, variable in zip(grads, variables, strict=True):
            index = self._get_variable_index(variable)
            if index in works:
                works[index].gradient += _dense(gradient)
            elif self._state[index]:
                state = {kind: _dense(slot) for kind, slot in self._state[index].items()}
                works[index] = Work(
                    index, self._routes()[index], _type_of(variable), _dense(variable),
                    _dense(gradient), state,
                )  # fmt: skip

        step = Step(_ARRAYS, self._settings, _dense(self._counts), *self._rates(_dense(rate)))
        changes, counts, is_finite = step.run(list(works.values()))
        if not self._is_0_2:
            self.assign_add(self.skipped_steps, 1 - _cast(is_finite, "int32"))
        self.assign(self._counts, counts)
        for index, work in works.items():
            for kind, array in work.state.items():
                self.assign(self._state[index][kind], array)
            variable = self._trainable_variables[index]
            if "master" in work.state:
                rounded = _cast(work.state["master"], work.dtype)
                self.assign(variable, keras.ops.where(is_finite, rounded, work.weight))
            else:
                self.assign_add(variable, changes[index])

    def _rates(self, lr_muon: Array) -> tuple[Array, Array]:
        muon, adamw = self._settings.muon.lr, self._settings.adamw.lr
        if adamw == muon:
            return lr_muon, lr_muon
        if isinstance(adamw, keras.optimizers.schedules.LearningRateSchedule):
            return lr_muon, _dense(adamw(self._iterations))
        if callable(adamw):
            return lr_muon, _dense(adamw())
        if callable(muon) or muon == 0:
            return lr_muon, _dense(adamw)
        return lr_muon, lr_muon * (adamw / muon)


def from_deepmd(block: Block, learning_rate: Any, **muon: Any) -> HybridMuon:
    """From DeePMD-kit's `optimizer` block. Keywords are further keys of `muon`."""
    return HybridMuon(*deepmd_blocks(block, learning_rate, muon))
