"""The default routes of PyTorch modules that are written by hand."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from muond.torch import HybridMuon


def net(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, nn.Parameter(torch.ones(part)) if isinstance(part, tuple) else part)
    return module


def routes(module):
    """Of its tensors of two or more dimensions: the route, or Muon's matrices."""
    return {
        name: [(m.rows, m.cols) for m in route.matrices] or route.to
        for name, route in HybridMuon(module).routes.items()
        if len(route.shape) > 1
    }


def test_a_head_is_found_though_a_gate_is_registered_after_it():
    model = net(
        wte=nn.Embedding(50, 24), c_attn=nn.Linear(24, 72), lm_head=nn.Linear(24, 50),
        smear_gate=nn.Linear(24, 1),
    )  # fmt: skip
    assert routes(model) == {
        "wte.weight": "adamw",
        "c_attn.weight": [(24, 24)] * 3,
        "lm_head.weight": "adamw",
        "smear_gate.weight": "adamw",
    }


def test_attentions_last_projection_is_no_head():
    model = net(up=nn.Linear(8, 8), a=nn.MultiheadAttention(8, 2), b=nn.Bilinear(8, 8, 3))
    assert routes(model)["a.out_proj.weight"] == [(8, 8)]


def test_what_is_no_hidden_matrix_takes_adamw():
    moe = net(experts=net(w1=(4, 6, 8)), router=net(gate=nn.Linear(8, 4)))
    model = net(cls_token=(1, 1, 8), pos_embed=(1, 5, 8), A_log=(8, 4), g=(8, 1, 1), moe=moe)
    found = routes(model)
    assert found.pop("moe.experts.w1") == [(6, 8)] * 4
    assert set(found.values()) == {"adamw"} and len(found) == 5


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        *(parametrizations.spectral_norm, parametrizations.weight_norm),
        *(nn.utils.spectral_norm, nn.utils.weight_norm),
    ],
)
def test_a_wrapper_does_not_hide_the_layer(wrap):
    *gains, weight = routes(net(conv=wrap(nn.Conv2d(32, 64, 3)))).values()
    assert weight == [(64, 288)] and gains == ["adamw"] * (wrap.__name__ == "weight_norm")


def test_a_transposed_convolution_has_its_outputs_as_rows():
    assert routes(nn.ConvTranspose2d(4, 6, 3)) == {"weight": [(6, 36)]}


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise(widths)))


@pytest.mark.parametrize(
    ("parts", "on_adamw"),
    [
        ({"conv": nn.Conv2d(1, 8, 3), "fc1": nn.Linear(72, 32), "fc2": nn.Linear(32, 10)}, "fc2"),
        ({"actor": mlp(8, 32, 32, 4), "critic": mlp(8, 32, 1)}, "actor.2 critic.1"),
        ({"fc": nn.Linear(8, 64), "conv": nn.ConvTranspose2d(4, 3, 3)}, "conv"),
        (
            {
                "x": mlp(16, 32),
                "final_layer": net(linear=mlp(32, 16), adaLN_modulation=mlp(32, 64)),
            },
            "final_layer.linear.0",
        ),
        (
            {"gate": nn.Linear(4, 4), "w1": (4, 4, 8), "w2": (4, 8, 4), "mem_kv": (2, 4)},
            "gate mem_kv",
        ),
    ],
)
def test_heads_and_routers_under_other_names(parts, on_adamw):
    found = {
        name.removesuffix(".weight") for name, to in routes(net(**parts)).items() if to == "adamw"
    }
    assert found == set(on_adamw.split())


@pytest.mark.parametrize(
    ("name", "rows", "parts"),
    [("to_qkv", 192, [64] * 3), ("to_kv", 128, [64] * 2), ("wqkv", 96, [64, 16, 16])],
)
def test_a_fused_projection_is_cut_by_the_width_of_its_attention(name, rows, parts):
    model = net(attn=net(**{name: nn.Linear(32, rows)}, to_out=nn.Linear(64, 32)))
    assert routes(model)[f"attn.{name}.weight"] == [(part, 32) for part in parts]


def test_burn_gives_the_down_projection_the_larger_scale():
    model = net(up=nn.Linear(8, 32), down=nn.Linear(32, 8))
    found = HybridMuon(model, {"preset": "burn"}).routes
    assert [found[f"{name}.weight"].matrices[0].scale for name in ("up", "down")] == [1, 2]


def test_the_last_layer_of_a_sequence_is_its_head():
    found = routes(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3), nn.Softmax(1)))
    assert found == {"0.weight": [(8, 4)], "2.weight": "adamw"}


def test_explain_folds_layers_shows_rates_and_says_when_there_is_no_head():
    model = net(layers=nn.ModuleList(net(up=nn.Linear(4, 16, bias=False)) for _ in range(12)))
    rule = {"match": "layers.3.*", "lr_scale": 0.5, "weight_decay": 0}
    title, folded, apart, note = HybridMuon(model, routes=[rule]).explain().splitlines()
    assert title.split()[:5] == ["PARAMETER", "SHAPE", "ROUTE", "RATE", "DECAY"]
    assert " ".join(folded.split()).startswith(
        "layers.*.up.weight (11) [16, 4] muon x1 0.1 16x4 * 2"
    )
    assert " ".join(apart.split()).startswith("layers.3.up.weight [16, 4] muon x0.5 0 16x4")
    assert "No output head was found" in note and "`heads`" in note
    assert "No output" not in HybridMuon(model, heads=["layers.11"]).explain()
