"""Finds a part of a chat that a chat template leaves out: changing that part does not change the rendered text."""

import copy
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from equishard.research.data.records import BrokenRecord, Chat

Messages = list[dict[str, Any]]
Render = Callable[[Messages], str]
Path = tuple[str | int, ...]

_SAID = re.compile("content|text|call|reasoning|think|thought|analysis|plan|refusal|citation|audio")
"""Matches the keys of a message that hold what the assistant says. Others, such as a name or a weight, are notes."""
_BOOKKEEPING = re.compile("(.*_)?(ids?|type|index|signature|format)")
_ARGUMENTS = {"arguments", "parameters", "args", "input"}
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
MARK = re.compile(r"qZ(\d+)Zq", re.IGNORECASE)
"""A numbered mark, to find where a template writes a piece of text. It has only letters, which no escaping changes."""


class _Place(NamedTuple):
    """A value at `path` in the messages, and for a string one `offset` in it."""

    path: Path
    offset: int | None


def mark(number: int) -> str:
    return f"qZ{number}Zq"


def refuse_lost_parts(chat: Chat, text: str, render: Render, joined: int) -> None:
    """Raise if `text`, the rendered chat, lacks a message, a tool call or any part of a reply that is learnt.

    The record had `joined` more messages at its start.
    """
    replies = set(chat.replies())
    places: list[_Place] = []
    for index, message in enumerate(chat.messages):
        if message["role"] != "assistant":
            places += _places((index, "content"), message["content"])
        elif index in replies:
            places += [place for key in filter(_SAID.search, message) for place in _places((index, key), message[key])]
        else:  # templates drop the reasoning of earlier replies, at inference too
            answer = len(message["content"]) - len(message["content"].rpartition("</think>")[2])
            places += [
                place for place in _places((index, "content"), message["content"]) if (place.offset or 0) >= answer
            ]
            places += [place for key in message if "call" in key for place in _places((index, key), message[key])]
    # One rendering with a mark in every place clears most of them.
    marked = try_render(render, _changed(chat.messages, places, marks_only=True))
    if marked is None:  # the template needs its numbers to be numbers
        marked = try_render(render, _changed(chat.messages, places)) or ""
    shown = set(map(int, MARK.findall(marked))) - set(map(int, MARK.findall(text)))
    for number, place in enumerate(places):
        if number not in shown and try_render(render, _changed(chat.messages, [place])) == text:
            raise BrokenRecord(f"{chat.where}: {_explain(chat, place, render, joined)}")


def refuse_lost_tools(chat: Chat, text: str, render_with: Callable[[Any], str]) -> None:
    """Raise if the record's tools make no difference to `text`."""
    if chat.tools and try_render(render_with, None) == text:
        raise BrokenRecord(
            f'{chat.where}: the chat template leaves out "tools", so the model would not see them. Remove "tools", and '
            "describe them in a system message. Or pass a --tokenizer whose chat template writes them."
        )


def _places(path: Path, value: Any) -> Iterator[_Place]:
    """Each value, and in a string both ends of each stretch between tags, since templates cut at `</think>`."""
    if isinstance(path[-1], str) and _BOOKKEEPING.fullmatch(path[-1]) and _ARGUMENTS.isdisjoint(path):
        return
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places((*path, key), inner)
    elif not isinstance(value, str):
        if value is not None and len(path) > 2:  # a flag or a count on the message itself is a note
            yield _Place(path, None)
    elif path[-1] not in _ARGUMENTS or value.strip() != "{}":
        pieces, start = TAG.split(value), 0
        for index, piece in enumerate(pieces if "".join(pieces[::2]).strip() else [value]):
            if index % 2 == 0 and piece.strip():
                yield _Place(path, start + len(piece) - len(piece.lstrip()))
                yield _Place(path, start + len(piece.rstrip()))
            start += len(piece)


def _changed(messages: Messages, places: Sequence[_Place], marks_only: bool = False) -> Messages:
    """A copy with a mark at each place in a string. A number or a flag gets another value, or becomes a mark."""
    changed = copy.deepcopy(messages)
    for path, group in itertools.groupby(enumerate(places), lambda numbered: numbered[1].path):
        holder: Any = changed
        for key in path[:-1]:
            holder = holder[key]
        value, pieces, start = holder[path[-1]], [], 0
        if isinstance(value, str):
            for number, place in group:
                pieces += [value[start : place.offset], mark(number)]
                start = place.offset or 0
            holder[path[-1]] = "".join(pieces) + value[start:]
        elif marks_only:
            holder[path[-1]] = mark(next(group)[0])
        else:
            holder[path[-1]] = not value if isinstance(value, bool) else int(not value)
    return changed


def try_render(render: Callable[[Any], str], messages: Messages | None) -> str | None:
    """None if the template refuses the changed messages, which shows that it reads what was changed."""
    try:
        return render(messages)
    except BrokenRecord:
        return None


def _explain(chat: Chat, place: _Place, render: Render, joined: int) -> str:
    index, key = int(place.path[0]), str(place.path[1])
    field = key + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place.path[2:])
    if key == "content" and place.offset is not None:
        near = chat.messages[index][key][max(place.offset - 20, 0) : place.offset + 20]
        field += f" (near {json.dumps(near, ensure_ascii=False)})"
    problem = f"the chat template leaves out {field} of message {index + joined + 1}, so the model would not"
    if (role := chat.messages[index]["role"]) != "assistant":
        return (
            f'{problem} see it. It does not write a "{role}" message there: put the text into a "user" message. '
            "Or pass a --tokenizer whose chat template writes it."
        )
    problem += " learn it."
    until = chat.messages[: index + 1]
    if index >= chat.first and try_render(render, until) != try_render(render, _changed(until, [place])):
        return (
            f"{problem} It writes this only for the last reply. Give each reply a record of its own, "
            '{"prompt": [the messages before it], "completion": [the reply]}.'
        )
    own = "Remove that text" if key == "content" else f'Remove "{key}", and write what is to be learnt into "content"'
    return f"{problem} {own}. Or pass a --tokenizer whose chat template writes it."
