"""Decides, before a forward runs, what its blocks keep and where. See `equishard/keeping.py` for the choice."""

import functools
import math
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor, nn

from equishard import keeping
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.sequence import host_memory
from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.device_room import DeviceRoom, local_shape
from equishard.backends.torch.sequence.store import Store, Tiers
from equishard.cost.inputs import USABLE_HOST, Hardware
from equishard.keeping import Block, Keeping, Room
from equishard.plan import FPDT, Plan
from equishard.tables import size

_WHILE_SWEEPING = 9  # hidden states: one block's q, k, v, output and its gradient, and dk and dv in fp32

Attention = Sequence[Sequence[int]]
"""For each attention in a block: its heads, KV heads, key width and value width."""


class Memory:
    """For one model.

    Attributes:
        promised: gives the bytes of host memory that this rank will take later, for its optimizer's state.
        last: the choice for the last forward that a backward could follow.
    """

    def __init__(self, plan: Plan, settings: FPDT, world: World) -> None:
        self.settings = settings
        self.world = world
        self.tiers = Tiers(world.device, plan.offload.path)
        self.device = DeviceRoom(world.device)
        self.promised: Callable[[], int] = lambda: 0
        self.last: Keeping | None = None
        self._speed = Hardware(kind=world.device.type).speed
        self._offers_disk = settings.host_budget is not None or plan.offload.path is not None
        self._spends = settings.device_budget is None if plan.fpdt else plan.checkpointing == "auto"

    @functools.cached_property
    def host_room(self) -> int:
        """This rank's share. It is read once: memory pinned in one step is reused by the next, but counts as taken."""
        share = int(USABLE_HOST * host_memory.available()) // self.world.process_groups.machine_ranks
        room = max(share - self.promised(), 0)
        return room if self.settings.host_budget is None else min(room, self.settings.host_budget)

    @functools.cached_property
    def _disk_room(self) -> int:
        return self.tiers.disk.free_bytes() // self.world.process_groups.machine_ranks

    def for_stack(
        self,
        batch: Batch,
        blocks: Sequence[tuple[nn.Module, Attention]],
        width: int,
        itemsize: int,
        peers: Group,
        whole: Container[int] = (),
        all_at_once: bool = False,
    ) -> tuple[Keeping, Store]:
        """Collective over the ranks that share the rows, and over `peers`, which must all run the same passes.

        Args:
            batch: of the forward.
            blocks: those that it runs. `whole` are the indices of those that run on all tokens at once.
            width, itemsize: of the hidden states.
            peers: the expert ranks.
            all_at_once: the backward goes through all blocks with each chunk.
        """
        schedule, ranks = batch.schedule, self.world.model.size
        own = batch.rows * sum(map(schedule.width, range(len(schedule))))
        tokens, hidden = batch.rows * batch.tokens, own // schedule.multiple * width * itemsize
        matmul = self._speed("matmul" if itemsize < 4 else "matmul_fp32")
        sizes, keys = [], [0]
        for index, (block, attention) in enumerate(blocks):
            keys.append(tokens * itemsize * sum(-(-kv // ranks) * sum(widths) for _, kv, *widths in attention))
            outputs = tokens * sum(-(-heads // ranks) * (itemsize * value + 4) for heads, *_, value in attention)
            pairs = tokens * batch.tokens * sum(-(-heads // ranks) * sum(widths) for heads, _, *widths in attention)
            products = 2 * own * sum(local_shape(p)[-2:].numel() for p in block.parameters())
            can_keep = self._spends and index not in whole and peers.size == 1  # experts' loads vary from step to step
            everything = self.device.activations(block, own, itemsize) if can_keep else None
            sizes.append(Block(hidden, keys[-1] + outputs, everything, (products + pairs) / matmul))
        piece = batch.rows * schedule.width(0)
        busy = max((self.device.activations(block, piece, itemsize) for block, _ in blocks), default=0)
        key_gradients = 4 // min(itemsize, 4) * (sum(keys) if all_at_once else max(keys))
        if not torch.is_grad_enabled():  # it holds one block's chunks at a time
            sizes = [block._replace(everything=None) for block in sizes[:1]]
        what = f"{batch.rows} × {batch.tokens:,} tokens"
        return self._choose(sizes, 2 * hidden + key_gradients, busy, peers, what)

    def for_sweeps(self, hidden: Tensor, blocks: int) -> tuple[bool, Store]:
        """The same for any model, one block at a time: whether it keeps its input alone, and its store.

        `hidden` is this rank's input to one of `blocks` that wait for backward; attention is taken to be as wide.
        """
        sizes = [Block(hidden.nbytes, hidden.nbytes, None, 1.0)] * blocks
        working, settings = _WHILE_SWEEPING * hidden.nbytes, self.settings
        budget, room = settings.device_budget or 0, self._shared_room
        if not settings.offload:
            return bool(settings.recompute), Store(self.tiers, False)
        choice = keeping.choose(sizes, working, room._replace(device=budget), settings.recompute)
        if choice.input_only:
            choice = keeping.choose(sizes, working, room._replace(device=budget), True)
        self._prepare(choice, room, f"Hidden states of the shape {list(hidden.shape)}")
        host = (room.host - working) / blocks if choice.disk else math.inf
        return bool(choice.input_only), Store(self.tiers, True, budget // blocks, host)

    def check_disk(self, peers: Group) -> None:
        """After a pass. Raises on every rank if a transfer has failed. Collective as `for_stack` is."""
        failure, self.tiers.disk.failure = self.tiers.disk.failure, None
        for group in (self.world.model, peers):
            failure = next(filter(None, group.exchange(failure)), None)
        if failure is not None:
            self.world.control.fail(failure)

    @functools.cached_property
    def _shared_room(self) -> Room:
        """The least of the ranks that share the rows, which must all run the same passes."""
        host, disk = map(min, zip(*self.world.model.exchange([self.host_room, self._disk_room]), strict=True))
        return Room(0, host, disk, self._speed("disk"), self._offers_disk)

    def _choose(self, blocks: list[Block], working: int, busy: int, peers: Group, what: str) -> tuple[Keeping, Store]:
        settings = self.settings
        spare = self.device.spare(busy) if self._spends else settings.device_budget or 0
        if settings.offload:
            room = self._shared_room._replace(device=spare)
            choice = keeping.choose(blocks, working, room, settings.recompute)
        else:  # the chunks take their share of the device first
            room = Room(0, math.inf)
            chunks = keeping.choose(blocks, working, room, bool(settings.recompute)).host
            choice = keeping.choose(blocks, working, Room(max(spare, chunks), 0), bool(settings.recompute))
        if settings.offload or self._spends:
            choice = self._agreed(choice, peers)
        self._prepare(choice, room, what, peers)
        host = choice.host if choice.disk else math.inf
        return choice, Store(self.tiers, settings.offload, max(spare - choice.activations, 0), host)

    def _agreed(self, choice: Keeping, peers: Group) -> Keeping:
        for group in (self.world.model, peers):
            said = [Keeping(*one) for one in group.exchange(list(choice))]
            input_only, disk = max(one.input_only for one in said), max(one.disk for one in said)
            everything = min(one.everything for one in said)
            choice = choice._replace(input_only=input_only, everything=everything, disk=disk)
        return choice

    def _prepare(self, choice: Keeping, room: Room, what: str, peers: Group | None = None) -> None:
        self.last = choice if torch.is_grad_enabled() else self.last
        self.tiers.buffers.expected = max(self.tiers.buffers.expected, choice.host)
        if not choice.disk:
            return
        disk = self.tiers.disk
        if choice.disk <= room.disk:
            disk.claim(choice.disk)
        else:
            remedy = "" if choice.input_only else "set FPDT(recompute=True), "
            disk.failure = (
                f"{what} need {size(choice.host + choice.disk)} on each rank for FPDT's chunks, and there is room for "
                f"{size(int(room.host))} in host memory and {size(int(room.disk))} on the disk of {disk.folder}. "
                f"Shorten the batch, {remedy}spread the sequence over more machines, or set Offload.path to a folder "
                "on a larger disk."
            )
        self.check_disk(peers or Group())
