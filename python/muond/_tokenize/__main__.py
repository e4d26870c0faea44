"""The daemon's helper for downloads and tokenizing. proto/muond/v1/helper.proto has its request.

While it works, the file `progress` in its folder has one line for whoever waits.
"""

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from muond._failure import fail


def _refuse_import(error: ImportError) -> NoReturn:
    advice = "install muond[tokenize] there, or name another interpreter in data.python"
    fail(f"{sys.executable} cannot tokenize ({error}); {advice}", "data.python")


try:
    from muond._tokenize import TokenizeError, hub
    from muond._tokenize.cache import Cache
    from muond._tokenize.encoder import Options
    from muond._tokenize.records import kind_of, list_files
    from muond.v1.helper_pb2 import HelperReply, HelperRequest
    from muond.v1.job_pb2 import Job, Tokenized
except ImportError as error:
    _refuse_import(error)

_TOKEN_FILES = (".bin", ".idx", ".npy", ".chats", ".ds", ".index", ".metadata", ".loss")
_TABLES = (".csv", ".tsv", ".xlsx", ".arrow")


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (TokenizeError, OSError) as error:
        fail(f"{key}: {error}", key)


class _Progress:
    def __init__(self, folder: Path) -> None:
        self._folder, self._last_told = folder, 0.0

    def tell(self, line: str) -> None:
        self._last_told = time.monotonic()
        (self._folder / "next").write_text(line + "\n", "utf-8", "replace")
        (self._folder / "next").replace(self._folder / "progress")

    def tell_share(self, path: Path, share: float) -> None:
        if time.monotonic() - self._last_told > 0.2:
            self.tell(f"tokenizing {path.name}: {share:.0%}")


def _download(job: Job, progress: _Progress) -> Job:
    keys = Job()
    given, tokenizer = getattr(job.model, "from") or "/", job.data.tokenizer or "/"
    if not os.path.isabs(given) or (job.model.hub_name and not os.path.exists(given)):
        name = job.model.hub_name if os.path.isabs(given) else given
        progress.tell(f"downloading {name}")
        with _blaming("model.from"):
            folder = hub.download(name, job.model.revision or None, with_weights=True)
        setattr(keys.model, "from", str(folder))
        keys.model.hub_name, keys.model.revision = name, folder.name
        if tokenizer == given:
            tokenizer = keys.data.tokenizer = str(folder)
    if not os.path.isabs(tokenizer):
        progress.tell(f"downloading {tokenizer}")
        with _blaming("data.tokenizer"):
            keys.data.tokenizer = str(hub.download(tokenizer, None, with_weights=False))
    return keys


def _tokenize(job: Job, cache_folder: Path, progress: _Progress) -> Job:
    data, keys = job.data, Job()
    template = Path(data.chat_template) if data.HasField("chat_template") else None
    field = data.text_field if data.HasField("text_field") else None
    options = Options(Path(data.tokenizer), template, field, data.bos or not data.HasField("bos"))
    with _blaming("data.tokenizer"):
        options.tokenizer_files()
    with _blaming("data.chat_template"):
        if template and not template.is_file():
            raise TokenizeError(f"there is no file at {template}")
    cache = Cache(cache_folder, options, progress.tell_share)
    sources = {"data.train": data.train, "data.validation": data.validation}
    for index, source in enumerate(data.mixture):
        sources[f"data.mixture[{index}].train"] = source.train
        sources[f"data.mixture[{index}].validation"] = source.validation
    for key, patterns in sources.items():
        with _blaming(key):
            keys.data.tokenized.extend(_tokenize_source(cache, key, patterns))
    return keys


def _tokenize_source(cache: Cache, key: str, patterns: Iterable[str]) -> list[Tokenized]:
    """Nothing for files that are tokens already."""
    # A Megatron pair may be named by its prefix.
    files = list_files(f"{p}.idx" if os.path.exists(f"{p}.idx") else p for p in patterns)
    if all(kind_of(path) in _TOKEN_FILES for path in files):
        return []
    for path in files:
        if kind_of(path) in _TOKEN_FILES:
            raise TokenizeError(
                f"{path} holds tokens, beside files that do not; name those you mean"
            )
        if kind_of(path) in _TABLES:
            raise TokenizeError(f"{path} is a table; save it as JSON Lines or Parquet")
    folder, summary = cache.tokens_of(files)
    done = Tokenized(source=key, folder=str(folder), end_of_turn=summary.end_of_turn)
    if summary.end_of_turn is None and any(folder.glob("*.chats")):
        done.never_stops = True
    return [done]


def main(folder: Path) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    request = HelperRequest.FromString((folder / "request.pb").read_bytes())
    if request.HasField("download"):
        keys = _download(request.download, _Progress(folder))
    else:
        keys = _tokenize(request.tokenize.job, Path(request.tokenize.cache), _Progress(folder))
    (folder / "reply.pb").write_bytes(HelperReply(keys=keys).SerializeToString())


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ImportError as error:
        _refuse_import(error)
