"""A tokenizer's chat template, and what small made-up conversations show of its conventions."""

import datetime
import itertools
import json
import os
import string
from typing import Any

from muond._tokenize import TokenizeError
from muond._tokenize.messages import REASONING, REASONING_KEYS, Message, with_reasoning_apart

# Characters for private use, which no template writes.
MARK = "\ue000\ue001"
_QUESTION = {"role": "user", "content": "Hi"}
_ANSWER = {"role": "assistant", "content": MARK}
# These survive any escaping of JSON. Mistral's templates take only ids of nine characters.
_NAME, _KEY, _VALUE, _ID = "probe_name", "probe_key", "probe_value", "a1b2c3d4e"
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": {_KEY: _VALUE}}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "B.", "parameters": _PARAMETERS},
}
_RESULT = {"role": "tool", "content": MARK, "tool_call_id": _ID, "name": _NAME}

# Later releases of transformers drop a message's None and take no function as an argument. So these
# lines, before the template's own, give it the messages as they are, and the run's date.
_OWN_MESSAGES = "{% set messages = muond_messages %}\n"
_OWN_DATE = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
    "{% set text = namespace(own=part) %}{% for directive, value in DIRECTIVES.items() %}"
    "{% set text.own = text.own.replace(directive, value) %}{% endfor %}"
    "{{ text.own }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class Unrenderable(TokenizeError):
    """The record is good, and this template cannot train on it."""


class Template:
    def __init__(self, tokenizer: Any, date: datetime.date) -> None:
        self._tokenizer = tokenizer
        self.source = str(tokenizer.chat_template)
        self._preamble = _OWN_MESSAGES + (
            _date_macro(date) if "strftime_now" in self.source else ""
        )
        added = tokenizer.added_tokens_decoder.items()
        self._added = {token.content: id for id, token in added if token.content.strip()}
        # The arguments with which inference asks for reasoning.
        self.thinking = {key: True for key in ("enable_thinking", "thinking") if key in self.source}
        self._reasoning_key: str | None = None
        self._call_content: str | None = ""
        self._takes_json_text = False
        # The templates of vision models take a text only as one of a list of parts.
        self._takes_parts = False
        self._takes_parts = MARK not in self._probe([_QUESTION, _ANSWER])
        self._find_ends()
        self._find_reasoning_key()
        self._find_form_of_calls()
        # Whether a tool's result may be an object, of which the template then writes JSON.
        self._takes_objects = True
        result = _RESULT | {"content": {_KEY: _VALUE}}
        text = self._probe([_QUESTION, _CALLER, result], tools=[_TOOL])
        self._takes_objects = text.count(_VALUE) > 1 and f"'{_KEY}':" not in text

    def render(self, messages: list[Message], arguments: dict[str, Any], asks: bool = False) -> str:
        """With `asks`, the text is the prompt for the next answer."""
        try:
            own = list(map(self._in_own_form, messages))
            source = self._tokenizer.get_chat_template(
                arguments.get("chat_template"), arguments.get("tools")
            )
            fixed = {"tokenize": False, "add_generation_prompt": asks, "muond_messages": own}
            text: str = self._tokenizer.apply_chat_template(
                own, **arguments | fixed | {"chat_template": self._preamble + source}
            )
        # A template is a program, and may raise anything.
        except Exception as error:
            raise Unrenderable(f"the chat template refuses it ({error!s:.300})") from None
        return text

    def finish(self, answer: str, has_calls: bool) -> str:
        """An answer as the template ends a text with it, through the token at which it stops."""
        if self._missing_end:
            return answer.rstrip() + ((has_calls and self._missing_call_end) or self._missing_end)
        answer = answer.removesuffix(self._after_end).rstrip()
        return answer if answer.endswith(tuple(self._added)) else answer + self.end

    def _in_own_form(self, message: Message) -> Message:
        if self._reasoning_key:
            message = with_reasoning_apart(message)
        message = message.copy()
        if reasoning := message.pop(REASONING, None):
            if self._reasoning_key:
                message[self._reasoning_key] = reasoning
            elif "think>" in self.source:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        elif (
            self._reasoning_key
            and message["role"] == "assistant"
            and "</think>" in message["content"]
        ):
            # The answer only speaks of the tag, at which the template would otherwise cut it.
            message[self._reasoning_key] = ""
        if not isinstance(content := message["content"], str) and not (
            isinstance(content, dict) and self._takes_objects
        ):
            message["content"] = json.dumps(content, ensure_ascii=False)
        if self._takes_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if calls := message.get("tool_calls"):
            message["content"] = message["content"] or self._call_content
            if self._takes_json_text:
                message["tool_calls"] = list(map(_with_arguments_as_text, calls))
        return message

    def _probe(self, messages: list[Message], **arguments: Any) -> str:
        try:
            return self.render(messages, arguments)
        except Unrenderable:
            return ""

    def _through_first_token(self, text: str) -> str:
        """Empty if `text` has no added token."""
        found = [(text.find(token), -len(token)) for token in self._added if token in text]
        place, negative_length = min(found, default=(0, 0))
        return text[: place - negative_length]

    def _find_ends(self) -> None:
        _, found, last = self.render([_QUESTION, _ANSWER], {}).rpartition(MARK)
        if not found:
            raise Unrenderable("the chat template leaves out what the assistant says")
        followed = self._probe([_QUESTION, _ANSWER, _QUESTION | {"content": MARK}])
        earlier = "".join(followed.split(MARK)[1:2])
        end_of_text, shared = self._tokenizer.eos_token or "", os.path.commonprefix([last, earlier])
        # An end may have several tokens. What follows `eos_token` opens the next turn.
        if end_of_text and end_of_text in shared:
            self.end = shared[: shared.index(end_of_text)] + end_of_text
        else:
            ends = [shared.rindex(token) + len(token) for token in self._added if token in shared]
            self.end = shared[: max(ends)] if ends else self._through_first_token(last)
        self._after_end, self._missing_end = last.removeprefix(self.end), ""
        if not self.end:
            # GLM's templates write no end: the model stops at the token that opens the next turn.
            self.end = self._missing_end = self._through_first_token(earlier) or end_of_text
        if not self.end:
            raise Unrenderable("neither the chat template nor the tokenizer ends an answer")

    def _find_reasoning_key(self) -> None:
        for self._reasoning_key in REASONING_KEYS:
            if _VALUE in self._probe([_QUESTION, _ANSWER | {REASONING: _VALUE}], **self.thinking):
                return
        # Gemma's templates keep only the reasoning before a call.
        for self._reasoning_key in REASONING_KEYS:
            if MARK in self._probe([_QUESTION, _CALLER | {REASONING: MARK}], **self.thinking):
                return
        self._reasoning_key = None

    def _find_form_of_calls(self) -> None:
        """Templates take arguments as an object or as JSON text, and garble the other form."""
        self._missing_call_end = ""
        for self._takes_json_text, self._call_content in itertools.product(
            (False, True), ("", None)
        ):
            text = self._probe([_QUESTION, _CALLER], tools=[_TOOL])
            if _VALUE in text and f"'{_KEY}':" not in text and f'\\"{_KEY}' not in text:
                answered = self._probe([_QUESTION, _CALLER, _RESULT], tools=[_TOOL])
                if answered.startswith(text := text.rstrip()):
                    self._missing_call_end = self._through_first_token(answered[len(text) :])
                return
        self._takes_json_text, self._call_content = False, ""


def _date_macro(date: datetime.date) -> str:
    flags = ("", "-", "_", "0", "^")
    directives = (f"%{flag}{letter}" for flag in flags for letter in string.ascii_letters)
    return _OWN_DATE.replace("DIRECTIVES", json.dumps({d: date.strftime(d) for d in directives}))


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
