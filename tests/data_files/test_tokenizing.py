"""Users' files, against `transformers` on the same records."""

import bz2
import gzip
import json
import resource
import subprocess
import sys

import pyarrow
import pytest
import tokenizers
import transformers
from pyarrow import parquet

from muond._tokenize import TokenizeError, encoder, hub, records
from muond._tokenize.cache import Cache, Source
from muond._tokenize.encoder import Options
from support.chats import TEMPLATES, expected, made_up_chats, save_tokenizer, tokenized, write_jsonl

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
    as_text = CALL | {"arguments": json.dumps(CALL["arguments"])}
    openai = [
        WITH_CALL[0],
        {"role": "assistant", "tool_calls": [{"function": as_text}]},
        *WITH_CALL[2:],
    ]
    flat = [WITH_CALL[0], {"role": "assistant", "tool_calls": json.dumps([CALL])}, *WITH_CALL[2:]]
    records = [{"messages": own} for own in (padded, older, openai, flat, structured)]
    write_jsonl(tmp_path / "a.jsonl", [*records, {"prompt": TALK[:2], "completion": "Is it é or"}])
    as_json = [*WITH_CALL[:2], {"role": "tool", "content": '{"sum": 3}'}, WITH_CALL[3]]
    meant = [*[WITH_CALL] * 4, as_json, TALK[:3]]
    assert tokenized(tmp_path / "a.jsonl", folder) == [expected(tokenizer, own) for own in meant]


def test_the_nulls_and_real_numbers_of_a_table_are_undone(tmp_path, folder, tokenizer):
    def record(arguments, properties):
        call = {"function": {"name": "add", "arguments": arguments}}
        tool = {"name": "add", "parameters": {"properties": properties}}
        return {
            "messages": [WITH_CALL[0], {"role": "assistant", "tool_calls": [call]}],
            "tools": [tool],
        }

    properties = {"a": {"type": "integer"}, "b": {"type": ["string", "null"]}}
    padded = record({"a": 3.0, "b": None, "c": None}, properties | {"c": None})
    write_jsonl(tmp_path / "a.jsonl", [padded, record({"a": 3, "b": None}, properties)])
    first, second = tokenized(tmp_path / "a.jsonl", folder)
    assert first == second and '{"a": 3, "b": null}' in tokenizer.decode(first[0])


def test_a_prompt_keeps_the_tokens_that_it_has_alone(tmp_path, folder, tokenizer):
    word = next(own[1:] for own in sorted(tokenizer.get_vocab()) if own[0] == "Ġ" and len(own) > 2)
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a ", "completion": word}])
    ((tokens, is_target),) = tokenized(tmp_path / "a.jsonl", folder)
    assert tokens[: is_target.index(True)] == tokenizer("a ")["input_ids"]
    assert tokenizer.decode(tokens) == f"<go>a {word}<stop>"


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
            {"messages": [*TALK[:2], TALK[2] | {"weight": "0"}, *TALK[3:]], "label": True},
            {"messages": [*TALK[:2], TALK[2] | {"train": False}, *TALK[3:]]},
            {"Instruction": "Add", "Input": "1, 2", "output ": "3"},
            {
                "messages": [
                    {"Role": "user", "Content": "Add\n\n1, 2"},
                    TALK[2] | {"content": "3<|end|>"},
                ]
            },
            {"prompt": "One and", "completion": " two"},
            {"prompt": "<go>One and", "completion": " two<stop>\n"},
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
        *[last_only] * 4,
        *[expected(tokenizer, alpaca)] * 2,
        *[(whole, [index >= len(prompt) for index in range(len(whole))])] * 2,
    ]


def test_each_kind_of_file_gives_the_same_tokens(tmp_path, folder, tokenizer, monkeypatch):
    monkeypatch.setattr(records, "_PIECE", 50)
    rows = [{"messages": TALK}, {"messages": WITH_CALL}]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    files = {
        "windows.jsonl": ("\ufeff\n" + lines).replace("\n", "\r\n").encode(),
        "list.json": json.dumps(rows, indent=2).encode(),
        "lines.json": lines.encode(),
        "notepad.jsonl.txt": lines.encode(),
        "a.JSONL.gz": gzip.compress(lines.encode()),
        "a.json.bz2": bz2.compress(json.dumps(rows).encode()),
        "a.jsonl.zst": pyarrow.compress(lines.encode(), "zstd", asbytes=True),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    turns = [[json.dumps(turn) for turn in row["messages"]] for row in rows]
    as_json = pyarrow.array(turns).cast(pyarrow.list_(pyarrow.json_()))
    parquet.write_table(pyarrow.table({"messages": as_json}), tmp_path / "json.parquet")
    wanted = [expected(tokenizer, row["messages"]) for row in rows]
    for name in [*files, "a.parquet", "json.parquet"]:
        assert tokenized(tmp_path / name, folder) == wanted, name


def test_a_text_has_its_tokenizers_own_first_and_last_token(tmp_path, folder, tokenizer):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}, {"text": ""}, {"text": "<go>two<stop>"}])
    wanted = [*tokenizer("one<stop>")["input_ids"], *tokenizer("two<stop>")["input_ids"]]
    assert wanted[0] == 0 and tokenized(tmp_path / "a.jsonl", folder) == wanted
    one_line = "the rest " * 80_000
    (tmp_path / "b.txt").write_text(one_line)
    found = tokenized(tmp_path / "b.txt", folder, bos=False)
    assert found == tokenizer(one_line + "<stop>")["input_ids"][1:]


@pytest.mark.parametrize("unit", ["the rest\nof it ", "中文"])
def test_a_long_record_gets_the_tokens_of_its_whole_text(tmp_path, monkeypatch, unit):
    """This tokenizer puts a space before a text, and must not put one before each part."""
    own = tokenizers.Tokenizer(tokenizers.models.BPE())
    own.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    own.train_from_iterator(
        ["the rest", "of it", "\n", "中", "文"],
        tokenizers.trainers.BpeTrainer(special_tokens=["</s>"]),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=own).save_pretrained(tmp_path / "own")
    monkeypatch.setattr(encoder, "_MOST_CHARACTERS", 50)
    write_jsonl(tmp_path / "a.jsonl", [{"text": unit * 99}])
    assert tokenized(tmp_path / "a.jsonl", tmp_path / "own") == own.encode(unit * 99 + "</s>").ids


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("a.parquet", 210 << 20), ("a.jsonl", 55_000_000)])
def test_a_large_record_is_refused_or_read_within_4_gb(tmp_path, folder, tokenizer, name, size):
    rows = [{"messages": [TALK[1], TALK[2] | {"content": "the rest " * (size // 9)}]}]
    if name == "a.parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / name, compression="zstd")
    else:
        write_jsonl(tmp_path / name, rows)
    done = subprocess.run(
        [sys.executable, "-m", "muond", "tokenize", name, f"--tokenizer={folder}", "-o", "out"],
        cwd=tmp_path, capture_output=True, text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30)),
    )  # fmt: skip
    if name == "a.parquet":
        assert done.stderr.endswith("tokenize: a.parquet, row 1: the record is over 64 MiB\n")
    else:
        assert done.returncode == 0, done.stderr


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
        ("a.txt", GOOD, "holds records, and its name says text"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "an answer to avoid"),
        ("a.jsonl", json.dumps({"messages": TALK, "chosen": "a", "rejected": "b"}), "preferences"),
        ("a.jsonl", json.dumps({"messages": TALK, "images": ["a.png"]}), "has `images`"),
        ("a.jsonl", json.dumps({"messages": TALK, "system": "Other."}), "another system message"),
        ("a.jsonl", json.dumps({"messages": [TALK[2] | {"weight": 0.5}]}), "must be 0 or 1"),
        ("a.jsonl", '{"instruction": "a", "input": "b", "Input": "c"}', "input is given twice"),
    ],
    ids=range(22),
)
def test_a_bad_record_is_named_with_its_line(tmp_path, folder, tokenizer, name, contents, message):
    (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    with pytest.raises(TokenizeError, match=message):
        tokenized(tmp_path / name, folder)


def test_the_cache_goes_by_contents(tmp_path, folder, tokenizer):
    def cached(name, **options):
        told = []
        cache = Cache(tmp_path / "cache", Options(folder, **options), lambda *own: told.append(own))
        return cache.tokens_of(Source([tmp_path / name]))[0], bool(told)

    for name, text in {"a": "one", "moved": "one", "edited": "two"}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text}])
    first, was_made = cached("a.jsonl")
    assert was_made and cached("moved.jsonl") == (first, False)
    assert first not in (cached("edited.jsonl")[0], cached("a.jsonl", bos=False)[0])

    shard = first / "shard-000000.bin"
    good = shard.read_bytes()
    for damaged in (good[:-2], good[:-2] + b"\0\0"):
        shard.write_bytes(damaged)
        assert cached("a.jsonl") == (first, True) and shard.read_bytes() == good


def test_the_shards_that_an_index_names_are_downloaded(tmp_path, monkeypatch):
    import huggingface_hub

    shards = [f"model.safetensors-0000{n}-of-00002.safetensors" for n in (1, 2)]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))})
    held = dict.fromkeys([*shards, "config.json", "consolidated.safetensors", "onnx/a.json"], "{}")
    held["model.safetensors.index.json"] = index

    def download(name, revision, **patterns):
        for file in huggingface_hub.utils.filter_repo_objects(held, **patterns):
            (tmp_path / file).write_text(held[file])
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    found = {path.name for path in hub.download("acme/tiny", None, with_weights=True).iterdir()}
    assert found == {*shards, "config.json", "model.safetensors.index.json"}
