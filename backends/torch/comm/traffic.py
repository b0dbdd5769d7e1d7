"""A count of what one rank sends."""

from collections import Counter


class Traffic:
    """Calls and bytes, keyed by (collective, group).

    Bytes are what this rank sends in a ring: (N − 1)/N of the whole tensor for a gather or a scatter, twice that for
    an all-reduce. Groups are the mesh axes, "shard" (data × sequence), "batch" (replica × data), "tokens" (all but
    tensor), "model" (sequence × tensor) and "world". A hierarchical gather uses "across nodes" and "within node".
    """

    def __init__(self) -> None:
        self.calls: Counter[tuple[str, str]] = Counter()
        self.bytes: Counter[tuple[str, str]] = Counter()

    def add(self, collective: str, group: str, sent: int) -> None:
        self.calls[collective, group] += 1
        self.bytes[collective, group] += sent

    def reset(self) -> None:
        self.calls.clear()
        self.bytes.clear()

    def __str__(self) -> str:
        rows = [f"{c:<16}{g:<14}{n:>8}{self.bytes[c, g]:>18,}" for (c, g), n in sorted(self.calls.items())]
        return "\n".join([f"{'collective':<16}{'group':<14}{'calls':>8}{'bytes sent':>18}", *rows])
