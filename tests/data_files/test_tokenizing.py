"""Users' files, against `transformers` on the same records."""

import bz2
import gzip
import json
import struct

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from muond._tokenize import TokenizeError, records
from muond._tokenize.cache import Cache
from muond._tokenize.encoder import Encoder, Options
from muond._tokenize.pipeline import write_tokens
from support.chats import TEMPLATES, expected, made_up_chats, save_tokenizer, write_jsonl

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it é or 🙂?"},
    {"role": "assistant", "content": "Is it é or"},
    {"role": "user", "content": "Is it é or"},
    {"role": "assistant", "content": "It is.\n\nTruly."},
]
CALL = {"name": "add", "arguments": {"a": 1, "b": 2}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
WITH_CALL = [
    {"role": "user", "content": "1 + 2?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "3."},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tokenizer")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return save_tokenizer(folder)


def read_chats(path):
    """As docs/fine-tuning.md describes the file."""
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


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_answers_are_found_without_generation_marks(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    chats = [TALK, TALK[1:], *made_up_chats(200)]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": chat} for chat in chats])
    found = tokenized(tmp_path / "a.jsonl", tmp_path / "tokenizer")
    assert found == [expected(tokenizer, chat, template) for chat in chats]
    assert found[0][0] == tokenizer.apply_chat_template(TALK)["input_ids"]


def test_tool_calls_as_tables_and_older_apis_write_them(tmp_path, folder, tokenizer):
    padded = [{"tool_calls": None, "name": None} | turn for turn in WITH_CALL]
    older = [WITH_CALL[0], {"role": "assistant", "content": None, "function_call": CALL}]
    older += [{"role": "function", "content": "3"}, WITH_CALL[3]]
    structured = [*WITH_CALL[:2], {"role": "tool", "content": {"sum": 3}}, WITH_CALL[3]]
    records = [{"messages": own} for own in (padded, older, structured)]
    write_jsonl(tmp_path / "a.jsonl", [*records, {"prompt": TALK[:2], "completion": "Is it é or"}])
    meant = [WITH_CALL, WITH_CALL, structured, TALK[:3]]
    assert tokenized(tmp_path / "a.jsonl", folder) == [expected(tokenizer, own) for own in meant]


def test_each_kind_of_record_is_the_conversation_that_it_means(tmp_path, folder, tokenizer):
    names = {"system": "system", "user": " Human ", "assistant": "gpt"}
    system, first, second, question, answer = (turn["content"] for turn in TALK)
    shared_call = zip(
        ["human", "function_call", "observation", "gpt"],
        ["1 + 2?", json.dumps(CALL), "3", "3."],
        strict=True,
    )
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TALK]
    write_jsonl(
        tmp_path / "a.jsonl",
        [
            {"conversations": [{"from": names[t["role"]], "value": t["content"]} for t in TALK]},
            {"messages": parts},
            {
                "system": system,
                "history": [[first, second]],
                "instruction": question,
                "output": answer,
            },
            {"messages": WITH_CALL, "tools": TOOLS},
            {
                "conversations": [{"from": a, "value": b} for a, b in shared_call],
                "tools": json.dumps(TOOLS),
            },
            {"prompt": TALK[:4], "completion": TALK[4:]},
            {"messages": [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]},
            {"instruction": "Add", "input": "1, 2", "output": "3"},
            {"prompt": "One and", "completion": " two"},
        ],
    )
    tokens, targets = expected(tokenizer, TALK)
    before = len(expected(tokenizer, TALK[:4])[0])
    last_only = tokens, [False] * before + targets[before:]
    alpaca = [{"role": "user", "content": "Add\n\n1, 2"}, {"role": "assistant", "content": "3"}]
    prompt, whole = (tokenizer(text)["input_ids"] for text in ("One and", "One and two<stop>"))
    assert tokenized(tmp_path / "a.jsonl", folder) == [
        *[(tokens, targets)] * 3,
        *[expected(tokenizer, WITH_CALL, tools=TOOLS)] * 2,
        *[last_only] * 2,
        expected(tokenizer, alpaca),
        (whole, [index >= len(prompt) for index in range(len(whole))]),
    ]


def test_each_kind_of_file_gives_the_same_tokens(tmp_path, folder, tokenizer, monkeypatch):
    monkeypatch.setattr(records, "_PIECE", 50)
    rows = [{"messages": TALK}, {"messages": WITH_CALL}]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    files = {
        "windows.jsonl": ("\ufeff\n" + lines).replace("\n", "\r\n").encode(),
        "list.json": json.dumps(rows, indent=2).encode(),
        "lines.json": lines.encode(),
        "a.JSONL.gz": gzip.compress(lines.encode()),
        "a.json.bz2": bz2.compress(json.dumps(rows).encode()),
        "a.jsonl.zst": pyarrow.compress(lines.encode(), "zstd", asbytes=True),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    wanted = [expected(tokenizer, row["messages"]) for row in rows]
    for name in [*files, "a.parquet"]:
        assert tokenized(tmp_path / name, folder) == wanted, name


def test_a_text_has_its_tokenizers_own_first_and_last_token(tmp_path, folder, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": ""}, {"text": "two"}])
    wanted = [*tokenizer("one<stop>")["input_ids"], *tokenizer("two<stop>")["input_ids"]]
    assert wanted[0] == 0 and tokenized(tmp_path / "a.jsonl", folder) == wanted
    one_line = "the rest " * 80_000
    (tmp_path / "b.txt").write_text(one_line)
    found = tokenized(tmp_path / "b.txt", folder, bos=False)
    assert found == tokenizer(one_line + "<stop>")["input_ids"][1:]


GOOD = json.dumps({"messages": TALK}) + "\n"


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", "[\n" + GOOD + "]\n", "a.jsonl:1: not one JSON object .* name it .json"),
        ("a.txt", "one\ntw\0o", "a.txt:2: this has a zero byte"),
        ("a.jsonl", GOOD * 300 + GOOD[:-9], "a.jsonl:301: not one JSON object per line"),
        ("a.jsonl", GOOD + '\n{"question": 1}', "a.jsonl:3: a record needs .* has question"),
        ("a.jsonl", GOOD + '{"text": "a"}', "a.jsonl:2: this is running text, and .*:1 is a con"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', r"a.jsonl:1: \\ud83d is half of a character"),
        ("a.jsonl", GOOD.replace("system", "narrator"), "knows no role 'narrator'"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": 3}]}', r"messages\[0\] needs text"),
        ("a.jsonl", GOOD.encode() + '{"text": "é"}'.encode("latin-1"), "a.jsonl:2: .* not UTF-8"),
        ("a.jsonl", GOOD.encode("utf-16"), "a.jsonl:1: .* not UTF-8"),
        ("a.json", f"[\n{GOOD},\n{{'a': 1}}]", "a.json:4: this is not JSON"),
        ("a.json", f"[\n{GOOD},", "a.json:3: this is not JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "cannot read .*a.jsonl.gz"),
        ("a.parquet", "PAR1", "cannot read .*a.parquet"),
        ("a.txt", "", "holds no text"),
    ],
    ids=range(15),
)
def test_a_bad_record_is_named_with_its_line(tmp_path, folder, tokenizer, name, contents, message):
    (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with pytest.raises(TokenizeError, match=message):
        tokenized(tmp_path / name, folder)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("moving system", "would leave out this record's tool calls")],
)
def test_a_template_that_cannot_write_a_record_refuses_it(tmp_path, template, message):
    save_tokenizer(tmp_path / "tokenizer", template)
    write_jsonl(tmp_path / "a.jsonl", [{"messages": WITH_CALL}])
    with pytest.raises(TokenizeError, match=message):
        tokenized(tmp_path / "a.jsonl", tmp_path / "tokenizer")


def test_the_cache_goes_by_contents(tmp_path, folder, tokenizer):
    def cached(name, **options):
        told = []
        cache = Cache(tmp_path / "cache", Options(folder, **options), lambda *own: told.append(own))
        return cache.tokens_of([tmp_path / name])[0], bool(told)

    for name, text in {"a": "one", "moved": "one", "edited": "two"}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text}])
    first, was_made = cached("a.jsonl")
    assert was_made and cached("moved.jsonl") == (first, False)
    assert first not in (cached("edited.jsonl")[0], cached("a.jsonl", bos=False)[0])
