import struct
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch

from support import checkpoints
from support.daemon import TINY_JOB, changed

TOKENS = np.random.default_rng(0).integers(300, size=1000)
JOB = changed(TINY_JOB, {"model.vocab_size": 300, "training.steps": 2})


def shard(tokens, magic=20240520, version=1, dtype="<u2"):
    return (
        struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
        + tokens.astype(dtype).tobytes()
    )


def megatron_index(lengths, code, size):
    offsets = np.cumsum([0, *lengths[:-1]]) * size
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), 2)
    return (
        header
        + np.array(lengths, "<i4").tobytes()
        + np.array([*offsets, 0, len(lengths)], "<i8").tobytes()
    )


def test_every_format_gives_the_same_run(muond, tmp_path):
    parts = np.split(TOKENS, [101, 333, 450, 707, 800])
    (tmp_path / "a.bin").write_bytes(shard(parts[0]))
    (tmp_path / "b.bin").write_bytes(shard(parts[1], 20240801, 7, "<u4"))
    parts[2].astype("<u2").tofile(tmp_path / "c.bin")
    parts[3].astype("<i4").tofile(tmp_path / "d.bin")
    (tmp_path / "d.idx").write_bytes(megatron_index([200, 57], 4, 4))
    np.save(tmp_path / "e.npy", parts[4].astype("<i2"))
    np.save(tmp_path / "f.npy", parts[5].reshape(2, 100))
    TOKENS.astype("<u4").tofile(tmp_path / ".whole")
    whole = muond.train(
        changed(JOB, {"data.train": str(tmp_path / ".whole"), "data.format": "uint32"})
    )
    listed = [f"{tmp_path}/[a-c].bin", f"{tmp_path}/d", f"{tmp_path}/*.npy"]
    for train in (str(tmp_path), listed):
        assert muond.trajectory(
            muond.train(changed(JOB, {"data.train": train}))
        ) == muond.trajectory(whole)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"t.bin": b""}, "is empty"),
        ({"t.bin": shard(TOKENS)[:-10]}, "is cut short: it should hold 1000 tokens, and holds 995"),
        ({"t.bin": shard(TOKENS)[:500]}, "is cut short within its header"),
        ({"t.bin": shard(TOKENS, version=2)}, "unknown version 2"),
        ({"t.bin": bytes(1001)}, "is cut short"),
        (
            {"t.bin": shard(np.append(TOKENS, 300))},
            "token 300 at position 1000, outside model.vocab_size (300)",
        ),
        ({"t.bin": shard(TOKENS[:100])}, "but one batch takes 129"),
        (
            {"t.bin": bytes(600), "t.idx": megatron_index([200, 200], 8, 2)},
            "it should hold 400 tokens",
        ),
        ({"t.idx": megatron_index([200, 200], 8, 2)[:40], "t.bin": bytes(800)}, "is cut short"),
        (
            {
                "t.npy": b"\x93NUMPY\1\0\x3c\0"
                + b"{'descr': '|O', 'fortran_order': False, 'shape': (3,), }".ljust(99)
            },
            "integers",
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(muond, tmp_path, files, cause):
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    path = str(tmp_path / next(iter(files)))
    refusal = muond.refusal(changed(JOB, {"data.train": path}))
    assert path in refusal and cause in refusal


def test_a_mixture_draws_in_proportion_and_each_sample_once_per_epoch(muond, tmp_path):
    """Each sequence is one token of its own, so an embedding's gradient shows which were drawn."""
    np.save(tmp_path / "a.npy", np.arange(0, 25))
    np.save(tmp_path / "b.npy", np.arange(100, 200))
    mixture = [{"train": str(tmp_path / "a.npy"), "weight": 3}, {"train": str(tmp_path / "b.npy")}]
    job = changed(
        JOB,
        {
            "data": {"mixture": mixture, "sequence_length": 1},
            "model.tie_word_embeddings": False,
            "training.steps": 8,
            "training.adamw.betas": [0, 0.9],
            "checkpoint": {"every": 1, "keep": 8},
        },
    )
    drawn = [
        torch.nonzero(checkpoints.state(saved, "momentum")["model.embed_tokens.weight"].any(1))
        .flatten()
        .tolist()
        for saved in muond.train(changed(job, {"resources.ranks": 2}))["checkpoints"]
    ]
    from_a = [[token for token in step if token < 100] for step in drawn]
    assert [len(step) for step in from_a] == [6] * 8
    for epoch in (from_a[:4], from_a[4:]):
        assert sorted(token for step in epoch for token in step) == list(range(24))
    assert from_a[:4] != from_a[4:]
    assert len({token for step in drawn for token in step if token >= 100}) == 16


def test_tokenize_writes_shards_that_train(muond, tmp_path):
    text = (muond.folder / "text.txt").read_text()
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        [text], vocab_size=290, special_tokens=["<|endoftext|>"], show_progress=False
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    long_text = (text + "\n") * 15
    (tmp_path / "a.txt").write_text(long_text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "b.jsonl").write_text('{"text": "caf\\u00e9"}\n\n{"text": "two", "id": 2}\n')

    def tokenize(*words):
        command = [sys.executable, "-m", "muond", "tokenize", "--tokenizer=.", "-o", "out", *words]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    failed = tokenize("a.txt", "b.jsonl", "--field=body")
    assert (
        failed.returncode == 2
        and "b.jsonl:1: " in failed.stderr
        and not (tmp_path / "out").exists()
    )
    assert tokenize("a.txt", "b.jsonl", "--shard-tokens=50000").returncode == 0
    shards = [
        np.fromfile(path, "<u2", offset=1024) for path in sorted((tmp_path / "out").iterdir())
    ]
    expected = [
        token
        for document in (long_text, "café", "two")
        for token in [*tokenizer.encode(document).ids, 0]
    ]
    assert len(shards) > 1 and np.concatenate(shards).tolist() == expected
    assert muond.train(changed(JOB, {"data.train": str(tmp_path / "out")}))["state"] == "succeeded"


def test_a_folder_that_holds_more_than_training_tokens_is_questioned(muond, tmp_path):
    for name in ("train.bin", "val.bin"):
        TOKENS.astype("<u2").tofile(tmp_path / name)
    job = changed(JOB, {"data.train": str(tmp_path)})
    assert "val.bin is trained on" in muond.json("plan", muond.write(job))["notes"][0]
    (tmp_path / "prepare.py").write_text("pass")
    assert "one is text and the other tokens" in muond.refusal(job)


def test_the_worker_and_the_tokenizer_pass_over_the_same_files(muond, tmp_path):
    from muond._tokenize.records import list_files

    names = ["a.txt", "b/c.txt", "README.md", "b/dataset_info.json", "dataset_infos.json", ".d"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{name} " * 500)
    listed = list_files([str(tmp_path)])
    assert listed == [tmp_path / name for name in names[:2]]
    by_folder, by_name = (
        muond.train(changed(JOB, {"data.train": files}))["fingerprint"]
        for files in (str(tmp_path), list(map(str, listed)))
    )
    assert by_folder == by_name
