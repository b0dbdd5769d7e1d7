"""Model state: ZeRO's arithmetic (arXiv 1910.02054, section 5), with the padding of the real buffers."""

from dataclasses import dataclass

from equishard.cost.rank import Bucket, Rank
from equishard.layout import pack
from equishard.tables import format_table


@dataclass(frozen=True)
class State:
    """Bytes of model state on one rank, as predicted here or counted by `backend.memory`.

    `offloaded` is the part of the other four that is in host memory or on disk.
    """

    parameters: int
    gradients: int
    master: int
    optimizer: int
    offloaded: int

    @property
    def total(self) -> int:
        return self.parameters + self.gradients + self.master + self.optimizer

    def __str__(self) -> str:
        names = ("parameters", "gradients", "master", "optimizer", "total", "offloaded")
        return format_table([(name, f"{getattr(self, name) / 2**20:,.2f} MiB") for name in names], right=[1])


def model_state(rank: Rank) -> State:
    plan, offload = rank.plan, rank.plan.offload
    trained = [(unit.count, bucket) for unit in rank.units for bucket in unit.buckets if bucket.trained]
    parameters = rank.total("whole" if rank.resident else "shard")
    gradients = rank.gradient_itemsize * rank.total(
        "trained_shard" if plan.zero >= 2 or offload.optimizer else "trained"
    )
    apart = offload.optimizer != offload.parameters
    master = sum(4 * count * bucket.width for count, bucket in trained if bucket.itemsize < 4 or apart)
    optimizer = sum(count * _moments(rank, bucket) for count, bucket in trained)
    offloaded = (parameters if offload.parameters else 0) + (gradients + master + optimizer if offload.optimizer else 0)
    return State(parameters, gradients, master, optimizer, offloaded)


def _moments(rank: Rank, bucket: Bucket) -> int:
    """They are padded like the parameters. Each parameter of which the rank has a run also has a step count."""
    runs = bucket.runs * rank.workload.moments
    return 4 * (pack(runs, 1)[1] + len(bucket.runs)) if runs else 0
