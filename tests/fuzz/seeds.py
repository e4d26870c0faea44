"""seeds.py FOLDER writes a few good inputs for each fuzz target, and the words of the formats."""

import io
import json
import re
import struct
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save

ROOT = Path(__file__).parents[2]
SIZES = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
DEEPMD = """
optimizer={type: HybridMuon, momentum: 0.9, muon_mode: flat, lr_adjust: 10}
learning_rate={type: exp, start_lr: 0.1, stop_lr: 1e-4, decay_steps: 10, warmup_ratio: 0.1}
"""
MUON = """
training.optimizer=muon
training.muon={preset: dion, ns_coefficients: [[1, 2, 3]], schedule: {type: wsd, warmup_steps: 5}}
training.routes=[{match: "*.q_proj.*", to: muon, heads: 4}]
labels.team=a
data.train=[a, b]
"""
CONFIGS = [
    {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32},
    SIZES | {"model_type": "llama", "intermediate_size": 8, "eos_token_id": [1, 2]}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    SIZES | {"model_type": "qwen3_moe", "intermediate_size": 8, "num_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "mlp_only_layers": [1]},
]  # fmt: skip


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def seeds():
    tokens = np.arange(32, dtype=np.uint16)
    manifest = next(ROOT.glob("tests/data/state-format-1/**/manifest.json"))
    return {
        "job": [
            path.read_bytes()
            for path in [ROOT / "client/starter.yaml", *ROOT.glob("configs/*.yaml")]
        ],
        "overrides": [text.strip().encode() for text in (DEEPMD, MUON)],
        "model_config": [json.dumps(config).encode() for config in CONFIGS],
        "safetensors": [save({"a": np.ones((2, 3), np.float32), "b": np.ones(0, np.int64)})],
        "manifest": [json.dumps(json.loads(manifest.read_text()) | {"parameters": []}).encode()],
        "tokens": [
            b"n" + npy(tokens.reshape(4, 8)),
            b"b" + struct.pack("<3i1012x", 20240520, 1, 32) + tokens.tobytes(),
            b"mMMIDIDX\0\0" + struct.pack("<QBQQ2i2q2q", 1, 8, 2, 2, 16, 16, 0, 32, 0, 2),
        ],
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for target, inputs in seeds().items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for index, data in enumerate(inputs):
            (folder / target / f"seed-{index}").write_bytes(data)
    schema = (ROOT / "proto/muond/v1/job.proto").read_text()
    words = {*re.findall(r"(\w+) = \d+", schema), *re.findall(r'"([\w.+-]+)"', schema)}
    words |= {"null", "<<: *a", "&a ", "1e308", "9223372036854775807", "2147483647", "-1"}
    (folder / "words").write_text("".join(f'"{word}"\n' for word in sorted(words)))
