"""Exports' types, shards and adapters, LoRA's base, and the choice of a checkpoint."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import checkpoints
from support.daemon import ROOT, TINY_JOB, changed
from support.families import INPUTS, TOKENS, job_for, random_model, validation_loss

LORA = {"model.lora": {"rank": 2, "alpha": 6}}
THROUGH_PEFT = {"model.type": "transformers"}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")


def test_types_and_shards_hold_the_rounded_masters(muond, tmp_path):
    run = muond.train(job_for(random_model("llama"), tmp_path))
    masters = checkpoints.state(run["checkpoints"][-1])
    # All go to one folder, where nothing of an earlier export may stay.
    for flags, dtype, is_sharded in [
        ([], torch.float32, False),
        (["--dtype=bf16", "--max-shard-size=6KB"], torch.bfloat16, True),
        (["--dtype=fp16", "--max-shard-size=9KB"], torch.float16, True),
        (["--dtype=fp16"], torch.float16, False),
    ]:
        muond.ctl("export", run["id"], tmp_path / "out", *flags)
        files = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
        assert (len(files) > 1, sum(map(len, files))) == (is_sharded, len(masters))
        assert not is_sharded or all(sum(t.nbytes for t in f.values()) <= 9000 for f in files)
        wanted = {name: master.to(dtype) for name, master in masters.items()}
        torch.testing.assert_close(load(tmp_path / "out").state_dict(), wanted, rtol=0, atol=0)
    for flag, message in {"--ema": "keeps no average", "--adapter": "needs a run with"}.items():
        assert message in muond.ctl("export", run["id"], "other", flag, status=2).stderr


def test_a_weight_that_fp16_cannot_hold_is_refused(muond, tmp_path):
    start = {"w": torch.full((2, 2), 1e5)}
    run = muond.train(checkpoints.record(tmp_path / "replay", start, [start]))
    refusal = muond.ctl("export", run["id"], tmp_path / "out", "--dtype=fp16", status=2).stderr
    assert "w has a value beyond the range of F16" in refusal


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"model.lora.targets": ["q_proj", "1.mlp.down_proj"]}),
        ("gpt2", {"model.lora.modules_to_save": ["lm_head", "0.mlp", "ln_f"]}),
        ("mistral", {"model.lora.targets": "all-linear", "model.lora.train_embeddings": True}),
        pytest.param(
            "qwen2", THROUGH_PEFT | {"model.lora.train_embeddings": True}, marks=pytest.mark.slow
        ),
        pytest.param(
            "qwen3_moe",
            THROUGH_PEFT | {"model.lora.modules_to_save": "norm"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_peft_loads_an_adapter_as_the_merged_model(muond, tmp_path, family, keys):
    run = muond.train(job_for(random_model(family), tmp_path, LORA | keys))
    muond.ctl("export", run["id"], tmp_path / "adapter", "--adapter")
    muond.ctl("export", run["id"], tmp_path / "merged", "--max-shard-size=20KB")
    assert validation_loss(tmp_path / "merged") == pytest.approx(run["val_loss"], rel=1e-6)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(adapted(INPUTS).logits, load(tmp_path / "merged")(INPUTS).logits)
    muond.ctl("export", run["id"], tmp_path / "adapter")
    assert [*(tmp_path / "adapter").glob("adapter*")] == []


def test_a_lora_checkpoint_holds_what_trains_and_knows_its_base(muond, tmp_path):
    norm = {"training.routes": [{"match": "model.norm.weight", "to": "adamw"}]}
    job = job_for(random_model("llama"), tmp_path, LORA | norm | {"training.steps": 4})
    run = muond.train(job, "--until=2")
    held = {name for name in checkpoints.state(run["checkpoints"][-1]) if ".lora_" not in name}
    assert held == {"model.norm.weight"}
    assert (
        "model.norm.weight has learned"
        in muond.ctl("export", run["id"], "out", "--adapter", status=2).stderr
    )
    # What has trained stays in the checkpoints of a fork that freezes it.
    fork = muond.json("fork", run["id"], "--set=training.routes=null", "--wait")
    assert "model.norm.weight" in checkpoints.state(fork["checkpoints"][-1])

    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["lm_head.weight"][3, 3] += 1
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    commands = [
        ["export", run["id"], "out"],
        *([own, run["id"]] for own in ("eval", "fork", "resume")),
    ]
    for gone in (False, True):
        if gone:
            shutil.rmtree(tmp_path / "model")
        for command in commands:
            assert str(tmp_path / "model") in muond.ctl(*command, status=2).stderr, command

    muond.ctl("export", run["id"], tmp_path / "out", f"--base={tmp_path / 'moved'}")
    moved = {"model.from": str(tmp_path / "moved")}
    resumed = muond.resume(run, moved | {"resources.ranks": 2})
    assert muond.trajectory(resumed) == muond.trajectory(muond.train(changed(job, moved)))


@pytest.mark.parametrize("version", [1, 2])
def test_a_lora_run_of_each_format_exports_and_resumes(own_muond, version):
    inputs, fixture = (ROOT / f"tests/data/lora-format-{own}" for own in (1, version))
    shutil.copytree(fixture / "home", own_muond.home, dirs_exist_ok=True)
    expected = json.loads((fixture / "expected.json").read_text())
    (saved,) = own_muond.json("verify", expected["id"])["checkpoints"]
    assert saved["fingerprint"] == expected["fingerprint"]
    assert checkpoints.manifest(saved)["format_version"] == version
    # Format 1 stands alone, and this run's base is not where it was.
    own_muond.ctl("export", expected["id"], "out", *[f"--base={inputs}/model"] * (version > 1))
    keys = {"model.from": "model", "data.train": "train.npy", "data.validation": "validation.npy"}
    resumed = own_muond.resume(expected, {key: str(inputs / name) for key, name in keys.items()})
    losses = [row["loss"] for row in own_muond.metrics(resumed)]
    assert losses == pytest.approx(expected["losses"], rel=1e-4)


def test_the_best_checkpoints_outlast_retention_and_a_pause(muond, tmp_path):
    """The model learns its one batch by heart, so the loss on other tokens falls and then rises."""
    np.save(tmp_path / "other.npy", torch.cat([TOKENS[:13], TOKENS.flip(0)[:20]]).numpy())
    keys = {
        "data.validation": str(tmp_path / "other.npy"),
        "training.steps": 24,
        "training.adamw.lr": 0.02,
        "training.eval_every": 2,
        "checkpoint": {"keep": 1, "keep_best": 2},
    }
    run = muond.resume(muond.train(job_for(random_model("qwen2"), tmp_path, keys), "--until=11"))
    losses = {row["step"]: row["val_loss"] for row in muond.metrics(run) if row["val_loss"]}
    best = sorted(losses, key=losses.get)[:2]
    assert 24 not in best
    kept = {saved["step"]: saved["val_loss"] for saved in run["checkpoints"]}
    assert kept == {step: losses[step] for step in [*best, 24]}
    found = muond.json("eval", run["id"], "--best")
    assert (found["step"], found["val_loss"]) == (best[0], losses[best[0]])

    muond.ctl("export", run["id"], tmp_path / "best", "--best")
    Path(run["job"]["data"]["train"][0]).unlink()
    other = f"--set=data.validation={tmp_path}/validation.npy"
    for flag, folder in {"--best": "best", "--step=0": "model"}.items():
        found = muond.json("eval", run["id"], flag, other)
        assert found["val_loss"] == pytest.approx(validation_loss(tmp_path / folder), rel=1e-6)


def test_a_damaged_line_of_the_metrics_costs_no_best_checkpoint(muond):
    keys = {"training.eval_every": 1, "checkpoint": {"keep": 1, "keep_best": 1}}
    # At this rate the model only gets worse.
    run = muond.train(changed(TINY_JOB, keys | {"training.adamw.lr": 30}), "--until=3")
    best = run["checkpoints"][0]
    assert best["step"] == 1
    path = Path(run["run_dir"], "metrics.jsonl")
    path.write_text("x" + path.read_text()[1:])
    assert muond.resume(run, {}, "--until=5")["checkpoints"][0] == best


def test_keep_best_needs_validation_data(muond):
    job = changed(TINY_JOB, {"data.validation_fraction": None, "checkpoint.keep_best": True})
    assert "has no validation data" in muond.refusal(job)
