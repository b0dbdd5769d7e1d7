"""Everything that one plan costs."""

import dataclasses
import functools
import math

from equishard.cost import speed
from equishard.cost.architecture import Architecture
from equishard.cost.inputs import USABLE, USABLE_HOST, Hardware, Workload
from equishard.cost.peak import Moment, host_chunks, host_demand, moments
from equishard.cost.rank import Rank
from equishard.cost.state import model_state
from equishard.cost.traffic import Traffic, step_traffic
from equishard.errors import EquishardError
from equishard.plan import Plan


class Prediction:
    """What a step of the torch backend takes on one rank. Sizes are bytes.

    Attributes:
        plan: with its mesh resolved.
        rows, passes: the rows in one forward pass, and the passes in a step.
        state: the model state after a step, wherever it lives.
        host, disk: by kind, what waits there.
        recompute: whether FPDT stores only block inputs, as asked or because the host has no room for more.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank, self.plan, self.workload, self.hardware = rank, rank.plan, rank.workload, rank.hardware
        self.rows, self.passes, self.state = rank.rows, rank.passes, model_state(rank)
        self._places: dict[str | None, dict[str, int]] = {None: {}, "cpu": {}, "disk": {}}
        for kind in ("parameters", "master", "optimizer", "gradients"):
            place = self.plan.offload.parameters if kind == "parameters" else self.plan.offload.optimizer
            self._places[place][kind] = getattr(self.state, kind)
        self.host, self.disk = self._places["cpu"], self._places["disk"]
        self.recompute = bool(rank.fpdt and rank.fpdt.recompute)
        if rank.fpdt and rank.fpdt.offload:
            if rank.fpdt.recompute is None:
                self.recompute = host_demand(rank, False) > self._chunk_room
            self.host["chunks"] = host_chunks(rank, self.recompute)

    @functools.cached_property
    def device(self) -> dict[str, int]:
        """By kind, at the moment of the step when the device holds most."""
        resting = {kind: self._places[None].get(kind, 0) for kind in ("parameters", "master", "optimizer")}
        return resting | max(moments(self._rank, self.recompute), key=sum)._asdict()

    @property
    def peak(self) -> int:
        return sum(self.device.values())

    @property
    def added(self) -> int:
        """The part of `peak` that the step allocates and frees again."""
        return sum(self.device[kind] for kind in Moment._fields)

    @property
    def fits(self) -> bool:
        """Whether the device and the host have room, with a margin."""
        room = USABLE * (self.hardware.memory or math.inf) - (0 if self._rank.on_gpu else sum(self.host.values()))
        if host_demand(self._rank, self.recompute) > self._chunk_room:
            return False
        return self.state.total - self.state.offloaded <= room and self.peak <= room

    @functools.cached_property
    def traffic(self) -> Traffic:
        return step_traffic(self._rank, self.recompute)

    @property
    def host_link(self) -> int:
        """What crosses between host and device in a step, both ways together."""
        return speed.host_link(self._rank, self.recompute)

    @property
    def batch(self) -> int:
        """Rows in a step, over all ranks."""
        return self.workload.batch or self.rows * self.passes * self._rank.data_ranks

    @functools.cached_property
    def effort(self) -> float:
        """A rough time for each token. Only its ratio to another plan's means anything."""
        return speed.seconds(self._rank, self.traffic, self.recompute) / (self.batch * self.workload.seq_len)

    @property
    def _chunk_room(self) -> float:
        """Negative if the offloaded state alone is too much."""
        state = sum(size for kind, size in self.host.items() if kind != "chunks")
        return USABLE_HOST * (self.hardware.host_memory or math.inf) - state


def predict(
    model: Architecture, plan: Plan, workload: Workload, hardware: Hardware | None = None, rank: int = 0
) -> Prediction:
    """The cost of `plan` on `rank`. The default hardware has as many GPUs as the mesh names, of unlimited memory."""
    hardware = hardware or Hardware(devices=plan.mesh.size())
    if not 0 <= rank < hardware.devices:
        raise EquishardError(f"There is no rank {rank} among {hardware.devices}.")
    plan = dataclasses.replace(plan, mesh=plan.mesh.resolve(hardware.devices))
    return Prediction(Rank(model, plan, workload, hardware, rank))
