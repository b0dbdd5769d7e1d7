"""Runs real training steps, and counts their memory and traffic. `measure` runs on every rank."""

import contextlib
import dataclasses
import os
import socket
import struct
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import psutil

from equishard.cost import Workload
from equishard.plan import Plan

Counts = Counter[tuple[str, str]]


@dataclass
class Measured:
    """Measurements of the last step on one rank. Traffic is keyed by (collective, group), and memory is in bytes.

    Attributes:
        state: `backend.memory` before the gradients are cleared.
        forward_calls, forward_sent: the traffic of the first forward pass.
        saved: what that pass left on the device.
        peak: the most that the step added on the device. `host_peak` is FPDT's chunks on the host, counted on a CPU.
        losses: of every step.
        on_sockets: the bytes that the kernel says this process has sent. None off Linux, and for GPUs.
    """

    state: dict[str, int] = field(default_factory=dict)
    calls: Counts = field(default_factory=Counter)
    sent: Counts = field(default_factory=Counter)
    forward_calls: Counts = field(default_factory=Counter)
    forward_sent: Counts = field(default_factory=Counter)
    saved: int = 0
    on_sockets: int | None = None
    peak: int = 0
    host_peak: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)

    @property
    def state_on_device(self) -> int:
        return sum(size for kind, size in self.state.items() if kind != "offloaded") - self.state["offloaded"]


def llama(hidden: int, layers: int = 2, heads: int = 8, **changes: Any) -> dict[str, Any]:
    """The config of a small Llama."""
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_hidden_layers": layers, "vocab_size": 256}
    return {"model_type": "llama", "num_attention_heads": heads} | sizes | changes


class _CudaAllocations:
    """The interface of `Allocations`, backed by CUDA's memory counters."""

    host_peak = 0

    def __init__(self, cuda: Any) -> None:
        self.cuda, self.before = cuda, cuda.memory_allocated()
        cuda.reset_peak_memory_stats()

    @property
    def live(self) -> int:
        return self.cuda.memory_allocated() - self.before

    @property
    def peak(self) -> int:
        return self.cuda.max_memory_allocated() - self.before


def measure(
    config: dict[str, Any],
    plan: Plan,
    workload: Workload,
    steps: int = 1,
    track: bool = False,
    node: int | None = None,
    extensions: Any = None,
) -> Measured:
    """Train with AdamW on sequences of consecutive ids. `track` counts allocations; `node` sets ranks per node."""
    # Imported here, so that only the ranks wait for them.
    import torch
    import transformers

    from equishard.backends import torch as backend
    from equishard.research.allocations import Allocations

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    ranks, rank = (torch.distributed.get_world_size(), torch.distributed.get_rank())
    with _on_nodes(rank, ranks, node):
        backend.shard(model.train(), plan, extensions)
    optimizer = backend.optimizer(model, torch.optim.AdamW, lr=0.2 / model.config.hidden_size, max_grad_norm=1.0)
    traffic, result, on_gpu = backend.traffic(model), Measured(), model.device.type == "cuda"
    rows = (workload.batch or 0) // workload.accumulate or plan.mesh.resolve(ranks).size("replica", "data")
    generator = torch.Generator().manual_seed(0)

    def step(seen: Any) -> float:
        total, labelled = 0.0, workload.accumulate * rows * (workload.seq_len - 1)
        for index in range(workload.accumulate):
            first = torch.randint(model.config.vocab_size, (rows, 1), generator=generator)
            ids = backend.local_batch(model, {"first": first})["first"]
            ids = (ids + torch.arange(workload.seq_len, device=ids.device)) % model.config.vocab_size
            padding = {"attention_mask": (ids != ids[:, 1:2]).long()} if workload.masked else {}
            if plan.mesh.pipeline > 1:
                whole = (first + torch.arange(workload.seq_len)) % model.config.vocab_size
                batch = {"input_ids": whole, "labels": whole, "num_items_in_batch": labelled}
                total += backend.forward_backward(model, batch).item()
                continue
            loss = model(input_ids=ids, labels=ids, num_items_in_batch=labelled, **padding).loss
            if not index:
                result.forward_calls, result.forward_sent = traffic.calls.copy(), traffic.bytes.copy()
                result.saved = seen.live if seen else 0
            loss.backward()
            total += loss.item()
        optimizer.step()
        return total

    for index in range(steps):
        optimizer.zero_grad()
        traffic.reset()
        with contextlib.ExitStack() as stack:
            seen: Any = None
            if track and index == steps - 1:
                seen = _CudaAllocations(torch.cuda) if on_gpu else stack.enter_context(Allocations(model))
            before, began = _sent_on_sockets(), time.perf_counter()
            result.losses.append(step(seen))
            if on_gpu:
                torch.cuda.synchronize()
            result.seconds = time.perf_counter() - began
            result.on_sockets = None if on_gpu else _sent_on_sockets() - before or None
        if seen:
            result.peak, result.host_peak = seen.peak, seen.host_peak
    result.state = dataclasses.asdict(backend.memory(model, optimizer))
    result.calls, result.sent = traffic.calls, traffic.bytes
    return result


def _sent_on_sockets() -> int:
    """The sum of `tcpi_bytes_acked` over this process's own connections: a count that the backend has no part in."""
    total = 0
    for connection in psutil.Process().net_connections("tcp") if sys.platform == "linux" else ():
        with socket.socket(fileno=os.dup(connection.fd)) as own:
            total += struct.unpack_from("Q", own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256), 120)[0]
    return total


@contextlib.contextmanager
def _on_nodes(rank: int, ranks: int, node: int | None) -> Iterator[None]:
    """The environment that a launcher would give on nodes of `node` ranks."""
    launch = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % node, "LOCAL_WORLD_SIZE": node} if node else {}
    with mock.patch.dict(os.environ, {name: str(value) for name, value in launch.items()}):
        yield
