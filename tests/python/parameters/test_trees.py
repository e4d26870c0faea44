"""The default routes of real Flax and Keras models.

Over T tokens, the gradient of a matrix that is read along the right axes has a rank of at most T.
"""

import flax.linen as nn
import jax
import keras
import numpy as np
import pytest
from flax import nnx

import muond.keras
import muond.optax

TOKENS, WIDTH, HEADS, DEPTH, VOCABULARY = 2, 32, 4, 3, 50


def assert_read_as_matmuls(parameter, gradient, count):
    ordered = np.transpose(gradient, parameter.axes or None) if parameter.axes else gradient
    matrices = np.reshape(ordered, (len(parameter.matrix_rows), -1, parameter.cols))
    ranks = np.linalg.matrix_rank(matrices, rtol=1e-4)
    assert len(matrices) == count and min(matrices.shape[1:]) >= WIDTH, parameter.name
    assert ranks.min() > 0 and ranks.max() <= TOKENS, parameter.name


class Block(nn.Module):
    bias: bool

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(HEADS, use_bias=self.bias)(nn.RMSNorm()(x))
        wide = nn.DenseGeneral((2, 48), use_bias=True, name="gated")(nn.RMSNorm()(x))
        return x + nn.Dense(WIDTH, use_bias=self.bias)(nn.gelu(wide[:, 0]) * wide[:, 1]), None


class Decoder(nn.Module):
    scans: bool
    bias: bool

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        x += self.param("pos_embedding", nn.initializers.normal(), (TOKENS, WIDTH))
        if self.scans:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=DEPTH, **axes)(self.bias)(x, None)
        else:
            x, _ = Block(self.bias)(x)
        return nn.Dense(VOCABULARY, name="lm_head")(x)


@pytest.mark.parametrize(("scans", "bias"), [(False, False), (True, True), (True, False)])
def test_a_flax_decoder(scans, bias):
    model, tokens = Decoder(scans, bias), np.arange(TOKENS)
    params = jax.jit(model.init)(jax.random.key(0), tokens)
    gradients = jax.jit(jax.grad(lambda params: jax.numpy.sin(model.apply(params, tokens)).sum()))
    routes = muond.optax.hybrid_muon().routes(params)
    for parameter, gradient in zip(routes, jax.tree.leaves(gradients(params)), strict=True):
        is_hidden = parameter.name.endswith("kernel") and "lm_head" not in parameter.name
        assert parameter.to == ("muon" if is_hidden else "adamw"), parameter.name
        if is_hidden:
            assert_read_as_matmuls(parameter, gradient, DEPTH if scans else 1)


def matrices(routes):
    return {
        p.name: (len(p.matrix_rows), p.matrix_rows[0], p.cols) for p in routes if p.to == "muon"
    }


def test_an_nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Dict(
        embed=nnx.Embed(VOCABULARY, WIDTH, rngs=rngs),
        attention=nnx.MultiHeadAttention(HEADS, WIDTH, rngs=rngs),
        conv=nnx.Conv(8, 16, (3, 3), rngs=rngs),
        depthwise=nnx.Conv(8, 8, (3, 3), feature_group_count=8, use_bias=False, rngs=rngs),
        adapted=nnx.LoRA(WIDTH, 2, 16, rngs=rngs),
        classifier=nnx.Linear(WIDTH, 5, rngs=rngs),
    )
    assert matrices(muond.optax.hybrid_muon().routes(nnx.state(layers, nnx.Param))) == {
        **{f"attention.{part}.kernel": (1, 32, 32) for part in ("query", "key", "value", "out")},
        **{"conv.kernel": (1, 16, 72), "depthwise.kernel": (1, 8, 9)},
        **{"adapted.lora_a": (1, 2, 32), "adapted.lora_b": (1, 16, 2)},
    }


def test_a_keras_transformer_with_einsum_kernels_and_adapters():
    layers, tokens = keras.layers, keras.Input((TOKENS,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    x = x + layers.MultiHeadAttention(HEADS, 8)(x, x)
    x = x + layers.GroupQueryAttention(16, 4, 2, use_bias=False)(x, x)
    x = layers.EinsumDense("btd,dhk->bthk", (TOKENS, 6, 8), bias_axes="hk")(x)
    x = layers.EinsumDense("bthk,hkd->btd", (TOKENS, WIDTH), bias_axes="d")(x)
    model = keras.Model(tokens, layers.Dense(VOCABULARY)(x))
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.sin(30 * model(np.arange(TOKENS)[None])))
    variables = model.trainable_weights
    routes = muond.keras.HybridMuon().routes(variables)
    assert [p.name for p in routes if p.to == "muon"] == [
        p.name for p in routes if "kernel" in p.name
    ][:-1]
    for parameter, gradient in zip(routes, tape.gradient(loss, variables), strict=True):
        if parameter.to == "muon":
            assert_read_as_matmuls(parameter, gradient.numpy(), 1)

    dense = layers.Dense(512, lora_rank=2)
    dense.build((1, 512))
    optimizer = muond.keras.HybridMuon()
    assert "2x512 * 1 " in optimizer.explain(dense.trainable_weights)


@pytest.mark.parametrize("name", ["MobileNetV2", "EfficientNetB0", "Xception"])
def test_a_keras_application_against_its_layers(name):
    model = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3), classes=7)
    expected = {}
    for layer in model.layers[:-1]:
        for variable in (v for v in layer.trainable_weights if len(v.shape) > 1):
            is_depthwise = "Depthwise" in type(layer).__name__ or "depthwise" in variable.name
            outputs = (layer.input if is_depthwise else layer.output).shape[-1]
            shape = 1, outputs, np.prod(variable.shape) // outputs
            expected[variable.path.replace("/", ".")] = shape
    assert matrices(muond.keras.HybridMuon().routes(model.trainable_weights)) == expected


def test_haikus_and_equinoxs_layers():
    shapes = {
        "net/conv2_d": {"w": (3, 3, 16, 32)},
        "net/linear": {"w": (32, 128), "b": (128,)},
        "net/logits": {"w": (128, 200)},
        "embed": {"weight": (200, 32)},
        "up": {"weight": (128, 32)},
        "moe": {"gate": {"kernel": (32, 4)}, "wi": {"kernel": (4, 32, 64)}},
    }
    params = jax.tree.map(np.zeros, shapes, is_leaf=lambda node: isinstance(node, tuple))
    assert matrices(muond.optax.hybrid_muon().routes(params)) == {
        "net/conv2_d.w": (1, 32, 144),
        "net/linear.w": (1, 128, 32),
        "up.weight": (1, 128, 32),
        "moe.wi.kernel": (4, 64, 32),
    }


def test_keras_filters_under_names_that_tell_nothing():
    layers, images = keras.layers, keras.Input((8, 8, 16))
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, name="a")(images)
    x = layers.BatchNormalization()(layers.Conv2DTranspose(8, 3, use_bias=False, name="b")(x))
    x = layers.Conv1D(24, 3, use_bias=False, name="c")(layers.Reshape((64, 8))(x))
    model = keras.Model(images, layers.Dense(5, name="d")(layers.BatchNormalization()(x)))
    assert matrices(muond.keras.HybridMuon().routes(model.trainable_weights)) == {
        "a.kernel": (1, 32, 9),
        "b.kernel": (1, 8, 288),
        "c.kernel": (1, 24, 24),
    }


def test_a_kernel_whose_axes_stay_unclear_is_refused_until_a_rule_names_them():
    params = {"mix": {"kernel": np.zeros((3, 8, 2, 4), "f")}}
    with pytest.raises(ValueError, match="nothing tells which axes are its outputs"):
        muond.optax.hybrid_muon().init(params)
    rule = {"match": "*", "to": "muon", "axes": {"stack": [0], "outputs": [2, 3]}}
    assert matrices(muond.optax.hybrid_muon(routes=[rule]).routes(params)) == {
        "mix.kernel": (3, 8, 8)
    }
