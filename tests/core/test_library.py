"""muond::Optimizer, the installed interface: its state on any rank count, and its checks."""

import math

import pytest
import torch
from safetensors.torch import load_file

from support.core import assert_same_bits, in_threads, muond_core, routing, settings, specs_of
from support.daemon import ROOT

RECORDED = load_file(ROOT / "tests/data/optimizer-state-1.safetensors")
NAMES = ["matrix", "stack", "bias"]
MUON = {"magma": True, "normuon_beta2": 0.9, "ns_precision": "fp32"}


def recorded(prefix, device="cpu"):
    return {
        k.removeprefix(prefix): v.to(device) for k, v in RECORDED.items() if k.startswith(prefix)
    }


def make(comm=None, muon=MUON, adamw=None, routes=(), device="cpu", blocks=None):
    weights = {name: RECORDED[f"param/{name}"].to(device, copy=True) for name in NAMES}
    specs = specs_of(weights)
    specs[0]["blocks"] = blocks or []
    given = settings(muon, adamw), routing(muon, routes)
    return muond_core.Optimizer(specs, list(weights.values()), *given, comm), weights


def train(ranks, steps, states=None, device="cpu"):
    """Each rank's weights and state. Only rank 0 has gradients, as in the recording."""

    def one_rank(comm):
        optimizer, weights = make(comm, device=device)
        if states:
            optimizer.load(states[comm.rank])
        for step in steps:
            gradients = recorded(f"grad/{step}/", device) if comm.rank == 0 else {}
            optimizer.step([gradients.get(name) for name in NAMES], 0.02, 0.01)
        return weights, optimizer.state()

    return list(zip(*in_threads(one_rank, muond_core.thread_world(ranks)), strict=True))


def merged(states):
    return {key: tensor for state in states for key, tensor in state.items()}


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(1, 2), (2, 3), (3, 1), (5, 4)])
def test_a_state_saved_on_any_ranks_goes_on_bit_for_bit_on_others(device, saved_on, loaded_on):
    (expected,), _ = train(1, range(1, 6), device=device)
    _, states = train(saved_on, [1, 2, 3], device=device)
    for weights in train(loaded_on, [4, 5], [merged(states)] * loaded_on, device)[0]:
        assert_same_bits(weights, expected)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(1, 1), (2, 2), (2, 3), (1, 2)])
def test_the_state_of_release_0_1_loads_whole_and_trains_on(saved_on, loaded_on):
    shares = [recorded(f"state/{rank}-of-{saved_on}/") for rank in range(saved_on)]
    given = shares if saved_on == loaded_on else [merged(shares)] * loaded_on
    weights, states = train(loaded_on, [], given)
    assert_same_bits(weights[-1], recorded("expect/3/"))
    if saved_on == loaded_on:
        for share, state in zip(shares, states, strict=True):
            assert_same_bits(
                share, {k: v for k, v in state.items() if not k.startswith(("layout/", "share/"))}
            )
    # Another processor rounds the matmuls differently.
    torch.testing.assert_close(train(loaded_on, [4, 5], given)[0][0], recorded("expect/5/"))


def test_a_share_that_lacks_rows_fails_on_every_rank_and_changes_nothing():
    _, states = train(2, [1])

    def one_rank(comm):
        optimizer, weights = make(comm)
        before = optimizer.state()
        with pytest.raises(RuntimeError, match=r"lacks rows .* merged states of all ranks"):
            optimizer.load(states[1] if comm.rank == 0 else merged(states))
        assert_same_bits(optimizer.state(), before)
        assert_same_bits(weights, recorded("param/"))

    in_threads(one_rank, muond_core.thread_world(3))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"routes": [{"match": "matrix", "to": "adamw"}]}, "matrix has route muon there and adamw"),
        (
            {"routes": [{"match": "matrix", "to": "muon", "heads": 2}]},
            "matrix is cut into other matrices",
        ),
        ({"muon": MUON | {"magma": False}}, "differ in the magma_scores of matrix"),
        ({"muon": MUON | {"preset": "dion"}}, "scales its momentum differently"),
        ({"muon": {"magma": True}}, "has a neuron_variance for matrix"),
    ],
)
def test_a_state_from_other_settings_is_refused_by_name(other, message):
    with pytest.raises(RuntimeError, match=message):
        make(**other)[0].load(make()[0].state())


@pytest.mark.parametrize("is_merged", [False, True])
def test_shares_of_two_steps_are_refused(is_merged):
    shares = [train(2, [1, 2])[1][0], train(2, [1])[1][1]]

    def one_rank(comm):
        with pytest.raises(RuntimeError, match="shares are of different steps"):
            make(comm)[0].load(merged(shares) if is_merged else shares[comm.rank])

    in_threads(one_rank, muond_core.thread_world(2))


def test_a_state_that_was_rounded_or_is_of_another_model_is_refused():
    optimizer, _ = make()
    state = optimizer.state()
    for changed, message in [
        (state | {"momentum/matrix/0": state["momentum/matrix/0"].bfloat16()}, "must be FP32"),
        (state | {"updates/extra": torch.tensor([1])}, "extra is in it but not in the model"),
        ({k: v for k, v in state.items() if "/bias" not in k}, "bias is not in it"),
        (state | {"layout/bias": torch.tensor([9])}, "layout/bias is damaged"),
        (state | {"updates/bias": torch.tensor([-1])}, "updates/bias is damaged"),
        (state | {"bogus/bias/0": torch.zeros(1, 1)}, "has a bogus for bias"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            optimizer.load(changed)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"blocks": [12, 0]}, "blocks of matrix must be at least 1"),
        ({"blocks": [4, 4]}, "do not add up to its 12 rows"),
        ({"routes": [{"match": "matrix", "heads": 0}]}, "heads must be at least 1"),
        ({"routes": [{"match": "matrix", "split": [12, 0]}]}, "split must be at least 1"),
        (
            {"routes": [{"match": "matrix", "to": "muon", "split": [6, 6], "heads": 2}]},
            "only one of",
        ),
        ({"routes": [{"match": "matrix", "to": "adamw", "heads": 2}]}, "go with `to: muon`"),
        ({"muon": {"momentum": 1.0}}, "momentum must be at least 0 and below 1"),
        ({"muon": {"weight_decay": math.nan}}, "weight_decay must be finite"),
        ({"muon": {"eps": 0.0}}, "eps must be above 0"),
        ({"muon": {"ns_steps": 100}}, "ns_steps must be"),
        ({"adamw": {"betas": [0.9, 1.0]}}, "betas must be"),
    ],
)
def test_what_a_job_refuses_the_library_refuses(bad, message):
    with pytest.raises(RuntimeError, match=message):
        make(**bad)


def test_a_refused_rate_leaves_no_trace():
    optimizer, weights = make()
    gradients = [recorded("grad/1/")[name] for name in NAMES]
    with pytest.raises(RuntimeError, match="lr_muon must be at least 0"):
        optimizer.step(gradients, -1, 0.01)
    optimizer.step(gradients, 0.02, 0.01)
    assert_same_bits(weights, train(1, [1])[0][0])


def test_schedules_follow_their_formula_and_are_checked():
    cosine = {"type": 1, "peak_lr": 0.02, "total_steps": 14, "warmup_steps": 4}
    rates = [muond_core.rate_at(cosine, step) for step in (2, 4, 9, 14)]
    assert rates == pytest.approx([0.01, 0.02, 0.01, 0])
    for bad in ({"final_lr": 1.0}, {"total_steps": 0}, {"type": 3, "decay_steps": 0}):
        with pytest.raises(RuntimeError, match=list(bad)[-1]):
            muond_core.rate_at(cosine | bad, 1)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_cuda_weights_need_not_be_on_the_current_device():
    ours, theirs = (train(1, [1, 2], device=f"cuda:{index}")[0][0] for index in (1, 0))
    assert_same_bits(*({k: v.cpu() for k, v in w.items()} for w in (ours, theirs)))
