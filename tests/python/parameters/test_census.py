"""A fixed sample of benchmarks/census.py, and the faults that the census must be able to find."""

from dataclasses import replace

import pytest

from support import census, zoo

SAMPLE = """
    causal/gpt2 causal/gpt_oss causal/mamba causal/deepseek_v3 causal/qwen3_next masked/bert
    masked/modernbert seq2seq/t5 vision/swin vision/convnext audio/wav2vec2 speech/whisper
    timm/vit_tiny_patch16_224 timm/resnet18 timm/deit_tiny_distilled_patch16_224 timm/levit_128
    timm/mobilenetv3_small_050 timm/inception_v3 timm/cait_xxs24_224
    torchtitan/llama3 torchtitan/deepseek_v3
"""


@pytest.mark.parametrize("name", SAMPLE.split())
def test_the_routes_are_those_of_the_trace(name):
    if name.startswith("torchtitan") and not zoo.CAN_IMPORT_TITAN:
        pytest.skip("torchtitan needs a later PyTorch")
    counts, faults = census.examine(name)
    assert counts["hidden"] > 3 and counts["head"] + counts["embedding"] > 0
    assert [fault for fault, why in faults.items() if not why] == []


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("timm/resnet18", {"role": "undeclared"}, "fc.weight head on Muon"),
        ("timm/vit_tiny_patch16_224", {"role": "undeclared"}, "pos_embed table on Muon"),
        ("causal/gpt_oss", {"role": "undeclared"}, "router.weight router on Muon"),
        ("causal/gpt2", {"role": "undeclared"}, "wpe.weight embedding on Muon"),
        ("causal/gpt2", {"role": "head"}, "c_fc.weight hidden on AdamW"),
        (
            "causal/gpt2",
            {"outputs": (), "blocks": (), "is_interleaved": False},
            "c_proj.weight other",
        ),
    ],
)
def test_a_wrong_description_is_found(monkeypatch, name, change, fault):
    describe = census.describe
    monkeypatch.setattr(
        census,
        "describe",
        lambda model: {p: replace(d, **change) for p, d in describe(model).items()},
    )
    assert any(fault in line and not why for line, why in census.examine(name)[1].items())
