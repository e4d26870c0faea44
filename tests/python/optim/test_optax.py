"""muond.optax in what JAX users do with a transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from jax.experimental import sparse

from muond.optax import from_deepmd, hybrid_muon
from support.frameworks import Core, assert_tiny_steps_count
from support.manual import block
from support.updates import assert_same_bits, assert_same_changes, random_run

SHAPES = {"a.w": (8, 4), "b.w": (8, 4), "stack": (4, 8, 4), "a.bias": (4,), "adamw_gain": (8, 4)}
MUON = {"preset": "deepmd", "lr": 0.02, "weight_decay": 0.1, "ns_precision": "fp32"}


def stepper(transform, **jit):
    def step(weights, state, gradients):
        updates, state = transform.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    return jax.jit(step, **jit)


def train(transform, weights, steps, state=None):
    """The weights after each step, and the last state. Each step takes over its inputs' buffers."""
    weights, history = jax.tree.map(jnp.array, weights), []
    step, state = stepper(transform, donate_argnums=(0, 1)), state or transform.init(weights)
    for gradients in steps:
        donated = jax.tree.leaves((weights, state))
        weights, state = step(weights, state, gradients)
        assert all(array.is_deleted() for array in donated)
        history.append(jax.tree.map(lambda weight: np.array(weight.copy()), weights))
    return history, state


def test_in_a_chain_under_multi_steps():
    weights, micro = random_run(SHAPES, steps=4)
    inner = optax.chain(optax.clip_by_global_norm(0.5), hybrid_muon(MUON))
    history, _ = train(optax.MultiSteps(inner, 2), weights, micro)

    means = [jax.tree.map(lambda a, b: (a + b) / 2, *micro[i : i + 2]) for i in (0, 2)]
    expected = Core.train(weights, means, MUON | {"max_grad_norm": 0.5})
    assert_same_changes(weights, history, [weights, expected[0], *expected])


def test_each_group_follows_its_own_schedule():
    weights, (gradients,) = random_run({"w": (4, 6), "v": (3,)}, steps=1)
    plain = {"momentum": 0, "weight_decay": 0}
    adamw = {"weight_decay": 0, "lr": lambda step: 0.5**step}
    transform = hybrid_muon(plain | {"lr": optax.linear_schedule(0, 0.2, 2)}, adamw)
    history, _ = train(transform, weights, [gradients] * 3)

    (unit,) = Core.train(weights, [gradients], plain | {"lr": 1}, adamw | {"lr": 1})
    totals = [{"w": 0, "v": 1}, {"w": 0.1, "v": 1.5}, {"w": 0.3, "v": 1.75}]
    expected = [{n: w + total[n] * (unit[n] - w) for n, w in weights.items()} for total in totals]
    assert_same_changes(weights, history, expected)


def test_an_injected_rate_is_used():
    weights, steps = random_run(SHAPES, steps=1)
    block = {"type": "HybridMuon", "weight_decay": 0.1}
    transform = optax.inject_hyperparams(lambda rate: from_deepmd(block, rate))(rate=1.0)
    state = transform.init(weights)
    state.hyperparams["rate"] = jnp.float32(0.02)
    history, _ = train(transform, weights, steps, state)
    assert_same_changes(weights, history, Core.train(weights, steps, MUON))


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_matrices_are_orthogonalized_whole_and_stay_sharded(axis_type):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    specs = {
        "a.w": jax.P("x", "y"), "b.w": jax.P(None, ("x", "y")), "stack": jax.P("x", "y"),
        "a.bias": jax.P(), "adamw_gain": jax.P("y"),
    }  # fmt: skip
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
    weights, steps = random_run(SHAPES, steps=2)
    transform, history = hybrid_muon(MUON), []
    with jax.set_mesh(mesh):
        held, step = jax.device_put(weights, shardings), stepper(transform)
        state = transform.init(held)
        for gradients in steps:
            held, state = step(held, state, jax.device_put(gradients, shardings))
            history.append(held)
    assert_same_changes(weights, history, Core.train(weights, steps, MUON))
    for name, sharding in shardings.items():
        for array in (held[name], state.momentum[name]):
            assert array.sharding.is_equivalent_to(sharding, array.ndim), name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(dtype):
    weights, steps = random_run(SHAPES)
    weights = jax.tree.map(lambda weight: jnp.asarray(weight, dtype), weights)
    bad = steps[0] | {"a.bias": np.full(4, np.inf, "f")}
    transform = hybrid_muon(MUON | {"normuon_beta2": 0.9})
    history, state = train(transform, weights, [bad, steps[0], bad, steps[1]])
    assert (state.step, state.skipped_steps) == (4, 2)
    first, second = train(transform, weights, steps[:2])[0]
    assert_same_bits(history, [jax.tree.map(np.array, weights), first, first, second])


def test_the_compiled_step_grows_linearly_with_the_parameters():
    def instructions(count):
        weights = {f"{i}.bias": jnp.ones(4 + i) for i in range(count)}
        transform = hybrid_muon(MUON)
        lowered = jax.jit(transform.update).lower(weights, transform.init(weights), weights)
        return lowered.compile().as_text().count(" = ")

    assert instructions(24) < 4.4 * instructions(6)


def test_apply_if_finite_skips_a_step_of_bf16_weights():
    weights, steps = random_run(SHAPES, steps=3)
    weights = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), weights)
    steps[1]["a.w"][0, 0] = np.inf
    guarded = optax.apply_if_finite(hybrid_muon(MUON), 2)
    step, held = stepper(guarded), (weights, guarded.init(weights))
    for gradients in steps:
        held = step(*held, gradients)
    assert_same_bits([held[0]], train(hybrid_muon(MUON), weights, steps[::2])[0][1:])


def test_all_state_goes_through_orbax(tmp_path):
    weights, steps = random_run(SHAPES, steps=8)
    weights["b.w"] = weights["b.w"].astype(jnp.bfloat16)
    steps[1]["a.bias"] = None
    transform = hybrid_muon(MUON | {"lr": optax.linear_schedule(0.02, 0.01, 8)})
    before, state = train(transform, weights, steps[:3])
    with ocp.StandardCheckpointer() as checkpointer:
        # On a CPU Orbax keeps a view of what it saved, which could then not be donated.
        checkpointer.save(tmp_path / "state", jax.tree.map(jnp.copy, state))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", transform.init(weights))

    unbroken, resumed = (train(transform, before[-1], steps[3:], s)[0] for s in (state, restored))
    assert_same_bits(resumed, unbroken)


def test_a_sparse_gradient_is_its_dense_one():
    weights, steps = random_run(SHAPES, steps=2)
    for gradients in steps:
        gradients["a.w"][2:5] = gradients["adamw_gain"][1:] = 0
    thin = [{name: sparse.BCOO.fromdense(g) for name, g in step.items()} for step in steps]
    history, _ = train(hybrid_muon(MUON), weights, thin)
    assert_same_changes(weights, history, Core.train(weights, steps, MUON))


def test_fp64_weights_keep_their_digits():
    weights, steps = random_run(SHAPES, dtype="float64")
    tiny = MUON | {"lr": 1e-10, "weight_decay": 0}
    with jax.enable_x64():
        history, state = train(hybrid_muon(tiny), weights, steps)
    assert {array.dtype.name for array in state.momentum.values()} == {"float64"}
    assert_tiny_steps_count(weights, steps, history, tiny)


def test_bf16_weights_gather_steps_too_small_for_them():
    start = {"w": np.ones((4, 8), "f"), "bias": np.ones(4, "f")}
    _, (gradients,) = random_run({name: w.shape for name, w in start.items()}, steps=1)
    half = [jax.tree.map(lambda a: a.astype(jnp.bfloat16), own) for own in (start, gradients)]
    muon = MUON | {"lr": 1e-3}
    history, state = train(hybrid_muon(muon), half[0], [half[1]] * 30)

    expected = Core.train(start, [jax.tree.map(np.float32, half[1])] * 30, muon)[-1]
    assert_same_changes(start, [state.master], [expected])
    for name, weight in history[-1].items():
        assert state.momentum[name].dtype == jnp.float32
        assert np.array_equal(weight, state.master[name].astype(jnp.bfloat16))
        assert (weight != 1).any()

    replaced = jax.tree.map(lambda weight: 3 * weight, half[0])
    (after,), _ = train(hybrid_muon(muon), replaced, [half[1]], state)
    assert all((weight == 3).all() for weight in after.values()), "a stale master is dropped"


def test_matmuls_do_not_multiply_with_depth():
    def matmuls(depth):
        layer = {"up": jnp.ones((4, 16)), "mix": jnp.ones((3, 4, 4)), "bias": jnp.ones(4)}
        weights, transform = [layer] * depth, hybrid_muon(MUON)
        program = stepper(transform).lower(weights, transform.init(weights), weights).as_text()
        # Each gradient has one reduction of its own, which tells whether it is finite.
        return program.count("dot_general"), program.count("stablehlo.reduce") - 3 * depth

    assert matmuls(12) == matmuls(1) > (0, 0)


def test_tree_map_params_reaches_the_state_that_is_like_the_parameters():
    weights, steps = random_run(SHAPES)
    transform = optax.chain(optax.clip(1), hybrid_muon(MUON))
    state = train(transform, weights, steps)[1]
    before, after = state[1], optax.tree_map_params(transform, jnp.zeros_like, state)[1]
    assert jax.tree.structure(after) == jax.tree.structure(before)
    for kind in ("momentum", "variance"):
        assert all(leaf.any() for leaf in jax.tree.leaves(getattr(before, kind)))
        assert not any(leaf.any() for leaf in jax.tree.leaves(getattr(after, kind)))
    assert after.counts is before.counts and after.variants == before.variants


class Net(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(10, 4, rngs=rngs)
        self.first = self.again = nnx.Linear(4, 4, rngs=rngs)
        self.wide = nnx.Linear(4, 12, rngs=rngs)

    def __call__(self, tokens):
        return self.wide(self.again(jnp.tanh(self.first(self.embed(tokens)))))


def test_nnx_gives_a_shared_layer_one_state_and_one_update():
    model, muon = Net(nnx.Rngs(0)), {"lr": 0.02, "magma": True, "ns_precision": "fp32"}
    optimizer = nnx.Optimizer(model, hybrid_muon(muon), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, tokens):
        gradients = nnx.grad(lambda own: jnp.sin(own(tokens)).sum())(model)
        optimizer.update(model, gradients)
        return gradients

    def as_in_pytorch(state):
        pairs = (("/".join(path), np.array(own[...])) for path, own in nnx.to_flat_state(state))
        return {name: array.T.copy() if "kernel" in name else array for name, array in pairs}

    start, steps, history = as_in_pytorch(nnx.state(model)), [], []
    for first in (0, 2):
        steps.append(as_in_pytorch(step(model, optimizer, jnp.arange(first, first + 8))))
        history.append(as_in_pytorch(nnx.state(model)))
    expected = Core.train(start, steps, muon, routes=[{"match": "embed*", "to": "adamw"}])
    assert_same_changes(start, history, expected)
    assert list(optimizer.opt_state.counts[...]) == [2] * 5


def test_state_keeps_flaxs_sharding_annotations():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        start = nnx.with_partitioning(nnx.initializers.ones_init(), (None, "x"))
        model = nnx.Linear(3, 8, kernel_init=start, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, hybrid_muon({"magma": True}), wrt=nnx.Param)
    specs = nnx.get_partition_spec(nnx.state(optimizer))["opt_state"]["momentum"]
    assert specs["kernel"].get_value() == jax.P(None, "x")


def test_explain_reads_flaxs_layers_outputs_last():
    class Layers(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Conv(8, (3,), name="conv")(linen.Embed(10, 4, name="embed")(tokens))
            attend = linen.MultiHeadAttention(2, qkv_features=12, name="attend")
            return attend(linen.LayerNorm()(x))

    params = jax.eval_shape(Layers().init, jax.random.key(0), jnp.zeros((1, 5), int))["params"]
    rules = [{"match": "*.key.kernel", "to": "muon", "heads": 2}]
    lines = hybrid_muon(routes=rules).explain(params).splitlines()
    assert {" ".join(line.split()) for line in lines} >= {
        "conv.kernel [3, 4, 8] muon x1 0.1 8x12 * 1 convolution weight",
        "attend.query.kernel [8, 2, 6] muon x1 0.1 12x8 * 1.225 hidden weight",
        'attend.key.kernel [8, 2, 6] muon x1 0.1 2 of 6x8 * 1 routes[0] ("*.key.kernel")',
        "attend.out.kernel [2, 6, 8] muon x1 0.1 8x12 * 1 hidden weight",
        "attend.query.bias [2, 6] adamw x1 0.01 bias",
        "embed.embedding [10, 4] adamw x1 0.01 embedding",
        "LayerNorm_0.scale [8] adamw x1 0.01 norm weight",
    }


def test_what_does_not_fit_is_refused_by_name():
    weights, transform = {"w": jnp.ones((2, 3))}, hybrid_muon()
    state = transform.init(weights)
    for arguments, words in [
        ((weights, state), "needs the parameters"),
        (({"w": jnp.ones((3, 2))}, state, weights), r"gradient of w has the shape \[3, 2\]"),
        (({"x": jnp.ones(2)}, state, weights), "gradient for x, but no such parameter"),
        ((weights, hybrid_muon({"magma": True}).init(weights), weights), "state of w was made for"),
    ]:
        with pytest.raises(ValueError, match=words):
            transform.update(*arguments)
    with pytest.raises(ValueError, match=r"w holds int32.*frozen"):
        transform.init({"w": jnp.ones(2, int)})


def test_the_manuals_lines_give_updates(capsys):
    params = {name: {"kernel": jnp.eye(4)} for name in ("body", "head")}
    scope = {"params": params, "gradients": params}
    exec(block("docs/frameworks.md", "python", "muond.optax"), scope)
    assert "output head" in capsys.readouterr().out
    # Adam's first step is its rate, and the default decay adds a hundredth.
    assert scope["updates"]["head"]["kernel"][0, 0] == pytest.approx(-3e-3 * 1.01, rel=1e-4)
