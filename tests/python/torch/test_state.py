"""Saving and loading: after each, the next five steps are those of the unbroken run."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import distributed
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from muond.torch import HybridMuon
from support.daemon import ROOT
from support.habits import through_a_file
from support.layouts import (
    ROUTES,
    SHAPES,
    VARIANTS,
    Given,
    assert_same_bits,
    lay_out,
    made_up,
    start,
    train,
    weights_of,
)
from support.ranks import on_ranks

WEIGHTS, STEPS = made_up(SHAPES, 7)
BEFORE, AFTER = STEPS[:2], STEPS[2:]


def unbroken(variant, steps=STEPS):
    return train(*start("alone", WEIGHTS, variant), steps)


def keys_of(state):
    return {index: sorted(entry) for index, entry in state["state"].items()}


def resumed_in_place(layouts):
    found, last = {}, {}
    for layout in layouts:
        for variant in VARIANTS:
            model, optimizer = start(layout, WEIGHTS, variant)
            first_keys = keys_of(optimizer.state_dict())
            weights = train(model, optimizer, BEFORE)
            states = {}
            if layout != "ddp with shard_state":
                # One rank alone may ask for its own.
                if distributed.get_rank() == 1:
                    assert keys_of(optimizer.state_dict()) == first_keys
                states["own"] = through_a_file(optimizer.state_dict())
            optimizer.consolidate_state_dict()
            whole = [through_a_file(optimizer.state_dict()) if not distributed.get_rank() else None]
            distributed.broadcast_object_list(whole)
            for kind, state in (states | {"whole": whole[0]}).items():
                model, optimizer = start(layout, weights, variant)
                optimizer.load_state_dict(state_dict=state)
                found[layout, variant, kind] = train(model, optimizer, AFTER)
            last[variant] = weights, whole[0]
    return found, *last["all"]


def test_a_ranks_own_state_or_the_whole_survives_weights_only():
    layouts = ["ddp", "ddp with shard_state", "fsdp1", "fsdp2", "columns"]
    found, weights, whole = on_ranks(3, resumed_in_place, layouts)[2]
    expected = {variant: unbroken(variant) for variant in VARIANTS}
    assert len(found) == 9 * len(VARIANTS)
    for key, own in found.items():
        assert_same_bits(own, expected[key[1]], key)
    model, optimizer = start("alone", weights, "all")
    optimizer.load_state_dict(whole)
    assert_same_bits(train(model, optimizer, AFTER), expected["all"])


# The layout that saves, how, and the layout that loads.
HANDOVERS = [
    ("ddp", "direct", "ddp"),
    ("ddp", "asynchronous", "fsdp2"),
    ("fsdp2", "direct", "columns"),
    ("ddp", "by name", "fsdp1"),
    ("fsdp1", "by name", "fsdp1"),
    ("fsdp1 hybrid", "by name", "fsdp2"),
    ("fsdp2", "flattened", "fsdp2"),
    ("fsdp2 hybrid", "by name", "ddp"),
    ("fsdp2 over columns", "flattened", "rows"),
    ("fsdp2 over rows", "by name", "fsdp2"),
]


def state_of(model, optimizer, how):
    if how in ("direct", "asynchronous"):
        return optimizer.state_dict()
    options = StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
    return get_optimizer_state_dict(model, optimizer, options=options)


def save_checkpoints(folder):
    for index, (layout, how, _) in enumerate(HANDOVERS):
        model, optimizer = start(layout, WEIGHTS, "all")
        # Asking before the first step must not count as one.
        state_of(model, optimizer, how)
        train(model, optimizer, BEFORE)
        state = {"optimizer": state_of(model, optimizer, how)}
        if how == "asynchronous":
            dcp.async_save(state, checkpoint_id=folder / str(index)).result()
        else:
            dcp.save(state, checkpoint_id=folder / str(index))


def load_checkpoints(folder, weights):
    found = []
    for index, (_, how, layout) in enumerate(HANDOVERS):
        model, optimizer = start(layout, weights, "all")
        if how in ("direct", "asynchronous"):
            dcp.load({"optimizer": optimizer}, checkpoint_id=folder / str(index))
        else:
            state = {"optimizer": state_of(model, optimizer, how)}
            # The default fails for any optimizer under FSDP1, if a rank gets no row of a tensor.
            planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=layout != "fsdp1")
            dcp.load(state, checkpoint_id=folder / str(index), planner=planner)
            options = StateDictOptions(flatten_optimizer_state_dict=how == "flattened")
            set_optimizer_state_dict(model, optimizer, state["optimizer"], options=options)
        found.append(train(model, optimizer, AFTER))
    return found


def test_a_distributed_checkpoint_of_four_ranks_loads_on_three_in_another_layout(tmp_path):
    on_ranks(4, save_checkpoints, tmp_path)
    found = on_ranks(3, load_checkpoints, tmp_path, unbroken("all", BEFORE))[0]
    expected = unbroken("all")
    for handover, own in zip(HANDOVERS, found, strict=True):
        assert_same_bits(own, expected, handover)


def through_a_full_state_dict(variant):
    found = []
    options = StateDictOptions(full_state_dict=True)
    for layout in ("fsdp1", "fsdp2"):
        model, optimizer = start(layout, WEIGHTS, variant)
        weights = train(model, optimizer, BEFORE)
        state = through_a_file(get_optimizer_state_dict(model, optimizer, options=options))
        model, optimizer = start(layout, weights, variant)
        set_optimizer_state_dict(model, optimizer, state, options=options)
        found.append(train(model, optimizer, AFTER))
    return found


@pytest.mark.parametrize("variant", VARIANTS)
def test_both_fsdps_own_gathering_works(variant):
    for found in on_ranks(2, through_a_full_state_dict, variant)[1]:
        assert_same_bits(found, unbroken(variant))


def bad_states(layout):
    rank = distributed.get_rank()
    model, optimizer = start(layout, WEIGHTS, "all")
    unbegun = through_a_file(optimizer.state_dict())
    train(model, optimizer, BEFORE[:1])
    earlier = through_a_file(optimizer.state_dict())
    weights = train(model, optimizer, BEFORE[1:])
    saved = through_a_file(optimizer.state_dict())
    other_model, other = start(layout, WEIGHTS, "all")
    train(other_model, other, BEFORE[::-1])

    for theirs, message in [
        (unbegun, "ranks 0 and 1 are of different steps, 2 and 0"),
        (earlier, "ranks 0 and 1 are of different steps, 2 and 1"),
        (other.state_dict(), "ranks 0 and 1 are of different runs"),
    ]:
        optimizer.load_state_dict(theirs if rank else saved)
        with pytest.raises(ValueError, match=message):
            train(model, optimizer, AFTER[:1])
        optimizer.zero_grad()
        assert_same_bits(weights_of(model), weights)

    optimizer.load_state_dict(saved)
    first = [saved]
    distributed.broadcast_object_list(first)
    if rank and layout == "fsdp2":
        with pytest.raises(ValueError, match="incomplete: it has another rank's part of the"):
            optimizer.load_state_dict(first[0])
    return train(model, optimizer, AFTER)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
def test_the_states_of_different_saves_are_refused_on_all_ranks_and_change_nothing(layout):
    for found in on_ranks(2, bad_states, layout):
        assert_same_bits(found, unbroken("all"))


def without_consolidating():
    model, optimizer = start("ddp with shard_state", WEIGHTS, "all")
    train(model, optimizer, BEFORE)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"call consolidate_state_dict\(\) on all ranks"):
            optimizer.state_dict()
        optimizer.consolidate_state_dict(to=None)
        optimizer.state_dict()
        train(model, optimizer, AFTER[:1])
    with model.no_sync(), pytest.raises(ValueError, match="the ranks have different gradients"):
        train(model, optimizer, [AFTER[distributed.get_rank()]])

    # Under FSDP, a distributed checkpoint may follow the one file.
    model, optimizer = start("fsdp2", WEIGHTS, "all")
    train(model, optimizer, BEFORE)
    optimizer.consolidate_state_dict(to=None)
    kinds = [type(optimizer.state_dict()["state"][0]["momentum"]).__name__ for _ in range(2)]
    assert kinds == ["Tensor", "DTensor"]


def test_a_share_under_shard_state_is_never_taken_for_the_whole():
    on_ranks(2, without_consolidating)


def test_momentum_and_masters_stay_fp32():
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.bfloat16))
    keys = {"adamw": {"lr": 2**-12, "weight_decay": 0, "eps": 0}}
    optimizer = HybridMuon([("w", weight)], **keys)
    weight.grad = torch.full_like(weight, -1 / 3)
    optimizer.step()
    saved = through_a_file(optimizer.state_dict())
    optimizer = HybridMuon([("w", weight)], **keys)
    optimizer.load_state_dict(saved)
    entry = optimizer.state_dict()["state"][0]
    assert weight.eq(1).all() and entry["master"].eq(1 + 2**-12).all()
    assert entry["momentum"].dtype == torch.float32
    assert not torch.equal(entry["momentum"], entry["momentum"].bfloat16().float())


def damaged(state, change):
    state = copy.deepcopy(state)
    change(state["state"][0])
    return state


def test_state_from_another_routing_or_a_damaged_one_is_refused_naming_the_parameter():
    model, optimizer = start("alone", WEIGHTS, "torch")
    train(model, optimizer, BEFORE)
    saved = optimizer.state_dict()

    def state_under(routes=ROUTES, shapes=SHAPES, **muon):
        weights, steps = made_up(shapes, 1)
        other = Given(weights)
        theirs = HybridMuon(other, muon, routes=routes)
        train(other, theirs, steps)
        return theirs.state_dict()

    for state, message in [
        (
            state_under([{"match": "table", "to": "muon"}, *ROUTES[:3], *ROUTES[4:]]),
            "table was saved with another shape or route; .* takes adamw",
        ),
        (state_under(ROUTES[1:]), "fused was saved with another .* as 2 of 4x4"),
        (state_under(shapes=SHAPES | {"wide": (4, 3)}), "wide was saved with another shape"),
        (
            state_under(shapes=SHAPES | {"extra": (2,)}),
            "extra is trained in the saved state, and not",
        ),
        (state_under(normuon_beta2=0.9), "fused was saved with .* and without NorMuon"),
        (state_under(magma=True), "differ in the magma_scores of fused"),
        (state_under(preset="burn"), "scales its momentum differently"),
        (torch.optim.AdamW(model.parameters()).state_dict(), "not HybridMuon's state"),
        (damaged(saved, dict.clear), "the state lacks fused"),
        (damaged(saved, lambda e: e.pop("momentum")), "lacks the momentum of fused"),
        (damaged(saved, lambda e: e.update(momentum=e["momentum"][:3])), "momentum of fused is"),
        (damaged(saved, lambda e: e.update(momentum=e["momentum"].bfloat16())), "must be FP32"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(state)
    assert_same_bits(train(model, optimizer, AFTER), unbroken("torch"))


def from_a_torch_pair(layout, preset="torch"):
    """Returns the largest difference between the two's next steps, as a share of a step."""
    weights, steps = made_up({"matrix": (16, 8), "vector": (6,)}, 4, seed=1)
    model, peer = (lay_out(layout, Given(weights)) for _ in range(2))

    def pair(own):
        matrix, vector = own.parameters()
        return torch.optim.Muon([matrix], lr=0.02), torch.optim.AdamW([vector])

    def advance(own, optimizers, gradients):
        own(gradients).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
        return train(own, None, [])

    pairs = pair(model), pair(peer)
    for gradients in steps[:3]:
        before = advance(model, pairs[0], gradients)
        advance(peer, pairs[1], gradients)
    muon = {"preset": preset, "lr": 0.02, "weight_decay": 0.1, "ns_precision": "reference"}
    optimizer = HybridMuon(model, muon, {"eps": 1e-8, "weight_decay": 0.01})
    with pytest.raises(ValueError, match="vector is in none of the optimizers"):
        optimizer.load_torch_state(pairs[0][0])
    with pytest.raises(ValueError, match="matrix was trained by Muon, and here takes adamw"):
        HybridMuon(model, routes=[{"match": "*", "to": "adamw"}]).load_torch_state(*pairs[0])
    optimizer.load_torch_state(*pairs[0])
    assert optimizer.param_groups[0]["steps"] == 3
    ours, theirs = advance(model, [optimizer], steps[3]), advance(peer, pairs[1], steps[3])
    return {k: float((ours[k] - theirs[k]).norm() / (theirs[k] - before[k]).norm()) for k in ours}


def test_it_goes_on_from_torchs_muon_and_adamw():
    found = [from_a_torch_pair("alone"), from_a_torch_pair("alone", "burn")]
    for layout in ("ddp", "fsdp2", "columns"):
        found += on_ranks(2, from_a_torch_pair, layout)
    for differences in found:
        # BF16 rounding alone moves PyTorch's update by 1% to 3%, and no momentum moves it by 80%.
        assert differences["matrix"] < 0.05 and differences["vector"] < 1e-4


@pytest.mark.parametrize("algorithm", ["muon", "normuon"])
def test_it_goes_on_from_dions_state(algorithm):
    """Dion's own optimizer wrote the file: its state after two steps, and its next weights."""
    saved = torch.load(ROOT / "tests/data/dion-states.pt")[algorithm]
    model = Given(saved["weights"])
    theirs = torch.optim.Optimizer([{"params": [tensor]} for tensor in model.parameters()], {})
    theirs.load_state_dict(saved["optimizer"])
    muon = {"preset": "dion", "ns_precision": "reference"}
    if algorithm == "normuon":
        with pytest.raises(ValueError, match="matrix was trained by NorMuon; give muon a normuon_"):
            HybridMuon(model, muon).load_torch_state(theirs)
        muon["normuon_beta2"] = 0.95
    optimizer = HybridMuon(model, muon)
    optimizer.load_torch_state(theirs)
    for name, ours in train(model, optimizer, [saved["gradients"]]).items():
        step = saved["expected"][name] - saved["weights"][name]
        assert (ours - saved["expected"][name]).norm() < {"matrix": 0.05, "vector": 1e-4}[
            name
        ] * step.norm()


def test_a_parameter_that_is_frozen_for_now_needs_no_saved_state():
    model, optimizer = start("alone", WEIGHTS, "all")
    train(model, optimizer, BEFORE)
    model.unused.requires_grad_(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert_same_bits(train(model, optimizer, AFTER), unbroken("all"))
