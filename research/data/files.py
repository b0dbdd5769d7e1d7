"""Finds the data files under a path."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from equishard.checkpoint.files import inside, read_json, reporting
from equishard.errors import EquishardError
from equishard.research.data.splits import choose_split, files_of_split

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_IPC_SUFFIXES = (".arrow", ".feather")
ARROW_SUFFIXES = _PARQUET_SUFFIXES + _IPC_SUFFIXES
TABLE_SUFFIXES = CSV_SUFFIXES + ARROW_SUFFIXES
SUFFIXES = TEXT_SUFFIXES + JSON_SUFFIXES + TABLE_SUFFIXES

OTHER_FORMATS = {
    **dict.fromkeys((".xlsx", ".xls", ".ods"), 'Save it as "CSV UTF-8".'),
    **dict.fromkeys((".docx", ".pdf"), "Convert it to text."),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "Unpack it, and name its folder."),
}
"""The remedy for each kind of file that cannot be read."""
_COMPRESSION = re.compile(r"\.(gz|gzip|bz2|xz|zstd?|snappy|lz4|brotli|br)$")
_NOT_DATA = re.compile(
    r"readme\..*|(config|dataset_dict|dataset_infos?)\.json"
    r"|((licen[cs]e|copying|notice)([-.].*)?|changelog|contributing|code_of_conduct|citation)\.(txt|md)"
    r"|((dev|test)[-_])?requirements([-_.].*)?\.txt"
)
_READ_TOGETHER = (_PARQUET_SUFFIXES, _IPC_SUFFIXES, CSV_SUFFIXES, JSON_SUFFIXES + TEXT_SUFFIXES)
_PREFERRED = ARROW_SUFFIXES + JSON_SUFFIXES + CSV_SUFFIXES + TEXT_SUFFIXES  # of formats with as many files

Exclude = Callable[[Path], bool]
Choose = Callable[[Path, list[Path], str | None, bool], list[Path]]
"""From a folder, its files, a split and `held_out` to the files that are read."""


def suffix(path: Path) -> str:
    """The suffix that names the format, in lower case and without that of a compression."""
    return Path(_COMPRESSION.sub("", path.name.lower())).suffix


def find_files(
    path: Path,
    split: str | None = None,
    held_out: bool = False,
    exclude: Exclude | None = None,
    choose: Choose | None = None,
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
    data = (choose or _choose)(path, found, split, held_out)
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
    """The files of one split, in the format that most of them have."""
    data = [file for file in files if suffix(file) in SUFFIXES and not _NOT_DATA.fullmatch(file.name.lower())]
    data = [file for file in data if not any(part.startswith("__") for part in file.relative_to(folder).parts[:-1])]
    if not data:
        example = f" It has other files, such as {files[0].name}: rename them, or name one file." if files else ""
        raise EquishardError(
            f"{folder} holds no data: no file ends in {', '.join(SUFFIXES)}, compressed or not.{example}"
        )
    data = files_of_split(folder, data, split, held_out)
    counts = Counter(suffix(file) for file in data if file.stem != "metadata")  # an index of the other files
    commonest = max((ending for ending in _PREFERRED if ending in map(suffix, data)), key=counts.__getitem__)
    together = next(endings for endings in _READ_TOGETHER if commonest in endings)
    return [file for file in data if suffix(file) in together]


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
