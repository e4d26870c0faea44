"""The daemon's helper for downloads and tokenizing. proto/muond/v1/helper.proto has its request."""

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

from muond._failure import fail
from muond._helper import Progress
from muond._lifetime import die_with_parent


def _refuse_import(error: ImportError) -> NoReturn:
    advice = "install muond[tokenize] there, or name another interpreter in data.python"
    fail(f"{sys.executable} cannot tokenize ({error}); {advice}", "data.python")


try:
    from muond._tokenize import TokenizeError, hub
    from muond._tokenize.cache import TOKENIZER, Cache, Source
    from muond._tokenize.encoder import Options, check_loads_beside
    from muond._tokenize.records import kind_of, list_files
    from muond.v1.helper_pb2 import HelperReply, HelperRequest
    from muond.v1.job_pb2 import Data, Job, Tokenized
except ImportError as error:
    _refuse_import(error)

_TOKEN_FILES = (".bin", ".idx", ".npy", ".chats", ".ds", ".index", ".metadata", ".loss")
_TABLES = (".csv", ".tsv", ".xlsx")


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except (TokenizeError, OSError) as error:
        fail(f"{key}: {error}", key)


def _download(job: Job, progress: Progress) -> Job:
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


def _tokenize(request: HelperRequest.Tokenize, progress: Progress) -> HelperReply:
    data, reply = request.job.data, HelperReply()
    template = Path(data.chat_template) if data.HasField("chat_template") else None
    field = data.text_field if data.HasField("text_field") else None
    bos = data.bos or not data.HasField("bos")
    with _blaming("data.date"):
        date = _date(data.date)
    options = Options(Path(data.tokenizer), template, field, bos, date=date)
    with _blaming("data.tokenizer"):
        options.tokenizer_files()
    with _blaming("data.chat_template"):
        if template and not template.is_file():
            raise TokenizeError(f"there is no file at {template}")
    cache = Cache(
        Path(request.cache),
        options,
        lambda path, share: progress.tell_often(f"tokenizing {path.name}: {share:.0%}"),
    )
    earlier = {tokens.source: tokens for tokens in data.tokenized}
    sources = {"data.train": data.train, "data.validation": data.validation}
    for index, mixed in enumerate(data.mixture):
        sources[f"data.mixture[{index}].train"] = mixed.train
        sources[f"data.mixture[{index}].validation"] = mixed.validation
    for key, patterns in sources.items():
        with _blaming(key):
            if files := _files_to_tokenize(patterns, split=key.rpartition(".")[2]):
                _add_tokens(reply, cache, Source(files), earlier.get(key, Tokenized(source=key)))
    with _blaming("training.samples.prompts"):
        for text in request.job.training.samples.prompts:
            tokens = cache.encoder.prompt(text, _has_conversations(data, reply.keys.data))
            if not tokens:
                raise TokenizeError(f"{text!r} has no token")
            reply.keys.data.prompts.add(tokens=tokens)
    if request.checks_export and reply.keys.data.tokenized:
        with _blaming("data.tokenizer"):
            saved = Path(reply.keys.data.tokenized[0].folder, TOKENIZER)
            check_loads_beside(saved, _model_type(request.job))
    return reply


def _has_conversations(data: Data, found: Data) -> bool:
    given = [*data.train, *(path for source in data.mixture for path in source.train)]
    places = [tokens.folder for tokens in found.tokenized if tokens.source.endswith("train")]
    return any(
        path.endswith(".chats") or any(Path(path).glob("*.chats")) for path in given + places
    )


def _date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise TokenizeError(f"takes a day, as in 2026-01-31, not {text!r:.40}") from None


def _model_type(job: Job) -> str:
    if job.model.type != "transformers":
        return job.model.type
    if "model_type" in job.model.config:
        return str(job.model.config["model_type"])
    config = Path(getattr(job.model, "from"), "config.json")
    return str(json.loads(config.read_bytes()).get("model_type"))


def _add_tokens(reply: HelperReply, cache: Cache, source: Source, earlier: Tokenized) -> None:
    """A run keeps the tokens that it has, for as long as they are whole and its files unchanged."""
    name, tokens = Path(earlier.folder).name, reply.keys.data.tokenized.add()
    if earlier.files_digest:
        is_unchanged = earlier.files_digest == source.digest
    else:
        is_unchanged = bool(name) and name == cache.name_in_release_0_2(source)
    if is_unchanged and (folder := cache.find(name)):
        tokens.CopyFrom(earlier)
    else:
        folder, summary = cache.tokens_of(source)
        tokens.stop_tokens.extend(summary.stop_tokens)
        reply.remade_sources.extend([earlier.source] * is_unchanged)
    tokens.source, tokens.folder, tokens.files_digest = earlier.source, str(folder), source.digest


def _files_to_tokenize(patterns: Iterable[str], split: str) -> list[Path]:
    """None, if they are tokens already."""
    # A Megatron pair may be named by its prefix.
    files = list_files((f"{p}.idx" if os.path.exists(f"{p}.idx") else p for p in patterns), split)
    if all(kind_of(path) in _TOKEN_FILES for path in files):
        return []
    for path in files:
        if kind_of(path) in _TOKEN_FILES:
            raise TokenizeError(
                f"{path} holds tokens, beside files that do not; name those you mean"
            )
        if kind_of(path) in _TABLES:
            raise TokenizeError(f"{path} is a table; save it as JSON Lines or Parquet")
    return files


def main(folder: Path) -> None:
    die_with_parent()
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    request = HelperRequest.FromString((folder / "request.pb").read_bytes())
    if request.HasField("download"):
        reply = HelperReply(keys=_download(request.download, Progress(folder)))
    else:
        reply = _tokenize(request.tokenize, Progress(folder))
    (folder / "reply.pb").write_bytes(reply.SerializeToString())


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except ImportError as error:
        _refuse_import(error)
