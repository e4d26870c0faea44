"""The hybrid Muon + AdamW optimizer as an optax transformation. It needs no compiled part."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

try:
    import jax
    import jax.numpy as jnp
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; run `pip install optax`", name=error.name) from error

from muond.optim import explain
from muond.optim import routes as router
from muond.optim.arrays import Array, Arrays
from muond.optim.matrices import FullRoute
from muond.optim.routes import Routes
from muond.optim.settings import Block, Settings, deepmd_blocks, resolve
from muond.optim.update import Step, Work, check_start, slots_of
from muond.parameters import Numbers, trees

__all__ = ["HybridMuon", "HybridMuonState", "from_deepmd", "hybrid_muon"]

Tree = Any
_Shapes = tuple[tuple[str, Numbers], ...]


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # Left to itself, a TPU rounds FP32 factors to BF16, in which the Gram iteration diverges.
    multiply = functools.partial(
        jnp.einsum, subscripts, precision="highest", preferred_element_type=jnp.float32
    )
    # XLA's CPU has no such matmul of BF16 factors for some shapes.
    return jax.lax.platform_dependent(
        left,
        right,
        cpu=lambda *factors: multiply(*(own.astype("float32") for own in factors)),
        default=multiply,
    )


_ARRAYS = Arrays(jnp, lambda array, dtype: jnp.asarray(array).astype(dtype), _matmul)


class HybridMuonState(NamedTuple):
    """`momentum`, `variance` and `master` are trees like the parameters, with None where unused."""

    step: Array  # Calls of `update`, which is what schedules see.
    counts: Array  # Each parameter's updates, in the order of `routes`.
    momentum: Tree
    variance: Tree
    master: Tree
    # The state of Muon's variants, by "KIND:NAME".
    variants: Mapping[str, Array]
    # By name, a dict whose one key is the route, so that a loader with another template fails.
    # A pickle of release 0.2.0 has none, and has Magma's scores by name as its `variants`.
    routes: Mapping[str, Mapping[str, Array]] | None = None
    # Those of `step` that changed nothing, since a gradient was not finite. Release 0.2.0 had none.
    skipped_steps: Array | None = None


class _StateOfRelease02(NamedTuple):
    """The template that a checkpoint of that release fits."""

    step: Array
    counts: Array
    momentum: Tree
    variance: Tree
    master: Tree
    magma_scores: Mapping[str, Array]


State = HybridMuonState | _StateOfRelease02
_LIKE_PARAMETERS = ("momentum", "variance", "master")


def _is_sparse(node: object) -> bool:
    return hasattr(node, "todense")


_Update = Callable[..., tuple[Tree, State]]


def _by_name(tree: Tree) -> dict[str, Array]:
    """A tree's leaves, in its order. None is no leaf."""
    found: dict[str, Array] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_sparse):
        # Flax boxes a parameter in some calls and not in others.
        if path and path[-1] == jax.tree_util.GetAttrKey("value"):
            path = path[:-1]
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if name in found:
            raise ValueError(f"two parameters are named {name}")
        found[name] = leaf.todense() if _is_sparse(leaf) else leaf
    return found


def _like(tree: Tree, leaves: Sequence[Array | None]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _shapes(params: Tree) -> _Shapes:
    return tuple((name, tuple(jnp.shape(leaf))) for name, leaf in _by_name(params).items())


def _saved_routes(
    settings: Settings, shapes: _Shapes, texts: tuple[str, ...] | None, warns: bool
) -> Routes:
    """A state goes on under the routes that it was made with. Release 0.2.0 saved no `texts`."""
    saved: Sequence[FullRoute]
    if texts is None:
        saved = router.route_tree(shapes, settings, as_in_0_2=True)
    else:
        saved = [FullRoute.decode(text) for text in texts]
    routes = router.on_saved_routes(trees.describe(shapes), saved, settings)
    if warns:
        router.warn_of_other_defaults(routes, settings)
    return routes


def _route_texts(state: State, names: Collection[str]) -> tuple[str, ...] | None:
    if (texts := getattr(state, "routes", None)) is None:
        return None
    if texts.keys() != set(names):
        raise ValueError("the state was made for parameters of other names")
    return tuple(text for name in names for text in texts[name])


def _type_of(leaf: Array) -> str:
    return str(jnp.result_type(leaf).name)


def _variant_key(kind: str, name: str, is_0_2: bool) -> str:
    return name if is_0_2 and kind == "magma_scores" else f"{kind}:{name}"


def _once_known(check: Callable[[Array], None], flag: Array) -> None:
    jax.debug.callback(check, flag) if isinstance(flag, jax.core.Tracer) else check(flag)


def _init(settings: Settings, params: Tree, is_0_2: bool) -> State:
    if type(params).__name__ == "_ParamsPlaceholder":
        # By this, `optax.tree_map_params` finds the fields that are like the parameters.
        form: Any = _StateOfRelease02 if is_0_2 else HybridMuonState
        marked: State = form(*(params if name in _LIKE_PARAMETERS else 0 for name in form._fields))
        return marked
    weights, routes = _by_name(params), router.route_tree(_shapes(params), settings, is_0_2)
    slots = {p.name: slots_of(settings, p, _type_of(weights[p.name])) for p in routes}
    for parameter in routes:
        read = functools.partial(weights.get, parameter.name)
        check_start(jnp, settings, parameter, read, _once_known)

    def zeros(kind: str) -> Tree:
        # From the parameter, so that the state is sharded as it is.
        leaves = [
            jnp.zeros_like(weights[name], kinds[kind].dtype) if kind in kinds else None
            for name, kinds in slots.items()
        ]
        return _like(params, leaves) if any(kind in kinds for kinds in slots.values()) else None

    of_variants = {
        _variant_key(kind, name, is_0_2): jnp.full(slot.shape, slot.start, slot.dtype)
        for name, kinds in slots.items()
        for kind, slot in kinds.items()
        if kind not in _LIKE_PARAMETERS
    }
    counts = jnp.zeros((), jnp.int32), jnp.zeros(len(slots), jnp.int32)
    momentum, variance, master = map(zeros, _LIKE_PARAMETERS)
    if is_0_2:
        return _StateOfRelease02(*counts, momentum, variance, master, of_variants)
    texts = {p.name: {p.encoded(): jnp.zeros((), jnp.int8)} for p in routes}
    return HybridMuonState(
        *counts, momentum, variance, master, of_variants, texts, jnp.zeros((), jnp.int32)
    )


def _update(
    settings: Settings,
    routes_of: Callable[..., Routes],
    gradients: Tree,
    state: State,
    params: Tree,
) -> tuple[Tree, State]:
    weights, gradients = _by_name(params), _by_name(gradients)
    if state.counts.shape != (len(weights),):
        raise ValueError(f"the state is for {len(state.counts)} parameters, not {len(weights)}")
    for name in gradients.keys() - weights.keys():
        raise ValueError(f"there is a gradient for {name}, but no such parameter")
    is_0_2 = getattr(state, "routes", None) is None
    held = {kind: _by_name(getattr(state, kind)) for kind in _LIKE_PARAMETERS}
    of_variants = _by_name(state[5])

    def home(kind: str, name: str) -> tuple[dict[str, Array], str]:
        return (
            (held[kind], name) if kind in held else (of_variants, _variant_key(kind, name, is_0_2))
        )

    works, unused = [], {*of_variants, *(name for arrays in held.values() for name in arrays)}
    texts, warns = _route_texts(state, weights), isinstance(state, HybridMuonState)
    for index, parameter in enumerate(routes_of(_shapes(params), texts, warns)):
        name, dtype = parameter.name, _type_of(weights[parameter.name])
        arrays = {}
        for kind, slot in slots_of(settings, parameter, dtype).items():
            found, key = home(kind, name)
            if key not in found or found[key].shape != slot.shape:
                raise ValueError(f"the state of {name} was made for other parameters or settings")
            arrays[kind] = found[key]
            unused.discard(key)
        if arrays and name in gradients:
            gradient = jnp.asarray(gradients[name])
            works.append(Work(index, parameter, dtype, weights[name], gradient, arrays))
    for key in unused:
        name = key.rpartition(":")[2]
        raise ValueError(f"the state of {name} was made for other parameters or settings")

    lr_muon, lr_adamw = (
        jnp.asarray(rate(state.step) if callable(rate) else rate, float)
        for rate in (settings.muon.lr, settings.adamw.lr)
    )
    changes, counts, is_finite = Step(_ARRAYS, settings, state.counts, lr_muon, lr_adamw).run(works)
    for work in works:
        for kind, array in work.state.items():
            found, key = home(kind, work.parameter.name)
            found[key] = array

    # `optax.apply_updates` takes no None, and only a negative zero leaves every weight's bits.
    updates = [
        changes[index] if index in changes else jnp.full_like(weight, -0.0)
        for index, weight in enumerate(weights.values())
    ]
    trees_now = zip(state[2:6], [*held.values(), of_variants], strict=True)
    renewed = [_like(tree, list(arrays.values())) for tree, arrays in trees_now]
    fields = [optax.safe_increment(state.step), counts, *renewed, *state[6:]]
    if getattr(state, "skipped_steps", None) is not None:
        fields[-1] = fields[-1] + ~is_finite
    return _like(params, updates), type(state)(*fields)


class HybridMuon(optax.GradientTransformation):  # type: ignore[misc]
    """What `hybrid_muon` returns: a transformation that can also explain its routes."""

    _settings: Settings
    _is_0_2: bool

    def routes(self, params: Tree) -> Routes:
        """For each parameter: `name`, `shape`, its route `to`, the `reason`, and its matrices."""
        return router.route_tree(_shapes(params), self._settings, self._is_0_2)

    def explain(self, params: Tree) -> str:
        """The routes as a table."""
        return explain.table(self.routes(params), self._settings)


def hybrid_muon(
    muon: Block | None = None,
    adamw: Block | None = None,
    routes: Sequence[Block] | None = None,
    *,
    routes_of: str | None = None,
) -> HybridMuon:
    """Muon for hidden matrices and AdamW for the rest, set by a job's keys.

    An `lr` may be an optax schedule. The updates include the rates and the decay, so `update`
    needs the parameters. A gradient of None leaves a parameter and its state alone. With
    `routes_of="0.2"`, the state has that release's routes and form, and its checkpoints fit.
    """
    settings, is_0_2 = resolve(muon, adamw, routes), router.is_release_0_2(routes_of)
    # Without `jax.jit`, every update would route the parameters again, and warn again.
    saved_routes = functools.cache(functools.partial(_saved_routes, settings))
    step = functools.partial(_update, settings, saved_routes)

    def update(updates: Tree, state: State, params: Tree = None) -> tuple[Tree, State]:
        if params is None:
            raise ValueError("hybrid_muon needs the parameters: call update(grads, state, params)")
        return _on_any_mesh(step, updates, state, params)

    transform = HybridMuon(lambda params: _init(settings, params, is_0_2), update)
    transform._settings, transform._is_0_2 = settings, is_0_2
    return transform


def _on_any_mesh(
    update: _Update, gradients: Tree, state: State, params: Tree
) -> tuple[Tree, State]:
    """On a mesh with explicit axes, lets the compiler place the batches of matrices.

    JAX refuses to infer how a matmul over a sharded dimension is sharded.
    """
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(params))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return update(gradients, state, params)
    shardings = jax.tree.map(
        lambda leaf: jax.NamedSharding(mesh, jax.typeof(leaf).sharding.spec), (params, state)
    )
    automatic: _Update = jax.sharding.auto_axes(
        update, axes=mesh.explicit_axes, out_sharding=shardings
    )
    return automatic(gradients, state, params)


def from_deepmd(
    block: Block, learning_rate: Any, *, routes_of: str | None = None, **muon: Any
) -> HybridMuon:
    """From DeePMD-kit's `optimizer` block. Other keywords are further keys of `muon`."""
    return hybrid_muon(*deepmd_blocks(block, learning_rate, muon), routes_of=routes_of)
