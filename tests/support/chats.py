"""A small chat model with a tokenizer, and conversations for it."""

import json
import random
import struct

import numpy as np
import tokenizers
import torch
import transformers

from muond._tokenize.encoder import Encoder, Options
from muond._tokenize.pipeline import write_tokens
from muond._tokenize.token_files import write_chats
from support.daemon import changed, made_up_text
from support.families import random_model

# Each marks its answers as `transformers` wants, which is the tests' independent account of them.
TEMPLATES = {
    "turns": (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}{% for call in m.tool_calls %}"
        "<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}{% endif %}"
    ),
    "an end of text after the last turn": (
        "{% for m in messages %}<|start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{{ '\n' }}"
        "{% else %}{{ eos_token }}{% endif %}"
    ),
}


def without_marks(template):
    return template.replace("{% generation %}", "").replace("{% endgeneration %}", "")


def save_tokenizer(folder, template="turns", added=()):
    """Its end of text is <stop>, and </s> is an ordinary entry. The template has no marks."""
    own = tokenizers.ByteLevelBPETokenizer()
    special = ["<go>", "<stop>", "<|start|>", "<|end|>"]
    own.train_from_iterator([made_up_text(5000)], 300, special_tokens=special, show_progress=False)
    own.add_tokens(["</s>", *added])
    own.post_processor = tokenizers.processors.TemplateProcessing("<go> $A", None, [("<go>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(own.to_str()),
        bos_token="<go>",
        eos_token="<stop>",
        chat_template=template and without_marks(TEMPLATES.get(template, template)),
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def expected(tokenizer, messages, template="turns", **more):
    """The tokens, and for each whether it is a target."""
    found = tokenizer.apply_chat_template(
        messages, chat_template=TEMPLATES[template], return_assistant_tokens_mask=True, **more
    )
    return found["input_ids"], list(map(bool, found["assistant_masks"]))


def made_up_chats(count, seed=0):
    draw, words = random.Random(seed), made_up_text(5000).split()
    return [
        [
            {"role": role, "content": " ".join(draw.choices(words, k=draw.randint(1, 5)))}
            for role in ["user", "assistant"] * draw.randint(1, 2)
        ]
        for _ in range(count)
    ]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def save_chats(path, samples):
    arrays = (np.array(t, "u4") | np.array(marks, "u4") << 31 for t, marks in samples)
    write_chats(([tokens] for tokens in arrays), path, [])
    return str(path)


def read_chats(path):
    """As docs/reference/formats.md describes the file."""
    data = path.read_bytes()
    _, count, total, _ = struct.unpack_from("<8s3q", data)
    words = np.frombuffer(data, "<u4", total + 3 * count, 32)
    parts = np.split(words[:total], np.cumsum(words[total::3])[:-1])
    return [((own % 2**31).tolist(), (own >= 2**31).tolist()) for own in parts]


def tokenized(path, folder, **options):
    (output := path.with_name(path.name + ".out")).mkdir()
    write_tokens([path], Encoder(Options(folder, **options)), output, lambda *_: None)
    (file,) = output.iterdir()
    if file.suffix == ".chats":
        return read_chats(file)
    return np.fromfile(file, "<u2", offset=1024).tolist()


def one_epoch_a_step(muond, job):
    sequences = muond.json("plan", muond.write(job))["epoch_samples"]
    size = next(size for size in (3, 2, 1) if sequences % size == 0)
    return changed(job, {"training.batch_size": sequences, "training.micro_batch_size": size})


def summed_loss(model, tokens, is_target):
    """With its count of targets, by the model's own loss."""
    labels = torch.tensor([tokens]).masked_fill(~torch.tensor([is_target]), -100)
    count = sum(is_target[1:])
    return model(torch.tensor([tokens]), labels=labels).loss * count, count


def mean_loss(model, samples):
    losses, counts = zip(*(summed_loss(model, *sample) for sample in samples), strict=True)
    return sum(losses) / sum(counts)


def chat_job(folder, data, keys=None, family="llama", **changes):
    """The model, and a job that takes `data` for training and for validation."""
    model = random_model(family, vocab_size=301, max_position_embeddings=256, **changes)
    model.save_pretrained(folder / "model")
    job = {
        "model": {"from": str(folder / "model")},
        "data": {"train": str(data), "validation": str(data), "sequence_length": 160},
        "training": {
            "steps": 2, "batch_size": 4, "micro_batch_size": 2, "optimizer": "muon",
            "muon": {"lr": 0.02, "momentum": 0}, "adamw": {"betas": [0, 0.9]},
        },
        "resources": {"device": "cpu"},
    }  # fmt: skip
    return model, changed(job, keys or {})
