"""This rank's place on the mesh, and its groups."""

import contextlib
import functools
import os
import socket
import weakref
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from equishard.backends.torch.comm.control import Control, Servers, name_ranks
from equishard.backends.torch.comm.extensions import Extensions, Groups
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.interface import choose_interface, interface_advice
from equishard.backends.torch.comm.launch import find_launch
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError
from equishard.mesh import AXES, Mesh
from equishard.rates import NODE
from equishard.traffic import Traffic


class ProcessGroups:
    """Process groups by their ranks. They are costly and never freed, so all models of a run share them."""

    def __init__(self, device: torch.device, timeout: float, alone: bool = False) -> None:
        self.device, self.timeout = device, timeout
        self.rank, self.size = (0, 1) if alone else (dist.get_rank(), dist.get_world_size())
        self._made: dict[tuple[str, tuple[int, ...]], tuple[Any, Any]] = {}
        self._launched: dict[tuple[str, tuple[int, ...]], Counter[str]] = {}
        self._controls: dict[tuple[int, ...], Control] = {}
        self._servers = Servers()
        self.control = self.control_of(range(self.size))
        machine = socket.gethostname()
        neighbours = self.control.group.exchange(machine).count(machine)
        self.machine_ranks = min(neighbours, NODE) if self.control.group.fake else neighbours

    def control_of(self, ranks: Sequence[int]) -> Control:
        """The control messages of this rank's scope. Ranks of other scopes neither hear nor wait for them."""
        own = tuple(ranks)
        group = self._group("world", own)
        if own not in self._controls:
            control = self._controls[own] = Control(group, own, self.timeout, self._servers)
            group.explain = control.explain
        return self._controls[own]

    def group(self, name: str, ranks: Sequence[int], traffic: Traffic, control: Control, purpose: str = "") -> Group:
        """The group of `ranks`, which include this one or are none. All ranks call it together, each with its own.

        Each `purpose` has process groups of its own, so that its collectives queue behind no others.
        """
        group = self._group(name, tuple(ranks), purpose)
        group.traffic, group.explain = traffic, control.explain
        return group

    def _group(self, name: str, ranks: tuple[int, ...], purpose: str = "") -> Group:
        if self.size == 1:
            return Group(name)
        # One name for the host's group and one for the device's, for each rank that a group may begin with.
        with torch_compat.groups_made_apart(first=2 * min(ranks, default=0), reserved=2 * self.size):
            if len(ranks) > 1 and (purpose, ranks) not in self._made:
                self._made[purpose, ranks] = self._connect(list(ranks))
        if len(ranks) < 2:
            return Group(name)
        launched = self._launched.setdefault((purpose, ranks), Counter())
        launched[name] += 0
        return Group(name, ranks.index(self.rank), len(ranks), *self._made[purpose, ranks], launched=launched)

    def _connect(self, ranks: list[int]) -> tuple[Any, Any]:
        """A process group for the host's tensors, and one for the device's."""
        limit = timedelta(seconds=self.timeout)
        fake = dist.get_backend() == "fake"
        try:
            host = dist.new_group(ranks, limit, "fake" if fake else "gloo")
        except RuntimeError as error:
            raise EquishardError(
                f"Rank {self.rank} could not connect to {name_ranks(ranks)} over gloo. Check that all of them "
                f"reach shard(). {interface_advice()} ({error})"
            ) from error
        return host, dist.new_group(ranks, limit, "nccl") if self.device.type == "cuda" and not fake else host

    @functools.cached_property
    def lone_group(self) -> Any:
        """A process group of this rank alone. All ranks ask for it together."""
        with torch_compat.groups_made_apart(first=self.rank, reserved=self.size):
            return dist.new_group([self.rank], timedelta(seconds=self.timeout))

    def launches(self, names: Collection[str] | None = None) -> dict[str, int]:
        """How many collectives this rank has launched on its GPU, by group. `names` picks some, as "tensor" does."""
        return {
            f"the {name} group of {name_ranks(ranks)}": count
            for (purpose, ranks), counts in self._launched.items()
            for name, count in counts.items()
            if name != "pipeline" or not purpose
            if (names is None or name in names)
        }

    def end(self, message: str) -> None:
        """Make every later collective call raise `message`, and stop the GPU's that wait for ever."""
        for control in self._controls.values():
            control.ended = message
        for host, device in self._made.values():
            if device is not host and isinstance(device, dist.ProcessGroup):
                device.abort()


# The groups belong to torch's default process group, and are forgotten with it.
_PROCESS_GROUPS: weakref.WeakKeyDictionary[Any, dict[tuple[torch.device, float], ProcessGroups]] = (
    weakref.WeakKeyDictionary()
)


def find_process_groups(device: torch.device, timeout: float) -> ProcessGroups:
    if not dist.is_initialized():
        return ProcessGroups(device, timeout, alone=True)
    known = _PROCESS_GROUPS.setdefault(dist.group.WORLD, {})
    if (device, timeout) not in known:
        master = os.environ.get("MASTER_ADDR")
        if master and dist.get_backend() != "fake" and not known:  # the user may have started the default group
            choose_interface(torch_compat.default_store(), master, dist.get_world_size())
        process_groups = ProcessGroups(device, timeout)
        if device.type == "cuda" and not process_groups.control.group.fake:
            # NCCL lets ranks share a GPU if it takes them for separate hosts.
            gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
            refuse_shared_gpus(process_groups.control.group, gpu)
        known[device, timeout] = process_groups
    return known[device, timeout]


def why_out_of_step(launches: list[dict[str, int]]) -> str | None:
    """From each rank's `ProcessGroups.launches`. NCCL does not block the host, so one rank may have run ahead."""
    counts: dict[str, set[int]] = {}
    for own in launches:
        for group, count in own.items():
            counts.setdefault(group, set()).add(count)
    for group, seen in counts.items():
        if len(seen) > 1:
            return (
                f"The GPUs in {group} have launched different numbers of collectives, {sorted(seen)}, so later ones "
                "would pair the wrong tensors. The run cannot go on: start it again from its last checkpoint."
            )
    return None


def refuse_shared_gpus(everyone: Group, gpu: str) -> None:
    gpus = everyone.exchange(gpu)
    if len(set(gpus)) < len(gpus):
        shared = next(gpu for gpu in gpus if gpus.count(gpu) > 1)
        raise EquishardError(
            f"One GPU was given to {name_ranks(r for r, gpu in enumerate(gpus) if gpu == shared)}, and NCCL needs "
            'one for each. Start fewer ranks on that machine, or set CUDA_VISIBLE_DEVICES="" to run on its CPU.'
        )


class World:
    """This rank's groups.

    Attributes:
        all, control: of the ranks that run the same collectives. That is the whole run, except `within_stage`.
        stage: the ranks that hold the same blocks.
        data_ranks: the ranks among which a batch's rows are divided.
        batch: the same while plain tensors hold this rank's own rows, and this rank alone while they are whole.
        passes: how many forward and backward passes of the model have begun.
        on_pieces: True while a module runs on the bare pieces of parts.
        filler: True if those are another rank's rows, which count in nothing.
        gathers: the most bytes that an operation on parts has gathered, by its name and the line that called it.
    """

    def __init__(self, process_groups: ProcessGroups, mesh: Mesh) -> None:
        self.process_groups, self.device = process_groups, process_groups.device
        self.mesh, self.rank = mesh.resolve(process_groups.size), process_groups.rank
        self.control, self.traffic, self.in_stage = process_groups.control, Traffic(), False
        self.all = self._along("world", *AXES)
        self.pipeline = self._along("pipeline", "pipeline")
        stage = [axis for axis in AXES if axis != "pipeline"]
        self.stage, self._stage_control = (
            self._along("world", *stage),
            process_groups.control_of(self.mesh.group(self.rank, stage)),
        )
        # On a GPU, a block's activations must not wait behind ZeRO's weights and gradients.
        activations = "activations" if self.device.type == "cuda" else ""
        self.replica = self._along("replica", "replica")
        self.sequence = self._along("sequence", "sequence", purpose=activations)
        self.tensor = self._along("tensor", "tensor")
        self.shard = self._along("shard", "data", "sequence")
        self.batch = self._along("batch", "replica", "data")
        self.tokens = self._along("tokens", "replica", "data", "sequence")
        self.model = self._along("model", "sequence", "tensor")
        self.expert, self.expert_shard = Group("expert"), self.shard
        if self.mesh.expert > 1:
            self.expert = self._group("expert", self.mesh.expert_group(self.rank), activations)
            self.expert_shard = self._group("expert shard", self.mesh.expert_shard_group(self.rank))
        self._split = self.batch, self.tokens
        self.data_ranks = self.batch
        self.groups = Groups(self.batch, self.sequence, self.tensor, self.pipeline, self.expert, self.shard, self.all)
        self.extensions = Extensions()
        self.passes = 0
        self.on_pieces = False
        self.filler = False
        self.gathers: dict[tuple[str, str], int] = {}
        self._data_rank_numbers = self.mesh.group(self.rank, ("replica", "data"))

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

    @contextlib.contextmanager
    def within_stage(self) -> Iterator[None]:
        """While a schedule runs, a stage may be waiting for its input, and so cannot answer the other stages."""
        before = self.all, self.control, self.in_stage
        self.all, self.control, self.in_stage = self.stage, self._stage_control, True
        self.process_groups.control.in_stage = self.pipeline.size > 1
        try:
            yield
        finally:
            self.all, self.control, self.in_stage = before
            self.process_groups.control.in_stage = self.in_stage

    def notes_of_data_ranks(self, operation: str, note: str) -> list[str]:
        """`control.meet`, with the notes of this rank's data ranks alone."""
        if self.data_ranks.size == 1:
            return [note]
        notes = self.control.meet(operation, note)
        if notes.count(note) == len(notes):
            return [note] * self.data_ranks.size
        by_rank = dict(zip(self.control.ranks, notes, strict=True))
        return [by_rank[rank] for rank in self._data_rank_numbers]

    def note_gather(self, operation: str, line: str, size: int) -> None:
        self.gathers[operation, line] = max(size, self.gathers.get((operation, line), 0))

    def copies(self, holders: Collection[int]) -> Group:
        """The ranks with this one's shard of a parameter that the pipeline ranks `holders` hold. Collective."""
        mesh = self.mesh
        ranks = [r for r in mesh.group(self.rank, ("replica", "pipeline")) if mesh.coordinate(r, "pipeline") in holders]
        return self._group("tied", ranks if self.rank in ranks else [])

    def node_groups(self) -> tuple[Group, Group]:
        """The shard group cut two ways: the ranks with this one's place on every node, and the ranks of this node."""
        launch = find_launch()
        nodes = self.shard.exchange(self.rank - launch.local_rank if launch else 0)  # a node's name is its first rank
        ranks = self.mesh.group(self.rank, ("data", "sequence"))
        by_node: dict[int, list[int]] = {}
        for rank, node in zip(ranks, nodes, strict=True):
            by_node.setdefault(node, []).append(rank)
        local = list(by_node.values())
        with self.together():
            if len(set(map(len, local))) > 1 or [rank for node in local for rank in node] != ranks:
                raise EquishardError(
                    f"hierarchical_gather needs the same number of consecutive ranks of a shard group on each node, "
                    f"but one is spread as {local}. Change the mesh, or turn hierarchical_gather off."
                )
        within = by_node[nodes[self.shard.rank]]
        across = [node[within.index(self.rank)] for node in local]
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
        if messages.count(None) < len(messages):
            failed = [index for index, message in enumerate(messages) if message is not None]
            raise EquishardError(f"{messages[failed[0]]} (on {name_ranks(self.control.ranks[i] for i in failed)})")

    def _along(self, name: str, *axes: str, purpose: str = "") -> Group:
        if self.mesh.size(*axes) == 1:
            return Group(name)
        return self._group(name, self.mesh.group(self.rank, axes), purpose)

    def _group(self, name: str, ranks: Sequence[int], purpose: str = "") -> Group:
        return self.process_groups.group(name, ranks, self.traffic, self.control, purpose)
