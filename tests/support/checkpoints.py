"""Reads checkpoints as docs/reference/formats.md describes them, without any of muond's code."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def manifest(checkpoint):
    return json.loads((Path(checkpoint["path"]) / "manifest.json").read_text())


def state(checkpoint, kind="master"):
    """By parameter name, put together from all shards."""
    about = manifest(checkpoint)
    pieces = {}
    for shard in about["shards"]:
        for key, values in load_file(Path(checkpoint["path"]) / shard["name"]).items():
            own_kind, rest = key.split("/", 1)
            name, rows = rest.rsplit("/", 1)
            if own_kind == kind:
                pieces.setdefault(name, {})[int(rows.split(":")[0])] = values
    whole = {name: torch.cat([rows[r] for r in sorted(rows)]) for name, rows in pieces.items()}
    if kind == "neuron_variance":
        return whole
    return {
        p["name"]: whole[p["name"]].reshape(p["shape"])
        for p in about["parameters"]
        if p["name"] in whole
    }


def replay_job(path, steps, **training):
    """Saves every step."""
    return {
        "model": {"type": "replay", "from": str(path)},
        "training": {"steps": steps, **training},
        "checkpoint": {"every": 1, "keep": steps},
        "resources": {"device": "cpu"},
    }


def record(path, weights, steps, **training):
    """Writes a replay file, and returns its job."""
    tensors = {f"param/{name}": weight for name, weight in weights.items()}
    for step, gradients in enumerate(steps, 1):
        tensors |= {f"grad/{step}/{name}": gradient for name, gradient in gradients.items()}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)
    return replay_job(path, len(steps), **training)
