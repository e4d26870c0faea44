"""Whole jobs on several ranks of the device. On GPUs their tensors go through NCCL."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from support.daemon import changed
from support.device import (
    DEVICE,
    IS_SIMULATED,
    JOB,
    LONG_RUN,
    RESOURCES,
    device_daemon,
    needs_a_card,
    needs_the_simulator,
)
from support.mixtures import DEEPSEEK, across

pytestmark = pytest.mark.gpu
EXPERTS = {
    "model.type": "qwen3_moe",
    "model.num_experts": 6,
    "model.num_experts_per_tok": 2,
    "model.moe_intermediate_size": 16,
    "training.muon": {"preset": "dion", "normuon_beta2": 0.9, "magma": True},
}
DION2 = {"training.muon": {"fraction": 0.25, "hyperball": True, "per_head": True}}
CLIPPED_WINDOWS = {
    "model.type": "mistral",
    "model.sliding_window": 5,
    "model.attention_dropout": 0.1,
    "training.muon.qk_clip": 0.02,
}

# It takes the kernels that a real model does.
WIDE = {
    "model.hidden_size": 768, "model.intermediate_size": 2048, "model.num_attention_heads": 12,
    "model.num_key_value_heads": 4, "data.sequence_length": 512, "data.train": "input.txt",
    "training.muon.qk_clip": 2,
}  # fmt: skip


@pytest.fixture
def muond(three_ranks):
    return three_ranks


@pytest.mark.parametrize(
    "keys",
    [
        {"training.precision": "fp32"},
        CLIPPED_WINDOWS,
        EXPERTS,
        DION2,
        pytest.param(WIDE, marks=needs_a_card),
    ],
    ids=["fp32", "windows, dropout and qk_clip", "experts, NorMuon and Magma", "Dion2", "wide"],
)
def test_1_2_and_3_ranks_give_one_fingerprint(muond, keys):
    job = changed(JOB, keys | {"training.steps": 12, "training.eval_every": 6})
    expected = muond.trajectory(muond.train(job))
    assert muond.trajectory(muond.train(changed(job, {"resources.ranks": 2}))) == expected
    paused = muond.train(
        changed(job, {"resources.ranks": 3, "resources.layout": "rows"}), "--until=8"
    )
    sharded = {"resources.ranks": 2, "resources.weights": "sharded"}
    assert muond.trajectory(muond.resume(paused, sharded)) == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"model.n_routed_experts": 7},
        # Most ranks then get no rows from most batches.
        {"model.num_experts_per_tok": 1, "data.sequence_length": 1, "training.lanes": 3},
        pytest.param({"training.precision": "fp32"}, marks=pytest.mark.slow),
        pytest.param(
            {"model.lora": {"rank": 8}, "training.muon.qk_clip": None}, marks=pytest.mark.slow
        ),
        pytest.param(
            {
                "model.hidden_size": 512,
                "model.moe_intermediate_size": 384,
                "data.sequence_length": 256,
            },
            marks=needs_a_card,
        ),
    ],
    ids=["stacked", "few tokens", "one by one", "LoRA", "wide"],
)
def test_experts_across_ranks_give_one_ranks_fingerprint(muond, keys):
    job = changed(DEEPSEEK, RESOURCES | {"training.precision": "bf16"} | keys)
    paused = muond.train(changed(job, across(3, 3)), "--until=2")
    weights = "replicated" if "training.lanes" in keys else "sharded"
    run = muond.resume(paused, across(2, 2, weights=weights))
    assert run["restarts"] == 0
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_hosts_of_2_and_1_ranks_give_one_fingerprint(muond, tmp_path, precision):
    job = changed(JOB, {"training.batch_size": 14, "training.reduce_precision": precision})
    with contextlib.closing(device_daemon(tmp_path, ranks=3, ranks_per_host=2)) as uneven:
        run = uneven.train(changed(job, {"resources.ranks": 3}), "--until=8")
        run = uneven.resume(run, {"resources.weights": "sharded_per_host"})
        found = uneven.trajectory(run)
    assert found == muond.trajectory(muond.train(job))


@needs_the_simulator
@pytest.mark.parametrize("defect", ["compute_does_not_wait", "transfers_do_not_wait"])
def test_a_job_whose_streams_do_not_wait_for_each_other_is_caught(tmp_path, defect):
    with contextlib.closing(device_daemon(tmp_path, ranks=2)) as daemon:
        daemon.env["SIMULATED_GPU_DEFECT"] = defect
        run = daemon.train(
            changed(JOB, {"resources.ranks": 2, "resources.max_restarts": 0}), status=1
        )
    assert "simulated GPU fault: a race" in run["error"]


@pytest.mark.parametrize(
    "blow",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)],
    ids=["killed", "frozen"],
)
def test_a_lost_rank_costs_one_restart_and_no_bit(muond, blow):
    job = changed(
        JOB, {"training.steps": LONG_RUN, "training.batch_size": 4, "checkpoint.every": 25}
    )
    run_id = muond.submit(changed(job, {"resources.ranks": 2, "resources.stall_seconds": 10}))
    pid = muond.training(run_id, past_step=30)["workers"][1]["pid"]
    library = "libsimulated_gpu" if IS_SIMULATED else "libmuond_nccl"
    assert (library in Path(f"/proc/{pid}/maps").read_text()) == (DEVICE == "cuda")
    os.kill(pid, blow)
    run = muond.json("wait", run_id)
    assert run["restarts"] == 1
    assert muond.trajectory(run) == muond.trajectory(muond.train(job))
