"""HybridMuon as a torch.optim.Optimizer: keys, roles, schedulers, and faults known from others."""

import copy
import math

import pytest
import torch
import transformers
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import lr_scheduler

from muond.torch import HybridMuon, from_deepmd
from support import checkpoints, recipes, zoo
from support.layouts import Given, assert_same_bits, lay_out, made_up, train, weights_of
from support.ranks import on_ranks

D = torch.diag(torch.tensor([3.0, 4.0]))
NS_D = torch.diag(torch.tensor([0.7229, 1.1192]))
PLAIN = {"lr": 1, "momentum": 0, "weight_decay": 0}


def assert_near(ours, expected, tolerance=1e-3):
    torch.testing.assert_close(ours.float(), expected, atol=tolerance, rtol=0)


def stepped(gradient, routes=(), dtype=torch.float32, **muon):
    """A weight of zeros after one step, and its optimizer."""
    weight = nn.Parameter(torch.zeros_like(gradient, dtype=dtype))
    weight.grad = gradient.to(dtype)
    optimizer = HybridMuon(
        [("w", weight)], PLAIN | muon, routes=[{"match": "w", "to": "muon"} | r for r in routes]
    )
    optimizer.step()
    return weight.detach(), optimizer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_simplest_use_is_muon(dtype, scale):
    assert_near(stepped(scale * D, dtype=dtype)[0], -NS_D, max(1e-3, torch.finfo(dtype).eps))


def test_each_block_and_slice_is_a_matrix_of_its_own():
    assert_near(stepped(torch.cat([D, 100 * D]), [{"heads": 2}])[0], -torch.cat([NS_D, NS_D]))
    stack = stepped(torch.stack([D, 100 * D, 0 * D]))[0]
    assert_near(stack[:2], -torch.stack([NS_D, NS_D]))
    assert not stack[2].any()
    gradient = made_up({"w": (12, 4)}, 0)[0]["w"]
    apart = torch.cat([stepped(part)[0] for part in gradient.split([4, 4, 2, 2])])
    assert torch.equal(stepped(gradient, [{"split": [4, 4, 2, 2]}])[0], apart)


def test_the_iteration_leaves_the_momentum_alone():
    _, optimizer = stepped(
        torch.ones(4, 4), momentum=0.9, nesterov=False, lr=0, ns_precision="fp32"
    )
    assert_near(optimizer.state_dict()["state"][0]["momentum"], torch.full((4, 4), 0.1), 1e-7)


@pytest.mark.parametrize(("rule", "scale"), [("original", 4 / 3), ("match_rms_adamw", 0.8)])
def test_a_convolution_is_flat_in_either_memory_format(rule, scale):
    found = []
    for memory_format in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 4, 3))
        optimizer = HybridMuon(model, {"adjust_lr_fn": rule})
        model.to(memory_format=memory_format)
        before = model[1].weight.clone()
        for weight in model.parameters():
            weight.grad = torch.empty_like(weight).copy_(torch.randn(weight.shape))
        optimizer.step()
        assert model[1].weight.is_contiguous(memory_format=memory_format)
        assert not torch.equal(model[1].weight, before)
        found.append({k: v.contiguous() for k, v in model.state_dict().items()})
    assert_same_bits(*found)
    (matrix,) = optimizer.routes["0.weight"].matrices
    assert (matrix.rows, matrix.cols, matrix.scale) == (16, 9, pytest.approx(scale))
    assert f"16x9 * {scale:.4g}" in optimizer.explain()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.module, self.head = nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 8)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.module(self.table(tokens))).square().mean()


def test_a_tied_tensor_is_one_parameter_with_adamws_own_update():
    model = Tied()
    peer = copy.deepcopy(model)
    ours, theirs = HybridMuon(model), torch.optim.AdamW([peer.table.weight])
    for own, optimizer in ((model, ours), (peer, theirs)):
        own(torch.arange(8)).backward()
        optimizer.step()
    assert ours.routes["table.weight"].aliases == ("head.weight",)
    assert ours.routes["module.weight"].to == "muon"
    assert_near(model.head.weight.detach(), peer.head.weight.detach(), 1e-6)
    norm = nn.utils.get_total_norm([weight.grad for weight in peer.parameters()])
    assert ours.last_step.grad_norm == pytest.approx(float(norm))
    with pytest.raises(ValueError, match=r"table\.weight and head\.weight are one tied tensor"):
        HybridMuon(model, routes=[{"match": "head.weight", "to": "muon"}])


def test_frozen_parameters_have_no_state_and_may_be_of_any_type():
    model = Tied()
    model.module.bias.requires_grad_(False)
    model.register_parameter("codes", nn.Parameter(torch.ones(4, 4, dtype=torch.int8), False))
    optimizer = HybridMuon(
        model, routes=[{"match": "table.*", "to": "frozen"}, {"match": "head.*", "to": "frozen"}]
    )
    before = weights_of(model)
    model(torch.arange(8)).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert [k for k, v in weights_of(model).items() if not torch.equal(v, before[k])] == [
        "module.weight"
    ]
    assert optimizer.state_bytes() == 4 * 4 * 4 and model.table.weight.grad is None

    model.module.bias.requires_grad_(True)
    model(torch.arange(8)).backward()
    with pytest.raises(ValueError, match=r"module\.bias was frozen when HybridMuon was made"):
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_what_else_writes_to_the_weights_is_followed(dtype):
    weight, optimizer = stepped(D, dtype=dtype)
    weight.data[0] = 8
    optimizer.step()
    assert_near(weight[0], 8 - NS_D[0], 8 * max(1e-3, torch.finfo(dtype).eps))
    assert_near(weight[1], -2 * NS_D[1], 2 * max(1e-3, torch.finfo(dtype).eps))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_16_bits_add_up_in_the_masters(dtype):
    model = Given({"narrow": torch.ones(4), "wide": torch.ones(4)})
    model.narrow.data = model.narrow.data.to(dtype)
    optimizer = HybridMuon(model, adamw={"lr": 1e-4})
    found = train(model, optimizer, [dict.fromkeys(("narrow", "wide"), torch.ones(4))] * 50)
    assert found["narrow"].lt(1).all() and torch.equal(found["narrow"], found["wide"].to(dtype))


def test_autograd_hears_of_a_step_and_autocast_changes_none():
    weights, steps = made_up({"w": (8, 8)}, 1)
    expected = stepped(steps[0]["w"])[0]
    with torch.autocast("cpu"):
        assert torch.equal(stepped(steps[0]["w"])[0], expected)
    model = Given(weights)
    model(steps[0]).backward()
    stale = model.w.square().sum()
    HybridMuon(model).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def two_groups(muon_lr=0.02, adamw_lr=3e-4):
    model = Given({"matrix": 0 * D, "vector": torch.zeros(2)})
    return model, HybridMuon(model, PLAIN | {"lr": muon_lr}, {"lr": adamw_lr, "weight_decay": 0})


def rates_applied(model, optimizer):
    before = weights_of(model)
    after = train(model, optimizer, [{"matrix": D, "vector": torch.ones(2)}])
    change = {name: before[name] - after[name] for name in before}
    return float(change["matrix"][1, 1] / NS_D[1, 1]), float(change["vector"][0])


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        (lambda step: (step + 1) / 4, (0.01, 1.5e-4)),
        ([lambda step: 1, lambda step: 0.1**step], (0.02, 3e-5)),
    ],
)
def test_a_scheduler_sets_both_rates_or_each_alone(factors, expected):
    model, optimizer = two_groups()
    scheduler = lr_scheduler.LambdaLR(optimizer, factors)
    rates_applied(model, optimizer)
    scheduler.step()
    assert rates_applied(model, optimizer) == pytest.approx(expected, rel=1e-3)


def test_one_cycle_moves_the_momentum_as_it_does_adamws():
    weights, steps = made_up({"vector": (6,)}, 6)
    found = []
    for make in (HybridMuon, lambda model: torch.optim.AdamW(model.parameters())):
        model = Given(weights)
        optimizer = make(model)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 10, base_momentum=0.1)
        for gradients in steps:
            optimizer.param_groups[0]["weight_decay"] += 0.1
            train(model, optimizer, [gradients])
            scheduler.step()
        found.append(weights_of(model)["vector"])
    assert_near(*found, 1e-6)


def test_health_is_measured_at_the_first_step_and_at_intervals():
    model = Given({"matrix": D, "vector": torch.ones(2)})
    optimizer = HybridMuon(model, PLAIN | {"lr": 0.5}, stats_every=3)
    assert optimizer.health() == {}
    train(model, optimizer, [{"matrix": D}] * 2)
    assert optimizer.health() == {
        "matrix": pytest.approx(
            {
                "step": 1, "gradient_rms": 2.5, "update_rms": float(NS_D.norm()) / 4,
                "weight_rms": float((D - NS_D / 2).norm()) / 2, "effective_lr": 0.5,
                "update_ratio": float(NS_D.norm() / 2 / (D - NS_D / 2).norm()),
                "min_singular_value": 0.7229, "max_singular_value": 1.1192,
            },
            rel=1e-3,
        )
    }  # fmt: skip
    train(model, optimizer, [{"matrix": D}])
    assert optimizer.health()["matrix"]["step"] == 3


def faults_on_two_ranks(layout):
    rank = distributed.get_rank()
    model = lay_out(layout, Given({"w": 0 * D, "lonely": torch.zeros(2), "idle": torch.ones(2)}))
    optimizer = HybridMuon(model, PLAIN, {"lr": 1, "weight_decay": 0.5}, max_grad_norm=1)

    # Each rank holds one row, and the gradients 2 D and 0 have the mean D.
    found = train(model, optimizer, [{"w": 2 * D * (1 - rank)}])
    assert_near(found["w"], -NS_D)
    assert (optimizer.last_step.grad_norm, optimizer.last_step.clip_factor) == pytest.approx(
        (5, 0.2)
    )
    assert torch.equal(found["idle"], torch.ones(2))

    def everything():
        optimizer.consolidate_state_dict(to=None)
        return {
            "weights": weights_of(model),
            "state": copy.deepcopy(optimizer.state_dict()["state"]),
        }

    before = everything()
    infinite = {"w": D + torch.tensor([[0, 0], [0, math.inf * rank if rank else 0]])}
    with pytest.warns(RuntimeWarning, match="skipped: the gradient of w is not finite"):
        train(model, optimizer, [infinite | {"idle": torch.ones(2)}])
    assert optimizer.last_step.non_finite == ("w",)
    assert optimizer.param_groups[0]["skipped_steps"] == 1
    assert_same_bits(everything(), before)
    assert_near(train(model, optimizer, [{"w": D}])["w"], -2 * NS_D, 2e-3)
    train(model, optimizer, [infinite] * 9)
    with pytest.raises(FloatingPointError, match="gradient of w is not finite, and 10 steps"):
        train(model, optimizer, [infinite])
    optimizer.zero_grad()

    if layout == "ddp":
        model({"w": D} | ({} if rank else {"lonely": torch.ones(2)})).backward()
        optimizer.step()
        assert optimizer.last_step.grad_norm == pytest.approx(math.sqrt(25 + 2 * 0.5**2))
        assert_near(weights_of(model)["lonely"], -torch.ones(2))
        assert torch.equal(weights_of(model)["idle"], torch.ones(2))


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", "fsdp2"])
def test_ranks_clip_skip_and_leave_out_together(layout):
    on_ranks(2, faults_on_two_ranks, layout)


WEIGHTS, STEPS = made_up({"w": (12, 4), "square": (4, 4), "stack": (2, 4, 3), "b": (4,)}, 2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"muon": {"lr": math.nan}}, "muon.lr: takes a finite number"),
        ({"muon": {"lr": -1}}, "muon.lr: must be at least 0, not -1"),
        ({"muon": {"lr": "fast"}}, "muon.lr: takes a finite number"),
        ({"muon": {"momentum": 1}}, "muon.momentum: must be at least 0 and below 1"),
        ({"muon": {"nesterov": "maybe"}}, "muon.nesterov: takes true or false"),
        ({"muon": {"ns_steps": 1.5}}, "muon.ns_steps: takes a whole number"),
        ({"muon": {"ns_steps": 100}}, "muon.ns_steps: must be at least 0 and below 100"),
        ({"muon": {"ns_coefficients": "you", "ns_steps": 4}}, "these ns_coefficients have 5"),
        ({"muon": {"ns_coefficients": [1, 2]}}, "muon.ns_coefficients: takes a list of 3"),
        ({"muon": {"ns_coefficients": "custom"}}, "muon.ns_coefficients: takes jordan"),
        ({"muon": {"lr_adjust_coeff": -1}}, "muon.lr_adjust_coeff: must be at least 0"),
        ({"muon": {"preset": "keller"}}, "muon.preset: takes torch or deepmd or burn or dion"),
        ({"muon": {"learning_rate": 1}}, "muon.learning_rate: unknown key; did you mean lr"),
        ({"adamw": {"betas": [0.9]}}, "adamw.betas: takes a list of 2"),
        ({"adamw": {"betas": [0.9, 1]}}, r"adamw.betas\[1\]: must be at least 0 and below 1"),
        ({"max_grad_norm": -1}, "max_grad_norm: must be at least 0"),
        ({"routes": [{"match": "w"}]}, r"routes\[0\]: `to` is missing"),
        ({"routes": [{"match": "x", "to": "adam"}]}, r"^routes\[0\] .* matches no parameter"),
        ({"routes": [{"match": "b", "to": "muon"}]}, "sends b to Muon"),
        ({"routes": [{"match": "w", "to": "muon", "split": [4, 2, 2]}]}, "8, but w has 12 rows"),
        ({"routes": [{"match": "w", "to": "adam", "heads": 2}]}, "go with `to: muon`"),
    ],
)
def test_a_key_is_refused_here_as_in_a_job(daemon, tmp_path, keys, message):
    with pytest.raises(ValueError, match=message):
        HybridMuon(Given(WEIGHTS), **keys)
    job = checkpoints.record(tmp_path / "replay", WEIGHTS, STEPS, optimizer="muon", **keys)
    daemon.ctl("plan", daemon.write(job), status=2)


@pytest.mark.parametrize(
    "keys",
    [
        {
            "muon": {
                "preset": "burn",
                "dampening": 0.5,
                "cautious_weight_decay": True,
                "weight_decay": 9,
            }
        },
        {"muon": {"preset": "deepmd", "lr": 0.1, "lr_adjust": 7, "muon_mode": "flat"}},
        {"muon": {"preset": "deepmd", "ns_coefficients": [3, -4, 2.0], "ns_steps": 3}},
        {
            "muon": {"preset": "dion", "ns_coefficients": [[3, -4, 2], [2, -1.5, 0.5]], "eps": 0.1},
            "adamw": {"lr": 0.5, "betas": [0.5, 0.6], "eps": 0.1},
        },
        {"muon": {"adjust_lr_fn": "match_rms_adamw", "lr_adjust_coeff": 1, "enable_gram": True}},
    ],
)
def test_keys_and_defaults_mean_what_they_do_in_a_job(daemon, tmp_path, keys):
    job = checkpoints.record(tmp_path / "replay", WEIGHTS, STEPS, optimizer="muon", **keys)
    theirs = checkpoints.state(daemon.train(job)["checkpoints"][-1])
    model = Given(WEIGHTS)
    assert_same_bits(train(model, HybridMuon(model, **keys), STEPS), theirs)


def test_every_key_of_a_job_is_taken_or_refused_with_a_reason():
    from muond.v1 import job_pb2

    for block, message in (("muon", job_pb2.Muon), ("adamw", job_pb2.AdamW)):
        for key in message.DESCRIPTOR.fields_by_name:
            with pytest.raises(ValueError, match=rf"{block}\.{key}: (takes|is for)"):
                HybridMuon(Given(WEIGHTS), **{block: {key: "?"}})
    for key in job_pb2.Route.DESCRIPTOR.fields_by_name:
        with pytest.raises(ValueError, match=rf"routes\[0\]\.{key}(\[0\])?: takes"):
            HybridMuon(Given(WEIGHTS), routes=[{key: [0.5]}])


def test_other_bad_input_is_refused_and_changes_nothing():
    for model, message in [
        (Given(WEIGHTS).double(), "w is torch.float64, and muond's FP32 update would round it"),
        (Given(WEIGHTS).parameters(), r"give the module, or \(name, tensor\) pairs"),
        (Given(WEIGHTS).requires_grad_(False), "every parameter is frozen"),
        ([], "there are no parameters"),
        (nn.LazyLinear(4), "weight has no shape yet"),
    ]:
        with pytest.raises(ValueError, match=message):
            HybridMuon(model)
    table = nn.Embedding(4, 4, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="the gradient of weight is sparse"):
        HybridMuon(table).step()

    model, optimizer = two_groups()
    for key, value in (("lr", math.nan), ("momentum", 1)):
        good, optimizer.param_groups[1][key] = optimizer.param_groups[1][key], value
        with pytest.raises(ValueError, match=f"adamw.{key}: (takes a finite|must be at)"):
            rates_applied(model, optimizer)
        optimizer.zero_grad()
        optimizer.param_groups[1][key] = good
    assert rates_applied(model, optimizer) == pytest.approx((0.02, 3e-4), rel=1e-3)
    assert [entry["step"] for entry in optimizer.state_dict()["state"].values()] == [1, 1]


def test_from_deepmd_is_a_job_with_the_same_blocks(daemon, tmp_path):
    block = {"type": "HybridMuon", "muon_mode": "FLAT", "lr_adjust": 3.0, "adam_beta1": 0.8}
    block |= {"weight_decay": -1, "muon_momentum": 0.9, "flash_muon": False}
    job = checkpoints.record(tmp_path / "replay", WEIGHTS, STEPS)
    job["optimizer"] = block
    job["learning_rate"] = {"start_lr": 0.75, "stop_lr": 0, "decay_steps": 1, "decay_rate": 0.5}
    theirs = checkpoints.state(daemon.train(job)["checkpoints"][-1])
    model = Given(WEIGHTS)
    optimizer = from_deepmd(model, block, lambda step: 0.75 * 0.5**step)
    get_optimizer_state_dict(model, optimizer)
    assert_same_bits(train(model, optimizer, STEPS), theirs)

    assert from_deepmd(Tied(), {"type": "HybridMuon"}, 1).routes["table.weight"].to == "muon"
    for wrong, message in [
        ({"type": "Adam"}, "type: takes HybridMuon"),
        ({"lr": 1}, "lr: is the same setting"),
        ({"mu": 1}, "mu: unknown key"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_deepmd(model, block | wrong, 1)


def routes_of(kind, task="ForCausalLM", **keys):
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1,
        num_attention_heads=4, num_key_value_heads=2, pad_token_id=0, **keys,
    )  # fmt: skip
    with torch.device("meta"):
        model = getattr(transformers, kind + task)(config)
    return {
        name.removeprefix("model.").removeprefix("layers.0."): (
            [matrix.rows for matrix in route.matrices] or route.reason
        )
        for name, route in HybridMuon(torch.compile(model)).routes.items()
    }


def test_layers_give_the_roles_and_the_splits():
    assert routes_of("Phi3") == {
        "embed_tokens.weight": "embedding", "self_attn.o_proj.weight": [16],
        "self_attn.qkv_proj.weight": [16, 8, 8], "mlp.gate_up_proj.weight": [24, 24],
        "mlp.down_proj.weight": [16], "input_layernorm.weight": "norm weight",
        "post_attention_layernorm.weight": "norm weight", "norm.weight": "norm weight",
        "lm_head.weight": "output head",
    }  # fmt: skip
    experts = routes_of("Qwen3Moe", num_experts=3, moe_intermediate_size=6, num_experts_per_tok=1)
    assert experts["mlp.gate.weight"] == "router"
    assert experts["mlp.experts.gate_up_proj"] == [6] * 6
    assert experts["mlp.experts.down_proj"] == [16] * 3
    assert routes_of("Llama", "ForSequenceClassification")["score.weight"] == "output head"

    plain = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2), "out": nn.Linear(8, 3)})
    routes = HybridMuon(plain, heads=["out"]).routes
    assert [matrix.rows for matrix in routes["attention.in_proj_weight"].matrices] == [8, 8, 8]
    assert routes["out.weight"].reason == "output head"
    for inner, route in [(lambda layer: layer, "adamw"), (nn.Sequential, "muon")]:
        square = nn.Sequential(nn.Embedding(8, 8), inner(nn.Linear(8, 8, bias=False)))
        assert [*HybridMuon(square).routes.values()][-1].to == route


def test_names_give_the_roles_where_there_is_no_module():
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_experts=3,
        moe_intermediate_size=6, num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    for model in (
        transformers.Qwen3MoeForCausalLM(config),
        zoo.timm_package().create_model("test_vit"),
    ):
        by_layers, by_names = (HybridMuon(m).routes for m in (model, model.named_parameters()))
        assert {k: r.to for k, r in by_names.items()} == {k: r.to for k, r in by_layers.items()}
    assert (
        by_names["patch_embed.proj.weight"].matrices
        == by_layers["patch_embed.proj.weight"].matrices
    )


def test_rates_and_decay_by_route_and_a_momentum_warmup_that_a_load_goes_on_with():
    weights = {name: nn.Parameter(own.clone()) for name, own in recipes.START.items()}
    saved = None
    for gradients, expected in zip(recipes.STEPS, recipes.plain_loop(recipes.MUON), strict=True):
        optimizer = HybridMuon(list(weights.items()), recipes.MUON, recipes.ADAMW, recipes.ROUTES)
        if saved:
            optimizer.load_state_dict(saved)
        for name, weight in weights.items():
            weight.grad = gradients[name]
        optimizer.step()
        saved = optimizer.state_dict()
        recipes.assert_near({name: own.detach() for name, own in weights.items()}, expected)
