"""Collectives on a group of ranks: counted, named when they stall, and free on a group of one."""

import io
import itertools
import json
import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from equishard.backends.torch.comm.messages import Wire, by_rank
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError
from equishard.traffic import Traffic

Filled = TypeVar("Filled")

_SMALL = 1 << 16  # bytes; below this, a CPU all-reduce is all latency
_EXCHANGE_TAG = 3
_FOLDS = ((dist.ReduceOp.SUM, torch.add), (dist.ReduceOp.MAX, torch.maximum))


def _stalled(operation: str) -> str:
    return f"{operation} did not finish: another rank has stopped, or never called it."


@dataclass
class Pending:
    """A collective under way. On a GPU `wait` makes the current stream wait; on a CPU, the thread."""

    works: list[Any] = field(default_factory=list)
    operation: str = ""
    explain: Callable[[str], str] = _stalled
    then: Callable[[], None] | None = None

    def wait(self) -> None:
        works, then, self.works, self.then = self.works, self.then, [], None
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise EquishardError(self.explain(self.operation)) from error
        if then is not None:
            then()

    def give(self, filled: Filled) -> Filled:
        """Wait, and return what the collective has `filled`."""
        self.wait()
        return filled


@dataclass
class Group:
    """`host` carries CPU tensors and `device` the others. Every tensor is contiguous.

    `launched` counts what this rank has started on `device`, under the names of all groups that share it.
    """

    name: str = "alone"
    rank: int = 0
    size: int = 1
    host: Any = None
    device: Any = None
    traffic: Traffic = field(default_factory=Traffic)
    explain: Callable[[str], str] = _stalled
    launched: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(group: "Group | dist.ProcessGroup | None") -> "Group":
        """None stands for the default process group, or for this process alone if there is none."""
        if isinstance(group, Group):
            return group
        if not dist.is_initialized():
            return Group()
        group = group or dist.group.WORLD
        return Group("given", dist.get_rank(group), dist.get_world_size(group), group, group)

    @property
    def fake(self) -> bool:
        """Whether this is torch's fake process group, in which one rank stands for all and nothing arrives."""
        return self.size > 1 and isinstance(self.host, dist.ProcessGroup) and dist.get_backend(self.host) == "fake"

    @property
    def talks(self) -> bool:
        """Whether there are other ranks that answer."""
        return self.size > 1 and not self.fake

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Pending:
        """In place: each rank's tensor → their sum."""
        sent = 2 * tensor.nbytes * (self.size - 1) // self.size
        fold = next((fold for known, fold in _FOLDS if op == known), None)
        if fold and 0 < tensor.nbytes <= _SMALL and self._on_gloo(tensor):
            return self._start("all_reduce", tensor, sent, lambda pg: self._through_first(pg, tensor.detach(), fold))
        return self._start("all_reduce", tensor, sent, lambda pg: [dist.all_reduce(tensor, op, pg, async_op=True)])

    def broadcast(self, tensor: Tensor, source: int = 0) -> Pending:
        """In place: every tensor → that of `source`. It travels as bytes, so any dtype will do."""
        data, sent = tensor.view(-1).view(torch.uint8), tensor.nbytes * (self.rank == source)
        return self._start(
            "broadcast", tensor, sent, lambda pg: [dist.broadcast(data, group=pg, group_src=source, async_op=True)]
        )

    def all_gather(self, whole: Tensor) -> Pending:
        """In place: `whole` with only this rank's equal part filled → all parts filled."""
        parts = whole.view(self.size, -1)

        def start(pg: Any) -> list[Any]:
            if self._on_gloo(whole):
                return self._pairs(pg, lambda peer: parts[self.rank], lambda peer: parts[peer])
            return [torch_compat.all_gather_single(whole.view(-1), parts[self.rank], pg, async_op=True)]

        return self._start("all_gather", whole, parts[0].nbytes * (self.size - 1), start)

    def reduce_scatter(self, whole: Tensor) -> Pending:
        """In place: each rank's `whole` → its own equal part holds the sum; the other parts are scratch."""
        parts = whole.view(self.size, -1)
        own, sent = parts[self.rank], parts[0].nbytes * (self.size - 1)
        if not self._on_gloo(whole):
            start = lambda pg: [torch_compat.reduce_scatter_single(own, whole.view(-1), group=pg, async_op=True)]  # noqa: E731
            return self._start("reduce_scatter", whole, sent, start)
        inbox = {peer: torch.empty_like(own) for peer in range(self.size) if peer != self.rank}

        def add() -> None:
            for received in inbox.values():
                own.add_(received)

        pending = self._start(
            "reduce_scatter", whole, sent, lambda pg: self._pairs(pg, parts.__getitem__, inbox.__getitem__)
        )
        pending.then = add
        return pending

    def reduce_scatter_runs(self, runs: Sequence[tuple[int, Tensor]], own: Tensor) -> Pending:
        """`reduce_scatter` over gloo, into `own`, of a buffer that is given as (offset, flat tensor) and zero between.

        Every rank's runs have the same offsets and lengths.
        """
        width, peers = len(own), [(self.rank + step) % self.size for step in range(1, self.size)]

        def parts(rank: int) -> list[tuple[slice, Tensor]]:
            """Each place in that rank's equal part, with this rank's term for it."""
            cut = ((at - rank * width, run) for at, run in runs)
            terms = ((max(at, 0), run[max(-at, 0) : max(width - at, 0)]) for at, run in cut)
            return [(slice(at, at + len(term)), term) for at, term in terms if len(term)]

        inboxes, mine = [own, *(torch.empty_like(own) for _ in peers[1:])], parts(self.rank)

        def start(pg: Any) -> list[Any]:
            receives = [pg.recv([box[at]], peer, 0) for peer, box in zip(peers, inboxes, strict=True) for at, _ in mine]
            return receives + [pg.send([term], peer, 0) for peer in peers for _, term in parts(peer)]

        def add() -> None:
            filled = 0
            for at, term in mine:
                own[filled : at.start].zero_()
                for other in (term, *(box[at] for box in inboxes[1:])):
                    own[at].add_(other)
                filled = at.stop
            own[filled:].zero_()

        pending = self._start("reduce_scatter", own, own.nbytes * (self.size - 1), start)
        pending.then = add
        return pending

    def all_to_all(self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send `outgoing[r]`, of any strides, to rank r, and receive from it a tensor of `shapes[r]`."""
        pending, (received,) = self.start_all_to_all_of([outgoing], [shapes])
        return pending.give(received)

    def start_all_to_all_of(
        self, outgoing: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[Sequence[int]]]
    ) -> tuple[Pending, list[list[Tensor]]]:
        """Start `all_to_all` for several lists of one dtype, as one collective. Also returns what it will fill."""
        if self.size == 1:
            return Pending(), list(map(list, outgoing))
        sends = [[tensor.numel() for tensor in to_rank] for to_rank in zip(*outgoing, strict=True)]
        receives = [list(map(math.prod, from_rank)) for from_rank in zip(*shapes, strict=True)]
        outbox, inbox = (outgoing[0][0].new_empty(sum(map(sum, sizes))) for sizes in (sends, receives))
        tensors = itertools.chain(*zip(*outgoing, strict=True))
        for place, tensor in zip(outbox.split(list(itertools.chain(*sends))), tensors, strict=True):
            place.view(tensor.shape).copy_(tensor)
        pending = self.start_all_to_all(outbox, list(map(sum, sends)), inbox, list(map(sum, receives)))
        places = inbox.split(list(itertools.chain(*receives)))
        return pending, [
            [place.view(tuple(shape)) for place, shape in zip(places[index :: len(shapes)], own, strict=True)]
            for index, own in enumerate(shapes)
        ]

    def all_to_all_rows(self, rows: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        """Send each rank r the next `sends[r]` of `rows`. Returns the `receives[r]` rows from each, in rank order."""
        if self.size == 1:
            return rows
        inbox = rows.new_empty(sum(receives), *rows.shape[1:])
        self.start_all_to_all(rows, sends, inbox, receives).wait()
        return inbox

    def start_all_to_all(self, rows: Tensor, sends: list[int], inbox: Tensor, receives: list[int]) -> Pending:
        """`all_to_all_rows` among several ranks, into `inbox`."""
        sent = (len(rows) - sends[self.rank]) * rows.shape[1:].numel() * rows.itemsize
        return self._start(
            "all_to_all", rows, sent, lambda pg: [dist.all_to_all_single(inbox, rows, receives, sends, pg, True)]
        )

    def start_permute(self, tensor: Tensor, targets: Sequence[int]) -> tuple[Pending, Tensor]:
        """Start sending `tensor` to `targets[rank]`. Also returns the tensor of the same shape that will arrive."""
        if self.size == 1:
            return Pending(), tensor.clone()
        outbox, inbox = tensor.view(-1), torch.empty_like(tensor)
        sends = [len(outbox) * (rank == targets[self.rank]) for rank in range(self.size)]
        receives = [len(outbox) * (target == self.rank) for target in targets]

        def start(pg: Any) -> list[Any]:
            return [dist.all_to_all_single(inbox.view(-1), outbox, receives, sends, pg, True)]

        return self._start("permute", tensor, tensor.nbytes * (targets[self.rank] != self.rank), start), inbox

    def send(self, tensor: Tensor, peer: int) -> Pending:
        """Start sending to one rank, which calls `receive`. It travels as bytes, so any dtype will do."""
        data = tensor.view(-1).view(torch.uint8)
        return self._start("send", tensor, tensor.nbytes, lambda pg: [dist.isend(data, group=pg, group_dst=peer)])

    def receive(self, tensor: Tensor, peer: int) -> Pending:
        """In place: `tensor` → what `peer` sends next."""
        data = tensor.view(-1).view(torch.uint8)
        return self._start("receive", tensor, 0, lambda pg: [dist.irecv(data, group=pg, group_src=peer)])

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON-able `value`, through the host. It is bookkeeping, and is not counted."""
        text = json.dumps(value)
        runs = self._talk(Wire.share, text) if self.talks else [(text, self.size)]
        return by_rank((json.loads(said), count) for said, count in runs)

    def from_rank(self, source: int, value: Any) -> Any:
        """The JSON-able `value` of one rank."""
        return self.exchange(value if self.rank == source or not self.talks else None)[source]

    def collect(self, value: Any) -> list[Any]:
        """`exchange`, for the first rank alone. The others get an empty list."""
        text = json.dumps(value)
        return list(map(json.loads, self._talk(Wire.collect, text) if self.talks else [text]))

    def exchange_pairwise(self, values: Sequence[Any]) -> list[Any]:
        """Send each rank its entry of the JSON-able `values`. Returns what each has sent to this one."""
        texts = [json.dumps(value).encode() for value in values]
        if self.talks:
            quiet, sends, ones = self.uncounted(), list(map(len, texts)), [1] * self.size
            receives = quiet.all_to_all_rows(torch.tensor(sends, device="cpu"), ones, ones).tolist()
            outbox = torch.frombuffer(bytearray().join(texts), dtype=torch.uint8)
            texts = [part.numpy().tobytes() for part in quiet.all_to_all_rows(outbox, sends, receives).split(receives)]
        else:
            texts = [text if rank == self.rank else b"[]" for rank, text in enumerate(texts)]
        return list(map(json.loads, texts))

    def exchange_tensors(self, value: Any) -> Iterator[Any]:
        """`exchange` for nested tensors and numbers. They arrive on the CPU, one rank's at a time."""
        torch.save(value, own := io.BytesIO())
        for source, length in enumerate(self.exchange(own.tell())):
            yield self._from_bytes(own, source, length)

    def from_first(self, value: Any, source: int = 0) -> Any:
        """The `value` of the first rank, or of `source`, as in `exchange_tensors`."""
        torch.save(value if self.rank == source else None, own := io.BytesIO())
        return self._from_bytes(own, source, self.from_rank(source, own.tell()))

    def _from_bytes(self, own: io.BytesIO, source: int, length: int) -> Any:
        data = bytearray(own.getvalue()) if source == self.rank else bytearray(length)
        self.uncounted().broadcast(torch.frombuffer(data, dtype=torch.uint8), source).wait()
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)

    def apart(self, name: str, timeout: float) -> "Group":
        """The same ranks on connections of their own, for a thread's `exchange` and `collect`. Collective.

        torch.distributed does not know of them, so `destroy_process_group()` leaves them open.
        """
        if not self.talks:
            return Group(name, self.rank, self.size, self.host)
        store = dist.PrefixStore(f"equishard/{self.from_rank(0, secrets.token_hex(8))}", torch_compat.default_store())
        host = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=timeout))
        return Group(name, self.rank, self.size, host, host)

    @torch.compiler.disable
    def _talk(self, method: Callable[[Wire, str], Any], text: str) -> Any:
        try:
            return method(Wire(self.host, _EXCHANGE_TAG), text)
        except RuntimeError as error:
            raise EquishardError(self.explain(f"An exchange over the {self.name} group")) from error

    def uncounted(self) -> "Group":
        return Group(self.name, self.rank, self.size, self.host, self.device, Traffic(), self.explain, self.launched)

    def _on_gloo(self, tensor: Tensor) -> bool:
        return self.size > 1 and tensor.is_cpu and "gloo" in dist.get_backend_config(self.host)

    def _pairs(self, pg: Any, outgoing: Callable[[int], Tensor], incoming: Callable[[int], Tensor]) -> list[Any]:
        """Paired sends, which on gloo take less than half the time of its own gather and scatter."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        return [pg.recv([incoming(p)], p, 0) for p in peers] + [pg.send([outgoing(p)], p, 0) for p in peers]

    def _through_first(self, pg: Any, tensor: Tensor, fold: Callable[..., Tensor]) -> list[Any]:
        """An all-reduce in two hops, by way of the first rank, where gloo's ring takes two for every rank."""
        if self.rank:
            return [pg.send([tensor.clone()], 0, 0), pg.recv([tensor], 0, 0)]
        inbox = {peer: torch.empty_like(tensor) for peer in range(1, self.size)}
        for work, part in [(pg.recv([part], peer, 0), part) for peer, part in inbox.items()]:
            work.wait()
            fold(tensor, part, out=tensor)
        return [pg.send([tensor], peer, 0) for peer in inbox]

    def _start(self, collective: str, tensor: Tensor, sent: int, start: Callable[[Any], list[Any]]) -> Pending:
        if self.size == 1:
            return Pending()
        if collective != "receive":  # its send is counted
            self.traffic.add(collective, self.name, sent)
        self.launched[self.name] += not tensor.is_cpu
        operation = f"{collective} over the {self.name} group"
        try:
            return Pending(start(self.host if tensor.is_cpu else self.device), operation, self.explain)
        except RuntimeError as error:
            if not any(word in str(error).lower() for word in ("connection", "timed out", "timeout", "socket")):
                raise
            raise EquishardError(self.explain(operation)) from error
