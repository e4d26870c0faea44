"""The commands that server/runs/intake/preparer.cpp asks for.

Each reads job.json in a scratch folder, and writes the keys that it sets to keys.json. Meanwhile
the file `progress` there has one line for whoever waits.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from muond._tokenize import TokenizeError, hub
from muond._tokenize.cache import Cache
from muond._tokenize.encoder import Options
from muond._tokenize.records import kind_of, list_files

Keys = dict[str, Any]

_TOKEN_FILES = (".bin", ".idx", ".npy", ".chats", ".ds", ".index", ".metadata", ".loss")
_TABLES = (".csv", ".tsv", ".xlsx", ".arrow")


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Ends the process with the line that common/process/failure.cpp reads."""
    try:
        yield
    except (TokenizeError, OSError) as error:
        message = f"{key}: {error}".encode(errors="replace").decode()
        sys.exit(
            "muond failure: " + json.dumps({"message": message, "cause": "INVALID", "key": key})
        )


class Commands:
    def __init__(self, scratch: Path, cache: Path) -> None:
        self._scratch, self._cache, self._last_told = scratch, cache, 0.0
        job = json.loads((scratch / "job.json").read_bytes())
        self._model, self._data = job.get("model", {}), job["data"]

    def download(self) -> Keys:
        model, data = {}, {}
        given, tokenizer = self._model.get("from", "/"), self._data.get("tokenizer", "/")
        if not os.path.isabs(given) or ("hub_name" in self._model and not os.path.exists(given)):
            name = self._model["hub_name"] if os.path.isabs(given) else given
            self._tell(f"downloading {name}")
            with _blaming("model.from"):
                folder = hub.download(name, self._model.get("revision"), with_weights=True)
            model = {"from": str(folder), "hub_name": name, "revision": folder.name}
        if model and tokenizer == given:
            data["tokenizer"] = model["from"]
        elif not os.path.isabs(tokenizer):
            self._tell(f"downloading {tokenizer}")
            with _blaming("data.tokenizer"):
                data["tokenizer"] = str(hub.download(tokenizer, None, with_weights=False))
        return {"model": model, "data": data}

    def tokenize(self) -> Keys:
        data = self._data
        template = Path(data["chat_template"]) if "chat_template" in data else None
        options = Options(
            Path(data["tokenizer"]), template, data.get("text_field"), data.get("bos", True)
        )
        with _blaming("data.tokenizer"):
            options.tokenizer_files()
        with _blaming("data.chat_template"):
            if template and not template.is_file():
                raise TokenizeError(f"there is no file at {template}")
        cache = Cache(self._cache, options, self._tell_share)
        blocks = {"data": data} | {
            f"data.mixture[{index}]": source for index, source in enumerate(data.get("mixture", []))
        }
        done = []
        for block, keys in blocks.items():
            for name in ("train", "validation"):
                with _blaming(f"{block}.{name}"):
                    found = _tokenize_source(cache, keys.get(name, []))
                done += [{"source": f"{block}.{name}"} | found] if found else []
        return {"data": {"tokenized": done}}

    def _tell_share(self, path: Path, share: float) -> None:
        if time.monotonic() - self._last_told > 0.2:
            self._tell(f"tokenizing {path.name}: {share:.0%}")

    def _tell(self, line: str) -> None:
        self._last_told = time.monotonic()
        (self._scratch / "next").write_text(line + "\n", "utf-8", "replace")
        (self._scratch / "next").replace(self._scratch / "progress")


def _tokenize_source(cache: Cache, patterns: list[str]) -> Keys | None:
    """Nothing for files that are tokens already."""
    # A Megatron pair may be named by its prefix.
    files = list_files(f"{own}.idx" if os.path.exists(f"{own}.idx") else own for own in patterns)
    if all(kind_of(path) in _TOKEN_FILES for path in files):
        return None
    for path in files:
        if kind_of(path) in _TOKEN_FILES:
            raise TokenizeError(
                f"{path} holds tokens, beside files that do not; name those you mean"
            )
        if kind_of(path) in _TABLES:
            raise TokenizeError(f"{path} is a table; save it as JSON Lines or Parquet")
    folder, summary = cache.tokens_of(files)
    keys: Keys = {"folder": str(folder), "end_of_turn": summary.end_of_turn}
    never_stops = summary.end_of_turn is None and any(folder.glob("*.chats"))
    return keys | {"never_stops": True} if never_stops else keys


def main(command: str, scratch: str, cache: str) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    keys = getattr(Commands(Path(scratch), Path(cache)), command)()
    Path(scratch, "keys.json").write_text(json.dumps(keys))
