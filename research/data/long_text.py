"""Tokenises a long string in overlapping windows. A fast tokenizer takes about 250 bytes a token for what it is given.

Two windows are joined where they give the same tokens, well away from the end of the first and the start of the
second. The result is that of tokenising the string whole.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW = 2**16
"""Characters that are tokenised at once."""
_MAX_GROWTH = 16

Located = NDArray[np.int64]
"""[tokens, 3]: each token's id, and where it starts and stops in the text."""


def _tokenise(tokenizer: Any, text: str, start: int, stop: int) -> Located:
    found = tokenizer(text[start:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = np.array(found["offset_mapping"], dtype=np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(found["input_ids"], dtype=np.int64), offsets])


def _first_from(tokens: Located, character: int) -> int:
    """The index of the first token that starts at or after `character`."""
    return int(np.append(tokens[:, 1] >= character, True).argmax())


def locate_tokens(tokenizer: Any, text: str) -> Iterator[Located]:
    """The tokens of `text`, without special tokens around it, a window's worth at a time."""
    margin = WINDOW // 64
    start, stop, done = 0, WINDOW, 0  # the window, and the character before which all tokens were given
    tokens = _tokenise(tokenizer, text, start, stop)
    while stop < len(text):
        seam = stop - 2 * margin
        begin = int(tokens[: _first_from(tokens, seam - margin), 1].max(initial=start))  # at the start of a token
        following = _tokenise(tokenizer, text, begin, stop + WINDOW)
        ours, theirs = (t[_first_from(t, seam) : _first_from(t, seam + margin)] for t in (tokens, following))
        if (len(ours) and np.array_equal(ours, theirs)) or stop - start >= _MAX_GROWTH * WINDOW:
            if not np.array_equal(ours, theirs) and len(ours):  # one enormous word: cut it between two tokens
                seam = begin = int(ours[0, 1])
                following = _tokenise(tokenizer, text, begin, stop + WINDOW)
            yield tokens[_first_from(tokens, done) : _first_from(tokens, seam)]
            start, stop, done, tokens = max(begin, seam - WINDOW), stop + WINDOW, seam, following
        else:
            stop += stop - start
            tokens = _tokenise(tokenizer, text, start, stop)
    yield tokens[_first_from(tokens, done) :]
