"""Names the extra that provides a missing optional package."""

import importlib.util

from equishard.errors import EquishardError


def require(packages: tuple[str, ...], user: str, extra: str) -> None:
    """Refuse if one of `packages` is missing. `user` is what needs them, such as a flag."""
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise EquishardError(f"{user} needs {missing[0]}. Install it with: pip install 'equishard[{extra}]'")
