"""A step's samples, its losses when it is computed again, and a fork without it."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from support.chats import (
    chat_job,
    expected,
    made_up_chats,
    save_tokenizer,
    summed_loss,
    write_jsonl,
)
from support.daemon import TINY_JOB, changed, made_up_text
from support.tasks import task_job


def places(muond, run, step):
    return [s["offset"] for s in muond.json("explain", run["id"], f"--step={step}")["samples"]]


def files_of(run):
    return {p: p.stat().st_mtime_ns for p in Path(run["run_dir"]).rglob("*") if p.is_file()}


def test_a_spike_leads_to_its_sample_and_a_fork_goes_on_without_it(muond, tmp_path):
    text = "ab" * 4000 + "unheard of words" + "ab" * 4000
    (tmp_path / "calm.txt").write_text(text)
    keys = {
        "data": {"train": str(tmp_path / "calm.txt"), "sequence_length": 16},
        "training.steps": 124, "training.adamw": {"lr": 0.03}, "model.num_hidden_layers": 1,
        "checkpoint": {"every": 20, "keep": 9}, "resources.ranks": 2,
    }  # fmt: skip
    run = muond.train(changed(TINY_JOB, keys))
    (spike,) = muond.json("explain", run["id"])["findings"]
    assert spike["cause"] == "spike" and run["warnings"][-1].startswith(spike["evidence"])

    step, before = spike["step"], files_of(run)
    done = muond.ctl("explain", run["id"], f"--step={step}", "--recompute", "--json")
    found = json.loads(done.stdout)
    assert done.stderr.startswith("recomputing") and files_of(run) == before
    assert found["recomputed"]["loss"] == muond.metrics(run)[step - 1]["loss"]
    assert found["recomputed"]["matches"] and found["notes"] == []
    assert found["recomputed"]["from_step"] == (step - 1) // 20 * 20
    assert all(s["text"] == text[s["offset"] :][:17] for s in found["samples"])
    assert max(found["samples"], key=lambda s: s["loss"])["offset"] == 8000

    fork = muond.json("fork", run["id"], f"--set=data.skip_steps=[[{step},{step}]]", "--wait")
    assert fork["forked_from"]["step"] == found["recomputed"]["from_step"]
    assert muond.json("explain", fork["id"])["findings"] == []
    assert places(muond, fork, step) == places(muond, run, step + 1)


@pytest.mark.slow
def test_skips_name_the_steps_of_the_parent_and_keep_the_bits(muond):
    plain = muond.train(TINY_JOB)
    job = changed(TINY_JOB, {"data.skip_steps": [[3, 4], [8, 8]], "checkpoint.every": 5})
    first = muond.train(changed(job, {"checkpoint.keep": 9}))
    assert [places(muond, first, step) for step in (2, 3, 5, 6)] == [
        places(muond, plain, step) for step in (2, 5, 7, 9)
    ]
    shaken = muond.resume(muond.train(job, "--until=2"), {"resources.ranks": 3})
    assert muond.trajectory(shaken) == muond.trajectory(first)
    second = muond.json("fork", first["id"], "--set=data.skip_steps=[[7,8]]", "--wait")
    assert second["forked_from"]["step"] == 5
    assert [places(muond, second, step) for step in (6, 7)] == [
        places(muond, first, step) for step in (6, 9)
    ]
    assert muond.json("explain", second["id"], "--step=8", "--recompute")["recomputed"]["matches"]
    again = muond.json("fork", plain["id"], "--set=data.skip_steps=[[3,4],[8,8]]", "--wait")
    assert again["fingerprint"] == first["fingerprint"] and "from the start" in again["warnings"][0]
    for steps in ([3, 4], [[4, 3]], [[0, 1]], "3-4", [[1.5, 2]], [[30, 31]]):
        assert "data.skip_steps" in muond.refusal(changed(TINY_JOB, {"data.skip_steps": steps}))


@pytest.mark.parametrize("kind", ["llama", pytest.param("transformers", marks=pytest.mark.slow)])
def test_conversations_have_their_lines_and_losses_and_prompts_their_answers(muond, tmp_path, kind):
    tokenizer, chats = save_tokenizer(tmp_path / "model"), made_up_chats(14)
    chats[3][1]["content"] += " \u00e9\u4e2d"
    (tmp_path / "data").mkdir()
    for name, own in (("a", chats[:6]), ("b", chats[6:])):
        write_jsonl(tmp_path / f"data/{name}.jsonl", [{"messages": chat} for chat in own])
    prompts = ["tea", "one more", "no"]
    keys = {
        "data.tokenizer": str(tmp_path / "model"), "model.type": kind, "resources.ranks": 2,
        "training.samples": {"prompts": prompts, "max_tokens": 6}, "resources.weights": "sharded",
    }  # fmt: skip
    model, job = chat_job(tmp_path, tmp_path / "data", keys)
    run = muond.train(job)
    found = muond.json("explain", run["id"], "--step=1", "--recompute")
    assert found["recomputed"]["matches"] and len(found["samples"]) > 4
    for sample in found["samples"]:
        line = Path(sample["file"]).read_text().splitlines()[sample["line"] - 1]
        tokens, is_target = expected(tokenizer, json.loads(line)["messages"])
        assert tokenizer.decode(tokens).startswith(sample["text"]) and len(sample["text"]) > 30
        loss, count = summed_loss(model, tokens, is_target)
        assert (sample["loss"], sample["targets"]) == pytest.approx((loss.item() / count, count))

    muond.ctl("export", run["id"], tmp_path / "out")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for prompt, sample in zip(prompts, run["samples"][0]["texts"], strict=True):
        given = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        answer = trained.generate(**given, max_new_tokens=6)[0, given.input_ids.shape[1] :]
        assert sample == {"name": prompt, "text": tokenizer.decode(answer).removesuffix("<|end|>")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SentencePieceBPETokenizer", "SentencePieceUnigramTokenizer"])
def test_a_long_text_has_its_lines(muond, tmp_path, kind):
    draw, words = random.Random(0), made_up_text(5000).split()
    lines = [" ".join(draw.choices(words, k=12)) for _ in range(9000)]
    (tmp_path / "long.txt").write_text("\n".join(lines))
    own = getattr(tokenizers.implementations, kind)()
    own.normalizer = tokenizers.normalizers.NFC()
    more = {"unk_token": "<unk>"} if "Unigram" in kind else {}
    own.train_from_iterator(["\n".join(lines[:99])], 90, special_tokens=["<unk>", "</s>"], **more)
    own.save(str(tmp_path / "tokenizer.json"))
    keys = {"data.train": str(tmp_path / "long.txt"), "data.tokenizer": str(tmp_path)}
    run = muond.train(changed(TINY_JOB, keys | {"training.steps": 1}))
    for sample in muond.json("explain", run["id"], "--step=1")["samples"]:
        rest = "\n".join(lines[sample["line"] - 1 :][:4])
        assert 0 <= rest.find(sample["text"]) <= len(lines[sample["line"] - 1])


def test_bytes_continue_a_prompt_as_in_transformers(muond, tmp_path):
    keys = {"training.samples": {"prompts": "the", "max_tokens": 12}, "training.eval_every": 10}
    run = muond.train(changed(TINY_JOB, keys))
    assert run["fingerprint"] == muond.train(TINY_JOB)["fingerprint"]
    muond.ctl("export", run["id"], tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokens = model.generate(torch.tensor([[*b"the"]]), max_new_tokens=12)[0, 3:]
    assert [row["step"] for row in run["samples"]] == [10, 20]
    assert run["samples"][1]["texts"][0]["text"] == bytes(tokens.tolist()).decode()


@pytest.mark.parametrize(
    ("keys", "cause", "key"),
    [
        ({}, None, None),
        ({"training.muon.lr": 1}, "rate_too_high", "training.muon.lr"),
        ({"training.adamw.lr": 0.5}, "rate_too_high", "training.adamw.lr"),
        ({"training.muon.lr": 1e9, "training.steps": 5}, "rate_too_high", "training.muon.lr"),
        ({"training.muon.lr": 2e-5}, "rate_too_low", "training.muon.lr"),
        ({"training.adamw.lr": 1e-7}, "rate_too_low", "training.adamw.lr"),
        ({"training.max_grad_norm": 1e-12}, "collapsed_update", "training.max_grad_norm"),
        ({"training.muon.eps": 10}, "collapsed_update", "training.muon.eps"),
        ({"training.adamw.eps": 1}, "collapsed_update", "training.adamw.eps"),
        ({"training.muon.weight_decay": 30}, "decay_too_high", "training.muon.weight_decay"),
    ],
)
def test_a_diagnosis_names_the_cause_first_and_the_run_has_warned_of_it(muond, keys, cause, key):
    job = changed(TINY_JOB, {"training.steps": 64} | keys)
    run = muond.resume(muond.train(job, "--until=3"))
    findings = muond.json("explain", run["id"])["findings"]
    assert [(f["cause"], f["key"]) for f in findings[:1]] == ([(cause, key)] if cause else [])
    assert all(any(f["advice"] in own for own in run["warnings"]) for f in findings[:1])
    assert cause or run["warnings"] == []


@pytest.mark.slow
def test_an_easy_first_batch_of_a_noisy_task_is_no_divergence(muond, tmp_path):
    lines = """
    def loss(net, batch):
        noise = 0.6 if muond.step().number == 1 else (0.8, 2, 1.2, 3)[muond.step().number % 4]
        return noise + 1e-3 * (net(batch[0]) - batch[1]).square().mean()
    """
    run = muond.train(task_job(tmp_path, lines, {"training.steps": 16}))
    assert muond.json("explain", run["id"])["findings"] == []


def test_a_fork_into_the_end_of_a_schedule_has_no_rate_that_is_too_low(muond):
    paused = muond.train(changed(TINY_JOB, {"training.steps": 700}), "--until=645")
    fork = muond.json("fork", paused["id"], "--wait")
    assert muond.json("explain", fork["id"])["findings"] == []


def test_a_sweep_and_a_list_go_by_the_goal(muond):
    keys = {"training.best": {"metric": "val_loss", "goal": "max"}, "training.eval_every": 5}
    grid = "--grid=training.adamw.lr=0.003,0.0003,0.01"
    found = muond.json("sweep", muond.write(changed(TINY_JOB, keys)), grid)
    runs = muond.json("list", f"--label=sweep={found['id']}", "--sort=best")["runs"]
    assert [[run["id"]] for run in runs] == [row["runs"] for row in found["ranking"]]
    highest = [max(row["val_loss"] or 0 for row in muond.metrics(run)) for run in runs]
    assert [row["mean"] for row in found["ranking"]] == highest == sorted(highest, reverse=True)


def test_a_run_that_has_lost_its_metrics_stops_where_it_would_have(muond):
    keys = {"training.steps": 30, "training.eval_every": 2, "training.stop_after_evaluations": 4}
    job = changed(TINY_JOB, keys | {"training.best": {"metric": "val_loss", "goal": "max"}})
    whole, paused = muond.train(job), muond.train(job, "--until=6")
    Path(paused["run_dir"], "metrics.jsonl").write_text("")
    run = muond.resume(paused)
    assert (run["step"], run["best"]) == (10, whole["best"]) and whole["step"] == 10
    assert any("has lost the row of step 6" in warning for warning in run["warnings"])


def test_a_fork_takes_early_statistics(muond):
    parent = muond.train(changed(TINY_JOB, {"training.steps": 20}))
    fork = muond.json("fork", parent["id"], "--set=training.steps=27", "--wait")
    lines = muond.ctl("metrics", fork["id"], "--parameters").stdout.splitlines()
    assert {json.loads(line)["step"] for line in lines} >= {21, 22, 24, 27}
