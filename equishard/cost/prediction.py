"""The predicted memory, traffic and time of one plan."""

import dataclasses
import functools
import math

from equishard.cost import speed
from equishard.cost.architecture import Architecture
from equishard.cost.inputs import USABLE, USABLE_HOST, Hardware, Workload
from equishard.cost.kept import choose_keeping, spends_free_memory
from equishard.cost.peak import host_chunks, moments, most_held
from equishard.cost.rank import Rank
from equishard.cost.state import model_state
from equishard.cost.traffic import Traffic, step_traffic
from equishard.errors import EquishardError
from equishard.plan import Plan

MARGIN = 0.05
"""Predicted times are no better than this, so offload, FPDT or another axis must gain as much to be preferred."""


class Prediction:
    """The cost of one step of the torch backend on one rank, as `predict` returns it. Sizes are in bytes.

    Args:
        rank: the model, plan, workload and hardware, as one rank sees them.

    Attributes:
        plan: the plan, with its mesh resolved.
        stages: the blocks of each stage. Stage s is on pipeline rank s % `plan.mesh.pipeline`.
        pipeline_rank: where in the pipeline this rank is.
        rows: sequences per micro-batch.
        passes: micro-batches per step.
        state: the model state after a step, including what is offloaded.
        host: what is offloaded to host memory, by kind.
        disk: what is offloaded to disk, by kind.
        kept: what the blocks keep for backward, and where.
        recompute: True if some keep only their input, because the plan says so or host memory is too small.
    """

    def __init__(self, rank: Rank) -> None:
        self._rank, self.plan, self.workload, self.hardware = rank, rank.plan, rank.workload, rank.hardware
        self.rows, self.passes, self.state = rank.rows, rank.passes, model_state(rank)
        self.stages, self.pipeline_rank = rank.cut, rank.pipeline_rank
        self._places: dict[str | None, dict[str, int]] = {None: {}, "cpu": {}, "disk": {}}
        for kind in ("parameters", "master", "optimizer", "gradients"):
            place = self.plan.offload.parameters if kind == "parameters" else self.plan.offload.optimizer
            self._places[place][kind] = getattr(self.state, kind)
        self.host, self.disk = self._places["cpu"], self._places["disk"]
        self._resting = {kind: self._places[None].get(kind, 0) for kind in ("parameters", "master", "optimizer")}
        self._host_room = USABLE_HOST * (self.hardware.host_memory or math.inf) - sum(self.host.values())
        self._disk_room = (self.hardware.disk or 0) - sum(self.disk.values())
        self.kept = kept = choose_keeping(rank, sum(self._resting.values()), self._host_room, self._disk_room)
        self.recompute = kept.input_only > 0
        self._recomputed = kept.input_only / kept.blocks
        self._spent = kept.activations + kept.device if spends_free_memory(rank) else 0
        if rank.fpdt and rank.fpdt.offload:
            away = host_chunks(rank, self._recomputed) - (kept.device - rank.device_budget if self._spent else 0)
            self.host["chunks"] = kept.host if kept.disk else max(away, 0)
            self.disk |= {"chunks": kept.disk} if kept.disk else {}

    @functools.cached_property
    def device(self) -> dict[str, int]:
        """Device memory by kind, at the step's peak."""
        resting, moment = dict(self._resting), max(moments(self._rank, self._recomputed), key=sum)._asdict()
        resting["parameters"] += moment.pop("evicted")
        moment["activations"] += self._spent
        return resting | moment

    @property
    def peak(self) -> int:
        return sum(self.device.values())

    @property
    def added(self) -> int:
        """The part of `peak` that the step allocates and frees again."""
        return sum(self.device[kind] for kind in ("gradients", "activations", "buffers"))

    @property
    def fits(self) -> bool:
        """Whether the device and the host have room, with a margin. In a pipeline, at every stage."""
        return self._has_room and all(peer._has_room for peer in self._peers)

    @property
    def fullest(self) -> "Prediction":
        """That of the pipeline rank that lacks room, or else needs the most device memory."""
        return max(self._peers, key=lambda peer: (not peer._has_room, peer.peak), default=self)

    @property
    def held(self) -> float:
        """The micro-batches whose activations the rank holds at once, in passes through all its blocks."""
        return most_held(self._rank)

    @functools.cached_property
    def _peers(self) -> list["Prediction"]:
        return list(map(Prediction, dict.fromkeys(self._rank.along_pipeline()))) if self.plan.mesh.pipeline > 1 else []

    @property
    def _has_room(self) -> bool:
        room = USABLE * (self.hardware.memory or math.inf) - (0 if self._rank.on_gpu else sum(self.host.values()))
        disk_is_full = self.hardware.disk is not None and self._disk_room < 0
        if self._host_room < 0 or disk_is_full or self.kept.disk > max(self._disk_room, 0):
            return False
        return self.state.total - self.state.offloaded <= room and self.peak <= room

    @functools.cached_property
    def traffic(self) -> Traffic:
        return step_traffic(self._rank, self._recomputed)

    @property
    def host_link(self) -> int:
        """Bytes copied between host and device in a step, in both directions together."""
        return sum(speed.host_link(self._rank, self.kept))

    @property
    def batch(self) -> int:
        """Rows in a step, over all ranks."""
        return self.workload.batch or self.rows * self.passes * self._rank.data_ranks

    @functools.cached_property
    def _step_time(self) -> speed.StepTime:
        return speed.step_time(self._rank, self.traffic, self.kept)

    @property
    def bubble(self) -> float:
        """The share of a pipeline's schedule for which its ranks are idle, on average. 0 without a pipeline."""
        return self._step_time.bubble

    @property
    def time(self) -> dict[str, float]:
        """The seconds of a step, by kind, at the hardware's speeds. What runs behind compute is left out."""
        return self._step_time.seconds

    @property
    def seconds(self) -> float:
        return sum(self.time.values())

    @property
    def tokens_per_second(self) -> float:
        return self.batch * self.workload.seq_len / self.seconds

    @property
    def effort(self) -> float:
        """What plans are ranked by: the seconds for each token, plus `MARGIN` for each technique beyond ZeRO."""
        plan = self.plan
        extras = (
            plan.offload.optimizer,
            plan.offload.parameters,
            plan.fpdt,
            plan.fpdt and plan.fpdt.offload,
            self.disk,
        )
        axes = sum(plan.mesh.size(axis) > 1 for axis in ("sequence", "tensor", "expert", "pipeline"))
        count = sum(map(bool, extras)) + axes + (len(self.stages) > plan.mesh.pipeline)
        return (1 + MARGIN * count) / self.tokens_per_second


def predict(
    model: Architecture, plan: Plan, workload: Workload, hardware: Hardware | None = None, rank: int | None = 0
) -> Prediction:
    """Predict the memory and traffic of a plan on one rank.

    Args:
        model: the model's architecture.
        plan: the plan to evaluate.
        workload: the batch and sequence length of one step.
        hardware: defaults to as many GPUs as the mesh has ranks, with unlimited memory.
        rank: the rank to predict for. None is the fullest: rank 0, or in a pipeline the first of some stage.

    Example:
        peak = cost.predict(model, Plan(zero=3), cost.Workload(seq_len=8192), hardware).peak
    """
    hardware = hardware or Hardware(devices=plan.mesh.size())
    if rank is not None and not 0 <= rank < hardware.devices:
        raise EquishardError(f"There is no rank {rank} among {hardware.devices}.")
    plan = dataclasses.replace(plan, mesh=plan.mesh.resolve(hardware.devices))
    cost = Prediction(Rank(model, plan, workload, hardware, rank or 0))
    return cost.fullest if rank is None else cost
