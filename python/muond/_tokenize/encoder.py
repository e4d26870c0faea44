"""Turns records into tokens, with the library that the tokenizer was made for."""

import functools
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from muond._tokenize import TokenizeError
from muond._tokenize.formats import Completion, Conversation, understand
from muond._tokenize.records import Piece, Record
from muond._tokenize.template import Span, Template

ANSWER_BIT = 1 << 31
_SAMPLE_CHARACTERS = 2000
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
    # In a conversation, an answer's tokens have ANSWER_BIT.
    tokens: NDArray[np.uint32]
    is_conversation: bool
    # The token after an answer.
    end_of_turn: int | None = None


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


class Encoder:
    def __init__(self, options: Options) -> None:
        self._options, self._tokenizer = options, _load(options)
        self._vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.vocab_size = max(self._vocabulary.values()) + 1
        self.chat_template: str | dict[str, str] | None = self._tokenizer.chat_template
        plain, whole = self._ids("a"), self._tokenizer("a")["input_ids"]
        self._opening = whole[: whole.index(plain[0])] if plain and options.bos else []

    def encode(self, record: Record) -> Encoded:
        try:
            if isinstance(piece := record.body, Piece):
                return Encoded(record.place, self._document(piece), False)
            found = self._understand(record)
            if isinstance(found, str):
                return Encoded(record.place, self._document(Piece(found, True, True)), False)
            return Encoded(record.place, self._conversation(found), True, self._end_of_turn(found))
        except TokenizeError as error:
            raise TokenizeError(f"{record.place}: {error}") from None

    def sample(self, tokens: NDArray[np.uint32]) -> list[tuple[str, bool]]:
        """The start of a conversation: each part's text, and whether it is an answer."""
        parts, room = [], _SAMPLE_CHARACTERS
        for is_answer, run in itertools.groupby(tokens.tolist(), lambda token: token >= ANSWER_BIT):
            text = self._tokenizer.decode([token % ANSWER_BIT for token in run])
            half = _SAMPLE_CHARACTERS // 4
            text = text if len(text) < 3 * half else f"{text[:half]} [...] {text[-half:]}"
            parts.append((text, is_answer))
            if (room := room - len(text)) < 0:
                break
        return parts

    @functools.cached_property
    def _template(self) -> Template:
        if not self._tokenizer.chat_template:
            raise TokenizeError(
                f"this is a conversation, and {self._options.tokenizer} has no chat template; "
                "name a Jinja file in data.chat_template, or --chat-template"
            )
        return Template(self._tokenizer)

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

    def _end_of_turn(self, found: Completion | Conversation) -> int | None:
        return self._separator if isinstance(found, Completion) else self._template.end_of_turn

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

    def _split(self, text: str, **asked: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            escape = f"\\u{ord(text[error.start]):x}"
            raise TokenizeError(f"{escape} is half of a character; was the text cut?") from None
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **asked)

    def _ids(self, text: str) -> list[int]:
        return list(self._split(text)["input_ids"])

    def _document(self, piece: Piece) -> NDArray[np.uint32]:
        if not piece.text:
            return np.zeros(0, np.uint32)
        ids = self._opening * piece.is_first + self._ids(piece.text)
        return np.array([*ids, self._separator] if piece.is_last else ids, np.uint32)

    def _conversation(self, found: Completion | Conversation) -> NDArray[np.uint32]:
        if isinstance(found, Conversation):
            return self._marked(*self._template.render(found))
        text = found.prompt + found.answer
        tokens = self._marked(text, [(len(found.prompt), len(text))]).tolist()
        if tokens[-1:] != [end := self._separator | ANSWER_BIT]:
            tokens.append(end)
        return np.array(self._opening + tokens, np.uint32)

    def _marked(self, text: str, answers: list[Span]) -> NDArray[np.uint32]:
        split = self._split(text, return_offsets_mapping=True)
        if "offset_mapping" not in split:
            raise TokenizeError("to find the answers, the tokenizer needs a tokenizer.json")
        tokens = np.array(split["input_ids"], np.uint32)
        starts, ends = np.array(split["offset_mapping"]).reshape(-1, 2).T
        for start, end in answers:
            tokens[(ends > start) & (starts < end)] |= ANSWER_BIT
        return tokens
