"""Puts each answer of a conversation after the prompt that inference would give it.

A template may rewrite earlier turns, as when it drops their reasoning. Answers share a text only
while each prompt starts with all that came before, so a conversation may give several texts. The
answers are found by rendering parts of it, and a template needs no generation marks.
"""

import functools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from muond._tokenize import LONGEST_RECORD, TokenizeError
from muond._tokenize.formats import Conversation
from muond._tokenize.messages import REASONING, Message, with_reasoning_apart
from muond._tokenize.template import MARK, Template, Unrenderable

Span = tuple[int, int]

_USUAL_ROLES = ("system", "user", "assistant", "tool")
_OPEN, _CLOSE = "<think>", "</think>"
_END_OF_QUESTION = "EndOfTheQuestionProbe"
_EMPTY_REASONING = re.compile(rf"\s*({_OPEN})?\s*{_CLOSE}\s*")
_CLOSING_TAG = re.compile(r"(</[^<>]*|<\w+\|)>\s*$")
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*$")


class Text(NamedTuple):
    text: str
    answers: list[Span]


class Answers:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._check_shape = functools.lru_cache(256)(self._check_stand_ins)

    def texts(self, conversation: Conversation) -> list[Text]:
        """Raises Unrenderable unless every part of the conversation reaches them."""
        messages, arguments = (
            list(map(self._as_it_is_meant, conversation.messages)),
            conversation.arguments,
        )
        targets = conversation.targets
        reasons = any(REASONING in with_reasoning_apart(messages[index]) for index in targets)
        if reasons and not arguments.keys() & self._template.thinking:
            arguments = self._template.thinking | arguments
        self._check_shape(json.dumps([_stand_ins(messages), targets, arguments], default=str))

        texts: list[Text] = []
        for index in targets:
            prompt, answer = self._prompt_and_answer(messages[: index + 1], arguments)
            _check_answer(messages[index], answer, index)
            spans = texts.pop().answers if texts and prompt.startswith(texts[-1].text) else []
            texts.append(Text(prompt + answer, [*spans, (len(prompt), len(prompt + answer))]))
            if sum(len(own.text) for own in texts) > 2 * LONGEST_RECORD:
                raise TokenizeError(
                    "the chat template gives each answer its own prompt, and together they are "
                    f"over {2 * LONGEST_RECORD >> 20} MiB; split the conversation"
                )
        last = texts.pop() if texts else Text("", [])
        # `data.loss_on: all` also trains on what follows the last answer.
        whole = self._template.render(messages, arguments) if messages else ""
        return [*texts, last._replace(text=whole) if whole.startswith(last.text) else last]

    def _as_it_is_meant(self, message: Message) -> Message:
        role, content, end = message["role"], message["content"], self._template.end.strip()
        if role not in _USUAL_ROLES and not any(
            f"{q}{role}{q}" in self._template.source for q in "'\""
        ):
            if role != "developer":
                raise Unrenderable(f"the chat template knows no role {role!r:.40}")
            return message | {"role": "system"}
        # An answer that was copied from a model's output may have its end-of-turn token.
        if role == "assistant" and content.rstrip().endswith(end):
            return message | {"content": content.rstrip().removesuffix(end)}
        return message

    def _check_stand_ins(self, shape: str) -> None:
        """A word that stands in for a part cannot be in the text by chance, as `4` can."""
        messages, targets, arguments = json.loads(shape)
        checked = 0
        for index in targets:
            prompt, answer = self._prompt_and_answer(messages[: index + 1], arguments)
            for tool in arguments.get("tools", []) if checked == 0 else []:
                if tool.get("function", tool).get("name", "") not in prompt:
                    raise Unrenderable("the chat template would leave out this record's tools")
            for place in range(checked, index + 1):
                for what, word in _parts(messages[place]):
                    # Inference too leaves out the reasoning of earlier turns.
                    is_needed = place == index or what != "reasoning"
                    if is_needed and word not in (answer if place == index else prompt):
                        raise _left_out(what, messages[place], place)
            checked = index + 1

    def _prompt_and_answer(
        self, messages: list[Message], arguments: dict[str, Any]
    ) -> tuple[str, str]:
        *before, message = messages
        render = functools.partial(self._template.render, arguments=arguments)
        if before:
            prompt = render(before, asks=True)
            answer = self._answer(prompt, messages, arguments)
        else:
            whole = render(messages)
            prompt = os.path.commonprefix([whole, render([message | {"content": MARK}])])
            answer = whole[len(prompt) :]
        return prompt, self._template.finish(answer, "tool_calls" in message)

    def _answer(self, prompt: str, messages: list[Message], arguments: dict[str, Any]) -> str:
        *before, message = messages
        apart = with_reasoning_apart(message)
        extra, answer = self._part_ways(prompt, messages, arguments)
        is_open, is_closed = (prompt.rstrip().endswith(tag) for tag in (_OPEN, _CLOSE))
        if reasoning := apart.get(REASONING):
            if is_closed:
                raise Unrenderable("the chat template's prompt leaves no room for reasoning")
            if not extra and _squeezed(reasoning) in _squeezed(answer):
                return answer.lstrip().removeprefix(_OPEN).lstrip() if is_open else answer
            if "think>" not in self._template.source:
                raise _left_out("reasoning", message, len(before))
            # DeepSeek's templates are written for prompts, and cut the reasoning of every answer.
            del apart[REASONING]
            _, answer = self._part_ways(prompt, [*before, apart], arguments)
            answer = _without_empty_reasoning(answer)
            if REASONING in message:
                thought = f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n"
            else:
                thought = message["content"].lstrip().removesuffix(apart["content"])
            thought = thought.removeprefix(_OPEN)
            return (thought.lstrip() if is_open else _OPEN + thought) + answer

        if not extra and (not is_open or _CLOSE in answer):
            return answer
        # The prompt opens reasoning that this answer lacks, so the model learns to close it.
        other_extra, other = self._part_ways(
            prompt, [*before, apart | {REASONING: MARK}], arguments
        )
        if not other_extra and other.lstrip().startswith(MARK):
            return other.replace(MARK, "", 1)
        if is_open:
            space = prompt[len(prompt.rstrip()) :]
            return space + _CLOSE + 2 * space + _without_empty_reasoning(answer)
        if _CLOSING_TAG.search(extra):
            return _without_empty_reasoning(answer)
        raise Unrenderable(
            f"the chat template ends its prompt with {extra!r:.60}, and writes message "
            f"{len(messages)} without that"
        )

    def _part_ways(
        self, prompt: str, messages: list[Message], arguments: dict[str, Any]
    ) -> tuple[str, str]:
        """What the prompt adds that a stored answer lacks, less white space, and that answer."""
        whole = self._template.render(messages, arguments)
        if whole.startswith(prompt):
            return "", whole[len(prompt) :]
        # The two may differ early, as when the system message moves, so only their ends count.
        *before, question, message = messages
        marked = [*before, question | {"content": f"{question['content']}{_END_OF_QUESTION}"}]
        tails = []
        for turns, asks in ((marked, True), ([*marked, message], False)):
            _, found, tail = self._template.render(turns, arguments, asks).rpartition(
                _END_OF_QUESTION
            )
            if not found:
                raise _left_out("text", question, len(before))
            tails.append(tail)
        shared = len(_UNFINISHED_TAG.sub("", os.path.commonprefix(tails)))
        return tails[0][shared:].strip(), tails[1][shared:]


def _squeezed(text: str) -> str:
    return text.translate(dict.fromkeys(map(ord, " \t\r\n")))


def _without_empty_reasoning(answer: str) -> str:
    found = _EMPTY_REASONING.match(answer)
    return answer[found.end() :] if found else answer


def _left_out(what: str, message: Message, index: int) -> Unrenderable:
    return Unrenderable(
        f"the chat template would leave out the {what} of message {index + 1} ({message['role']})"
    )


def _stand_ins(messages: list[Message]) -> list[Message]:
    """The same conversation, with a word of its own in the place of each part."""
    all_turns = []
    for index, message in enumerate(messages):
        apart = with_reasoning_apart(message)
        turn = apart | {"content": f"text{index}x" if str(apart["content"]).strip() else ""}
        if REASONING in message:
            turn[REASONING] = f"reasoning{index}x"
        elif turn.pop(REASONING, None):
            turn["content"] = f"{_OPEN}reasoning{index}x{_CLOSE}{turn['content']}"
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call
                | {
                    "function": {
                        "name": f"name{index}x{n}x",
                        "arguments": {"a": f"value{index}x{n}x"},
                    }
                }
                for n, call in enumerate(turn["tool_calls"])
            ]
        all_turns.append(turn)
    return all_turns


def _parts(message: Message) -> Iterator[tuple[str, str]]:
    """What each is, and its text."""
    apart = with_reasoning_apart(message)
    yield from (("text", apart["content"]), ("reasoning", apart.get(REASONING, "")))
    for call in message.get("tool_calls", []):
        function = call["function"]
        for part in (function["name"], *function["arguments"].values()):
            if isinstance(part, str):
                yield "tool calls", part


def _check_answer(message: Message, answer: str, index: int) -> None:
    """Stand-ins do not show a template that cuts an answer at words of its own."""
    found = _squeezed(answer)
    for what, part in _parts(message):
        if what != "tool calls" and _squeezed(part.strip()) not in found:
            raise Unrenderable(f"the chat template would cut the {what} of message {index + 1}")
