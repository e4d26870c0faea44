"""Folders, token files and jobs as other tools and people leave them."""

import json

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from support.daemon import TINY_JOB, changed
from support.families import job_for, random_model

TOKENS = np.random.default_rng(0).integers(0, 300, 1000)
TOKEN_JOB = changed(TINY_JOB, {"model.vocab_size": 300, "training.steps": 5})


def rewrite(folder, change):
    path = folder / "model/model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("llama", marks=pytest.mark.slow)])
def test_stacked_experts_and_compiled_names_are_the_same_model(muond, tmp_path, family):
    model = random_model(family)
    job = job_for(model, tmp_path, {"model.type": "transformers"} if family == "llama" else {})
    expected = muond.train(job)
    as_held = {f"_orig_mod.{name}": own.clone() for name, own in model.state_dict().items()}
    assert any(own.dim() == 3 for own in as_held.values()) == (family == "qwen3_moe")
    rewrite(tmp_path, lambda _: as_held)
    assert muond.trajectory(muond.train(job)) == muond.trajectory(expected)


def test_a_tied_head_with_values_of_its_own_is_not_dropped(muond, tmp_path):
    job = job_for(random_model("llama", tie_word_embeddings=True), tmp_path)
    rewrite(tmp_path, lambda own: own | {"lm_head.weight": own["model.embed_tokens.weight"] + 0})
    muond.ctl("plan", muond.write(job))
    rewrite(tmp_path, lambda own: own | {"lm_head.weight": own["lm_head.weight"] * 2})
    assert "`model.tie_word_embeddings: false`" in muond.refusal(job)
    muond.ctl("plan", muond.write(job), "--set=model.tie_word_embeddings=false")


def test_json_without_a_tokenizer_is_not_taken_for_text(muond, tmp_path):
    (tmp_path / "chats.jsonl").write_text('{"messages": []}\n' * 2000)
    job = changed(TINY_JOB, {"data.train": str(tmp_path / "chats.jsonl")})
    assert "chats.jsonl is JSON, whose braces" in muond.refusal(job)
    assert muond.json("plan", muond.write(job), "--set=data.format=text")["notes"] == []


@pytest.mark.parametrize("kind", ["<u2", "<u4"])
def test_datatroves_folder_is_its_tokens(muond, tmp_path, kind):
    TOKENS.astype(kind).tofile(tmp_path / "000.ds")
    np.array([400, 1000], "<u8").tofile(tmp_path / "000.ds.index")
    (tmp_path / "000.ds.metadata").write_text(f"gpt2|{kind[-1]}\n1000\n1.00 kT")
    np.save(tmp_path / ".same.npy", TOKENS)
    found, expected = (
        muond.trajectory(muond.train(changed(TOKEN_JOB, {"data.train": str(path)})))
        for path in (tmp_path, tmp_path / ".same.npy")
    )
    assert found == expected


@pytest.mark.parametrize("name", ["train.bin", "train.npy", "train.tokens"])
def test_bare_tokens_of_an_unknown_width_name_the_way_out(muond, tmp_path, name):
    (TOKENS * 400).astype("<u4").tofile(tmp_path / name)
    keys = {"data.train": str(tmp_path / name), "model.vocab_size": 128256}
    job = muond.write(changed(TOKEN_JOB, keys))
    asked = muond.ctl("plan", job, status=None)
    assert "`data.format" in asked.stdout + asked.stderr
    assert muond.json("plan", job, "--set=data.format=uint32")["notes"] == []


def test_tokens_of_64_bits_and_compressed_text_are_named(muond, tmp_path):
    for name, cause in [("train.bin", "seem to have 64 bits"), ("train.txt.xz", "is compressed")]:
        TOKENS.tofile(tmp_path / name)
        assert cause in muond.refusal(changed(TOKEN_JOB, {"data.train": str(tmp_path / name)}))


def test_a_job_that_was_copied_from_a_page(muond):
    text = yaml.safe_dump(changed(TINY_JOB, {"name": "a\u00a0b"}), allow_unicode=True)
    expected = muond.json("plan", muond.write(text))["job"]
    swish = text.replace("model:\n", "model:\n  hidden_act: swish\n")
    for same in (
        text.replace("\n", "\r"),
        f"```yaml\n{text}```\n",
        f"\ufeff ~~~\n{text}~~~",
        swish,
    ):
        assert muond.json("plan", muond.write(same))["job"] == expected
    for slip in ("\n  seed:\u00a0", "\n  seed\u00a0: ", "\n\u00a0 seed: ", "\n  seed:\u202f"):
        line = text[: text.index("  seed: ")].count("\n") + 1
        refusal = muond.refusal(text.replace("\n  seed: ", slip))
        assert f":{line}: this line has a no-break space" in refusal
    assert (
        "no file or folder absent.txt" in muond.ctl("init", "new.yaml", "--data=absent.txt").stderr
    )


@pytest.mark.parametrize("kind", ["AdamW", "Adam"])
def test_deepmd_kits_other_optimizers_and_its_default_rate(muond, kind):
    blocks = {"optimizer": {"type": kind}, "learning_rate": {"start_lr": 1e-3}}
    job = TINY_JOB | blocks | {"training": {"steps": 5, "batch_size": 2}}
    adamw = muond.json("plan", muond.write(job))["job"]["training"]["adamw"]
    found = [adamw[key] for key in ("betas", "eps", "weight_decay")]
    assert found == [[0.9, 0.999], 1e-8, 0] and adamw["schedule"]["final_lr"] == 5e-8
    assert "a key of HybridMuon" in muond.refusal(job, "--set=optimizer.momentum=0.9")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_job_is_warned_if_transformers_will_not_load_its_export(muond, tmp_path, family):
    keys = {"model.hidden_size": 64, "model.num_attention_heads": 6, "model.head_dim": 8}
    run = muond.train(changed(TINY_JOB, keys | {"model.type": family, "training.steps": 5}))
    muond.ctl("export", run["id"], tmp_path)
    if family == "llama":
        assert "will not load this model's export" in run["warnings"][0]
        with pytest.raises(Exception, match="attention heads"):
            transformers.AutoConfig.from_pretrained(tmp_path)
    else:
        assert run["warnings"] == []
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2"])
def test_a_byte_models_export_has_a_tokenizer(muond, tmp_path, family):
    keys = {"model.type": family, "training.steps": 5}
    if family == "gpt2":
        keys["model.num_key_value_heads"] = None
    (tmp_path / "chat_template.jinja").write_text("of another model")
    muond.ctl("export", muond.train(changed(TINY_JOB, keys))["id"], tmp_path, "--force")
    talk = transformers.pipeline("text-generation", str(tmp_path))
    text = "".join(map(chr, range(1, 0x180))) + " 🙂\n\n  end"
    assert talk.tokenizer(text)["input_ids"] == list(text.encode())
    assert talk.tokenizer.decode(list(text.encode())) == text and not talk.tokenizer.chat_template
    first = talk.model(torch.tensor([list(b"the")])).logits[0, -1].argmax()
    assert talk("the", max_new_tokens=1, do_sample=False)[0]["generated_text"] == "the" + chr(first)
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 256
