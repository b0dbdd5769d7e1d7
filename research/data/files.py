"""Finds the data files under a path."""

from pathlib import Path

from equishard.errors import EquishardError

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".zip", ".tar", ".zst", ".bz2", ".xz")


def suffix(path: Path) -> str:
    """The suffix that names the format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The data files at `path` in name order, and the other files of a folder. Hidden files are in neither."""
    if path.is_file():
        if suffix(path) in _OTHER_FORMATS:
            raise EquishardError(f"{path}: {suffix(path)} files cannot be read. Convert it to text or JSON Lines.")
        return [path], []
    if not path.is_dir():
        problem = "is a pipe or device, but data is read more than once" if path.exists() else "does not exist"
        raise EquishardError(f"{path} {problem}. Name a text file, a JSON Lines file or a folder of them.")
    data: list[Path] = []
    others: list[Path] = []
    for file in sorted(path.rglob("*")):
        if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            wanted = suffix(file) in TEXT_SUFFIXES + JSON_SUFFIXES and not file.name.lower().startswith("readme.")
            (data if wanted else others).append(file)
    if not data:
        endings = ", ".join(TEXT_SUFFIXES + JSON_SUFFIXES)
        raise EquishardError(f"{path} holds no data. Give it files that end in {endings}, with or without .gz.")
    return data, others
