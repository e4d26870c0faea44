"""Writes a release's folder of tests/data. Run it once, with that release's programs and package.

It works in /srv/example, which must not exist, so that no record names the machine's own paths.
"""

import contextlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict

import muond
from muond.torch import HybridMuon
from support import chats, layouts, released
from support.daemon import TINY_JOB, Daemon, changed
from support.ranks import on_ranks

WORK = Path("/srv/example")
TASKS = """
import torch
from torch import nn

import muond


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.randn(1, 5, 8))
        self.patches = nn.Conv1d(2, 8, 3, stride=3)
        self.norm = nn.BatchNorm1d(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.patches(x)).mT
        x = torch.cat([self.cls_token.expand(len(x), 1, 8), x], 1) + self.pos_embed
        return self.head(self.attention(x, x, x)[0][:, 0])


def samples():
    return [(x, int(x[0, :3].argmax())) for x in torch.randn(24, 2, 12)]


def loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


def build():
    return muond.Task(Net(), samples(), samples()[:4], loss=loss)


def in_jax():
    import jax.numpy as jnp

    shapes = {"query": (12, 2, 4), "lm_head": (8, 3)}
    tree = {name: {"kernel": torch.randn(shape).numpy()} for name, shape in shapes.items()}

    def squares(tree, batch, key):
        hidden = jnp.tanh(batch[0][:, 0] @ tree["query"]["kernel"].reshape(12, 8))
        return jnp.mean((hidden @ tree["lm_head"]["kernel"] - batch[1][:, None]) ** 2)

    return muond.JaxTask(tree, samples(), loss=squares)
"""
SMALL = {"vocab_size": 128, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def jobs():
    (WORK / "mine.py").write_text(TASKS)
    (WORK / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (WORK / "python").chmod(0o755)
    (WORK / "text.txt").write_text((WORK / "text.txt").read_text()[:1500])
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_positions=16, bos_token_id=1, eos_token_id=1, **SMALL)
    transformers.GPT2LMHeadModel(config).save_pretrained(WORK / "gpt2")
    conversations = [([3 + n, 9, 4, 7 + n, 1], [0, 0, 1, 1, 1]) for n in range(40)]
    chats.save_chats(WORK / "train.chats", conversations)

    keys = {"training.steps": 4, "training.muon": {"lr": 0.05}, "training.adamw": {"lr": 0.01}}
    base = changed(TINY_JOB, keys | {"data.validation_fraction": 0.1, "training.stats_every": 0})
    llama = {"type": "llama", "intermediate_size": 20} | SMALL

    def library(**model):
        return base | {"model": {"type": "transformers", "python": str(WORK / "python")} | model}

    def task(function):
        entry = {"entry": f"mine.py:{function}", "python": str(WORK / "python")}
        return changed(base, {"model": {"type": "python"} | entry, "data": None})

    variants = {"training.muon.magma": True, "training.muon.normuon_beta2": 0.9}
    mixture = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 8}
    return {
        "task": changed(task("build"), variants | {"training.ema.decay": 0.5}),
        "jax": task("in_jax"),
        "gpt2": library(**{"from": "gpt2"}),
        "lora": library(**{"from": "gpt2", "lora": {"rank": 2}}),
        "neox": changed(
            library(config={"model_type": "gpt_neox", "intermediate_size": 12} | SMALL),
            {"training.optimizer": None, "training.muon": None},
        ),
        "mixture": library(
            config={"model_type": "gpt_oss", "num_key_value_heads": 1, "head_dim": 4}
            | mixture
            | SMALL
        ),
        "burn": changed(base, {"model": llama, "training.muon.preset": "burn"}),
        "chats": changed(base, {"model": llama, "data.train": "train.chats"}),
    }


def record_runs():
    with contextlib.closing(Daemon(WORK)) as daemon:
        expected, all_jobs = {}, jobs()
        for name, job in all_jobs.items():
            paused = daemon.train(job | {"name": name}, "--until=2")
            finished = daemon.train(job)
            expected[name] = {
                "losses": [row["loss"] for row in daemon.metrics(finished)],
                "fingerprint": paused["fingerprint"],
            }
            daemon.ctl("export", name, WORK / "exports" / name)
            daemon.ctl("delete", finished["id"])
        keys = {"training.steps": 12, "training.adamw.lr": 3, "labels.sweep": "old"}
        diverged = daemon.train(changed(all_jobs["burn"], keys) | {"name": "diverged"})
        assert diverged["warnings"][-1].startswith("diverged")
        daemon.ctl("fork", "task", "--set=name=fork", "--until=2", "--wait")
        daemon.ctl("backup", WORK / "backup")
    (released.RELEASE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    needless = shutil.ignore_patterns("tensorboard", "*.log", "*.lock", "muond.yaml", "*-journal")
    shutil.copytree(WORK / "backup", released.RELEASE / "home", ignore=needless)
    for name in ("gpt2", "exports"):
        shutil.copytree(WORK / name, released.RELEASE / name, ignore=shutil.ignore_patterns("tok*"))
    for name in ("text.txt", "train.chats"):
        shutil.copy(WORK / name, released.RELEASE)


def record_exported_module():
    class Counting(released.Mixed):
        def forward(self, x):
            return self.head(self.wide(x + self.pos_embed)).square().sum(), len(x)

    muond.export(Counting(), [torch.zeros(2, 5, 8)], WORK / "module")
    shutil.copy(WORK / "module/muond.json", released.RELEASE)


def save_shares(folder):
    model = released.Mixed()
    optimizer = HybridMuon(model, **released.TORCH_KEYS["variants"])
    released.torch_steps(model, optimizer, released.BEFORE)
    torch.save(optimizer.state_dict(), folder / f"rank-{torch.distributed.get_rank()}.pt")
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "distributed")


def save_shards(folder, layout):
    model, optimizer = released.sharded(layout)
    saved = {"weights": layouts.train(model, optimizer, released.SHARDED_STEPS[:2])}
    saved["optimizer"] = optimizer.state_dict()
    dcp.save({"optimizer": get_state_dict(model, optimizer)[1]}, checkpoint_id=folder / layout)
    saved["expected"] = layouts.train(model, optimizer, released.SHARDED_STEPS[2:])
    torch.save(saved, folder / f"{layout}-rank-{torch.distributed.get_rank()}.pt")


def record_shards(folder):
    for layout in released.SHARDED:
        on_ranks(2, save_shards, folder, layout)


def record_torch(folder):
    for name, keys in released.TORCH_KEYS.items():
        model = released.Mixed()
        optimizer = HybridMuon(model, **keys)
        saved = {"weights": released.torch_steps(model, optimizer, released.BEFORE)}
        saved["optimizer"] = optimizer.state_dict()
        saved["expected"] = released.torch_steps(model, optimizer, released.AFTER)
        torch.save(saved, folder / f"{name}.pt")
    on_ranks(2, save_shares, folder)


def record_optax(folder):
    import jax
    import orbax.checkpoint as orbax

    transform, params = muond.optax.hybrid_muon(**released.TREE_KEYS), released.tree_at(0)
    params, state = released.optax_steps(transform, params, transform.init(params), released.BEFORE)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)
    expected, _ = released.optax_steps(transform, params, state, released.AFTER)
    as_arrays = jax.tree.map(np.asarray, (params, state, expected))
    (folder / "optax.pickle").write_bytes(pickle.dumps(as_arrays))


def record_keras(folder):
    import tensorflow as tf

    model, optimizer = released.keras_model(), muond.keras.HybridMuon(**released.TREE_KEYS)
    model.compile(optimizer, "mse")
    released.keras_steps(model, optimizer, released.BEFORE)
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(folder / "tensorflow"))
    np.savez(folder / "keras.npz", **released.keras_steps(model, optimizer, released.AFTER))


if __name__ == "__main__":
    released.RELEASE.mkdir()
    (WORK / "states").mkdir(parents=True)
    for record_states in (record_torch, record_shards, record_optax, record_keras):
        record_states(WORK / "states")
    shutil.copytree(WORK / "states", released.RELEASE / "states")
    record_runs()
    record_exported_module()
    shutil.rmtree(WORK)
