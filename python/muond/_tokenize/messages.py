"""Brings a message, as any tool writes it, into one form.

That form has `role` and `content`, and only where they are not empty, `reasoning_content` and
`tool_calls`. A call's `function` has a `name`, and its `arguments` are an object. Only a tool's
content may be other JSON than text.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from muond._tokenize import TokenizeError

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning", "thought")
# Each tool has its own key for whether an answer is trained on.
_TARGET_KEYS = ("weight", "train", "training", "loss", "loss_mask")
_KEYS = {
    "role",
    "from",
    "content",
    "value",
    "tool_calls",
    "function_call",
    *REASONING_KEYS,
    *_TARGET_KEYS,
}
_SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
# An answer that was sampled after a prompt's `<think>` has only the closing tag, which ends a line.
_INLINE_REASONING = re.compile(r"(?s)(?:\s*<think>(.*?)</think>|(?!.*<think>)(.*?)</think>\n)\s*")


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.60}"


def keys_of(record: Message) -> str:
    return f"this one has {', '.join(list(record)[:10]):.200}" if record else "this one is empty"


def parsed(value: Any, what: str) -> Any:
    """Datasets keep a value whose shape varies as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise TokenizeError(f"{what} is text, and no JSON: {error}") from None


def with_known_keys(record: Message, known: Collection[str]) -> Message:
    """`known` keys may have any letter case. Empty values go, as a table has every key."""
    found: Message = {}
    for given, value in record.items():
        key = given.strip().lower() if given.strip().lower() in known else given
        if value is None or (value == [] and key != "content"):
            continue
        if found.setdefault(key, value) != value:
            raise TokenizeError(f"{key} is given twice, once as {given!r:.40}")
    return found


def with_reasoning_apart(message: Message) -> Message:
    """A copy, in which reasoning that opens an answer's text has moved to its own key."""
    content = message["content"]
    has_tag = message["role"] == "assistant" and REASONING not in message and "</think>" in content
    if not has_tag or not (found := _INLINE_REASONING.match(content)):
        return message.copy()
    reasoning = {REASONING: text} if (text := (found[1] or found[2] or "").strip()) else {}
    return message | {"content": content[found.end() :]} | reasoning


def read_message(turn: Message, name: str) -> tuple[Message, bool]:
    """The message, and whether it is an answer to train on."""
    message = with_known_keys(turn, _KEYS)
    speaker = message.pop("role", message.pop("from", None))
    if not isinstance(speaker, str):
        raise TokenizeError(f"{name} has no role; {keys_of(turn)}")
    role = _ROLES.get(speaker.strip().lower(), speaker)
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", message.pop("function_call", None))
    if speaker == "function_call":
        calls, content = content, ""
    if calls := parsed(calls or None, f"the tool call of {name}"):
        message["tool_calls"] = [
            _call(own, name) for own in (calls if isinstance(calls, list) else [calls])
        ]

    thoughts = [message.pop(key) for key in REASONING_KEYS if key in message]
    # OpenRouter's form. Its encrypted parts have no text.
    details = parsed(message.pop("reasoning_details", []), f"the reasoning_details of {name}")
    if not thoughts and isinstance(details, list):
        parts = [part for part in details if isinstance(part, dict)]
        thoughts = [part.get("text") or part.get("summary") or "" for part in parts]
    has_parts = isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )
    if isinstance(content, list) and (has_parts or role != "tool"):
        thoughts += [part["thinking"] for part in content if _is_thought(part)]
        content = _joined([part for part in content if not _is_thought(part)], name)
    if not all(isinstance(thought, str) for thought in thoughts):
        raise TokenizeError(f"{name} needs text as its reasoning, not {shown(thoughts)}")
    if reasoning := "\n".join(dict.fromkeys(filter(None, map(str.strip, thoughts)))):
        message[REASONING] = reasoning
    if content is None and (calls or reasoning):
        content = ""
    if content is None:
        raise TokenizeError(f"{name} has no content; {keys_of(turn)}")
    if not isinstance(content, str) and role != "tool":
        raise TokenizeError(f"{name} needs text as its content, not {shown(content)}")

    is_target = role == "assistant"
    for key in message.keys() & _TARGET_KEYS:
        value = message.pop(key)
        if (is_on := _SWITCHES.get(str(value).strip().lower())) is None:
            raise TokenizeError(f"{name} has {key}: {shown(value)}, which must be 0 or 1")
        is_target &= is_on
    return {"role": role, "content": content} | message, is_target


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("thinking") is not None


def _joined(parts: list[Any], name: str) -> str:
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise TokenizeError(f"{name} has a part that is not text")
    return "".join(map(str, texts))


def _call(call: Any, name: str) -> dict[str, Any]:
    call = parsed(call, f"the tool call of {name}")
    if isinstance(call, dict) and "function" not in call:
        call = {key: call[key] for key in call.keys() & {"id"}} | {"function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TokenizeError(f"{name} has a tool call without a name: {shown(call)}")
    given = function.get("arguments", function.get("parameters"))
    arguments = parsed(given or {}, f"the `arguments` of {name}")
    if not isinstance(arguments, dict):
        raise TokenizeError(f"{name} needs an object as a call's arguments, not {shown(arguments)}")
    function = {"name": function["name"], "arguments": arguments}
    return {"type": "function", **call, "function": function}
