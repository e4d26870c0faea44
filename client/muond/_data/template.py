"""Renders a conversation with its tokenizer's template, and finds the answers in the text.

An answer runs from where the model would start to generate, through its end-of-turn token. That is
found by rendering parts of the conversation, so a template needs no generation marks.
"""

import os
from collections.abc import Iterator
from typing import Any

from muond._data import TokenizeError
from muond._data.formats import Conversation, Message

Span = tuple[int, int]

# Characters for private use, which no template writes.
_MARK = "\ue000\ue001"
_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
        _, found, tail = self._render(turns, {}).rpartition(_MARK)
        if not found:
            raise TokenizeError("the chat template leaves out what the assistant says")
        added = tokenizer.added_tokens_decoder.items()
        ends = [(tail.find(t.content), -len(t.content), id) for id, t in added if t.content.strip()]
        place, length, token = min(
            (end for end in ends if end[0] >= 0), default=(len(tail), 0, None)
        )
        # What closes an answer, and what follows that and is no part of it.
        self._closer, self._after = tail[: place - length], tail[place - length :]
        self.end_of_turn: int | None = token

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        for message in conversation.messages:
            role = message["role"]
            if role not in _USUAL_ROLES and not any(f"{q}{role}{q}" in self._source for q in "'\""):
                raise TokenizeError(f"the chat template knows no role {role!r:.40}")
            if message.get("tool_calls") and "tool_calls" not in self._source:
                raise TokenizeError(
                    "the chat template would leave out this record's tool calls; give one that "
                    "writes them in data.chat_template"
                )
        if not conversation.messages:
            return "", []
        text = self._render(conversation.messages, conversation.arguments)
        return text, list(self._answers(conversation, text))

    def _render(
        self, messages: list[Message], arguments: dict[str, Any], asks: bool = False
    ) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, **arguments | {"tokenize": False, "add_generation_prompt": asks}
            )
        # A template is a program, and may raise anything.
        except Exception as error:
            raise TokenizeError(f"the chat template refuses it: {error}") from None
        return text

    def _answers(self, conversation: Conversation, text: str) -> Iterator[Span]:
        for index, message in enumerate(conversation.messages):
            is_wanted = index >= conversation.first_answer and message.get("weight") != 0
            if message["role"] == "assistant" and is_wanted:
                start = self._start(conversation, index, text)
                yield start, self._end(conversation, index, text, start)

    def _start(self, conversation: Conversation, index: int, text: str) -> int:
        messages, arguments = conversation.messages, conversation.arguments
        prompt = self._render(messages[:index], arguments, asks=True) if index else ""
        if prompt and text.startswith(prompt):
            return len(prompt)
        # Some templates move the system message, or end a prompt with text that no answer has.
        marked = messages[index] | {"content": _MARK + messages[index]["content"]}
        other = self._render([*messages[:index], marked, *messages[index + 1 :]], arguments)
        if other == text:
            raise TokenizeError(f"the chat template hides where message {index + 1} begins")
        return len(os.path.commonprefix([text, other]))

    def _end(self, conversation: Conversation, index: int, text: str, start: int) -> int:
        so_far = self._render(conversation.messages[: index + 1], conversation.arguments)
        so_far = so_far.removesuffix(self._after)
        if text.startswith(so_far) and len(so_far) >= start:
            return len(so_far)
        # Some templates write the last answer differently, such as with its reasoning.
        content = conversation.messages[index]["content"].strip()
        after = start + len(content) * text[start:].lstrip().startswith(content)
        if (end := text.find(self._closer.strip() or self._closer, after)) < 0:
            raise TokenizeError(f"the chat template hides where message {index + 1} ends")
        return end + len(self._closer.strip() or self._closer)
