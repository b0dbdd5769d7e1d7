"""A count of what one rank sends."""

from collections import Counter

from equishard.tables import format_table


class Traffic:
    """Calls and bytes, keyed by (collective, group).

    Bytes are what this rank sends in a ring: (N − 1)/N of the whole tensor for a gather or a scatter, twice that for
    an all-reduce. Groups are the mesh axes, "shard" (data × sequence), "batch" (replica × data), "tokens" (all but
    tensor), "model" (sequence × tensor) and "world". A hierarchical gather uses "across nodes" and "within node".
    "expert shard" is the ranks of a replica that hold the same experts. Stages send to each other in "pipeline", and
    sum the gradients of the weights that several of them hold in "tied".
    """

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self.bytes: Counter[tuple[str, str]] = Counter()

    def add(self, collective: str, group: str, sent: int, calls: int = 1) -> None:
        self.calls[collective, group] += calls
        self.bytes[collective, group] += calls * sent

    def reset(self) -> None:
        self.calls.clear()
        self.bytes.clear()

    def __str__(self) -> str:
        rows = [(*key, f"{calls:,}", f"{self.bytes[key]:,}") for key, calls in sorted(self.calls.items())]
        return format_table(rows, ("collective", "group", "calls", "bytes sent"), right=(2, 3))
