"""The optimizer states that release 0.2.0 saved give the weights that they gave there."""

import itertools
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import muond
from muond.torch import HybridMuon
from support import layouts, released
from support.ranks import on_ranks

STATES = released.RELEASE / "states"
TOLD = "goes on under the routes that it was saved with"
# Another processor's matmuls round otherwise. A step moves a weight by about 1e-2.
CLOSE = {"rtol": 0, "atol": 2e-6}
READS_DCP = pytest.mark.skipif(
    sys.version_info < (3, 13), reason="PyTorch pickled a Path of Python 3.13 into the checkpoint"
)


def restored(name, **more):
    saved, model = torch.load(STATES / f"{name}.pt"), released.Mixed()
    model.load_state_dict(saved["weights"], strict=False)
    return saved, model, HybridMuon(model, **released.TORCH_KEYS[name], **more)


@pytest.mark.parametrize("name", released.TORCH_KEYS)
def test_a_torch_state_goes_on_and_keeps_its_routes_when_it_is_saved_again(name):
    saved, model, optimizer = restored(name)
    assert optimizer.routes["head.weight"].to == "adamw"
    with pytest.warns(RuntimeWarning, match=TOLD):
        optimizer.load_state_dict(saved["optimizer"])
    released.torch_steps(model, optimizer, released.AFTER[:1])
    again = HybridMuon(model, **released.TORCH_KEYS[name])
    with pytest.warns(RuntimeWarning, match=TOLD):
        again.load_state_dict(optimizer.state_dict())
    assert again.routes["head.weight"].to == "muon"
    weights = released.torch_steps(model, again, released.AFTER[1:])
    torch.testing.assert_close(weights, saved["expected"], **CLOSE)


def from_own_share():
    saved, model, optimizer = restored("variants")
    with pytest.warns(RuntimeWarning, match=TOLD):
        optimizer.load_state_dict(torch.load(STATES / f"rank-{torch.distributed.get_rank()}.pt"))
    weights = released.torch_steps(model, optimizer, released.AFTER)
    torch.testing.assert_close(weights, saved["expected"], **CLOSE)


def from_distributed_checkpoint():
    saved, model, optimizer = restored("variants", routes_of="0.2")
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=STATES / "distributed")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    weights = released.torch_steps(model, optimizer, released.AFTER)
    torch.testing.assert_close(weights, saved["expected"], **CLOSE)


@pytest.mark.parametrize(
    "load", [from_own_share, pytest.param(from_distributed_checkpoint, marks=READS_DCP)]
)
def test_the_shares_of_two_ranks_go_on(load):
    on_ranks(2, load)


def from_shards():
    for layout, is_own_file in itertools.product(released.SHARDED, (True, False)):
        saved = torch.load(STATES / f"{layout}-rank-{torch.distributed.get_rank()}.pt")
        routes_of = None if is_own_file else "0.2"
        model, optimizer = released.sharded(layout, saved["weights"], routes_of=routes_of)
        if is_own_file:
            optimizer.load_state_dict(saved["optimizer"])
        else:
            state = {"optimizer": get_state_dict(model, optimizer)[1]}
            planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
            dcp.load(state, checkpoint_id=STATES / layout, planner=planner)
            set_optimizer_state_dict(model, optimizer, state["optimizer"])
        weights = layouts.train(model, optimizer, released.SHARDED_STEPS[2:])
        torch.testing.assert_close(weights, saved["expected"], **CLOSE)


@READS_DCP
def test_the_files_and_the_checkpoints_of_sharded_models_go_on():
    on_ranks(2, from_shards)


def assert_same_trees(ours, theirs):
    import jax

    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, **CLOSE), ours, theirs)


def test_a_pickled_optax_state_goes_on():
    params, state, expected = pickle.loads((STATES / "optax.pickle").read_bytes())
    transform = muond.optax.hybrid_muon(**released.TREE_KEYS)
    with pytest.warns(RuntimeWarning, match=TOLD):
        assert_same_trees(
            released.optax_steps(transform, params, state, released.AFTER)[0], expected
        )


def test_an_orbax_checkpoint_needs_the_migration_and_then_goes_on():
    import orbax.checkpoint as orbax

    params, _, expected = pickle.loads((STATES / "optax.pickle").read_bytes())
    transform = muond.optax.hybrid_muon(**released.TREE_KEYS, routes_of="0.2")
    with orbax.StandardCheckpointer() as checkpointer:
        with pytest.raises(ValueError):
            today = muond.optax.hybrid_muon(**released.TREE_KEYS)
            checkpointer.restore(STATES / "orbax", today.init(params))
        state = checkpointer.restore(STATES / "orbax", transform.init(params))
    assert_same_trees(released.optax_steps(transform, params, state, released.AFTER)[0], expected)


@pytest.mark.parametrize("container", ["model.keras", "model.weights.h5", "tensorflow"])
def test_a_keras_state_goes_on_and_keeps_its_routes_when_it_is_saved_again(tmp_path, container):
    import keras
    import tensorflow as tf

    model, routes_of = released.keras_model(), "0.2" if container == "tensorflow" else None
    model.compile(muond.keras.HybridMuon(**released.TREE_KEYS, routes_of=routes_of), "mse")
    model.optimizer.build(model.trainable_weights)
    if container == "tensorflow":
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(str(STATES / container)).assert_consumed()
    else:
        with pytest.warns(RuntimeWarning, match=TOLD):
            if container == "model.keras":
                model = keras.models.load_model(STATES / container)
            else:
                model.load_weights(STATES / container)
    released.keras_steps(model, model.optimizer, released.AFTER[:1])
    model.save(tmp_path / "again.keras")
    with pytest.warns(RuntimeWarning, match=TOLD):
        model = keras.models.load_model(tmp_path / "again.keras")
    weights = released.keras_steps(model, model.optimizer, released.AFTER[1:])
    assert_same_trees(weights, dict(np.load(STATES / "keras.npz")))
