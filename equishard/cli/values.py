"""Parsers for the values of flags."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path


def whole_number(least: int, below: int = 2**31) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < below:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {below - 1}")
        return int(text)

    return parse


def number(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of at least 0")
    return float(text)


def non_empty(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the name is empty")
    return text


def expanded_path(text: str) -> Path:
    return Path(non_empty(text)).expanduser()


def name_or_path(text: str) -> str:
    """Return an absolute path if `text` exists on disk. Otherwise return it unchanged, as a hub name."""
    return str(path.resolve()) if (path := expanded_path(text)).exists() else text


def names(text: str) -> list[str]:
    """Parse `a,b,c`."""
    return [non_empty(name).strip() for name in text.split(",")]


def name_pairs(text: str) -> dict[str, str]:
    """Parse `a=x,b=y`."""
    pairs = [[part.strip() for part in item.split("=", 1)] for item in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form FIELD=COLUMN,..., with each field once")
    return dict(pairs)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to below 1")
    return float(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0")
    return float(text)
