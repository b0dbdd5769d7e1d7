"""How much host memory is free."""

import ctypes
import math
from pathlib import Path

import psutil

_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroups of version 2 and 1, by controller: the files of the limit and the usage, and the statistics' prefix."""


def available(root: Path = Path("/")) -> int:
    """Free bytes of this machine, or fewer if this process's cgroup has a limit, or any above it, as under SLURM."""
    free = psutil.virtual_memory().available
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            own = Path(path.lstrip("/"))
            folders = (root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents))
            free = min(free, *(_free_in(folder, *_CGROUP_FILES[controller]) for folder in folders))
    return int(free)


def give_back_freed() -> None:
    """glibc keeps a freed tensor's pages while small objects lie around it, as the nodes of a long graph do."""
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def _free_in(cgroup: Path, limit: str, usage: str, prefix: str) -> float:
    """Cached files count as free, since the kernel drops them first."""
    if not (cgroup / limit).exists() or (most := (cgroup / limit).read_text().strip()) == "max":
        return math.inf
    statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    cache = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return int(most) - int((cgroup / usage).read_text()) + cache
