"""The tasks in examples/tasks: the same bits through faults, and a plain PyTorch loop's steps."""

import json
import os
import re
import runpy
import shutil
import subprocess

import jax
import numpy
import pytest
import torch
import yaml
from safetensors.torch import load_file

from muond.tasks import Step, running
from support.daemon import ROOT, changed
from support.families import VOCAB, random_model
from support.plain_loop import PlainLoop
from support.tasks import task_job

EXAMPLES = ROOT / "examples/tasks"
STEPS = 6
ON_MUON = {
    "digits_resnet": [
        "stem.0.weight",
        *(f"blocks.{n}.{half}.0.weight" for n in (0, 1) for half in ("first", "second")),
    ],
    "draft_head": [
        "hidden_projection.1.weight",
        "layer.self_attn.in_proj_weight",
        "layer.self_attn.out_proj.weight",
        "layer.linear1.weight",
        "layer.linear2.weight",
    ],
    "force_field": ["pair.0.weight", "pair.2.weight", "atom.0.weight"],
    "jax_digits": ["hidden.0.kernel", "hidden.1.kernel"],
}


def watched_job(name, folder):
    job = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
    arguments = job["model"]["args"] | {"width": 8}
    if name == "draft_head":
        passages = [torch.randint(VOCAB, (8 + n % 13,)).tolist() for n in range(40)]
        runpy.run_path(EXAMPLES / "draft_head.py")["record"](
            random_model("llama"), passages, folder / "states"
        )
        arguments["states"] = str(folder / "states")
    shutil.copy(EXAMPLES / f"{name}.py", folder)
    shutil.copy(ROOT / "tests/support/watched_task.py", folder)
    (folder / "notes").mkdir()
    keys = {
        "model.entry": f"{folder}/watched_task.py:build",
        "model.args": {"example": name, "notes": str(folder / "notes"), "arguments": arguments},
        "training.steps": STEPS,
        "training.eval_every": 3,
        "checkpoint": {"every": 1, "keep": STEPS},
        "resources.device": "cpu",
    }
    return changed(job, keys)


def validation_loss(task, samples):
    """On all samples at once, so the loss must be a mean over them, or (sum, count)."""
    batch = (task.collate or torch.utils.data.default_collate)(samples)
    with running(Step(STEPS, STEPS, 0, 0, training=False)):
        found = task.loss(task.module.eval(), batch)
    return (found[0] / found[1] if isinstance(found, tuple) else found).item()


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_MUON)
def test_an_example(muond, tmp_path, name):
    job, notes = watched_job(name, tmp_path), tmp_path / "notes"
    job = changed(job, {"data.validation_split": "end"})
    (notes / "keep").touch()
    alone = muond.train(changed(job, {"data.workers": 0}))
    (notes / "keep").rename(notes / "kill")
    assert alone["warnings"] == []

    paused = muond.train(changed(job, {"resources.ranks": 3, "data.workers": 1}), "--until=0")
    muond.ctl("export", paused["id"], tmp_path / "start")
    paused = muond.resume(paused, {}, "--until=5")
    assert paused["restarts"] == 1 and not (notes / "kill").exists()
    sharded = {"resources.weights": "sharded"} if name == "digits_resnet" else {}
    shaken = muond.resume(paused, {"resources.ranks": 2} | sharded)
    assert muond.trajectory(shaken) == muond.trajectory(alone)
    rows = muond.metrics(alone)
    assert [row["scalars"] for row in muond.metrics(shaken)] == [row["scalars"] for row in rows]

    plan = json.loads((muond.home / "runs" / alone["id"] / "plan.json").read_text())
    assert [p["name"] for p in plan["parameters"] if p["route"] == "muon"] == ON_MUON[name]
    task = runpy.run_path(EXAMPLES / f"{name}.py")["build"](**job["model"]["args"]["arguments"])
    task.module.load_state_dict(load_file(tmp_path / "start/model.safetensors"))
    # The start and each save rehearse twice, and a step has three micro-batches.
    paths = [path for place, path in enumerate(sorted(notes.iterdir())) if place % 5 >= 2]
    kept = [torch.load(path, weights_only=False) for path in paths]
    for row, (loss, logged) in zip(rows, PlainLoop(task, plan).replay(kept), strict=True):
        assert row["loss"] == pytest.approx(loss, rel=1e-4)
        assert {key: row["scalars"][key] for key in logged} == pytest.approx(logged, rel=1e-4)
    muond.ctl("export", alone["id"], tmp_path / "end")
    expected, exported = task.module.state_dict(), load_file(tmp_path / "end/model.safetensors")
    # Attention ignores its keys' bias, whose gradient is rounding alone. AdamW makes steps of that.
    for state in (expected, exported) if name == "draft_head" else ():
        state["layer.self_attn.in_proj_bias"][8:16] = 0
    torch.testing.assert_close(exported, dict(expected), rtol=1e-3, atol=1e-4)

    if name != "force_field":
        samples = list(task.validation or [task.train[n] for n in range(36, 40)])
        assert alone["val_loss"] == pytest.approx(validation_loss(task, samples), rel=1e-4)


@pytest.mark.slow
def test_a_jax_tasks_bits_do_not_follow_the_hosts_cores(muond, tmp_path):
    lines = """
    def build():
        own = {"kernel": np.random.randn(64, 64).astype("f") / 8, "bias": np.ones(64, "f")}
        loss = lambda own, x, key: ((x @ own["kernel"] + own["bias"]) ** 2).mean()
        return muond.JaxTask(own, torch.randn(6, 4096, 64), loss=loss)
    """
    job = task_job(tmp_path, lines, {"training.steps": 2, "resources.threads_per_rank": 1})
    command = ["muonctl", "run", muond.write(job)]
    one_core = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    first, second = (
        subprocess.run(own, env=muond.env, capture_output=True, text=True, check=True)
        for own in (command, one_core + command)
    )
    (fingerprint,) = re.findall(r"fingerprint (\w+)", first.stdout + first.stderr)
    assert fingerprint in second.stdout + second.stderr
    assert "does not reach a JAX loss" in muond.refusal(
        changed(job, {"training.precision": "bf16"})
    )


def test_a_jax_tasks_gradients_are_pytorchs():
    task = runpy.run_path(EXAMPLES / "jax_digits.py")["build"](width=5)
    pixels, labels = batch = torch.utils.data.default_collate(task.train[:7])
    numpy.random.seed(1)
    with running(Step(1, 1, 0, 0, training=True)):
        ours = torch.autograd.grad(
            3 * task.loss(task.module, batch), list(task.module.parameters())
        )

    numpy.random.seed(1)
    noise = jax.random.normal(jax.random.key(numpy.random.randint(2**31)), pixels.shape)
    x, own = pixels + 0.1 * torch.from_dlpack(noise), dict(task.module.named_parameters())
    for layer in ("hidden.0", "hidden.1", "head"):
        x = torch.nn.functional.linear(x, own[f"{layer}.kernel"], own[f"{layer}.bias"])
        x = x if layer == "head" else torch.nn.functional.gelu(x, approximate="tanh")
    loss = 3 * torch.nn.functional.cross_entropy(x, labels.long())
    torch.testing.assert_close(ours, torch.autograd.grad(loss, list(own.values())))
