"""Short templates with the habits of real families, and the texts that each must train on."""

import datetime
import itertools

import pytest

from muond._tokenize import TokenizeError
from support.chats import save_tokenizer, tokenized, write_jsonl

ADDED = ["<q>", "<a>", "<t>", "<shut>"]


def template(answer, prompt="", question="{{ m.content }}", result="<t>{{ m.content }}"):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<q>" + question
        + "{% elif m.role == 'tool' %}" + result + "{% elif m.role == 'assistant' %}<a>" + answer
        + "{% endif %}{% endfor %}{% if add_generation_prompt %}<a>" + prompt + "{% endif %}"
    )  # fmt: skip


def talk(*texts, **last):
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]
    return [*messages[:-1], messages[-1] | last]


CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": "é"}'}}
CALLING = [*talk("1", None, tool_calls=[CALL]), {"role": "tool", "content": "2"}, talk("", "3")[1]]
PLAIN = "{{ m.content }}<|end|>"
CUTS_REASONING = "{{ m.content.split('</think>')[-1] }}<|end|>"
REASONS_LAST = "{% if loop.last %}<think>{{ m.KEY }}</think>{% endif %}" + PLAIN
CALLS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments FILTER }}{% endfor %}"
)
CALLED = ['<q>1<a>«add{"a": "é"}<|end|>»<t>2<a>«3<|end|>»']
THINKS_IF_ASKED = "<think>{% if not enable_thinking %}</think>{% endif %}"

CASES = {
    "the system message moves to the last question, as Mistral's": (
        template(PLAIN, question="{{ messages[0].content if loop.last }}{{ m.content }}"),
        [{"role": "system", "content": "S"}, *talk("1", "2", "3", "4")],
        ["<q>S1<a>«2<|end|>»", "<q>1<a>2<|end|><q>S3<a>«4<|end|>»"],
    ),
    "only the last answer keeps its reasoning, as Qwen3's": (
        template(REASONS_LAST.replace("KEY", "reasoning_content")),
        talk("1", "<think>R</think>2", "3", "4"),
        ["<q>1<a>«<think>R</think>2<|end|>»", "<q>1<a>2<|end|><q>3<a>«<think></think>4<|end|>»"],
    ),
    "reasoning has another key, as gpt-oss's": (
        template(REASONS_LAST.replace("KEY", "thinking")),
        talk("1", "2", reasoning_content="R"),
        ["<q>1<a>«<think>R</think>2<|end|>»"],
    ),
    "reasoning comes in parts, as OpenRouter's": (
        template(REASONS_LAST.replace("KEY", "thinking")),
        talk("1", "2", reasoning_details=[{"text": "R"}, {"data": "encrypted"}]),
        ["<q>1<a>«<think>R</think>2<|end|>»"],
    ),
    "the prompt opens the reasoning if it is asked for, as Qwen3.5's": (
        template(REASONS_LAST.replace("KEY", "reasoning_content"), THINKS_IF_ASKED),
        talk("1", "2", "3", "4", reasoning="R"),
        ["<q>1<a><think>«</think>2<|end|>»", "<q>1<a>2<|end|><q>3<a><think>«R</think>4<|end|>»"],
    ),
    "the prompt opens reasoning that answers lose, as DeepSeek-R1's": (
        template(CUTS_REASONING, "<think>\n"),
        talk("1", "<think>R</think>2", "3", "4"),
        ["<q>1<a><think>\n«R</think>2<|end|>»",
         "<q>1<a>2<|end|><q>3<a><think>\n«\n</think>\n\n4<|end|>»"],
    ),
    "the prompt closes the reasoning, as Gemma 4's": (
        template(PLAIN, "<idea></idea>"),
        talk("1", "2"),
        ["<q>1<a><idea></idea>«2<|end|>»"],
    ),
    "no token ends an answer, as GLM's": (
        template("{{ m.content }}" + CALLS.replace("FILTER", "| tojson")),
        [*CALLING, *talk("4", "5")],
        ['<q>1<a>«add{"a": "é"}<t>»2<a>«3<q>»4<a>«5<q>»'],
    ),
    "there is no token at all": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
        "{{ 'assistant:' if add_generation_prompt }}",
        talk("1", "2"),
        ["user:1\nassistant:«2<stop>»"],
    ),
    "the last answer has another end, as gpt-oss's": (
        template("{{ m.content }}{{ eos_token if loop.last else '<|end|>' }}"),
        talk("1", "2", "3", "4"),
        ["<q>1<a>«2<stop>»", "<q>1<a>2<|end|><q>3<a>«4<stop>»"],
    ),
    "an end has several tokens, as Kimi K3's": (
        template("{{ m.content }}<shut>answer<|end|>\n"),
        talk("1", "2"),
        ["<q>1<a>«2<shut>answer<|end|>»\n"],
    ),
    "arguments are an object, as Llama's": (
        template(CALLS.replace("FILTER", "| tojson") + PLAIN), CALLING, CALLED
    ),
    "arguments are text, beside no content, as DeepSeek-V3's": (
        template("{% if m.content is none %}" + CALLS.replace("FILTER", "")
                 + "{% else %}{{ m.content }}{% endif %}<|end|>"),
        CALLING,
        CALLED,
    ),
    "a text is one of some parts, as SmolVLM's": (
        template("{{ m.content[0].text }}<|end|>", question="{{ m.content[0].text }}"),
        talk("1", "2"),
        ["<q>1<a>«2<|end|>»"],
    ),
    "an answer speaks of the tag, which the template looks for, as Qwen3's": (
        template("{{ m.content if m.thinking is string else m.content.split('</think>')[-1] }}"
                 "{{ m.thinking }}<|end|>"),
        talk("1", "Write </think> there."),
        ["<q>1<a>«Write </think> there.<|end|>»"],
    ),
    "a tool's result must be text, as Qwen3's": (
        template(CALLS.replace("FILTER", "| tojson") + PLAIN,
                 result="<t>{{ m.content if m.content is string }}"),
        [*CALLING[:2], {"role": "tool", "content": {"b": [2]}}, CALLING[3]],
        [CALLED[0].replace("<t>2", '<t>{"b": [2]}')],
    ),
    "the date is the run's": (
        template(PLAIN, question="{{ strftime_now('%d %b %Y') }}:{{ m.content }}"),
        talk("1", "2"),
        ["<q>03 Feb 2001:1<a>«2<|end|>»"],
    ),
    "the date is taken if there is one, as Llama 3.2's": (
        "  {% if strftime_now is defined %}\n{% set day = '%B %-d, %Y (%%d)' %}"
        "{{ '[' + strftime_now(day) + ']' }}{% endif %}" + template(PLAIN),
        talk("1", "2"),
        ["[February 3, 2001 (%d)]<q>1<a>«2<|end|>»"],
    ),
}  # fmt: skip


def texts(folder, source, records):
    tokenizer = save_tokenizer(folder / "tokenizer", source, ADDED)
    write_jsonl(folder / "a.jsonl", records)
    found = tokenized(folder / "a.jsonl", folder / "tokenizer", date=datetime.date(2001, 2, 3))

    def marked(is_answer, pairs):
        text = tokenizer.decode([token for token, _ in pairs])
        return f"«{text}»" if is_answer else text

    runs = (itertools.groupby(zip(*own, strict=True), lambda pair: pair[1]) for own in found)
    return ["".join(itertools.starmap(marked, own)) for own in runs]


@pytest.mark.parametrize("case", CASES)
def test_each_answer_follows_the_prompt_that_inference_gives(tmp_path, case):
    source, messages, wanted = CASES[case]
    assert texts(tmp_path, source, [{"messages": messages}]) == wanted


WRITES_CALLS = CALLS.replace("FILTER", "| tojson") + PLAIN


@pytest.mark.parametrize(
    ("source", "record", "cause"),
    [
        (template(PLAIN), {"messages": CALLING}, "leave out the tool calls of message 2"),
        (template(WRITES_CALLS, result=""), {"messages": CALLING}, r"text of message 3 \(tool\)"),
        (
            template(WRITES_CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
            {"messages": talk("1", "", tool_calls=[CALL, CALL])},
            "leave out the tool calls",
        ),
        (template(WRITES_CALLS), {"messages": talk("1", "2"), "tools": [CALL]}, "record's tools"),
        (template(PLAIN), {"messages": talk("1", "2"), "system": "1"}, r"message 1 \(system\)"),
        (template(PLAIN), {"messages": talk("1", "2", thinking="R")}, "leave out the reasoning"),
        (template(CUTS_REASONING.replace("</think>", "!")), {"messages": talk("1", "2!3")}, "cut"),
    ],
)  # fmt: skip
def test_a_part_that_would_not_reach_the_text_is_refused(tmp_path, source, record, cause):
    good = {"messages": talk("1", "2")}
    told = f"a.jsonl:2: .*{cause}.* on 2 of 4 records; .* data.chat_template"
    with pytest.raises(TokenizeError, match=told):
        texts(tmp_path, source, [good, record, good, record])


def test_a_conversation_needs_a_template(tmp_path):
    with pytest.raises(TokenizeError, match="has no chat template"):
        texts(tmp_path, None, [{"messages": talk("1", "2")}])
