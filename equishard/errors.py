"""The error that users see."""

import difflib
from collections.abc import Iterable


class EquishardError(Exception):
    """Something the user can fix. The message names the cause and the remedy."""


def suggest(word: object, known: Iterable[str]) -> str:
    """A hint for a misspelled `word`: the closest known word, or the list of all of them."""
    known = list(known)
    near = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
