"""Turns records into tokens, with the library that the tokenizer was made for."""

import datetime
import functools
import itertools
import json
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muond._tokenize import TokenizeError
from muond._tokenize.answers import Answers, Span
from muond._tokenize.formats import Completion, Conversation, understand
from muond._tokenize.records import Piece, Record, cut_in
from muond._tokenize.template import Template, Unrenderable

ANSWER_BIT = 1 << 31
_SAMPLE_CHARACTERS = 2000
_VARIED_TEXT = "It's 12345 o'clock (in camelCase),  the rest!\n\n\t x=y_1; e\u0301 \u4e2d\u6587"
# A tokenizer takes over a hundred bytes for each character, so it gets a long text in parts.
_MOST_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 64
# For a tokenizer that does not say which of its tokens ends a text.
_END_OF_TEXT_NAMES = ["<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"]


@dataclass(frozen=True)
class Options:
    # A folder, or a tokenizer.json.
    tokenizer: Path
    chat_template: Path | None = None
    text_field: str | None = None
    bos: bool = True
    separator: str | None = None
    # What a template takes for today.
    date: datetime.date = field(default_factory=datetime.date.today)

    def tokenizer_files(self) -> list[Path]:
        """All that may decide its tokens."""
        folder = (
            self.tokenizer.parent if self.tokenizer.name == "tokenizer.json" else self.tokenizer
        )
        if not self.tokenizer.exists():
            raise TokenizeError(f"there is no tokenizer at {self.tokenizer}")
        patterns = ["config.json", "*token*", "*vocab*", "merges.txt", "*.model", "*template*"]
        patterns.append("additional_chat_templates/*")
        found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
        return sorted(found) if folder.is_dir() else [folder]


class Encoded(NamedTuple):
    place: str
    # One document, or a conversation's texts, in which an answer's tokens have ANSWER_BIT.
    texts: list[NDArray[np.uint32]]
    is_conversation: bool
    # The last token of each answer.
    stop_tokens: frozenset[int] = frozenset()
    # Why the chat template cannot train on it, if it cannot.
    problem: str = ""


def _load(options: Options) -> Any:
    import transformers

    path = options.tokenizer
    folder = path.parent if path.name == "tokenizer.json" else path
    try:
        if (folder / "tokenizer_config.json").exists() or (folder / "config.json").exists():
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        else:
            file = path / "tokenizer.json" if path.is_dir() else path
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file))
    # The library's loaders raise many kinds, the bare one among them.
    except Exception as error:
        raise TokenizeError(f"cannot load the tokenizer in {path}: {error}") from None
    # For a folder with only a model's config, the library makes one without a vocabulary.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise TokenizeError(f"{path} has no tokenizer.json, or other files of a tokenizer")
    if options.chat_template:
        try:
            tokenizer.chat_template = options.chat_template.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise TokenizeError(f"{options.chat_template} is not UTF-8 text") from None
    return tokenizer


def check_loads_beside(saved: Path, model_type: str) -> None:
    """For some families, transformers takes their class of tokenizer, whatever the files say."""
    with tempfile.TemporaryDirectory() as scratch:
        export = Path(shutil.copytree(saved, scratch, dirs_exist_ok=True))
        (export / "config.json").write_text(json.dumps({"model_type": model_type}))
        alone, beside = _load(Options(saved)), _load(Options(export))
    if alone(_VARIED_TEXT)["input_ids"] != beside(_VARIED_TEXT)["input_ids"]:
        raise TokenizeError(
            f"transformers would load it as a {type(beside).__name__} beside a {model_type}, "
            "and give the export other tokens than it was trained on; take that family's own "
            "tokenizer, or another family"
        )


class Encoder:
    def __init__(self, options: Options) -> None:
        self._options, self._tokenizer = options, _load(options)
        self._vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1
        plain, whole = self._ids("a"), self._tokenizer("a")["input_ids"]
        self._opening = whole[: whole.index(plain[0])] if plain and options.bos else []

    def encode(self, record: Record) -> Encoded:
        try:
            found = record.body if isinstance(record.body, Piece) else self._understand(record)
            if isinstance(found, str | Piece):
                piece = Piece(found, True, True) if isinstance(found, str) else found
                return Encoded(record.place, [self._document(piece)], False)
            texts = self._conversation(found)
        except Unrenderable as error:
            return Encoded(record.place, [], True, problem=str(error))
        except TokenizeError as error:
            raise TokenizeError(f"{record.place}: {error}") from None
        return Encoded(record.place, texts, True, self._stop_tokens(texts))

    def prompt(self, text: str, is_message: bool) -> list[int]:
        """The tokens that a model is given at inference."""
        if not is_message:
            return list(self._opened(np.array(self._ids(text), np.uint32)).tolist())
        template = Template(self._tokenizer, self._options.date)
        return self._ids(template.render([{"role": "user", "content": text}], {}, asks=True))

    def save(self, folder: Path) -> None:
        """The tokenizer as it was loaded, with the template that is in use."""
        self._tokenizer.save_pretrained(folder)

    def sample(self, tokens: NDArray[np.uint32]) -> list[tuple[str, bool]]:
        """The start of a conversation: each part's text, and whether it is an answer."""
        parts, room = [], _SAMPLE_CHARACTERS
        is_marked = tokens >= ANSWER_BIT
        for run in np.split(tokens, np.flatnonzero(is_marked[1:] != is_marked[:-1]) + 1):
            is_answer, half = bool(run[:1].sum() >= ANSWER_BIT), _SAMPLE_CHARACTERS // 4
            # A token has at least one character, so the middle of a long run is never shown.
            ends = (
                run if len(run) < 4 * half else np.concatenate([run[: 2 * half], run[-2 * half :]])
            )
            text = self._tokenizer.decode((ends % ANSWER_BIT).tolist())
            text = text if len(text) < 3 * half else f"{text[:half]} [...] {text[-half:]}"
            parts.append((text, is_answer))
            if (room := room - len(text)) < 0:
                break
        return parts

    @functools.cached_property
    def _answers(self) -> Answers:
        if not self._tokenizer.chat_template:
            raise TokenizeError(
                f"this is a conversation, and {self._options.tokenizer} has no chat template; "
                "name a tokenizer that has one, or a Jinja file in data.chat_template"
            )
        return Answers(Template(self._tokenizer, self._options.date))

    @functools.cached_property
    def _separator(self) -> int:
        name = self._options.separator or self._tokenizer.eos_token
        for candidate in [name] if name else _END_OF_TEXT_NAMES:
            if candidate in self._vocabulary:
                return self._vocabulary[candidate]
        raise TokenizeError(
            f"the tokenizer has no token {name or 'for the end of a text'}; give it an eos_token, "
            "or name one with --separator"
        )

    def _stop_tokens(self, texts: list[NDArray[np.uint32]]) -> frozenset[int]:
        ends = (own[(own >= ANSWER_BIT) & (np.append(own[1:], 0) < ANSWER_BIT)] for own in texts)
        return frozenset(int(token) - ANSWER_BIT for tokens in ends for token in tokens)

    def _understand(self, record: Record) -> str | Completion | Conversation:
        try:
            value = json.loads(record.body) if isinstance(record.body, str) else record.body[0]
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):
                cause = f"{error.msg}: column {error.pos + 1}"
            raise TokenizeError(
                f"not one JSON object per line: {cause}; if the file is a list, or its records "
                "span lines, name it .json"
            ) from None
        return understand(value, self._options.text_field, bool(self._tokenizer.chat_template))

    def _ids(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            escape = f"\\u{ord(text[error.start]):x}"
            raise TokenizeError(f"{escape} is half of a character; was the text cut?") from None
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _ids_from(self, text: str, start: int, end: int) -> list[int]:
        """Of that part, as it follows the tokens before it. No token spans its start.

        Alone, a part would be given the space that opens a text. So it is tokenized behind what
        comes before it, or else behind something with which it does not merge.
        """
        before = text[max(0, start - _CONTEXT_CHARACTERS) : start]
        for context in (before, "\n", self._tokenizer.eos_token or "") if before else ():
            opening, whole = self._ids(context), self._ids(context + text[start:end])
            if whole[: len(opening)] == opening:
                return whole[len(opening) :]
        return self._ids(text[start:end])

    def _opened(self, tokens: NDArray[np.uint32]) -> NDArray[np.uint32]:
        """A text that was rendered already has its first token."""
        has_it = (tokens[: len(self._opening)] % ANSWER_BIT).tolist() == self._opening
        return tokens if has_it else np.concatenate([np.array(self._opening, np.uint32), tokens])

    def _has_end(self, text: str) -> bool:
        return text.rstrip().endswith(self._tokenizer.convert_ids_to_tokens(self._separator))

    def _document(self, piece: Piece) -> NDArray[np.uint32]:
        if not piece.text:
            return np.zeros(0, np.uint32)
        # A text file's pieces are short enough.
        is_long = len(piece.text) > 2 * _MOST_CHARACTERS
        tokens = (
            self._marked(piece.text, []) if is_long else np.array(self._ids(piece.text), np.uint32)
        )
        if piece.is_last and not self._has_end(piece.text):
            tokens = np.append(tokens, np.uint32(self._separator))
        return self._opened(tokens) if piece.is_first else tokens

    def _conversation(self, found: Completion | Conversation) -> list[NDArray[np.uint32]]:
        if isinstance(found, Conversation):
            return [self._marked(*text) for text in self._answers.texts(found)]
        has_end = self._has_end(found.answer)
        text = found.prompt + (found.answer.rstrip() if has_end else found.answer)
        tokens = self._opened(self._marked(text, [(len(found.prompt), len(text))]))
        return [tokens if has_end else np.append(tokens, np.uint32(self._separator | ANSWER_BIT))]

    def _marked(self, text: str, answers: list[Span]) -> NDArray[np.uint32]:
        """An answer starts a token of its own, since at inference its prompt ends before it."""
        parts, start = [np.zeros(0, np.uint32)], 0
        for index, limit in enumerate([*itertools.chain(*answers), len(text)]):
            while start < limit:
                end = start + _MOST_CHARACTERS
                end = start + cut_in(text[start:end]) if end < limit else limit
                tokens = np.array(self._ids_from(text, start, end), np.uint32)
                parts.append(tokens | np.uint32(ANSWER_BIT * (index % 2)))
                start = end
        return np.concatenate(parts)
