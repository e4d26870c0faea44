import pytest

from support.core import route


def spec(name, *shape, **more):
    return {"name": name, "shape": list(shape), **more}


DRAFT_MODEL = {
    "embed_tokens.weight": ("embedding", (512, 64), "adamw"),
    "fc.weight": ("embedding", (64, 192), "adamw"),
    "hidden_proj.weight": ("embedding", (64, 128), "adamw"),
    "layers.0.self_attn.q_proj.weight": ("hidden", (64, 64), "muon"),
    "layers.0.self_attn.q_proj.bias": ("bias", (64,), "adamw"),
    "layers.0.mlp.up_proj.weight": ("hidden", (256, 64), "muon"),
    "layers.0.input_layernorm.weight": ("norm", (64,), "adamw"),
    "markov_head.w1.weight": ("head", (512, 16), "adamw"),
    "markov_head.w2.weight": ("head", (512, 16), "adamw"),
    "confidence_head.proj.weight": ("head", (1, 80), "adamw"),
    "lm_head.weight": ("head", (512, 64), "adamw"),
}


def test_a_draft_model_keeps_its_projections_and_heads_on_adamw():
    expected = [to for _, _, to in DRAFT_MODEL.values()]
    declared = [spec(name, *shape, role=role) for name, (role, shape, _) in DRAFT_MODEL.items()]
    assert [p.route for p in route(declared, {})] == expected

    undeclared = [spec(name, *shape) for name, (_, shape, _) in DRAFT_MODEL.items()]
    rules = [{"match": "layers.*_proj.weight", "to": "muon"}, {"match": "*", "to": "adamw"}]
    assert [p.route for p in route(undeclared, {}, rules)] == expected


@pytest.mark.parametrize(
    ("name", "shape", "mode", "to", "matrix_rows", "cols"),
    [
        ("net.b", (4, 4), "slice", "adam", [], 4),
        ("net.adamw_bias", (4, 4), "slice", "adam", [], 4),
        ("net.Unbiased_W.0.12", (4, 4), "slice", "adam", [], 4),
        ("net.ADAM_scale", (4, 4), "slice", "adam", [], 4),
        ("net.adamw_gain", (4,), "slice", "adamw", [], 1),
        ("bias.adam_.weight", (4, 5), "slice", "muon", [4], 5),
        ("net.w", (1, 9, 1), "slice", "adam", [], 9),
        ("net.w", (1, 4, 1, 5), "2d", "muon", [4], 5),
        ("net.w", (2, 3, 4, 5), "slice", "muon", [4] * 6, 5),
        ("net.w", (2, 3, 4, 5), "flat", "muon", [24], 5),
        ("net.w", (2, 3, 4, 5), "2d", "adamw", [], 60),
    ],
)
def test_deepmd_routes_by_leaf_name_and_effective_shape(name, shape, mode, to, matrix_rows, cols):
    (found,) = route([spec(name, *shape)], {"preset": "deepmd", "muon_mode": mode})
    assert (found.route, found.matrix_rows, found.cols) == (to, matrix_rows, cols)


def test_roles_decide_how_a_stack_is_read():
    specs = [spec("conv", 8, 2, 3, 3, role="convolution"), spec("experts", 8, 6, 3, role="hidden")]
    assert [(p.matrix_rows, p.cols) for p in route(specs, {})] == [([8], 18), ([6] * 8, 3)]


def test_deepmd_leaves_a_declared_embedding_on_adamw():
    specs = [spec("embed.weight", 8, 4, role="embedding"), spec("norm.weight", 4, role="norm")]
    assert [p.route for p in route(specs, {"preset": "deepmd"})] == ["adamw", "adam"]


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ({"match": "*.qvk", "to": "adamw"}, r"\*\.qvk.* matches no parameter.*attn\.qkv"),
        ({"match": "attn.*", "to": "muon"}, r"attn\.bias to Muon.*\[12\]"),
        ({"match": "head", "to": "muon"}, "embed and head are one tied tensor"),
        ({"match": "*.qkv", "to": "muon", "split": [4, 2, 2]}, r"adds up to 8.*attn\.qkv has 12"),
        ({"match": "*.qkv", "to": "muon", "heads": 5}, "5, which does not divide the 12"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused_with_the_names(rule, words):
    specs = [
        spec("embed", 8, 4, role="embedding", aliases=["head"]),
        spec("attn.qkv", 12, 4),
        spec("attn.bias", 12),
    ]
    with pytest.raises(RuntimeError, match=words):
        route(specs, {}, [rule])
