"""Hugging Face's model as a user would make a task of it. It notes when it was imported and run."""

import json
import time
from pathlib import Path

import torch
import transformers

import muond


def model_class(keys):
    """transformers imports a family only when it is named."""
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[keys["type"]]]


def build(keys, length, notes):
    config = {"vocab_size": 256, "use_cache": False} | keys
    kind = model_class(keys)
    model = kind(transformers.AutoConfig.for_model(config.pop("type"), **config))
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(256, (512, length))]

    def loss(module, batch):
        if not Path(notes).exists():
            Path(notes).write_text(json.dumps(time.time()))
        return module(**batch).loss

    blocks = [name for name, own in model.named_modules() if "DecoderLayer" in type(own).__name__]
    return muond.Task(model, samples, loss=loss, blocks=blocks)
