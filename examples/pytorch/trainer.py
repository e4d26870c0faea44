"""Trains a small Llama on the bytes of a text, in Hugging Face's Trainer.

torchrun --standalone --nproc-per-node 2 trainer.py TEXT FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import muond.torch.transformers

text, folder = sys.argv[1:]
sequences = torch.tensor(list(Path(text).read_bytes())).unfold(0, 64, 64)
samples: Any = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]

set_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
model = LlamaForCausalLM(
    LlamaConfig.from_dict({"vocab_size": 256, "num_attention_heads": 4, **sizes})
)

arguments = TrainingArguments(
    folder,
    learning_rate=1e-2,
    max_steps=40,
    warmup_steps=5,
    logging_steps=10,
    save_steps=20,
    use_cpu=not torch.cuda.is_available(),
)
Trainer(
    model,
    arguments,
    train_dataset=samples,
    optimizer_cls_and_kwargs=muond.torch.transformers.optimizer(arguments),
).train()
