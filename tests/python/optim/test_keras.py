"""muond.keras in what Keras and TensorFlow users do with an optimizer."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from muond.keras import HybridMuon, from_deepmd
from support.frameworks import Core, assert_tiny_steps_count, tf_variables
from support.manual import block
from support.updates import assert_same_bits, assert_same_changes, random_arrays, random_run

SHAPES = {"a.w": (8, 4), "b.w": (8, 4), "stack": (3, 4, 8), "a.bias": (4,), "adamw_gain": (8, 4)}
MUON = {"preset": "deepmd", "lr": 0.02, "weight_decay": 0.1, "ns_precision": "fp32"}
DENSE = {"lr": 0.02, "magma": True, "ns_precision": "fp32"}
# The head, under its name in `as_in_pytorch`.
HEAD = [{"match": "2", "to": "adamw"}]
X, Y = random_arrays({"x": (16, 6), "y": (16, 3)}).values()


def values(variables):
    return {name: variable.numpy() for name, variable in variables.items()}


def train(optimizer, variables, steps, **function):
    def step(gradients):
        optimizer.apply([gradients[name] for name in variables], list(variables.values()))

    step, history = tf.function(step, **function) if function else step, []
    for gradients in steps:
        step(
            {
                name: tf.constant(g) if isinstance(g, np.ndarray) else g
                for name, g in gradients.items()
            }
        )
        history.append(values(variables))
    return history


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(dtype):
    weights, steps = random_run(SHAPES)
    weights, *steps = ({k: v.astype(dtype) for k, v in own.items()} for own in (weights, *steps))
    bad, optimizer = steps[0] | {"a.w": np.full((8, 4), np.nan, dtype)}, HybridMuon(MUON)
    history = train(optimizer, tf_variables(weights), [bad, steps[0], bad, steps[1]])
    assert (int(optimizer.iterations), int(optimizer.skipped_steps)) == (4, 2)
    first, second = train(HybridMuon(MUON), tf_variables(weights), steps[:2])
    assert_same_bits(history, [weights, first, first, second])


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_in_a_function_with_sparse_and_absent_gradients(jit_compile):
    weights, steps = random_run(SHAPES)
    del steps[1]["b.w"], steps[1]["a.bias"]
    thin = [dict.fromkeys(SHAPES) | gradients for gradients in steps]
    rows = [0, 1, 2, 3, 4, 4]
    for name in ("a.w", "adamw_gain"):
        parts = steps[1][name][:6].copy()
        thin[1][name] = tf.IndexedSlices(tf.constant(parts), tf.constant(rows), tf.constant([8, 4]))
        steps[1][name][:] = 0
        np.add.at(steps[1][name], rows, parts)
    history = train(HybridMuon(MUON), tf_variables(weights), thin, jit_compile=jit_compile)
    assert_same_changes(weights, history, Core.train(weights, steps, MUON))


def make_model(optimizer, **options):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(10, "tanh", name="hidden"), keras.layers.Dense(3, name="head")]
    model = keras.Sequential([keras.Input((6,)), *layers], name="net")
    model.compile(optimizer, "mse", **options)
    return model


def as_in_pytorch(arrays):
    return {str(index): np.array(array).T.copy() for index, array in enumerate(arrays)}


def fit(model, steps, **options):
    history = []
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: history.append(as_in_pytorch(model.get_weights()))
    )
    callbacks = [record, *options.pop("callbacks", [])]
    model.fit(X, Y, epochs=steps, shuffle=False, verbose=0, callbacks=callbacks, **options)
    return history


def assert_is_the_cores_run(history):
    """The core gets the whole batch's gradient at each of the weights that Keras went through."""
    model, steps = make_model("sgd"), []
    start = as_in_pytorch(model.get_weights())
    for weights in [start, *history[:-1]]:
        model.set_weights([weight.T for weight in weights.values()])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(X) - Y) ** 2)
        steps.append(as_in_pytorch(tape.gradient(loss, model.trainable_weights)))
    assert_same_changes(start, history, Core.train(start, steps, DENSE, routes=HEAD))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit(jit_compile):
    assert_is_the_cores_run(fit(make_model(HybridMuon(DENSE), jit_compile=jit_compile), 3))


def test_fit_with_accumulation_steps_once_for_its_batches():
    model = make_model(HybridMuon(DENSE, gradient_accumulation_steps=2))
    assert_is_the_cores_run(fit(model, 3, batch_size=8))


def test_fit_with_a_scaled_loss():
    optimizer = keras.optimizers.LossScaleOptimizer(HybridMuon(DENSE))
    assert_is_the_cores_run(fit(make_model(optimizer), 3))


def test_fit_on_mirrored_devices_orthogonalizes_the_summed_gradient():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = make_model(HybridMuon(DENSE))
    assert_is_the_cores_run(fit(model, 3))
    for variable in model.weights + model.optimizer.variables:
        first, second = strategy.experimental_local_results(variable.value)
        assert np.array_equal(first.numpy(), second.numpy()), variable.path


def test_fit_on_kerass_jax_back_end(tmp_path):
    program = """
import keras, numpy as np, muond.keras
model = keras.saving.load_model("model.keras")
model.fit(*np.load("data.npz").values(), epochs=1, verbose=0)
np.savez("weights.npz", *model.get_weights())
assert keras.backend.backend() == "jax" and model.optimizer.iterations == 3
"""
    model = make_model(HybridMuon(DENSE))
    history = fit(model, 2)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", X, Y)
    env = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=env, check=True)
    assert_is_the_cores_run([*history, as_in_pytorch(np.load(tmp_path / "weights.npz").values())])


def test_a_callback_moves_both_rates():
    doubled = HybridMuon(DENSE | {"lr": 0.04}, {"lr": 2e-3})
    halve = keras.callbacks.LearningRateScheduler(lambda _: 0.02)
    assert_is_the_cores_run(fit(make_model(doubled), 2, callbacks=[halve]))


def test_each_group_may_have_its_own_schedule():
    steps = keras.optimizers.schedules.PiecewiseConstantDecay
    optimizer = HybridMuon(DENSE | {"lr": steps([1], [0.02, 0.0])}, {"lr": steps([2], [1e-3, 0.0])})
    history = fit(make_model(optimizer), 4)
    assert_is_the_cores_run(history[:2])
    moved = [{n for n in history[0] if (history[i][n] != history[i - 1][n]).any()} for i in (2, 3)]
    assert moved == [{"1", "2", "3"}, set()]


@pytest.mark.parametrize("preset", ["torch", "deepmd"])
def test_all_state_goes_through_a_keras_file(tmp_path, preset):
    muon = DENSE | {"preset": preset, "lr": keras.optimizers.schedules.CosineDecay(0.02, 10)}
    rules = [
        {"match": "net.head.*", "to": "adamw"},
        {"match": "net.hidden.kernel", "to": "muon", "heads": 2},
    ]
    model = make_model(HybridMuon(muon, {"betas": [0.8, 0.9]}, rules, global_clipnorm=0.01))
    fit(model, 3)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.explain() == model.optimizer.explain()
    assert_same_bits(fit(loaded, 5), fit(model, 5))


class Subclassed(keras.Model):
    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.hidden, self.head = keras.layers.Dense(10), keras.layers.Dense(3)

    def call(self, x):
        return self.head(self.hidden(x))


def test_rules_still_hold_when_loading_renumbers_the_layers(tmp_path):
    model = Subclassed()
    model.compile(
        HybridMuon(DENSE, routes=[{"match": f"*.{model.head.name}.*", "to": "adam"}]), "mse"
    )
    fit(model, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    assert loaded.head.name != model.head.name
    assert_same_bits(fit(loaded, 2), fit(model, 2))


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("built_first", [False, True])
def test_all_state_goes_through_a_checkpoint(tmp_path, built_first):
    weights, steps = random_run(SHAPES, steps=8)
    steps[1]["a.bias"] = None
    for own in (weights, *steps):
        own["b.w"] = tf.cast(own["b.w"], tf.bfloat16)

    def fresh():
        optimizer, variables = from_deepmd({"type": "HybridMuon"}, 0.02), tf_variables(weights)
        return optimizer, variables, tf.train.Checkpoint(optimizer=optimizer, model=dict(variables))

    optimizer, variables, checkpoint = fresh()
    train(optimizer, variables, steps[:3])
    path = checkpoint.save(tmp_path / "saved")
    unbroken = train(optimizer, variables, steps[3:])

    optimizer, variables, checkpoint = fresh()
    if built_first:
        optimizer.build(list(variables.values()))
    status = checkpoint.restore(path)
    assert_same_bits(train(optimizer, variables, steps[3:]), unbroken)
    status.assert_consumed()


def test_a_variable_listed_twice_has_one_state_and_the_summed_gradient():
    weights, (first, second) = random_run({"w": (4, 6)}, steps=2)
    variables, optimizer = tf_variables(weights), HybridMuon(MUON)
    optimizer.apply([tf.constant(first["w"]), tf.constant(second["w"])], [variables["w"]] * 2)
    expected = Core.train(weights, [{"w": first["w"] + second["w"]}], MUON)
    assert_same_changes(weights, [values(variables)], expected)
    assert len(optimizer.routes()) == 1


def test_fp64_weights_keep_their_digits():
    weights, steps = random_run(SHAPES, dtype="float64")
    tiny = MUON | {"lr": 1e-10, "weight_decay": 0}
    history = train(HybridMuon(tiny), tf_variables(weights), steps, jit_compile=False)
    assert_tiny_steps_count(weights, steps, history, tiny)


def test_bf16_weights_gather_steps_too_small_for_them():
    start = {"w": np.ones((4, 8), "f"), "bias": np.ones(4, "f")}
    half = {n: tf.cast(g, tf.bfloat16) for n, g in random_arrays({"w": (4, 8), "bias": 4}).items()}
    variables = tf_variables({name: tf.cast(weight, tf.bfloat16) for name, weight in start.items()})
    muon = MUON | {"lr": 1e-3}
    found = train(HybridMuon(muon), variables, [half] * 30, jit_compile=True)[-1]
    expected = Core.train(start, [{n: np.float32(g) for n, g in half.items()}] * 30, muon)[-1]
    for name, weight in found.items():
        assert np.array_equal(weight, expected[name].astype(weight.dtype)) and (weight != 1).any()


def test_a_layer_gets_the_update_that_it_gets_in_pytorch():
    layers = keras.layers
    inputs = keras.Input((5,), dtype="int32")
    x = layers.Conv1D(8, 3, name="conv")(layers.Embedding(10, 4, name="embed")(inputs))
    x = layers.DepthwiseConv1D(3, depth_multiplier=2, name="depthwise_conv1d")(x)
    x = layers.MultiHeadAttention(2, 3, name="attend")(x, x)
    model = keras.Model(inputs, layers.Dense(24, name="fused")(x))
    variables = {variable.path: variable for variable in model.trainable_weights}
    layouts = {
        "conv/kernel": lambda a: a.transpose(2, 1, 0),
        "depthwise_conv1d/kernel": lambda a: a.reshape(3, 1, 16).transpose(2, 1, 0),
        **{f"attend/{n}/kernel": lambda a: a.reshape(16, 6).T for n in ("query", "key", "value")},
        "attend/attention_output/kernel": lambda a: a.reshape(6, 16).T,
        "fused/kernel": lambda a: a.T,
    }

    def moved(arrays):
        return {name: layouts.get(name, np.ravel)(array).copy() for name, array in arrays.items()}

    start, (_, steps) = values(variables), random_run({n: v.shape for n, v in variables.items()})
    cuts = [
        {"match": "fused?kernel", "to": "muon", "split": [16, 4, 4]},
        {"match": "attend?query?kernel", "to": "muon", "heads": 2},
    ]
    history = train(HybridMuon(DENSE, routes=cuts), variables, steps)
    rules = [*cuts, {"match": "*conv*/kernel", "to": "muon", "view": "flat"}]
    expected = Core.train(moved(start), map(moved, steps), DENSE, routes=rules)
    assert_same_changes(moved(start), list(map(moved, history)), expected)


def test_matmuls_do_not_multiply_with_depth():
    def matmuls(depth):
        variables = [tf.Variable(tf.ones(shape)) for shape in [(4, 16), (3, 4, 4), (4,)] * depth]
        optimizer = HybridMuon(MUON)
        optimizer.build(variables)
        step = tf.function(lambda: optimizer.apply(list(map(tf.identity, variables)), variables))
        kinds = [op.type for op in step.get_concrete_function().graph.get_operations()]
        # Each norm of a batch of matrices has one Max.
        return kinds.count("Einsum") + kinds.count("BatchMatMulV2"), kinds.count("Max")

    assert matmuls(6) == (counts := matmuls(1)) and all(counts)


def test_what_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="learning_rate: each group has its own"):
        HybridMuon(learning_rate=0.1)
    with pytest.raises(ValueError, match="weight_decay: each group has its own"):
        HybridMuon(weight_decay=0.1)
    with pytest.raises(ValueError, match=r"muon\.lr: takes a number or a schedule"):
        HybridMuon({"lr": tf.Variable(0.1)})
    with pytest.raises(ValueError, match="decays by route"):
        HybridMuon().exclude_from_weight_decay(var_names=["bias"])
    with pytest.raises(ValueError, match=r"matches no parameter.*net\.hidden\.kernel"):
        fit(make_model(HybridMuon(routes=[{"match": "net/head/*", "to": "adamw"}])), 1)


def test_the_manuals_lines_compile_a_model(capsys):
    layers = [keras.Input((6,)), keras.layers.Dense(4), keras.layers.Dense(3, name="head")]
    model = keras.Sequential(layers)
    exec(block("docs/frameworks.md", "python", "muond.keras"), {"model": model})
    assert "output head" in capsys.readouterr().out
    assert isinstance(model.optimizer, HybridMuon)
