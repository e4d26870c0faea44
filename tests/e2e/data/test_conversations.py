"""Jobs on conversations, against `transformers` on each conversation alone."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from support import checkpoints
from support.chats import (
    chat_job,
    expected,
    made_up_chats,
    mean_loss,
    one_epoch_a_step,
    save_chats,
    save_tokenizer,
    write_jsonl,
)
from support.daemon import TINY_JOB, changed
from support.families import random_model

CHATS = made_up_chats(14)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    tokenizer = save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    return [expected(tokenizer, chat) for chat in CHATS]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {}),
        ("llama", {"data.packing": False, "data.loss_on": "all"}),
        ("mistral", {"resources.ranks": 2}),
        ("gpt2", {}),
        ("llama", {"model.type": "transformers"}),
    ],
)
def test_the_loss_and_gradients_are_those_of_each_conversation_alone(
    muond, tmp_path, samples, family, keys
):
    path = save_chats(tmp_path / "a.chats", samples)
    model, job = chat_job(tmp_path, path, keys | {"training.steps": 1}, family)
    job = one_epoch_a_step(muond, job)
    assert (job["training"]["batch_size"] < len(CHATS)) == keys.get("data.packing", True)
    run = muond.train(job)
    if "data.loss_on" in keys:
        samples = [(tokens, [True] * len(tokens)) for tokens, _ in samples]
    loss = mean_loss(model, samples)
    assert run["loss"] == pytest.approx(loss.item(), abs=1e-5)
    loss.backward()
    ours = checkpoints.state(run["checkpoints"][0], "momentum")
    for name, parameter in model.named_parameters():
        theirs = parameter.grad.T if ".h." in name and parameter.dim() == 2 else parameter.grad
        torch.testing.assert_close(ours[name], theirs, rtol=1e-4, atol=2e-6)


@pytest.mark.slow
def test_a_model_that_cannot_keep_conversations_apart_is_refused_packing(muond, tmp_path, samples):
    config = {
        "model_type": "bloom",
        "vocab_size": 301,
        "hidden_size": 16,
        "n_layer": 1,
        "n_head": 2,
    }
    keys = {"model": {"type": "transformers", "config": config}}
    _, job = chat_job(tmp_path, save_chats(tmp_path / "a.chats", samples), keys)
    assert "set data.packing: false" in muond.train(job, status=1)["error"]
    assert muond.train(changed(job, {"data.packing": False}))["state"] == "succeeded"


def test_what_is_cut_or_dropped_is_counted_and_the_rest_is_scored(muond, tmp_path, samples):
    unanswered = samples[0][0], [False] * len(samples[0][0])
    path = save_chats(tmp_path / "a.chats", [unanswered, *samples])
    model, job = chat_job(tmp_path, path, {"data.sequence_length": 26})
    kept = [(tokens[:27], marks[:27]) for tokens, marks in samples if any(marks[:27])]
    lost = [len(tokens) - 27 for tokens, marks in samples if any(marks[:27]) and len(tokens) > 27]
    assert len(lost) > 0 and len(kept) < len(samples)
    plan = muond.json("plan", muond.write(job))
    counts = plan["conversations"][0]
    assert (counts["cut"], counts["cut_tokens"]) == (len(lost), sum(lost))
    assert counts["dropped"] == 1 + len(samples) - len(kept)
    assert f"{len(lost)} conversations lost {sum(lost)} tokens" in plan["notes"][0]
    run = muond.train(job)
    found = muond.json("eval", run["id"], "--step=0")
    assert found["targets"] == counts["targets"] == sum(sum(marks) for _, marks in kept)
    assert found["val_loss"] == pytest.approx(mean_loss(model, kept).item(), abs=1e-5)


def test_packing_wastes_under_three_percent(muond, tmp_path):
    lengths = np.random.default_rng(0).lognormal(5.8, 0.8, 2000).astype(int).clip(20, 2049)
    path = save_chats(tmp_path / "a.chats", (([7] * n, [True] * n) for n in lengths))
    job = changed(TINY_JOB, {"data": {"train": path, "sequence_length": 2048}})
    (counts,) = muond.json("plan", muond.write(job))["conversations"]
    assert counts["tokens"] == (lengths - 1).sum()
    assert counts["unused"] == pytest.approx(1 - counts["tokens"] / 2048 / counts["sequences"])
    assert 0 <= counts["unused"] < 0.03


def test_a_mixture_scores_each_source_with_the_same_bits_on_any_ranks(muond, tmp_path, samples):
    text = np.random.default_rng(0).integers(301, size=700)
    np.save(tmp_path / "books.npy", text)
    np.save(tmp_path / "held.npy", text[:30])
    chats = save_chats(tmp_path / "a.chats", samples)
    mixture = [
        {"train": chats, "validation": chats, "name": "chat", "weight": 2},
        {"train": str(tmp_path / "books.npy"), "validation": str(tmp_path / "held.npy")},
    ]
    keys = {"data": {"mixture": mixture, "sequence_length": 160}, "training.steps": 4}
    _, job = chat_job(tmp_path, chats, keys | {"training.micro_batch_size": 1})
    run = muond.train(job)
    sharded = {"resources.ranks": 3, "resources.weights": "sharded"}
    other = muond.resume(muond.train(changed(job, sharded), "--until=2"), {"resources.ranks": 2})
    assert muond.trajectory(other) == muond.trajectory(run)

    muond.ctl("export", run["id"], tmp_path / "export")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    book = [(text[:30].tolist(), [True] * 30)]
    assert (run["scalars"], run["val_loss"]) == (
        {
            "val_chat/loss": pytest.approx(mean_loss(model, samples).item(), abs=1e-5),
            "val_books/loss": pytest.approx(mean_loss(model, book).item(), abs=1e-5),
        },
        pytest.approx(mean_loss(model, samples + book).item(), abs=1e-5),
    )


def test_from_a_chat_file_and_a_name_on_the_hub_to_an_export(own_muond):
    """The Hub's own cache stands for it, as it does for a user without a network."""
    daemon, folder = own_muond, own_muond.folder
    repository, commit = folder / "hub/models--acme--tiny", "1" * 40
    tokenizer = save_tokenizer(repository / "snapshots" / commit)
    model = random_model("llama", vocab_size=301, max_position_embeddings=200)
    model.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    daemon.env |= {"HF_HUB_CACHE": str(folder / "hub"), "HF_HUB_OFFLINE": "1"}
    write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])

    told = daemon.ctl("init", "--from=acme/tiny", "--data=chats.jsonl").stderr
    assert "tokenizing chats.jsonl" in told
    planned = daemon.ctl("plan", "job.yaml")
    command = [sys.executable, "-m", "muond", "tokenize", "chats.jsonl", "--tokenizer=acme/tiny"]
    subprocess.run(command, cwd=folder, env=daemon.env, check=True)
    assert len([*(daemon.home / "tokens").glob("[!.]*")]) == 1
    assert f"assistant\n  «{CHATS[0][1]['content']}<|end|>»" in planned.stdout
    last = "--set=data={validation_fraction: 0.02, validation_split: end}"
    run = daemon.json("submit", "job.yaml", last, "--until=1", "--wait")
    epoch = daemon.json("plan", "job.yaml", last)["epoch_samples"]
    assert (run["steps"], run["job"]["model"]["revision"]) == (10 * epoch, commit)
    assert run["job"]["model"]["lora"]["train_embeddings"], "the model stops at another token"
    assert daemon.json("eval", run["id"], "--step=0")["val_loss"] == pytest.approx(
        mean_loss(model, [expected(tokenizer, CHATS[-1])]).item(), abs=1e-5
    )

    # The name moves on, and the file changes and comes back. The run stays with what it had.
    (repository / "refs/main").write_text("2" * 40)
    assert "cannot be downloaded" in daemon.ctl("plan", "job.yaml", status=2).stderr
    good = (folder / "chats.jsonl").read_text()
    (folder / "chats.jsonl").write_text(good.replace("user", "system", 1))
    assert "data.train gives other tokens" in daemon.ctl("resume", run["id"], status=2).stderr
    (folder / "chats.jsonl").write_text(good)
    assert daemon.resume(run)["job"]["data"]["tokenized"] == run["job"]["data"]["tokenized"]
    assert daemon.json("fork", run["id"], "--set=training.steps=99", "--wait")["step"] == 99

    daemon.ctl("export", run["id"], "tuned")
    talk = transformers.pipeline("text-generation", str(folder / "tuned"))
    assert talk(CHATS[0][:1], max_new_tokens=2)[0]["generated_text"][-1]["role"] == "assistant"
    stops = json.loads((folder / "tuned/generation_config.json").read_text())["eos_token_id"]
    assert stops == [2, tokenizer.convert_tokens_to_ids("<|end|>")]


@pytest.mark.slow
def test_init_sizes_the_job_by_its_data(muond, tmp_path):
    save_tokenizer(tmp_path / "tokenizer")
    random_model("llama", vocab_size=301, max_position_embeddings=4096).save_pretrained(
        tmp_path / "model"
    )
    long = [CHATS[0][0], {"role": "assistant", "content": "zq " * 600}]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": own} for own in [*made_up_chats(3000), long]])
    places = [
        f"--from={tmp_path}/model",
        f"--tokenizer={tmp_path}/tokenizer",
        f"--data={tmp_path}/a.jsonl",
    ]
    muond.ctl("init", tmp_path / "job.yaml", "--full", *places)
    plan = muond.json("plan", tmp_path / "job.yaml")
    assert plan["notes"] == [] and {own["route"] for own in plan["parameters"]} == {"adamw"}
    training, (trained, held_out) = plan["job"]["training"], plan["conversations"]
    assert max(trained["longest"], held_out["longest"]) > 1024 and held_out["conversations"] == 150
    assert training["steps"] >= 70 and 8 <= training["steps"] // training["eval_every"] <= 10
    assert plan["job"]["checkpoint"]["keep_best"] == 1


@pytest.mark.slow
def test_a_run_keeps_its_template_and_follows_its_model(muond, tmp_path):
    trained_with = save_tokenizer(tmp_path / "model").chat_template
    data = write_jsonl(tmp_path / "a.jsonl", [{"messages": own} for own in CHATS])
    model, job = chat_job(tmp_path, data, {"data.tokenizer": str(tmp_path / "model")})
    run = muond.train(job)
    (tmp_path / "model").rename(tmp_path / "moved")
    assert muond.json("eval", run["id"], f"--set=model.from={tmp_path}/moved")["step"] == 2
    (tmp_path / "moved").rename(tmp_path / "model")

    model.lm_head.weight.data += 1
    model.save_pretrained(tmp_path / "model")
    assert "has changed" in muond.ctl("eval", run["id"], "--step=0", status=2).stderr
    endless = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (tmp_path / "model/chat_template.jinja").write_text(endless)
    muond.ctl("export", run["id"], tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == trained_with


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.loss_on": "answers"}, "the data is running text"),
        ({"data.text_field": "body"}, "data.text_field: needs data.tokenizer"),
        ({"data.tokenizer": "missing"}, "data.tokenizer: there is no tokenizer at"),
        ({"training.epochs": 2}, "stands beside training.steps"),
        ({"model.revision": "main"}, "goes with an OWNER/NAME"),
    ],
)
def test_keys_that_cannot_work_are_refused_by_name(muond, keys, message):
    assert message in muond.refusal(changed(TINY_JOB, keys))
