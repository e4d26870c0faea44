"""How `type: transformers` reads a config, and which models it packs conversations for."""

import peft
import pytest
import torch
import transformers

from muond._worker.failures import Refusal
from muond._worker.language import LanguageModel
from muond._worker.qk_clip import QkClip
from muond.optim.routes import route
from muond.optim.settings import resolve

SIZES = {
    "vocab_size": 64, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0,
}  # fmt: skip
LINEAR = {"rope_type": "linear", "factor": 2.0}


def built(model, trains=False):
    job = {
        "model": model,
        "data": {"sequence_length": 64},
        "training": {"activation_checkpointing": False},
        "resources": {"weights": "replicated"},
    }
    return LanguageModel(job, trains)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (
            {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
            {"rope_type": "dynamic", "factor": 4},
        ),
        ({"rope_parameters": {"factor": 4.0}}, {"factor": 4}),
        ({"rope_theta": 5.0}, {"rope_theta": 5}),
    ],
)
def test_an_override_leaves_its_neighbours(tmp_path, given, wanted):
    rope = LINEAR | {"rope_theta": 1e6}
    transformers.LlamaConfig(**SIZES, rope_parameters=dict(rope)).save_pretrained(tmp_path)
    found = built({"from": str(tmp_path), "config": given}).runner.root.config.rope_parameters
    assert {key: found[key] for key in rope} == rope | wanted


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {"sliding_window": 20}),
        ("llama4_text", {"attention_chunk_size": 24, "moe_layers": [], "intermediate_size_mlp": 8}),
    ],
)
def test_packing_is_checked_past_a_window_or_a_chunk(family, keys):
    """Only later releases of transformers begin Llama 4's chunks anew with each conversation."""
    model = built({"config": {"model_type": family} | SIZES | keys}, trains=True)
    net, places = model.runner.root.eval(), torch.cat([torch.arange(7), torch.arange(50)])[None]
    with torch.no_grad():
        packed = net(places, position_ids=places, use_cache=False).logits[:, 7:]
        packs = packed.allclose(net(places[:, 7:], use_cache=False).logits, atol=1e-5)
    assert packs or family == "llama4_text"
    try:
        model.check_packing()
    except Refusal:
        assert not packs
    else:
        assert packs


SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
QWEN = EXPERTS | {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LORA = {"rank": 2, "alpha": 6, "dropout": 0}


def trained(model):
    return {name: p.shape for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize(("family", "keys"), [("qwen2_moe", QWEN), ("olmoe", EXPERTS)])
def test_the_usual_targets_reach_the_experts_as_in_peft(family, keys):
    runner = built(
        {"config": {"model_type": family} | SIZES | keys, "lora": LORA | {"targets": SEVEN}}
    ).runner
    config = transformers.AutoConfig.for_model(family, **SIZES | keys)
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    peft.get_peft_model(theirs, peft.LoraConfig(r=2, lora_alpha=6, target_modules=SEVEN))
    assert trained(runner.root) == trained(theirs)
    scales = [
        [m.scaling for m in own.modules() if hasattr(m, "lora_A")] for own in (runner.root, theirs)
    ]
    assert scales[0] == scales[1]
    of_experts = [w.described for w in runner.weights if ".experts." in w.described.name]
    assert [len(own.blocks) for own in of_experts if not own.frozen] == [3] * 4
    second = [own for own in of_experts if ".lora_B." in own.name]
    settings = resolve({}, {}, [])
    for own in route(second, settings):
        assert own.scale(settings, own.matrix_rows[0]) == (own.shape[0] * 3 / own.shape[1]) ** 0.5


@pytest.mark.parametrize(
    ("family", "keys", "reached"),
    [
        ("llama4_text", SIZES | {"num_local_experts": 2}, "feed_forward.experts.lora_B"),
        ("mamba", {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1}, "in_proj.lora_B"),
    ],
)
@pytest.mark.parametrize("targets", [{}, {"targets": ["all-linear"]}])
def test_the_default_targets_all_train(family, keys, reached, targets):
    keys = {"config": {"model_type": family} | keys, "lora": LORA | targets}
    model = built(keys, trains=True).runner.root
    model(torch.arange(9)[None], use_cache=False).logits.square().sum().backward()
    factors = {name: p.grad for name, p in model.named_parameters() if ".lora_B." in name}
    assert any(reached in name for name in factors) and not any(
        "router" in name for name in factors
    )
    assert [
        name for name, gradient in factors.items() if gradient is None or not gradient.any()
    ] == []


@pytest.mark.parametrize(
    ("family", "keys", "adapter"),
    [
        ("llama", {}, {"use_dora": True, "rank_pattern": {"q_proj": 3}}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head", "norm"]}),
        ("olmoe", EXPERTS, {}),
    ],
)
def test_a_stored_adapter_gives_pefts_logits_and_trains_what_peft_would(
    tmp_path, family, keys, adapter
):
    config = transformers.AutoConfig.for_model(family, **SIZES | keys)
    base = transformers.AutoModelForCausalLM.from_config(config)
    base.save_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=SEVEN, **adapter))
    for parameter in filter(lambda p: p.requires_grad, theirs.parameters()):
        parameter.data += torch.randn_like(parameter) / 4
    theirs.save_pretrained(tmp_path / "adapter")
    lora = {"from": str(tmp_path / "adapter"), "dropout": 0}
    ours = built({"from": str(tmp_path / "base"), "lora": lora}, trains=True).runner.root
    tokens = torch.arange(9)[None]
    torch.testing.assert_close(ours(tokens).logits, theirs(tokens).logits)
    assert sorted(trained(ours).values()) == sorted(trained(theirs).values())


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("phi3", {}),
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_qk_clip_leaves_the_logits_and_knows_each_heads_rows(family, keys):
    torch.manual_seed(0)
    language = built({"config": {"model_type": family} | SIZES | keys}, trains=True)
    model, tokens = language.runner.root, torch.randint(64, (2, 300))
    expected = model(tokens).logits
    clip = QkClip(model, {own.parameter: own.described for own in language.runner.weights})
    assert model(tokens).logits.equal(expected)
    before = clip.take_largest()
    for parameter, heads in clip.heads_by_row.items():
        parameter.data[heads == 2] /= 2
    model(tokens)
    torch.testing.assert_close(clip.take_largest(), before * torch.tensor([1, 0.25]))


@pytest.mark.parametrize(("family", "words"), [("qwen3", "has a norm"), ("gpt_neox", "has none")])
def test_qk_clip_is_refused_where_it_would_not_work(family, words):
    runner = built({"config": {"model_type": family} | SIZES}).runner
    with pytest.raises(Refusal, match=words):
        QkClip(runner.root, {own.parameter: own.described for own in runner.weights})


def test_a_cap_on_the_attention_logits_is_applied(tmp_path):
    config = transformers.Gemma2Config(**SIZES, attn_logit_softcapping=0.1, initializer_range=1.0)
    capped = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    capped.save_pretrained(tmp_path)
    tokens = torch.randint(64, (2, 30))
    ours = built({"from": str(tmp_path)}, trains=True).runner.root
    torch.testing.assert_close(ours(tokens).logits, capped(tokens).logits)
