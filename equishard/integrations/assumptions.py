"""Checks that a library's class still works the way that an integration assumes."""

import inspect
from collections.abc import Mapping
from importlib import metadata
from typing import Any, NoReturn

from equishard.errors import EquishardError

TESTED = {"transformers": "5.27", "lightning": "2.6"}

Assumptions = Mapping[str, tuple[str, ...]]
"""For each method, the parameters that it must have, and the functions and attributes that it must use."""


def check_assumptions(library: str, cls: type, assumptions: Assumptions) -> None:
    for method, names in assumptions.items():
        found = inspect.getattr_static(cls, method, None)
        if found is None:
            refuse_version(library, f"{cls.__name__} has no {method}")
        function: Any = found.fget if isinstance(found, property) else found
        code = inspect.unwrap(function).__code__
        if missing := [name for name in names if name not in (*code.co_names, *code.co_varnames)]:
            refuse_version(library, f"{cls.__name__}.{method} does not use {missing[0]}")


def refuse_version(library: str, why: str) -> NoReturn:
    raise EquishardError(
        f"{library} {metadata.version(library)} does not work as equishard expects: {why}. Install the tested release "
        f'with: pip install "{library}=={TESTED[library]}.*"'
    )
