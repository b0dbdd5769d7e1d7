"""What a run needs whose checkpoint is of version 1 of the data reader.

That version chose a folder's files differently, ignored "system" beside "messages" or "prompt", and gave messages to
the chat template as they were. Such a run keeps its files, and goes on with chats as they are written now.
"""

import re
from pathlib import Path

from equishard.errors import EquishardError
from equishard.research.data.chats import apply_template
from equishard.research.data.files import JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES
from equishard.research.data.records import Chat, Record
from equishard.research.data.splits import with_word
from equishard.research.data.tokens import Encoder

NOTE = (
    "An earlier release started this run. It goes on from the same record, and text gives the same batches. Any chats "
    'are now written with their "system", their developer messages, the token that stops each reply, and tool calls '
    "as the template expects them, so their tokens may differ. A folder's evaluation files are chosen by split."
)
_NOT_DATA = re.compile(r"readme\..*|dataset_infos?\.json")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


def choose_files(folder: Path, files: list[Path], split: str | None, held_out: bool) -> list[Path]:
    """All text and JSON files, or else the tables of one split."""

    def ending_in(suffixes: tuple[str, ...]) -> list[Path]:
        return [file for file in files if Path(file.name.lower().removesuffix(".gz")).suffix in suffixes]

    files = [file for file in files if not _NOT_DATA.fullmatch(file.name.lower())]
    files = with_word(folder, files, split) if split else files
    if texts := ending_in(TEXT_SUFFIXES + JSON_SUFFIXES):
        return texts
    if not (tables := ending_in(TABLE_SUFFIXES)):
        raise EquishardError(f"{folder} no longer holds this run's data. Restore it, or add --allow-changed-data.")
    train = with_word(folder, tables, "train")
    other = next(filter(None, (with_word(folder, tables, name) for name in _HELD_OUT)), None)
    if split or not (train and other):
        return tables
    return other if held_out else train


def moved_token(encoder: Encoder, old: Record, new: Record, token: int) -> int:
    """How many tokens of `new` count as used, if `token` tokens of `old`, the same record in version 1, were.

    A record that was finished stays so. One that was begun starts again, unless its used tokens are the same.
    """
    if old == new and not isinstance(old, Chat):
        return token
    ids = encoder(new).ids.tolist()
    if isinstance(old, Chat):
        template = encoder.tokenizer.get_chat_template(tools=old.tools)
        text = apply_template(encoder.tokenizer, template, old, old.messages)
        old_ids = encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        old_ids = [each % encoder.vocabulary for each in old_ids]
    else:
        old_ids = encoder(old).ids.tolist()
    if token >= len(old_ids):
        return len(ids)
    return token if ids[:token] == old_ids[:token] else 0
