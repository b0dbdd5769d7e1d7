"""A chat template that leaves out a part of a reply is refused, and one that writes every part is not."""

import json
import re

import pytest

from equishard import EquishardError
from equishard.research.data import Encoder, byte_tokenizer, reading

USER = {"role": "user", "content": "Too dark."}
FUNCTION = {"name": "lamp", "arguments": {"id": "é", "level": 7, "on": True}}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]}
THOUGHT = {"role": "assistant", "content": "Done.", "reasoning_content": "A lamp helps."}
INLINE = {"role": "assistant", "content": "<think>\nA lamp helps.\n</think>\n\nDone."}
CONTENT = "{{ m.content }}"
NAMES = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}"
ARGUMENTS = "{% for c in m.tool_calls %}{{ c.function.arguments | tojson(ensure_ascii=True) }}{% endfor %}"
SOME_ARGUMENTS = "{% for c in m.tool_calls %}{{ c.function.arguments.id }}{{ c.function.arguments.on }}{% endfor %}"
LAST_REASONING = "{{ m.reasoning_content if loop.last }}" + CONTENT
LAST_INLINE = (
    "{% if loop.last and '</think>' in m.content %}{{ m.content.split('</think>')[0].split('<think>')[-1] | trim }}"
    "{% endif %}{{ m.content.split('</think>')[-1] | trim }}"
)


@pytest.fixture
def learnt(tmp_path):
    def text(body, record):
        encoder, path = Encoder(byte_tokenizer()), tmp_path / "a.jsonl"
        encoder.tokenizer.chat_template = body and "{% for m in messages %}{{ m.role }}: " + body + "|{% endfor %}"
        path.write_text(json.dumps({"messages": record} if isinstance(record, list) else record))
        tokens = encoder(next(reading.read_records([path])))
        return encoder.tokenizer.decode(tokens.ids[tokens.learnt])

    return text


@pytest.mark.parametrize(
    ("body", "reply", "field"),
    [
        (CONTENT, CALL, "tool_calls[0].function.name"),
        (None, CALL, "tool_calls"),
        (CONTENT + NAMES, CALL, "tool_calls[0].function.arguments.id"),
        (CONTENT + ARGUMENTS, CALL, "tool_calls[0].function.name"),
        (CONTENT + NAMES + SOME_ARGUMENTS, CALL, "arguments.level"),
        (CONTENT + "{{ m.tool_calls[0] if m.tool_calls }}", CALL | {"tool_calls": CALL["tool_calls"] * 2}, "calls[1]"),
        ("{{ m.tool_calls or m.content }}", CALL | {"content": "One moment."}, 'content (near "One moment.")'),
        (CONTENT, THOUGHT, "reasoning_content"),
        (None, THOUGHT, "reasoning_content"),
        (CONTENT, {"role": "assistant", "content": "", "function_call": FUNCTION}, "function_call.name"),
        ("{{ m.content.split('</think>')[-1] }}", INLINE, "A lamp helps."),
        ("{{ m.content[:12] }}", INLINE, "content (near"),
        (CONTENT, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}]}, "content[0]"),
    ],
)
def test_a_part_that_is_left_out_is_named(learnt, body, reply, field):
    with pytest.raises(EquishardError, match=f"line 1: .*{re.escape(field)}"):
        learnt(body, [USER, reply])


@pytest.mark.parametrize(
    ("body", "reply", "text"),
    [
        (CONTENT + NAMES + ARGUMENTS, CALL, 'lamp{"id": "\\u00e9", "level": 7, "on": true}|'),
        (CONTENT + NAMES, CALL | {"tool_calls": [{"function": {"name": "lamp", "arguments": "{}"}}]}, "lamp|"),
        (CONTENT, THOUGHT | {"reasoning_content": " ", "tool_calls": None, "name": "bot", "weight": 1}, "Done.|"),
        ("{{ m.content | upper }}", {"role": "assistant", "content": "Done."}, "DONE.|"),
    ],
)
def test_a_reply_that_loses_nothing_is_learnt(learnt, body, reply, text):
    assert learnt(body, [USER, reply]) == text


@pytest.mark.parametrize(("body", "reply"), [(LAST_REASONING, THOUGHT), (LAST_INLINE, INLINE)])
def test_reasoning_that_only_the_last_reply_keeps_needs_a_record_for_each_reply(learnt, body, reply):
    with pytest.raises(EquishardError, match=r"of message 2.*a record of its own"):
        learnt(body, [USER, reply, USER, reply])
    assert learnt(body, {"prompt": [USER, reply, USER], "completion": [reply]}) == "A lamp helps.Done.|"


def test_a_call_in_the_prompt_must_be_written_too(learnt):
    with pytest.raises(EquishardError, match="tool_calls"):
        learnt(CONTENT, {"prompt": [USER, CALL, USER], "completion": [INLINE]})


@pytest.mark.parametrize(
    ("body", "record", "cause"),
    [
        ("{{ m.content if m.role != 'user' }}", [USER, INLINE], 'message 1, so the model would not see it.*"user"'),
        ("{{ m.content if loop.first or loop.last }}", {"prompt": [USER, INLINE], "completion": [INLINE]}, "message 2"),
        (CONTENT, {"messages": [USER, INLINE], "tools": [{"name": "lamp"}]}, 'leaves out "tools"'),
        (ARGUMENTS, [USER, CALL | {"tool_calls": [FUNCTION | {"arguments": '{"cut'}]}], "not valid JSON"),
    ],
)
def test_context_that_cannot_be_written_is_refused(learnt, body, record, cause):
    with pytest.raises(EquishardError, match=f"line 1: .*{cause}"):
        learnt(body, record)


def test_a_template_that_needs_tools_learns_a_call_to_its_end(learnt):
    body = "{{ tools[0].function.name if loop.first }}{{ tools | length }}" + CONTENT + NAMES + ARGUMENTS + "</a> <b>"
    record = {"messages": [USER, CALL, USER], "tools": [{"function": {"name": "lamp"}}]}
    assert learnt(body, record) == 'lamp{"id": "\\u00e9", "level": 7, "on": true}</a> <b>|'
