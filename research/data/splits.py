"""Tells a folder's splits by the names of its files and subfolders, as `datasets` does, and chooses one."""

import re
from pathlib import Path

from equishard.errors import EquishardError

KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
"""The words that name each usual split."""
_HELD_OUT = (*KEYWORDS["validation"], *KEYWORDS["test"])
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*")  # as `push_to_hub` names its files


def choose_split(where: object, splits: list[str], split: str | None, held_out: bool) -> str:
    """`split` if the data set has it. By default its only split, or the one with a usual name."""
    usual = _HELD_OUT if held_out else KEYWORDS["train"]
    flag = "--eval-split" if held_out else "--split"
    chosen = split or (splits[0] if len(splits) == 1 else next((name for name in usual if name in splits), usual[0]))
    if chosen not in splits:
        raise EquishardError(f"{where} has no split {chosen!r}. Name one with {flag}: {', '.join(splits)}.")
    return chosen


def files_of_split(folder: Path, files: list[Path], split: str | None, held_out: bool) -> list[Path]:
    """The files of `split`: a split's name, any other word in the files' paths, or "all"."""
    splits = _sharded_splits(folder, files) or _named_splits(folder, files)
    if split and split not in splits and (found := files if split == "all" else with_word(folder, files, split)):
        return found
    return splits[choose_split(folder, list(splits), split, held_out)]


def with_word(folder: Path, files: list[Path], word: str) -> list[Path]:
    """The files that have `word` in their path below `folder`."""
    return [file for file in files if _has_word(str(file.relative_to(folder).with_suffix("")), word)]


def _has_word(name: str, word: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(word.lower())}(?![a-z])", name.lower()))


def _sharded_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        if shard := _SHARD.fullmatch(file.relative_to(folder).as_posix()):
            splits.setdefault(shard[1], []).append(file)
    return splits


def _split_in(name: str) -> str | None:
    return next((split for split, words in KEYWORDS.items() if any(_has_word(name, word) for word in words)), None)


def _named_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A subfolder's name counts before a file's. If no name says "train", that split is the files that name none."""
    splits: dict[str, list[Path]] = {}
    unnamed = []
    for file in files:
        if split := _split_in(str(file.parent.relative_to(folder))) or _split_in(file.stem):
            splits.setdefault(split, []).append(file)
        else:
            unnamed.append(file)
    if unnamed:
        splits.setdefault("train", unnamed)
    return splits
