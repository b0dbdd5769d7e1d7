"""Finds code of the user's own in a stock model. It may be put there at any time, and may act only in training."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

_LIBRARIES = {"torch", "transformers", "kernels", "peft", "diffusers", "accelerate", "equishard"}
_SCRIPTS = ("equishard.research.", "equishard.papers.")  # they use the backend as any user does
_WITHOUT_CASTS = "equishard.research.equivalence.exact"  # its wrappers leave a stock model stock


def is_library_module(module: nn.Module) -> bool:
    """Whether its class and its `forward` are both as a library wrote them."""
    return is_library_name(type(module).__module__) and is_library_function(module.forward)


def is_library_function(function: Callable[..., Any] | None) -> bool:
    """Whether it is a library's, and so is all that it wraps. A wrapper's `__module__` is copied, and does not tell."""
    while function is not None:
        bare = getattr(function, "__func__", function)
        if isinstance(bare, functools.partial):
            function = bare.func
            continue
        home = bare.__globals__.get("__name__", "") if inspect.isfunction(bare) else type(bare).__module__
        if not is_library_name(home) and home != _WITHOUT_CASTS:
            return False
        function = getattr(bare, "__wrapped__", None)
    return True


def is_library_name(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARIES and not module_name.startswith(_SCRIPTS)
