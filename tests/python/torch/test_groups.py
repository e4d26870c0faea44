"""The two forms of HybridMuon, and how the parameters of a caller's groups get their routes."""

import warnings

import pytest
import torch
from torch import nn

from muond.torch import HybridMuon
from support.layouts import Given, assert_same_bits, made_up, train

WEIGHTS, STEPS = made_up({"w": (12, 4), "v": (4, 4), "b": (4,)}, 3)


def model_with_a_head():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))


def sides(optimizer):
    return [route.to for route in optimizer.routes.values()]


def test_one_rate_is_two_equal_ones_with_muon_scaled_to_adamws_size():
    one, two = Given(WEIGHTS), Given(WEIGHTS)
    shared = {"lr": 0.03, "weight_decay": 0.2}
    muon = shared | {"adjust_lr_fn": "match_rms_adamw", "momentum": 0.95}
    assert_same_bits(
        train(one, HybridMuon(one, **shared, betas=(0.5, 0.6)), STEPS),
        train(two, HybridMuon(two, muon, shared | {"betas": (0.5, 0.6)}), STEPS),
    )


def test_muons_momentum_is_read_from_its_group_at_each_step():
    one, two = Given(WEIGHTS), Given(WEIGHTS)
    optimizer = HybridMuon(one, lr=0.03)
    optimizer.param_groups[0]["momentum"] = 0.5
    found = train(one, optimizer, STEPS)
    assert_same_bits(found, train(two, HybridMuon(two, lr=0.03, momentum=0.5), STEPS))
    two = Given(WEIGHTS)
    assert not torch.equal(found["w"], train(two, HybridMuon(two, lr=0.03), STEPS)["w"])


def test_routes_come_from_the_module_or_use_muon_or_names():
    model = model_with_a_head()
    table, hidden, bias, head = model.parameters()
    expected = ["adamw", "muon", "adamw", "adamw"]
    assert sides(HybridMuon([{"params": model.parameters()}], module=model)) == expected
    assert sides(HybridMuon(params=model.parameters(), module=model)) == expected
    named = [
        ("wte.weight", table),
        ("fc.weight", hidden),
        ("fc.bias", bias),
        ("lm_head.weight", head),
    ]
    assert sides(HybridMuon([{"params": named}])) == expected

    def chosen():
        return [
            {"params": [table, head], "use_muon": True},
            {"params": [hidden, bias], "use_muon": False},
        ]

    assert sides(HybridMuon(chosen())) == ["muon", "muon", "adamw", "adamw"]
    assert sides(HybridMuon(chosen(), module=model)) == ["muon", "adamw", "adamw", "muon"]


@pytest.mark.parametrize(
    ("group", "keywords", "message"),
    [
        ({"use_muon": None}, {}, "nothing tells whether parameter 0 of group 0 takes Muon"),
        ({"nesterov": False}, {}, r"param_groups\[0\].nesterov: is one for all groups"),
        ({"lr": -1}, {}, r"param_groups\[0\].lr: must be at least 0"),
        ({"betas": (0.9, 1)}, {}, r"betas\[1\]: must be at least 0 and below 1"),
        ({"amsgrad": True}, {}, "amsgrad: muond does not have"),
        ({}, {"capturable": True}, "capturable: a step waits"),
        ({}, {"muon": {"lr": 1}}, "muon.lr: here one lr serves all of a group"),
        ({}, {"adamw": {"lr": 1}}, "adamw: goes with a module and two rates"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(group, keywords, message):
    with pytest.raises(ValueError, match=message):
        HybridMuon([{"params": [nn.Parameter(WEIGHTS["w"])], "use_muon": True} | group], **keywords)


def test_a_group_that_is_refused_is_not_added():
    model, fresh = Given(WEIGHTS), Given(WEIGHTS)
    optimizer = HybridMuon([model.w], module=model)
    for group, message in [
        ({"params": [model.v, model.w]}, "in the groups twice"),
        ({"params": [model.b], "use_muon": True}, "use_muon sends b to Muon"),
        ({"params": [model.v], "eps": -1}, "eps: must be at least 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.add_param_group(group)
    expected = train(fresh, HybridMuon([fresh.w], module=fresh), STEPS)
    assert_same_bits(train(model, optimizer, STEPS), expected)


@pytest.mark.parametrize("late", [["v"], ["b"], ["v", "b"]])
def test_with_two_rates_an_added_group_starts_from_its_routes_rates(late):
    keys = {"muon": {"lr": 0.5, "weight_decay": 0}, "adamw": {"lr": 0.125, "weight_decay": 0}}
    model, whole = Given(WEIGHTS), Given(WEIGHTS)
    tensors = [getattr(model, name).requires_grad_(False) for name in late]
    optimizer = HybridMuon(model, **keys)
    optimizer.add_param_group({"params": [tensor.requires_grad_() for tensor in tensors]})
    assert optimizer.param_groups[-1]["param_names"] == late
    assert_same_bits(train(model, optimizer, STEPS), train(whole, HybridMuon(whole, **keys), STEPS))


def test_with_two_rates_betas_and_eps_that_are_written_to_a_group_apply():
    model, other = Given(WEIGHTS), Given(WEIGHTS)
    optimizer, values = HybridMuon(model), {"betas": (0.5, 0.6), "eps": 0.1}
    optimizer.param_groups[1] |= values
    assert_same_bits(
        train(model, optimizer, STEPS), train(other, HybridMuon(other, {}, values), STEPS)
    )


def test_one_rate_written_over_two_is_told_and_a_schedulers_floor_is_not():
    model = Given(WEIGHTS)
    optimizer = HybridMuon(model, {"lr": 0.02}, {"lr": 3e-3})
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 1, eta_min=1e-5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for gradients in STEPS:
            train(model, optimizer, [gradients])
            scheduler.step()
    optimizer = HybridMuon(model, {"lr": 0.02}, {"lr": 3e-3})
    for group in optimizer.param_groups:
        group["lr"] = 1e-3
    with pytest.warns(RuntimeWarning, match=r"now have the same.*HybridMuon\(model, lr=\.\.\.\)"):
        train(model, optimizer, STEPS)


def test_a_complex_parameter_is_not_passed_over():
    with pytest.raises(ValueError, match=r"w is torch\.complex64, and muond trains only real"):
        HybridMuon(Given(WEIGHTS, torch.complex64), lr=1)


def test_flat_copies_of_the_weights_do_not_train_under_adamw_in_silence():
    flat = Given({"q_proj.weight": torch.ones(16), "k_proj.weight": torch.ones(16)})
    with pytest.warns(RuntimeWarning, match="no parameter takes Muon"):
        train(flat, HybridMuon(flat.named_parameters(), lr=1), [{"q_proj.weight": torch.ones(16)}])
