"""Renders a conversation with its tokenizer's template, and finds the answers in the text.

An answer runs from where the model would start to generate, through its end-of-turn token. That is
found by rendering parts of the conversation, so a template needs no generation marks.
"""

import os
from collections.abc import Iterator
from typing import Any

from muond._tokenize import TokenizeError
from muond._tokenize.formats import Conversation, Message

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
        self.end_of_turn, closer = self._through_first_token(tail)
        # What follows the last answer's end, and is no part of it.
        self._after = tail.removeprefix(closer or tail)
        # Some templates close an earlier answer in another way than the last.
        between = self._render([*turns, {"role": "user", "content": _MARK}], {}).split(_MARK)[1:2]
        earlier = self._through_first_token("".join(between))[1]
        self._closers = [ending.strip() for ending in (closer, earlier) if ending.strip()]

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        for message in conversation.messages:
            role = message["role"]
            if role not in _USUAL_ROLES and not any(f"{q}{role}{q}" in self._source for q in "'\""):
                raise TokenizeError(f"the chat template knows no role {role!r:.40}")
        for keys in (*conversation.messages, conversation.arguments):
            for key in ("tool_calls", "tools"):
                if keys.get(key) and key not in self._source:
                    raise TokenizeError(
                        f"the chat template would leave out this record's {key.replace('_', ' ')}; "
                        "give one that writes them in data.chat_template"
                    )
        if not conversation.messages:
            return "", []
        text = self._render(conversation.messages, conversation.arguments)
        return text, list(self._answers(conversation, text))

    def _through_first_token(self, text: str) -> tuple[int | None, str]:
        """The first added token in `text`, and the text through it."""
        added = self._tokenizer.added_tokens_decoder.items()
        ends = [(text.find(t.content), -len(t.content), id) for id, t in added if t.content.strip()]
        place, length, token = min((end for end in ends if end[0] >= 0), default=(0, 0, None))
        return token, text[: place - length]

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
        start = self._first_change(conversation, text, slice(index, index + 1), marked)
        if start is None:
            # Others drop the content before the reasoning's end, or beside a tool call.
            later = (
                place for place in range(index, len(messages)) if messages[place]["role"] == "user"
            )
            turn = slice(index, next(later, len(messages)))
            start = self._first_change(
                conversation, text, turn, {"role": "assistant", "content": _MARK}
            )
        if start is None:
            raise TokenizeError(f"the chat template hides where message {index + 1} begins")
        return start

    def _end(self, conversation: Conversation, index: int, text: str, start: int) -> int:
        messages = conversation.messages
        so_far = self._render(messages[: index + 1], conversation.arguments)
        so_far = so_far.removesuffix(self._after)
        if text.startswith(so_far) and len(so_far) >= start:
            return len(so_far)
        # Some templates write the last answer differently, such as with its reasoning.
        content = messages[index]["content"].strip()
        said = text[start:].lstrip()
        after = len(text) - len(said) + len(content) if said.startswith(content) else start
        limit = len(text)
        if index + 1 < len(messages):
            following, marked = slice(index + 1, index + 2), {"content": _MARK}
            limit = (
                self._first_change(conversation, text, following, messages[index + 1] | marked)
                or limit
            )
        ends = [(text.find(closer, after, limit), len(closer)) for closer in self._closers]
        if found := [end for end in ends if end[0] >= 0]:
            return sum(min(found))
        if after > start and not messages[index].get("tool_calls"):
            return after
        raise TokenizeError(f"the chat template hides where message {index + 1} ends")

    def _first_change(
        self, conversation: Conversation, text: str, replaced: slice, message: Message
    ) -> int | None:
        """Where `text` first changes with `message` in the place of some others."""
        messages = conversation.messages.copy()
        messages[replaced] = [message]
        other = self._render(messages, conversation.arguments)
        return None if other == text else len(os.path.commonprefix([text, other]))
