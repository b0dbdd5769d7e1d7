"""Finds where each reply lies in a rendered chat: the text changes there when the reply is replaced."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from equishard.research.data.records import BrokenRecord, Chat
from equishard.research.data.reply_parts import MARK, TAG, Messages, Render, mark, try_render
from equishard.research.data.turn_ends import CALL, TEXT, TurnEnds

Span = tuple[int, int]
Message = dict[str, Any]
Replace = Callable[[Message], Message]
Roles = tuple[str, ...]
"""Those of the messages at whose marks the texts are cut."""

_LEAD = re.compile(rf"\s*(?:{TAG.pattern}\s*)*")
_LONGEST_TAG = 100


class _Change(NamedTuple):
    """The part of the text around one reply, where it starts, and the same part once the reply is replaced."""

    offset: int
    text: str
    changed: str


def reply_spans(chat: Chat, text: str, render: Render, ends: TurnEnds) -> list[Span]:
    """The characters of `text`, the rendered chat, that each reply takes, with the mark that stops it."""
    replies = chat.replies()
    calling = [index for index in replies if chat.messages[index].get("tool_calls")]
    rendering = _Rendering(chat.messages, text, render)
    as_text = rendering.changes(replies, _as_text, cut_at_results=True)
    as_call = rendering.changes(calling, _as_call, cut_at_results=not ends.results_inside)
    spans = []
    for index in replies:
        if index not in as_text:
            raise BrokenRecord(f"{chat.where}: the chat template drops a reply. Pass another --tokenizer.")
        following = [message["role"] for message in chat.messages[index + 1 : index + 2]]
        if not ends.stops_before_system and following in (["system"], ["developer"]):
            raise BrokenRecord(
                f"{chat.where}: the chat template leaves out a token that stops a reply before a system message. Put "
                'that message\'s text into the next "user" message. Or pass another --tokenizer.'
            )
        change = as_text[index]
        start = change.offset + _shared_start(change.text, change.changed.partition(TEXT)[0])
        if (found := _spans(start, as_call.get(index, change), ends)) is None:
            raise BrokenRecord(
                f"{chat.where}: the chat template does not show where reply {replies.index(index) + 1} ends, so it "
                "cannot be told from what follows. Pass another --tokenizer."
            )
        spans += found
    return spans


def _as_text(_: Message) -> Message:
    return {"role": "assistant", "content": TEXT}


def _as_call(reply: Message) -> Message:
    """With placeholders for its content and its last arguments. It stays a call, so that its results stay too."""
    *calls, last = reply["tool_calls"]
    calls.append(last | {"function": last["function"] | {"arguments": {"key": CALL}}})
    return reply | {"content": TEXT if reply["content"].strip() else reply["content"], "tool_calls": calls}


def _shared_start(text: str, other: str) -> int:
    """The number of leading characters that the two share, without the beginning of a tag in which they differ."""
    if text.startswith(other):
        return len(other)
    size = next((index for index, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))
    tags = TAG.finditer(text, max(size - _LONGEST_TAG, 0), size + _LONGEST_TAG)
    return next((tag.start() for tag in tags if tag.start() < size < tag.end()), size)


def _spans(start: int, change: _Change, ends: TurnEnds) -> list[Span] | None:
    """From `start` to where the text that follows the reply begins. None if that cannot be told."""
    results = ""
    if CALL not in change.changed:
        following = ends.after_text(change.changed.partition(TEXT)[2])
    elif not ends.knows_calls:
        return None
    else:
        following = ends.after_call(change.changed.rpartition(CALL)[2])
        if TEXT in following:  # the template writes the content after the calls' results
            results, _, rest = following.partition(TEXT)
            following = ends.after_text(rest)
    stop = len(change.text) - len(following)
    cut = change.text.rfind(results, start - change.offset, stop)
    if not change.text.endswith(following) or cut < 0:
        return None
    if not results:
        return [(start, change.offset + stop)]
    return [(start, change.offset + cut), (change.offset + cut + len(results), change.offset + stop)]


def _marked(message: Message, number: int) -> Message:
    """With a mark in its content, after the blanks and tags at its start, which templates look at."""
    content = message["content"]
    lead = _LEAD.match(content)
    if lead is None or lead.end() == len(content):
        return message
    return message | {"content": content[: lead.end()] + mark(number) + content[lead.end() :]}


def _groups(replies: list[int]) -> list[set[int]]:
    """Replies to replace at once, so that time does not grow with their square. A mark must stand between any two."""
    return [{index for index in replies if index % 2 == parity} for parity in (0, 1)]


@dataclass
class _Rendering:
    """Compares a rendered chat with changed ones part by part. Marks in the other messages cut both into parts."""

    messages: Messages
    text: str
    render: Render

    def __post_init__(self) -> None:
        marked = [_marked(message, index) for index, message in enumerate(self.messages)]
        pieces = MARK.split(try_render(self.render, marked) or "")
        self._offsets: dict[int, int] = {}
        """Where in the text each message's mark belongs."""
        if "".join(pieces[::2]) == self.text:  # else the marks change more than their own place
            self.messages = marked
            self._offsets = _mark_offsets(pieces)

    def changes(self, replies: list[int], replace: Replace, cut_at_results: bool) -> dict[int, _Change]:
        """For each reply whose placeholder the template writes."""
        # A system message may be written inside a later turn.
        roles = ("user", "assistant", "tool") if cut_at_results else ("user", "assistant")
        found: dict[int, _Change] = {}
        for group in filter(None, _groups(replies)):
            found |= self._changes(group, replace, self.messages, roles)
        for index in replies:
            # A template may refuse a result that follows no call. The start of the reply shows without it.
            for messages in self.messages, self.messages[: index + 1]:
                if index not in found:
                    found |= self._changes({index}, replace, messages, roles)
        return found

    def _changes(self, group: set[int], replace: Replace, messages: Messages, roles: Roles) -> dict[int, _Change]:
        replaced = [replace(message) if index in group else message for index, message in enumerate(messages)]
        changed = try_render(self.render, replaced) or ""
        pieces = MARK.split(changed) if self._offsets else [changed]
        changed = "".join(pieces[::2])
        found = {}
        for between, ours, theirs in self._parts(_mark_offsets(pieces), len(changed), roles):
            inside = group.intersection(between)
            if len(inside) == 1 and (TEXT in changed[theirs] or CALL in changed[theirs]):
                found[inside.pop()] = _Change(ours.start, self.text[ours], changed[theirs])
        return found

    def _parts(self, offsets: dict[int, int], size: int, roles: Roles) -> Iterator[tuple[range, slice, slice]]:
        """The messages between two marks that both texts have, and their part of each text."""
        cuts = [(-1, 0, 0)]
        for index in sorted(offsets.keys() & self._offsets.keys()):
            in_order = self._offsets[index] >= cuts[-1][1] and offsets[index] >= cuts[-1][2]
            if in_order and self.messages[index]["role"] in roles:
                cuts.append((index, self._offsets[index], offsets[index]))
        cuts.append((len(self.messages), len(self.text), size))
        for before, after in itertools.pairwise(cuts):
            yield range(before[0] + 1, after[0]), slice(before[1], after[1]), slice(before[2], after[2])


def _mark_offsets(pieces: list[str]) -> dict[int, int]:
    """From a text split at its marks: where each mark that occurs once would stand in the text without marks."""
    counts = Counter(pieces[1::2])
    offsets = {}
    offset = 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(piece)
        if counts[number] == 1:
            offsets[int(number)] = offset
    return offsets
