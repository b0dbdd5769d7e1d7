"""Finds where each reply lies in a rendered chat: the text changes there when the reply is replaced."""

import re
from collections.abc import Collection

from equishard.research.data.records import BrokenRecord, Chat
from equishard.research.data.reply_parts import MARK, TAG, Messages, Render, mark, try_render

MANY_REPLIES = 8
"""A chat with more replies has many replaced in each rendering, so that its time does not grow with their square."""

Span = tuple[int, int]

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds
_LEAD = re.compile(rf"\s*(?:{TAG.pattern}\s*)*")


def reply_spans(chat: Chat, text: str, render: Render) -> list[Span]:
    """The characters of `text`, the rendered chat, that each reply takes, with the mark that closes its turn."""
    messages, replies = chat.messages, chat.replies()

    def closing(index: int) -> str:
        return render(_replaced(messages[: index + 1], [index])).partition(_PLACEHOLDER)[2]

    found: dict[int, Span] = {}
    common_closing = None
    if len(replies) > MANY_REPLIES:
        for parity in 0, 1:  # never two neighbours at once, so that a mark can stand between them
            found |= _many_spans(messages, {index for index in replies if index % 2 == parity}, text, render)
        if len(closings := {closing(index) for index in (*replies[:2], *replies[-2:])}) == 1:
            common_closing = closings.pop()
    spans = []
    for index in replies:
        if index not in found:
            if _PLACEHOLDER not in (changed := render(_replaced(messages, [index]))):
                raise BrokenRecord(f"{chat.where}: the chat template drops a reply. Pass another --tokenizer.")
            found[index] = _difference(text, changed)
        (start, stop), after = found[index], closing(index) if common_closing is None else common_closing
        spans.append((start, stop + _shared(text[stop : stop + len(after)], after)))
    return spans


def _replaced(messages: Messages, indices: Collection[int]) -> Messages:
    reply = {"role": "assistant", "content": _PLACEHOLDER}
    return [reply if index in indices else message for index, message in enumerate(messages)]


def _shared(text: str, other: str) -> int:
    """The number of leading characters that the two strings share."""
    if text.startswith(other):
        return len(other)
    return next((index for index, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))


def _difference(text: str, changed: str) -> Span:
    """The part of `text` in whose place `changed` has the placeholder."""
    before, _, after = changed.partition(_PLACEHOLDER)
    start = _shared(text, before)
    return start, len(text) - _shared(text[start:][::-1], after[::-1])


def _marked(message: dict[str, object], number: int) -> dict[str, object]:
    """With a mark in its content, after the blanks and tags at its start, which templates look at."""
    content = str(message["content"])
    lead = _LEAD.match(content)
    if lead is None or lead.end() == len(content):
        return message
    return message | {"content": content[: lead.end()] + mark(number) + content[lead.end() :]}


def _many_spans(messages: Messages, replies: set[int], text: str, render: Render) -> dict[int, Span]:
    """The spans of `replies` from two renderings, which marks in the other messages cut into matching parts.

    Gives none if the marks or the placeholders change anything but their own part of the text.
    """
    if not replies:
        return {}
    marked = [message if index in replies else _marked(message, index) for index, message in enumerate(messages)]
    whole, changed = (MARK.split(try_render(render, each) or "") for each in (marked, _replaced(marked, replies)))
    edges = [-1, *map(int, whole[1::2]), len(messages)]
    if "".join(whole[::2]) != text or whole[1::2] != changed[1::2] or edges != sorted(edges):
        return {}
    spans, offset = {}, 0
    for number, (part, other) in enumerate(zip(whole[::2], changed[::2], strict=True)):
        inside = [index for index in range(edges[number] + 1, edges[number + 1]) if index in replies]
        if not inside and part != other:
            return {}
        if len(inside) == 1 == other.count(_PLACEHOLDER):
            start, stop = _difference(part, other)
            spans[inside[0]] = offset + start, offset + stop
        offset += len(part)
    return spans
