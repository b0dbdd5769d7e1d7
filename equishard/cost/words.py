"""Formats sizes, times and memory needs for messages."""

from equishard.cost.prediction import Prediction
from equishard.tables import size


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.1 else f"{1000 * seconds:.3g} ms"


def need(cost: Prediction) -> str:
    """Describe the memory that a rank needs and the memory that it has."""
    hardware, host = cost.hardware, sum(cost.host.values())
    if hardware.kind == "cpu":
        places = [(cost.peak + host, hardware.memory, "memory")]
    else:
        places = [(cost.peak, hardware.memory, "device memory"), (host, hardware.host_memory, "host memory")]
    places.append((sum(cost.disk.values()), hardware.disk, "disk"))
    return " and ".join(
        f"{size(used)}{f' of its {size(limit)}' if limit else ''} of {name}" for used, limit, name in places if used
    )
