"""Sharded training under one backend-neutral plan. This package imports neither torch nor jax."""

from pathlib import Path as _Path

if not (_Path(__file__).parent / "backends").is_dir():
    raise ImportError(
        "equishard/backends is not a folder: this clone was made without symbolic links. "
        "Clone again with `git clone -c core.symlinks=true` (on Windows, turn on Developer Mode first)."
    )

from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.plan import FPDT, Offload, Plan

__all__ = ["FPDT", "EquishardError", "Mesh", "Offload", "Plan"]
__version__ = "0.2.0"
