"""Parts: tensors that hold one piece along one dimension, and behave as the whole.

    x = as_part(own_rows, 0, cut)    # x.shape is the global batch's
    y = torch.tanh(x @ w)            # runs on this rank's rows
    y.mean()                         # an all-reduce: the global batch's mean, on every rank
    y.flip(0)                        # no rule, so it gathers first

`part.py` is the tensor, `operators.py` and `functions.py` are its rules, and `cut.py` and `turns.py` say where the
other pieces are. Importing this package registers the rules.
"""

from equishard.backends.torch.parts import functions, indexing, losses, operators
from equishard.backends.torch.parts.cut import Cut, Peers
from equishard.backends.torch.parts.edges import add_up, as_part, by_rows, cut_from, local, parts_in, shared, whole
from equishard.backends.torch.parts.part import AnyPart, Part, TokenPart

__all__ = [
    "AnyPart",
    "Cut",
    "Part",
    "Peers",
    "TokenPart",
    "add_up",
    "as_part",
    "by_rows",
    "cut_from",
    "functions",
    "indexing",
    "local",
    "losses",
    "operators",
    "parts_in",
    "shared",
    "whole",
]
