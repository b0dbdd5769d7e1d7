"""Finds the data files under a path."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from equishard.checkpoint.files import inside, read_json, reporting
from equishard.errors import EquishardError

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
TABLE_SUFFIXES = CSV_SUFFIXES + ARROW_SUFFIXES
SUFFIXES = TEXT_SUFFIXES + JSON_SUFFIXES + TABLE_SUFFIXES

OTHER_FORMATS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'Save it as "CSV UTF-8".'),
    **dict.fromkeys((".docx", ".pdf"), "Convert it to text."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".zst", ".bz2", ".xz"), "Unpack it; only gzip is read directly."),
}
"""The remedy for each kind of file that cannot be read."""
_NOT_DATA = re.compile(r"readme\..*|dataset_infos?\.json")
TRAIN, HELD_OUT = ("train",), ("validation", "valid", "val", "dev", "eval", "test")
"""The usual names of splits, in order of preference."""

Exclude = Callable[[Path], bool]


def suffix(path: Path) -> str:
    """The suffix that names the format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(
    path: Path, split: str | None = None, held_out: bool = False, exclude: Exclude | None = None
) -> tuple[list[Path], list[Path]]:
    """The data files at `path` in order, and the other files of a folder. Hidden and excluded files are in neither."""
    if path.is_file():
        if suffix(path) in OTHER_FORMATS:
            raise EquishardError(f"{path}: {suffix(path)} files cannot be read. {OTHER_FORMATS[suffix(path)]}")
        if split:
            raise EquishardError(f"{path} is one file, and has no split {split!r}. Name a folder, or no split.")
        return [path], []
    if not path.is_dir():
        problem = "is a pipe or device, but data is read more than once" if path.exists() else "does not exist"
        raise EquishardError(f"{path} {problem}. Name a file, a folder, or a data set on the hub as OWNER/NAME.")
    if (path / "dataset_dict.json").is_file():
        return _saved_dataset(path / _saved_split(path, split, held_out)), []
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        if split:
            raise EquishardError(f"{path} holds one split. To choose {split!r}, name the folder that holds all.")
        return _saved_dataset(path), []
    with reporting(f"read the folder {path}"):
        found = sorted(_walk(path, path.resolve(), set(), exclude))
    data = _choose(path, [file for file in found if not _NOT_DATA.fullmatch(file.name.lower())], split, held_out)
    chosen = set(data)
    return data, [file for file in found if file not in chosen]


def _walk(folder: Path, root: Path, linked: set[Path], exclude: Exclude | None) -> Iterator[Path]:
    """Follows links to folders, except to one that is read anyway or that holds the link."""
    for name in sorted(os.listdir(folder)):
        entry = folder / name
        if name.startswith(".") or (exclude and exclude(entry)):
            continue
        if not entry.is_dir():
            yield entry
            continue
        if entry.is_symlink():
            target = entry.resolve()
            if any(map(target.is_relative_to, (root, *linked))) or folder.resolve().is_relative_to(target):
                continue
            linked.add(target)
        yield from _walk(entry, root, linked, exclude)


def _choose(folder: Path, files: list[Path], split: str | None, held_out: bool) -> list[Path]:
    """Text and JSON, or else tables. A table beside text is often an index of it, and not data."""

    def of_split(name: str, among: list[Path]) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(name.lower())}(?![a-z])")
        return [file for file in among if word.search(str(file.relative_to(folder).with_suffix("")).lower())]

    if split and not (files := of_split(split, files)):
        raise EquishardError(f"{folder} has no split {split!r}: no file or subfolder has that word in its name.")
    if texts := [file for file in files if suffix(file) in TEXT_SUFFIXES + JSON_SUFFIXES]:
        return texts
    if not (tables := [file for file in files if suffix(file) in TABLE_SUFFIXES]):
        example = f" It has other files, such as {files[0].name}: rename them, or name one file." if files else ""
        raise EquishardError(
            f"{folder} holds no data: no file ends in {', '.join(SUFFIXES)}, with or without .gz.{example}"
        )
    if not split and all(any(of_split(name, tables) for name in names) for names in (TRAIN, HELD_OUT)):
        return next(found for name in (HELD_OUT if held_out else TRAIN) if (found := of_split(name, tables)))
    return tables


def choose_split(where: object, splits: list[str], split: str | None, held_out: bool) -> str:
    """`split` if the data set has it. By default its only split, or the one with a usual name."""
    usual, flag = (HELD_OUT, "--eval-split") if held_out else (TRAIN, "--split")
    chosen = split or (splits[0] if len(splits) == 1 else next((name for name in usual if name in splits), usual[0]))
    if chosen not in splits:
        raise EquishardError(f"{where} has no split {chosen!r}. Name one with {flag}: {', '.join(splits)}.")
    return chosen


def _saved_split(folder: Path, split: str | None, held_out: bool) -> str:
    splits = read_json(folder / "dataset_dict.json").get("splits")
    if not isinstance(splits, list) or not all(isinstance(name, str) and Path(name).name == name for name in splits):
        raise EquishardError(f"{folder / 'dataset_dict.json'} does not list splits. Save the data set again.")
    return choose_split(folder, splits, split, held_out)


def _saved_dataset(folder: Path) -> list[Path]:
    """The files that `save_to_disk` wrote. `map` leaves other Arrow files beside them."""
    listed = read_json(folder / "state.json").get("_data_files")
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise EquishardError(f"{folder / 'state.json'} does not list data files. Save the data set again.")
    return [inside(folder, entry.get("filename"), "state.json") for entry in listed]
