"""This rank's place on the mesh, and its groups."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from equishard.backends.torch.comm.control import Control, name_ranks
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.launch import find_launch
from equishard.backends.torch.comm.rows import Rows, Share
from equishard.backends.torch.comm.traffic import Traffic
from equishard.errors import EquishardError
from equishard.mesh import AXES, Mesh


class ProcessGroups:
    """Process groups by their ranks. They are costly and never freed, so all models of a run share them."""

    def __init__(self, device: torch.device, timeout: float, alone: bool = False) -> None:
        self.device, self.timeout = device, timeout
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self._made: dict[tuple[int, ...], tuple[Any, Any]] = {}
        self._controls: dict[range, Control] = {}
        self.control = self.control_of([range(self.size)])
        self.uneven: list[Share] = []  # the batches with unequal rows that were dealt out since the last update

    def control_of(self, scopes: list[range]) -> Control:
        """The control messages of this rank's scope. Ranks of other scopes neither hear nor wait for them."""
        own = next(ranks for ranks in scopes if self.rank in ranks)
        group = self._group("world", [list(ranks) for ranks in scopes])
        if own not in self._controls:
            control = self._controls[own] = Control(group, own, self.timeout)
            group.explain = control.explain
        return self._controls[own]

    def group(self, name: str, partition: list[list[int]], traffic: Traffic, control: Control) -> Group:
        """This rank's group in `partition`. Every rank must ask for the same partitions in the same order."""
        group = self._group(name, partition)
        group.traffic, group.explain = traffic, control.explain
        return group

    def _group(self, name: str, partition: list[list[int]]) -> Group:
        own = next(ranks for ranks in partition if self.rank in ranks)
        if len(own) == 1:
            return Group(name)
        for ranks in map(tuple, partition):
            if ranks not in self._made:
                fake, limit = dist.get_backend() == "fake", timedelta(seconds=self.timeout)
                host = dist.new_group(list(ranks), limit, "fake" if fake else "gloo")
                gpu = self.device.type == "cuda" and not fake
                self._made[ranks] = host, dist.new_group(list(ranks), limit, "nccl") if gpu else host
        return Group(name, own.index(self.rank), len(own), *self._made[tuple(own)])


# The groups belong to torch's default process group, and are forgotten with it.
_PROCESS_GROUPS: weakref.WeakKeyDictionary[Any, dict[tuple[torch.device, float], ProcessGroups]] = (
    weakref.WeakKeyDictionary()
)


def find_process_groups(device: torch.device, timeout: float) -> ProcessGroups:
    if not dist.is_initialized():
        return ProcessGroups(device, timeout, alone=True)
    known = _PROCESS_GROUPS.setdefault(dist.group.WORLD, {})
    if (device, timeout) not in known:
        process_groups = ProcessGroups(device, timeout)
        if device.type == "cuda" and not process_groups.control.group.fake:
            # NCCL lets ranks share a GPU if it takes them for separate hosts.
            gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
            refuse_shared_gpus(process_groups.control.group, gpu)
        known[device, timeout] = process_groups
    return known[device, timeout]


def refuse_shared_gpus(everyone: Group, gpu: str) -> None:
    gpus = everyone.exchange(gpu)
    if len(set(gpus)) < len(gpus):
        shared = next(gpu for gpu in gpus if gpus.count(gpu) > 1)
        raise EquishardError(
            f"One GPU was given to {name_ranks(r for r, gpu in enumerate(gpus) if gpu == shared)}, and NCCL needs "
            'one for each. Start fewer ranks on that machine, or set CUDA_VISIBLE_DEVICES="" to run on its CPU.'
        )


class World:
    """The ranks that hold the same layers. With several `stages`, each is a run of ranks with a world of its own."""

    def __init__(self, process_groups: ProcessGroups, mesh: Mesh, stages: int = 1) -> None:
        size = process_groups.size // stages
        self.process_groups, self.mesh, self.device = process_groups, mesh.resolve(size), process_groups.device
        self._stages = [range(first, first + size) for first in range(0, process_groups.size, size)]
        self.rank, self.control = process_groups.rank % size, process_groups.control_of(self._stages)
        self.traffic = Traffic()
        self.all = self._along("world", *AXES)
        self.replica = self._along("replica", "replica")
        self.sequence = self._along("sequence", "sequence")
        self.tensor = self._along("tensor", "tensor")
        self.shard = self._along("shard", "data", "sequence")
        self.batch = self._along("batch", "replica", "data")
        self.tokens = self._along("tokens", "replica", "data", "sequence")
        self.model = self._along("model", "sequence", "tensor")
        self._split = self.batch, self.tokens
        self.rows = Rows(self.batch, self.control, process_groups.uneven)

    @staticmethod
    def alone() -> "World":
        """One CPU rank, whatever process group exists."""
        return World(ProcessGroups(torch.device("cpu"), 1.0, alone=True), Mesh())

    @contextlib.contextmanager
    def splitting_rows(self, split: bool) -> Iterator[None]:
        """With False, all data ranks run the same rows inside, so nothing is summed over them in forward."""
        before = self.batch, self.tokens
        self.batch, self.tokens = self._split if split else (Group(), self.sequence)
        try:
            yield
        finally:
            self.batch, self.tokens = before

    def node_groups(self) -> tuple[Group, Group]:
        """The shard group cut two ways: the ranks with this one's place on every node, and the ranks of this node."""
        launch = find_launch()
        nodes = self.all.exchange(self.rank - launch.local_rank if launch else 0)  # a node's name is its first rank
        across, within = [], []
        for ranks in self.mesh.groups(("data", "sequence")):
            local = [[r for r in ranks if nodes[r] == node] for node in dict.fromkeys(nodes[r] for r in ranks)]
            if len({len(node) for node in local}) > 1 or [r for node in local for r in node] != ranks:
                raise EquishardError(
                    f"hierarchical_gather needs the same number of consecutive ranks of a shard group on each node, "
                    f"but one is spread as {local}. Change the mesh, or turn hierarchical_gather off."
                )
            within += local
            across += [list(column) for column in zip(*local, strict=True)]
        return self._group("across nodes", across), self._group("within node", within)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the body raises on any."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
        ours = failure is None or isinstance(failure, EquishardError)
        messages = self.all.exchange(failure and (str(failure) if ours else repr(failure)))
        if failure is not None:
            raise failure
        if failed := [rank for rank, message in enumerate(messages) if message is not None]:
            raise EquishardError(f"{messages[failed[0]]} (on {name_ranks(failed)})")

    def _along(self, name: str, *axes: str) -> Group:
        if self.mesh.size(*axes) == 1:
            return Group(name)
        return self._group(name, self.mesh.groups(axes))

    def _group(self, name: str, partition: list[list[int]]) -> Group:
        in_every_stage = [[stage[rank] for rank in ranks] for stage in self._stages for ranks in partition]
        return self.process_groups.group(name, in_every_stage, self.traffic, self.control)
