"""Says what a record is: a text, a prompt with its completion, or a conversation."""

import json
from dataclasses import dataclass, field
from typing import Any

from muond._tokenize import TokenizeError

Message = dict[str, Any]

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}


@dataclass
class Completion:
    """Plain text, for which no template is used."""

    prompt: str
    answer: str


@dataclass
class Conversation:
    messages: list[Message]
    # The messages before this one are a prompt, whoever speaks in them.
    first_answer: int = 0
    # For the template: tools, and whatever else the record sets.
    arguments: dict[str, Any] = field(default_factory=dict)


def understand(
    record: Any, text_field: str | None, has_template: bool
) -> str | Completion | Conversation:
    if not isinstance(record, dict):
        raise TokenizeError(f"a record is an object, and this one is {_shown(record)}")
    keys = {key for key, value in record.items() if value is not None}
    if text_field:
        if text_field not in keys:
            raise TokenizeError(f"there is no text under {text_field!r}; {_keys_of(record)}")
        return _text(record, text_field)
    for key in ("messages", "conversations", "conversation"):
        if key in keys:
            return _conversation(record, _messages(record, key))
    if {"prompt", "completion"} <= keys:
        if isinstance(record["prompt"], str):
            return Completion(_text(record, "prompt"), _text(record, "completion"))
        prompt = _messages(record, "prompt")
        if isinstance(answer := record["completion"], str) and not answer.startswith("[{"):
            record = record | {"completion": [{"role": "assistant", "content": answer}]}
        return _conversation(record, prompt + _messages(record, "completion"), len(prompt))
    if "instruction" in keys and keys & {"output", "response"}:
        return _alpaca(record, has_template)
    if "text" in keys:
        return _text(record, "text")
    raise TokenizeError(
        "a record needs messages, conversations, prompt and completion, instruction and output, "
        f"or text; {_keys_of(record)}. data.text_field, or --field, names another key for the text"
    )


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.60}"


def _keys_of(record: Message) -> str:
    return f"this one has {', '.join(list(record)[:10]):.200}" if record else "this one is empty"


def _text(record: Message, key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str | None):
        raise TokenizeError(f"{key} takes text, not {_shown(value)}")
    return value or ""


def _parsed(value: Any, what: str) -> Any:
    """Datasets keep a value whose shape varies as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise TokenizeError(f"{what} is text, and no JSON: {error}") from None


def _messages(record: Message, key: str) -> list[Message]:
    turns = _parsed(record[key], key)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise TokenizeError(f"{key} takes a list of messages, not {_shown(turns)}")
    return [_message(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]


def _message(turn: Message, name: str) -> Message:
    speaker = turn.get("role", turn.get("from"))
    if not isinstance(speaker, str):
        raise TokenizeError(f"{name} has no role; {_keys_of(turn)}")
    content = turn.get("content", turn.get("value"))
    # A table gives every message every key, and templates ask which keys a message has.
    message = {
        key: item
        for key, item in turn.items()
        if key not in ("from", "value") and item is not None and item != []
    }
    if call := message.pop("function_call", None):
        message["tool_calls"] = [{"type": "function", "function": call}]
    message["role"] = _ROLES.get(speaker.strip().lower(), speaker)
    if speaker == "function_call":
        calls = _parsed(content, name)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = ""
    if message["role"] == "tool" and isinstance(content, dict):
        return message | {"content": content}
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise TokenizeError(f"{name} has a part that is not text")
        content = "".join(map(str, texts))
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise TokenizeError(f"{name} needs text as its content, not {_shown(content)}")
    return message | {"content": content}


def _conversation(record: Message, messages: list[Message], first_answer: int = 0) -> Conversation:
    if (system := _text(record, "system")) and messages and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        first_answer += 1
    arguments = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise TokenizeError(f"chat_template_kwargs takes an object, not {_shown(arguments)}")
    if tools := _parsed(record.get("tools") or None, "tools"):
        arguments = arguments | {"tools": tools}
    return Conversation(messages, first_answer, arguments)


def _alpaca(record: Message, has_template: bool) -> Completion | Conversation:
    instruction, given = _text(record, "instruction"), _text(record, "input")
    given = given or _text(record, "context")
    answer = _text(record, "output") or _text(record, "response")
    history = record.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in history
    ):
        raise TokenizeError(
            f"history takes pairs of a question and its answer, not {_shown(history)}"
        )
    if not (has_template or history or record.get("system")):
        middle = f"### Input:\n{given}\n\n" if given else ""
        return Completion(f"### Instruction:\n{instruction}\n\n{middle}### Response:\n", answer)
    pairs = [*history, ["\n\n".join(filter(None, [instruction, given])), answer]]
    messages = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(record, messages)
