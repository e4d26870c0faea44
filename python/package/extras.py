"""The metadata that differs in the binary wheel, whose programs are in $MUOND_PROGRAMS."""

import os
from pathlib import Path
from typing import Any


def dynamic_metadata(_settings: object, _project: object) -> dict[str, Any]:
    torch, scripts = "torch>=2.11", {}
    if programs := os.environ.get("MUOND_PROGRAMS"):
        versions = [folder.name for folder in Path(programs, "workers").iterdir()]
        torch = "torch==" + max(versions, key=lambda name: [*map(int, name.split("."))])
        scripts = {name: f"muond._programs:{name}" for name in ("muond", "muonctl")}
    extras = {
        "optax": ["optax>=0.2.9", "jax>=0.10"],
        "keras": ["keras>=3.16,<4"],
        "tokenize": ["transformers>=5", "ijson", "jinja2", "pyarrow", "tqdm", "xopen[zstd]>=2"],
        "export": [torch, "safetensors"],
        "mlflow": ["mlflow-skinny>=3"],
        "wandb": ["wandb>=0.22"],
        "stores": ["fsspec[http]>=2025.3"],
        "s3": ["s3fs>=2025.3"],
        "torch": [torch],
        "transformers": [torch, "peft", "transformers>=5"],
    }
    return {"optional-dependencies": extras, "scripts": scripts}
