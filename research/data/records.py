"""The kinds of record: a document, a prompt with its completion, a chat, or tokens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError

IGNORED = -100
"""The label of a token that does not count in the loss."""
MAX_RECORD = 2**26
"""Characters in one record of a text format, and bytes in one row of Parquet or Arrow."""

Item = tuple[str, Any]
"""A place in a file, and what is there: a line of JSON, parsed data, or the `ValueError` that says why it is broken."""


class BrokenRecord(EquishardError):
    """One record cannot be used. Those after it can still be read."""


def too_long(path: Path, line: int) -> EquishardError:
    return EquishardError(f"{path}, line {line}: a record may have at most {MAX_RECORD:,} characters. Split it.")


@dataclass(frozen=True, kw_only=True)
class _Origin:
    """What a record carries besides its content.

    Attributes:
        where: its file and line, for messages. It is empty for a piece of a text file.
        learnt: False for a record of which nothing counts in the loss. It gives no tokens.
    """

    where: str = field(default="", repr=False, compare=False)
    learnt: bool = field(default=True, repr=False)


@dataclass(frozen=True)
class Text(_Origin):
    """A document, or a piece of one that follows the characters `context`."""

    text: str
    context: str = ""
    last: bool = True


@dataclass(frozen=True)
class Completion(_Origin):
    """A prompt and its completion. Only the completion counts in the loss."""

    prompt: str
    completion: str


@dataclass(frozen=True)
class Chat(_Origin):
    """A conversation. Only its `replies` count in the loss."""

    messages: list[dict[str, Any]]
    first: int = 0
    tools: Any = None

    def replies(self) -> list[int]:
        """The indices of the assistant's messages from `first` on, without those of weight 0."""
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first and message["role"] == "assistant" and message.get("weight") != 0
        ]


@dataclass(frozen=True)
class Tokenised(_Origin):
    """Token ids. `mask` says which of them count in the loss, and is None if all do."""

    ids: list[int]
    mask: list[bool] | None = None


# The data position's checksum covers each record's repr. Renaming these classes or their fields breaks resuming.
Record = Text | Completion | Chat | Tokenised


def has_prompt(record: Record) -> bool:
    """Whether the record has a part that is only context, and so must stay in one row with the rest."""
    return record.mask is not None if isinstance(record, Tokenised) else not isinstance(record, Text)


def is_file_piece(record: Record) -> bool:
    """Whether the record is a piece of a text file, which gets longer if text is added to the file."""
    return isinstance(record, Text) and not record.where
