"""Experts across ranks: a job ends as it does on one rank, wherever its experts lie."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from support import chats, checkpoints
from support.daemon import TINY_JOB, Daemon, as_flags, changed
from support.families import job_for, random_model
from support.mixtures import DEEPSEEK, QWEN, STEPS, across
from support.pretence import pretending_mpirun

slow = pytest.mark.slow


def outcome(muond, run):
    rows = muond.metrics(run)
    statistics = muond.ctl("metrics", run["id"], "--parameters").stdout
    more = [[row[key] for key in ("aux_loss", "val_loss_ema", "scalars")] for row in rows]
    return run["restarts"], muond.trajectory(run), more, statistics, run["samples"]


def assert_ends_as_on_one_rank(muond, job, *layouts, others=None):
    """The run takes each layout for a part of its steps."""
    others, last = others or muond, job["training"]["steps"]
    ends = [f"--until={last * part // len(layouts)}" for part in range(1, len(layouts) + 1)]
    run = others.train(changed(job, layouts[0]), ends[0])
    for keys, end in zip(layouts[1:], ends[1:], strict=True):
        run = others.resume(run, keys, end)
    assert run["state"] == "succeeded"
    assert outcome(others, run) == outcome(muond, muond.train(job))
    return run


def test_six_experts_on_groups_of_4_and_2_and_3(muond):
    samples = {"prompts": ["a", "the one", "so"], "max_tokens": 3}
    job = changed(DEEPSEEK, {"training.samples": samples, "training.ema.decay": 0.5})
    last = across(3, 3, weights="sharded", layout="rows")
    run = assert_ends_as_on_one_rank(muond, job, across(4, 4), across(4, 2), last)
    assert muond.json("explain", run["id"], "--step=4", "--recompute")["recomputed"]["matches"]


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        ({"training.lanes": 3, "training.activation_checkpointing": True}, across(4, 2)),
        ({"model.num_experts": 3, "training.batch_size": 4}, across(4, 4, weights="sharded")),
        pytest.param({"training.precision": "bf16"}, across(2, 2), marks=slow),
        pytest.param({"training.reduce_precision": "bf16"}, across(4, 2), marks=slow),
        pytest.param({"model.lora": {"rank": 3}}, across(3, 3), marks=slow),
        pytest.param({"training.optimizer": "adamw"}, across(4, 2, layout="rows"), marks=slow),
        pytest.param({"resources.threads_per_rank": 2}, across(2, 2), marks=slow),
        pytest.param(
            {"training.muon": {"fraction": 0.5, "normuon_beta2": 0.9, "hyperball": True}},
            across(4, 2, layout="rows"),
            marks=slow,
        ),
        pytest.param({"training.muon.magma": True}, across(4, 4), marks=slow),
    ],
    ids=[
        "lanes of unequal length, and recomputation", "ranks without an expert or a lane", "bf16",
        "sums in bf16", "LoRA", "AdamW", "threads", "Dion3 and Hyperball", "Magma",
    ],
)  # fmt: skip
def test_other_keys_go_with_it(muond, keys, layout):
    assert_ends_as_on_one_rank(muond, changed(QWEN, keys), layout)


def test_only_one_ranks_experts_train(muond):
    routes = [{"match": "*.layers.2.*.experts.5.*", "to": "muon"}, {"match": "*", "to": "frozen"}]
    job = changed(QWEN, {"training.routes": routes, "training.batch_size": 6})
    assert_ends_as_on_one_rank(muond, job, across(2, 2))


def test_all_tokens_go_to_one_expert(muond, tmp_path):
    model = random_model("deepseek_v3", num_experts_per_tok=1)
    for layer in model.model.layers[1:]:
        layer.mlp.gate.e_score_correction_bias[7] = 50
    job = job_for(model, tmp_path, {"training.micro_batch_size": 1})
    run = assert_ends_as_on_one_rank(muond, job, across(3, 3))
    assert [row["scalars"]["idle_experts"] for row in muond.metrics(run)] == [2 * 11] * 2


@slow
def test_packed_conversations_of_unequal_length(muond, tmp_path):
    tokenizer = chats.save_tokenizer(tmp_path / "tokenizer")
    samples = [chats.expected(tokenizer, chat) for chat in chats.made_up_chats(30)]
    keys = {"training.batch_size": 3, "training.micro_batch_size": 1}
    _, job = chats.chat_job(
        tmp_path, chats.save_chats(tmp_path / "a.chats", samples), keys, "qwen3_moe"
    )
    assert_ends_as_on_one_rank(muond, job, across(2, 2))


@contextlib.contextmanager
def hosts_of(folder, ranks, ranks_per_host):
    config = {"hosts": [{"name": "localhost", "cpus": ranks, "gpus": 0}]}
    config["mpirun"] = pretending_mpirun(folder, ranks_per_host)
    with contextlib.closing(Daemon(folder, config)) as daemon:
        yield daemon


def test_groups_that_span_hosts_of_3_and_1(muond, tmp_path):
    layouts = across(4, 2), across(4, 2, weights="sharded_per_host")
    with hosts_of(tmp_path, 4, 3) as hosts:
        assert_ends_as_on_one_rank(muond, QWEN, *layouts, others=hosts)


@slow
@pytest.mark.parametrize("weights", ["replicated", "sharded", "sharded_per_host"])
@pytest.mark.parametrize(("ranks", "group", "per_host"), [(6, 2, 4), (6, 3, 2), (4, 4, 2)])
def test_every_mode_of_weights_and_sums_on_several_hosts(
    muond, tmp_path, weights, ranks, group, per_host
):
    job = changed(QWEN, {"training.batch_size": 34, "training.steps": 3})
    layouts = (
        across(ranks, group, weights=weights, partial_sums=s) for s in ("rank", "host", "all")
    )
    with hosts_of(tmp_path, ranks, per_host) as hosts:
        assert_ends_as_on_one_rank(muond, job, *layouts, others=hosts)


@slow
def test_matrices_of_72_rows_on_16_ranks(muond, tmp_path):
    job = changed(DEEPSEEK, {"training.steps": 2, "resources.stall_seconds": 120})
    layouts = across(16, 16, layout="rows"), across(16, 2, layout="rows")
    with hosts_of(tmp_path, 16, 0) as hosts:
        assert_ends_as_on_one_rank(muond, job, *layouts, others=hosts)


@pytest.mark.parametrize("blow", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=slow)])
def test_a_lost_rank_costs_one_restart_and_no_bit(muond, blow):
    keys = {"training.steps": 80, "training.batch_size": 4, "training.eval_every": 0}
    job = changed(QWEN, keys | {"checkpoint.every": 10})
    run_id = muond.submit(changed(job, across(2, 2, stall_seconds=3)))
    os.kill(muond.training(run_id, past_step=10)["workers"][1]["pid"], blow)
    run = muond.json("wait", run_id)
    assert run["restarts"] == 1
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))


def test_a_rank_has_the_state_of_its_own_experts_alone(muond):
    job = changed(QWEN, across(4, 2, layout="rows") | {"training.steps": 1})
    run = muond.train(job)
    checkpoint = run["checkpoints"][-1]
    for rank, file in enumerate(checkpoints.manifest(checkpoint)["shards"]):
        shard = load_file(Path(checkpoint["path"], file["name"]))
        experts = {int(key.split(".experts.")[1][0]) for key in shard if ".experts." in key}
        assert experts == ({0, 1, 2}, {3, 4, 5})[rank % 2]
    planned = muond.json("plan", muond.write(job))["ranks"]
    assert [r["state_bytes"] for r in planned] == [w["state_bytes"] for w in run["last_workers"]]


def test_a_fork_and_an_export_take_any_group(muond):
    alone, spread = muond.train(QWEN), muond.train(changed(QWEN, across(2, 2)))
    keys = {"training.steps": STEPS + 2}
    forks = [
        muond.json("fork", run["id"], "--wait", *as_flags(keys | layout))
        for run, layout in ((alone, across(3, 3)), (spread, across(1, 1)))
    ]
    assert forks[0]["fingerprint"] == forks[1]["fingerprint"] != alone["fingerprint"]
    assert muond.json("eval", spread["id"])["val_loss"] == alone["val_loss"]
    files = []
    for run in (alone, spread):
        muond.ctl("export", run["id"], run["id"])
        files.append((muond.folder / run["id"] / "model.safetensors").read_bytes())
    assert files[0] == files[1]


def test_the_plan_suggests_it_only_where_it_helps(muond):
    large = changed(QWEN, {"model.num_experts": 64, "resources.ranks": 4})

    def plan(job, keys=None):
        return muond.json("plan", muond.write(changed(job, keys or {})))

    def most(found, key):
        return max(rank[key] for rank in found["ranks"])

    before, after = plan(large), plan(large, across(4, 4))
    memory, sent = (most(after, key) / most(before, key) for key in ("memory_bytes", "sent_bytes"))
    assert memory < 0.6 and sent < 0.3
    words = f"expert_ranks: 4`, a rank would need {memory:.0%} of this memory and send {sent:.0%}"
    assert words in muond.ctl("plan", muond.write(large)).stdout
    long_batches = {"data.sequence_length": 256, "model.num_experts": 4}
    assert after["suggestion"] == plan(large, long_batches)["suggestion"] == ""
    assert plan(TINY_JOB, {"resources.ranks": 4})["suggestion"] == ""
    dense = plan(QWEN, across(2, 2) | {"model.mlp_only_layers": [0, 1, 2]})
    assert "resources.expert_ranks has no effect, since no layer has experts" in dense["notes"]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (changed(QWEN, across(3, 2)), "2 does not divide resources.ranks (3)"),
        (changed(TINY_JOB, across(2, 2)), "needs a built-in mixture"),
        (changed(QWEN, across(2, 2) | {"model.lora": {"rank": 2, "dropout": 0.1}}), "lora.dropout"),
    ],
    ids=["not a divisor", "no experts", "dropout"],
)
def test_what_cannot_go_with_it_is_refused_by_name(muond, job, words):
    refusal = muond.refusal(job)
    assert "resources.expert_ranks" in refusal and words in refusal
