"""Says what a record is: a text, a prompt with its completion, or a conversation."""

from dataclasses import dataclass, field
from typing import Any

from muond._tokenize import TokenizeError
from muond._tokenize.messages import Message, keys_of, parsed, read_message, shown, with_known_keys

_CONVERSATIONS = ("messages", "conversations", "conversation")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_VERDICTS = ("label", "kto_tag")
_KEYS = {
    *_CONVERSATIONS, *_MEDIA, *_VERDICTS, "chosen", "rejected", "prompt", "completion", "system",
    "tools", "functions", "instruction", "input", "context", "history", "output", "response",
    "text", "system_prompt",
}  # fmt: skip


@dataclass
class Completion:
    """Plain text, for which no template is used."""

    prompt: str
    answer: str


@dataclass
class Conversation:
    messages: list[Message]
    # The places of the answers to train on.
    targets: list[int]
    # For the template: tools, and whatever else the record sets.
    arguments: dict[str, Any] = field(default_factory=dict)


def understand(
    given: Any, text_field: str | None, has_template: bool
) -> str | Completion | Conversation:
    if not isinstance(given, dict):
        raise TokenizeError(f"a record is an object, and this one is {shown(given)}")
    if text_field:
        if given.get(text_field) is None:
            raise TokenizeError(f"there is no text under {text_field!r}; {keys_of(given)}")
        return _text(given, text_field)
    record = with_known_keys(given, _KEYS)
    if "system_prompt" in record:
        record.setdefault("system", record["system_prompt"])
    if found := _with_answers(record, has_template):
        _check_is_to_be_learned(record)
        return found
    if "text" in record:
        return _text(record, "text")
    if any(given.get(key) == [] for key in _CONVERSATIONS):
        return Conversation([], [])
    raise TokenizeError(
        "a record needs messages, conversations, prompt and completion, instruction and output, "
        f"or text; {keys_of(given)}. data.text_field, or --field, names another key for the text"
    )


def _with_answers(record: Message, has_template: bool) -> Completion | Conversation | None:
    for key in _CONVERSATIONS:
        if key in record:
            return _conversation(record, _turns(record, key))
    if {"prompt", "completion"} <= record.keys():
        if isinstance(record["prompt"], str):
            if record.get("system") or record.get("tools"):
                raise TokenizeError("system and tools need a prompt that is a list of messages")
            return Completion(_text(record, "prompt"), _text(record, "completion"))
        if isinstance(answer := record["completion"], str) and not answer.startswith("[{"):
            record = record | {"completion": [{"role": "assistant", "content": answer}]}
        prompt = [(message, False) for message, _ in _turns(record, "prompt")]
        return _conversation(record, prompt + _turns(record, "completion"))
    if "instruction" in record and record.keys() & {"output", "response"}:
        return _alpaca(record, has_template)
    return None


def _check_is_to_be_learned(record: Message) -> None:
    for key in _VERDICTS:
        # A label of 0 names a class.
        if str(record.get(key)).strip().lower() == "false":
            raise TokenizeError(
                f"`{key}: false` marks an answer to avoid, and this job would learn it; remove "
                "such records"
            )
    if record.keys() >= {"chosen", "rejected"}:
        raise TokenizeError(
            "this is a pair of preferences; make the chosen answer its last message"
        )
    for key in _MEDIA:
        if record.get(key):
            raise TokenizeError(
                f"only text is trained on, and this record has `{key}`; remove that"
            )


def _text(record: Message, key: str) -> str:
    value = record.get(key)
    if not isinstance(value, str | None):
        raise TokenizeError(f"{key} takes text, not {shown(value)}")
    return value or ""


def _turns(record: Message, key: str) -> list[tuple[Message, bool]]:
    turns = parsed(record[key], key)
    if isinstance(turns, list):
        turns = [parsed(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise TokenizeError(f"{key} takes a list of messages, not {shown(turns)}")
    return [read_message(turn, f"{key}[{index}]") for index, turn in enumerate(turns)]


def _conversation(record: Message, turns: list[tuple[Message, bool]]) -> Conversation:
    if (system := _text(record, "system")) and turns:
        if turns[0][0]["role"] != "system":
            turns = [({"role": "system", "content": system}, False), *turns]
        elif turns[0][0]["content"].strip() != system.strip():
            raise TokenizeError("`system` stands beside another system message; keep one")
    arguments = parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise TokenizeError(f"chat_template_kwargs takes an object, not {shown(arguments)}")
    if tools := parsed(
        record.get("tools") or record.get("functions") or arguments.get("tools"), "tools"
    ):
        arguments = arguments | {
            "tools": [*map(_tool, tools if isinstance(tools, list) else [tools])]
        }
    declared = {
        own["function"].get("name"): own["function"]
        for own in arguments.get("tools") or []
        if "function" in own
    }
    for message, _ in turns:
        for call in message.get("tool_calls", []):
            _undo_padding(call["function"], declared.get(call["function"]["name"], {}))
    targets = [index for index, (_, is_target) in enumerate(turns) if is_target]
    return Conversation([message for message, _ in turns], targets, arguments)


def _undo_padding(call: dict[str, Any], function: dict[str, Any]) -> None:
    """A table gives a call the arguments of all others, as nulls, and makes whole numbers real."""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return
    for key, value in list(call["arguments"].items()):
        kind = properties[key].get("type") if isinstance(properties.get(key), dict) else None
        if value is None and (key not in properties or (isinstance(kind, str) and kind != "null")):
            del call["arguments"][key]
        elif kind == "integer" and isinstance(value, float) and value.is_integer():
            call["arguments"][key] = int(value)


def _without_padding(schema: Any) -> Any:
    """In a tool's schema, only a default or a constant can be null."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_padding(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _tool(given: Any) -> dict[str, Any]:
    tool = parsed(given, "a tool")
    function = parsed(tool.get("function", tool), "a tool") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        raise TokenizeError(f"tools takes a list of objects, and has {shown(given)}")
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": parsed(function["parameters"], "a tool's parameters")}
    function = _without_padding(function)
    if "function" in tool:
        return {**tool, "function": function}
    # A built-in tool has a type and no name.
    return {"type": "function", "function": function} if "name" in function else function


def _alpaca(record: Message, has_template: bool) -> Completion | Conversation:
    instruction = _text(record, "instruction")
    given = "\n\n".join(filter(None, [_text(record, "input"), _text(record, "context")]))
    answer = _text(record, "output") or _text(record, "response")
    history = record.get("history") or []
    if not isinstance(history, list) or any(
        not isinstance(pair, list) or list(map(type, pair)) != [str, str] for pair in history
    ):
        raise TokenizeError(
            f"history takes pairs of a question and its answer, not {shown(history)}"
        )
    if not (has_template or history or record.get("system")):
        middle = f"### Input:\n{given}\n\n" if given else ""
        return Completion(f"### Instruction:\n{instruction}\n\n{middle}### Response:\n", answer)
    pairs = [*history, ["\n\n".join(filter(None, [instruction, given])), answer]]
    turns = [
        ({"role": role, "content": text}, role == "assistant")
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _conversation(record, turns)
