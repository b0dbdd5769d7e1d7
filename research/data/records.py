"""From lines to records: the text of a document, a prompt with its completion, or a chat."""

import json
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError, suggest
from equishard.research.data.files import JSON_SUFFIXES, suffix
from equishard.text import read_lines

MAX_RECORD = 2**26
"""Characters in one line of JSON."""
PIECE = 2**16
"""A text file is tokenised this many characters at a time."""
SHUFFLE_WINDOW = 2**26
"""Records are shuffled within runs of this many characters."""

ROLES = ("system", "developer", "user", "assistant", "tool")
_KEYS = ("text", "prompt", "completion", "messages")
_CONTEXT = 64
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Text:
    """A document, or a piece of one that follows the characters `context`."""

    text: str
    context: str = ""
    last: bool = True


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion. Only the completion counts in the loss."""

    prompt: str
    completion: str
    where: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Chat:
    """A conversation. Only the assistant's messages from index `first` on count in the loss."""

    messages: list[dict[str, Any]]
    first: int = 0
    tools: Any = None
    where: str = field(default="", repr=False, compare=False)


# The data position's checksum covers each record's repr. Renaming these classes or their fields breaks resuming.
Record = Text | Completion | Chat


def _text_pieces(path: Path) -> Iterator[Text]:
    """The file as one document, without the blank lines at its ends, cut where tokenizers cut anyway."""
    context, buffer = "", ""
    for _, line in read_lines(path, PIECE):
        if context or buffer or line.strip():
            buffer += line
        while len(buffer) > 2 * PIECE:
            found = _CUTS[0].match(buffer, 0, PIECE) or _CUTS[1].match(buffer, 0, PIECE)
            cut = found.end() if found else PIECE
            yield Text(buffer[:cut], context, last=False)
            context, buffer = buffer[:cut][-_CONTEXT:], buffer[cut:]
    if context or buffer:
        yield Text(buffer.rstrip(), context)


def _string(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {json.dumps(value)[:40]}.")
    if _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a \\u surrogate pair.")
    return value


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or "role" not in message:
        raise ValueError(f'each message must be {{"role": ..., "content": ...}}, not {json.dumps(message)[:40]}.')
    if message["role"] not in ROLES:
        raise ValueError(f"a message has the role {message['role']!r}. {suggest(message['role'], ROLES)}")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), "a message's text") for part in content)
    elif isinstance(content, list):
        index, part = next((i, p) for i, p in enumerate(content) if not isinstance(p, dict) or p.get("type") != "text")
        raise ValueError(
            f"a message's content[{index}] is {json.dumps(part)[:40]}, and only text can be learnt. "
            'Write it as {"type": "text", "text": ...}, or leave it out.'
        )
    elif content is None and message.get("tool_calls"):
        content = ""
    return message | {"content": _string(content, "a message's content")}


def _chat(messages: object, first: int, tools: object, where: str) -> Chat:
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list.')
    checked = [_message(message) for message in messages]
    if not any(message["role"] == "assistant" for message in checked[first:]):
        raise ValueError('no message has the role "assistant", so there is nothing to learn.')
    return Chat(checked, first, tools, where)


def _record(data: object, where: str) -> Record:
    if not isinstance(data, dict):
        raise ValueError("each line must be one JSON object (to split a list: jq -c '.[]').")
    text, prompt, completion, messages = map(data.get, _KEYS)
    if messages is not None:
        return _chat(messages, 0, data.get("tools"), where)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _chat(prompt + completion, len(prompt), data.get("tools"), where)
    if completion is not None:
        return Completion(_string(prompt, '"prompt"'), _string(completion, '"completion"'), where)
    if "text" in data:
        return Text(_string(text, '"text"'))
    found = ", ".join(map(json.dumps, list(data)[:10])) or "no keys"
    raise ValueError(f'a record needs "text", or "prompt" and "completion", or "messages"; this one has {found}.')


def _parse(line: str, where: str) -> Record:
    try:
        if len(line) > MAX_RECORD:
            raise ValueError(f"a record may have at most {MAX_RECORD:,} characters.")
        return _record(json.loads(line.strip(), strict=False), where)
    except json.JSONDecodeError as error:
        problem = (
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must be one whole object (for an indented file: jq -c . FILE; for a list: jq -c '.[]' FILE)."
        )
    except RecursionError:
        problem = "the record is nested too deeply."
    except ValueError as error:
        problem = str(error)
    raise EquishardError(f"{where}: {problem} Fix or remove the line.")


def _is_json(path: Path) -> bool:
    """Decide by the suffix, or else by the first line, so that JSON is never trained on as prose by accident."""
    if suffix(path) in JSON_SUFFIXES:
        return True
    first = next((line for _, line in read_lines(path, PIECE) if line.strip()), "")
    return first.lstrip().startswith("{") and any(re.search(f'"{key}"\\s*:', first) for key in _KEYS)


def _shuffled(lines: Iterable[tuple[int, str]], rng: random.Random) -> Iterator[tuple[int, str]]:
    window, size = [], 0
    for number, line in lines:
        window.append((number, line))
        size += len(line)
        if size >= SHUFFLE_WINDOW:
            yield from rng.sample(window, len(window))
            window, size = [], 0
    yield from rng.sample(window, len(window))


def read_records(files: Sequence[Path], rng: random.Random | None = None) -> Iterator[Record]:
    """The records of `files`. With `rng`, the files and the records of each are shuffled."""
    for path in rng.sample(files, len(files)) if rng else files:
        if not _is_json(path):
            yield from _text_pieces(path)
            continue
        lines = ((number, line) for number, line in read_lines(path, MAX_RECORD + 1) if line.strip())
        for number, line in _shuffled(lines, rng) if rng else lines:
            record = _parse(line, f"{path}, line {number}")
            if not isinstance(record, Text) or record.text.strip():
                yield record
