"""The hybrid Muon + AdamW optimizer as an optax transformation. It needs no compiled part."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

try:
    import jax
    import jax.numpy as jnp
    import optax
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}; run `pip install optax`", name=error.name) from error

from muond.optim.arrays import Array, Arrays
from muond.optim.routing import Routes, route, table
from muond.optim.settings import Block, Settings, deepmd_blocks, resolve
from muond.optim.update import Step, Work, slots_of

__all__ = ["HybridMuon", "HybridMuonState", "from_deepmd", "hybrid_muon"]

Tree = Any


def _matmul(subscripts: str, left: Array, right: Array) -> Array:
    # Left to itself, a TPU rounds FP32 factors to BF16, in which the Gram iteration diverges.
    return jnp.einsum(
        subscripts, left, right, precision="highest", preferred_element_type=jnp.float32
    )


_ARRAYS = Arrays(jnp, lambda array, dtype: jnp.asarray(array).astype(dtype), _matmul)


class HybridMuonState(NamedTuple):
    """`momentum`, `variance` and `master` are trees like the parameters, with None where unused."""

    step: Array  # Calls of `update`, which is what schedules see.
    counts: Array  # Each parameter's updates, in the order of `routes`.
    momentum: Tree
    variance: Tree
    master: Tree
    magma_scores: Mapping[str, Array]


_LIKE_PARAMETERS = ("momentum", "variance", "master")


def _is_sparse(node: object) -> bool:
    return hasattr(node, "todense")


_Update = Callable[..., tuple[Tree, HybridMuonState]]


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


def _routes(settings: Settings, params: Tree) -> Routes:
    return route([(name, jnp.shape(leaf)) for name, leaf in _by_name(params).items()], settings)


def _type_of(leaf: Array) -> str:
    return str(jnp.result_type(leaf).name)


def _init(settings: Settings, params: Tree) -> HybridMuonState:
    weights = _by_name(params)
    slots = {
        parameter.name: slots_of(settings, parameter, _type_of(weights[parameter.name]))
        for parameter in _routes(settings, params)
    }

    def zeros(kind: str) -> Tree:
        # From the parameter, so that the state is sharded as it is.
        leaves = [
            jnp.zeros_like(weights[name], own[kind].dtype) if kind in own else None
            for name, own in slots.items()
        ]
        return _like(params, leaves) if any(kind in own for own in slots.values()) else None

    return HybridMuonState(
        step=jnp.zeros((), jnp.int32),
        counts=jnp.zeros(len(slots), jnp.int32),
        magma_scores={
            name: jnp.full(slot.shape, slot.start, slot.dtype)
            for name, own in slots.items()
            if (slot := own.get("magma_scores"))
        },
        **{kind: zeros(kind) for kind in _LIKE_PARAMETERS},
    )


def _works(
    settings: Settings, gradients: Tree, held: Mapping[str, Mapping[str, Array]], params: Tree
) -> list[Work]:
    weights, gradients = _by_name(params), _by_name(gradients)
    for name in gradients.keys() - weights.keys():
        raise ValueError(f"there is a gradient for {name}, but no such parameter")
    works = []
    for index, parameter in enumerate(_routes(settings, params)):
        name, dtype = parameter.name, _type_of(weights[parameter.name])
        state = {kind: arrays[name] for kind, arrays in held.items() if name in arrays}
        wanted = {kind: slot.shape for kind, slot in slots_of(settings, parameter, dtype).items()}
        if {kind: array.shape for kind, array in state.items()} != wanted:
            raise ValueError(f"the state of {name} was made for other parameters or settings")
        if state and name in gradients:
            gradient = jnp.asarray(gradients[name])
            works.append(Work(index, parameter, dtype, weights[name], gradient, state))
    return works


def _update(
    settings: Settings, gradients: Tree, state: HybridMuonState, params: Tree
) -> tuple[Tree, HybridMuonState]:
    weights = _by_name(params)
    if state.counts.shape != (len(weights),):
        raise ValueError(f"the state is for {len(state.counts)} parameters, not {len(weights)}")
    held = {kind: _by_name(getattr(state, kind)) for kind in (*_LIKE_PARAMETERS, "magma_scores")}
    works = _works(settings, gradients, held, params)
    lr_muon, lr_adamw = (
        jnp.asarray(rate(state.step) if callable(rate) else rate, float)
        for rate in (settings.muon.lr, settings.adamw.lr)
    )
    changes, counts = Step(_ARRAYS, settings, state.counts, lr_muon, lr_adamw).run(works)
    for work in works:
        for kind, array in work.state.items():
            held[kind][work.parameter.name] = array

    # `optax.apply_updates` takes no None, and only a negative zero leaves every weight's bits.
    updates = [
        changes[index] if index in changes else jnp.full_like(weight, -0.0)
        for index, weight in enumerate(weights.values())
    ]
    return _like(params, updates), HybridMuonState(
        step=optax.safe_increment(state.step),
        counts=counts,
        **{kind: _like(getattr(state, kind), list(own.values())) for kind, own in held.items()},
    )


class HybridMuon(optax.GradientTransformation):  # type: ignore[misc]
    """What `hybrid_muon` returns: a transformation that can also explain its routes."""

    _settings: Settings

    def routes(self, params: Tree) -> Routes:
        """For each parameter: `name`, `shape`, its route `to`, the `reason`, and its matrices."""
        return _routes(self._settings, params)

    def explain(self, params: Tree) -> str:
        """The routes as a table."""
        return table(self.routes(params), self._settings.muon)


def hybrid_muon(
    muon: Block | None = None, adamw: Block | None = None, routes: Sequence[Block] | None = None
) -> HybridMuon:
    """Muon for hidden matrices and AdamW for the rest, set by a job's keys.

    An `lr` may be an optax schedule. The updates include the rates and the decay, so `update`
    needs the parameters. A gradient of None leaves a parameter and its state alone.
    """
    settings = resolve(muon, adamw, routes)

    def update(
        updates: Tree, state: HybridMuonState, params: Tree = None
    ) -> tuple[Tree, HybridMuonState]:
        if params is None:
            raise ValueError("hybrid_muon needs the parameters: call update(grads, state, params)")
        return _on_any_mesh(lambda *trees: _update(settings, *trees), updates, state, params)

    transform = HybridMuon(lambda params: _init(settings, params), update)
    transform._settings = settings
    return transform


def _on_any_mesh(
    update: _Update, gradients: Tree, state: HybridMuonState, params: Tree
) -> tuple[Tree, HybridMuonState]:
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


def from_deepmd(block: Block, learning_rate: Any, **muon: Any) -> HybridMuon:
    """From DeePMD-kit's `optimizer` block. Keywords are further keys of `muon`."""
    return hybrid_muon(*deepmd_blocks(block, learning_rate, muon))
