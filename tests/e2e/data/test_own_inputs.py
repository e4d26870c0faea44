"""A run keeps its tokenizer, its day and its tokens, whatever becomes of what it was given."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers

from muond._tokenize.cache import Cache, Source
from muond._tokenize.encoder import Options
from muond._tokenize.token_files import write_chats
from support.chats import (
    TEMPLATES,
    chat_job,
    expected,
    made_up_chats,
    mean_loss,
    save_chats,
    save_tokenizer,
    write_jsonl,
)
from support.daemon import TINY_JOB, Daemon, changed

CHATS = made_up_chats(14)


@pytest.mark.slow
def test_a_backup_resumes_and_exports_without_the_tokenizer_or_the_cache(own_muond, tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", "an end of text after the last turn")
    source = "{{ strftime_now('%d %b %Y') }}" + TEMPLATES["turns"]
    (tmp_path / "own.jinja").write_text(source)
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    keys = {"data.tokenizer": "tokenizer", "data.chat_template": "own.jinja"}
    _, job = chat_job(tmp_path, data, keys | {"data.date": "2001-02-03"}, "qwen3")
    (tmp_path / "model/preprocessor_config.json").write_text("{}")
    paused = own_muond.train(job, "--until=1")
    assert "also trained on" in paused["warnings"][0]
    own_muond.ctl("backup", tmp_path / "other/home")
    shutil.rmtree(tmp_path / "tokenizer")
    for gone in ("own.jinja", "model/preprocessor_config.json"):
        (tmp_path / gone).unlink()
    cached = Path(paused["job"]["data"]["tokenized"][0]["folder"], "conversations.chats")
    cached.write_bytes(bytes(cached.stat().st_size))
    run = own_muond.resume(paused)

    with contextlib.closing(Daemon(tmp_path / "other")) as other:
        assert other.trajectory(other.resume(paused)) == own_muond.trajectory(run)
        other.ctl("export", run["id"], tmp_path / "out")
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert exported.chat_template == source and (tmp_path / "out/preprocessor_config.json").exists()
    asked = {
        "return_assistant_tokens_mask": True,
        "chat_template": "03 Feb 2001" + TEMPLATES["turns"],
    }
    found = [exported.apply_chat_template(chat, **asked) for chat in CHATS]
    samples = [(own["input_ids"], list(map(bool, own["assistant_masks"]))) for own in found]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert mean_loss(model, samples).item() == pytest.approx(run["val_loss"], abs=1e-5)
    assert tokenizer.convert_tokens_to_ids("<|end|>") in model.generation_config.eos_token_id

    write_jsonl(Path(data), [{"messages": chat} for chat in CHATS[::-1]])
    assert (
        "files of data.validation have changed" in own_muond.ctl("eval", run["id"], status=2).stderr
    )
    again = own_muond.json("eval", run["id"], f"--set=data.validation={data}")
    assert again["val_loss"] == pytest.approx(run["val_loss"], abs=1e-5)

    for lock in (own_muond.home / "tokens").glob(".*.lock"):
        os.utime(lock, (0, 0))
    own_muond.ctl("delete", own_muond.train(TINY_JOB)["id"])
    (kept,) = (own_muond.home / "tokens").glob("[!.]*")
    assert str(kept) == run["job"]["data"]["tokenized"][0]["folder"]
    own_muond.ctl("delete", run["id"])
    assert os.listdir(own_muond.home / "tokens") == []


def test_a_run_of_an_earlier_release_keeps_its_tokens_or_says_so(own_muond, tmp_path):
    """Its entry in the cache has that release's name and files, and tokens that today's lack."""
    tokenizer = save_tokenizer(tmp_path / "model")
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    tokens = own_muond.home / "tokens"
    cache = Cache(tokens, Options(tmp_path / "model"), print)
    _, job = chat_job(tmp_path, data, {"data.validation": None, "training.steps": 3})
    (entry := tokens / cache.name_in_release_0_2(Source([Path(data)]))).mkdir(parents=True)
    save_chats(entry / "conversations.chats", [expected(tokenizer, chat) for chat in CHATS[1:]])
    (entry / ".summary.json").write_text('{"tokens": 1, "vocab_size": 301, "end_of_turn": 3}')
    on_tokens = changed(job, {"data.train": str(entry), "rules_of": "0.2"})
    paused, unbroken = (own_muond.train(on_tokens, f"--until={step}") for step in (1, 2))
    own_muond.ctl("shutdown")

    folder = Path(paused["run_dir"])
    record = json.loads((folder / "record.json").read_text())
    del record["format_version"]
    for stored in (record["run"]["job"], record["written_job"]):
        del stored["rules_of"]
        stored["data"] |= {"train": [data], "tokenizer": str(tmp_path / "model")}
    record["run"]["job"]["data"]["tokenized"] = [{"source": "data.train", "folder": str(entry)}]
    record["revision"] = int(record["revision"]) + 1
    (folder / "record.json").write_text(json.dumps(record))
    shutil.rmtree(folder / "tokenizer")

    kept = own_muond.resume(paused, {}, "--until=2")
    assert (kept["fingerprint"], kept["warnings"]) == (
        unbroken["fingerprint"],
        unbroken["warnings"],
    )
    shutil.rmtree(tokens)
    run = own_muond.resume(paused)
    assert run["state"] == "succeeded" and "from step 2 on the run differs" in str(run["warnings"])


@pytest.mark.slow
def test_a_tokenizer_that_the_export_would_not_load_is_refused(muond, tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS])
    _, job = chat_job(tmp_path, data, {"data.tokenizer": str(tmp_path / "tokenizer")}, "qwen2")
    assert "would load it as a Qwen2Tokenizer" in muond.refusal(job)


def test_whole_records_from_all_over_a_sorted_file_are_held_out(muond, tmp_path):
    """A record has two texts, of 2 and 1,000 inputs in the first half and of 1 and 100 after."""
    lengths = [(3, 1001)] * 100 + [(2, 101)] * 100
    records = ([np.full(length, 2**31 + 7, "u4") for length in own] for own in lengths)
    write_chats(records, tmp_path / "a.chats", [])
    data = {"train": str(tmp_path / "a.chats"), "validation_fraction": 0.2, "sequence_length": 1000}
    job = muond.write(changed(TINY_JOB, {"data": data}))

    def of_first_half(*settings):
        held = muond.json("plan", job, *(f"--set={own}" for own in settings))["conversations"][1]
        count, rest = divmod(held["tokens"] - 40 * 101, 1002 - 101)
        assert (held["conversations"], rest) == (80, 0)
        return count

    assert 12 <= of_first_half() == of_first_half("training.seed=9") <= 28
    assert of_first_half("data.validation_split=end") == of_first_half("rules_of=0.2") == 0


def test_a_shard_of_zeros_is_questioned(muond, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(900) % 256)
    np.save(tmp_path / "b.npy", np.zeros(900, int))
    (note,) = muond.json("plan", muond.write(changed(TINY_JOB, {"data.train": str(tmp_path)})))[
        "notes"
    ]
    assert "b.npy seems to hold one token over and over" in note
