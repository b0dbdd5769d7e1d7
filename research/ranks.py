"""Real ranks on this machine that stay up between jobs, for tests, checks and experiments."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, Self

from equishard.errors import EquishardError

__all__ = ["RankFailure", "Ranks"]

_PRELOAD = [
    "torch",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    *(
        f"equishard.backends.torch.api.{name}"
        for name in ("access", "batches", "pretrained", "reports", "saving", "training")
    ),
]


class RankFailure(RuntimeError):
    """A rank raised something other than an `EquishardError`, died, or took too long."""


class Ranks:
    """A pool of ranks on this machine. `run` calls a function on them.

    The ranks of each size start on first use, from a server that has torch imported, and share one process group on
    loopback. After any error they are discarded, since they may be out of step.

    Args:
        cuda: spawn fresh processes that use NCCL, and share GPUs if there are too few.
        timeout: how many seconds one `run` may take.
        preload: more modules for the server to import. A process has one such server, so this has an effect only in
            the first pool that starts ranks.
        simulate: each rank calls it first, to install a simulated GPU.
    """

    def __init__(
        self,
        cuda: bool = False,
        timeout: float = 600,
        preload: Sequence[str] = (),
        simulate: Callable[[], object] | None = None,
    ) -> None:
        self.cuda, self.timeout, self._preload, self._simulate = cuda, timeout, [*_PRELOAD, *preload], simulate
        self._pools: dict[int, tuple[list[tuple[Any, Connection]], tempfile.TemporaryDirectory[str]]] = {}

    def run(self, size: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `function(*args, **kwargs)` on every rank, and return the results in rank order.

        Args:
            size: the number of ranks.
            function: a module-level function, so that the ranks can import it.
            args: its positional arguments. They are pickled.
            kwargs: its keyword arguments. They are pickled.
        """
        job = pickle.dumps((function, args, kwargs))
        try:
            pipes = [pipe for _, pipe in self._pool(size)]
            for pipe in pipes:
                pipe.send_bytes(job)
            return self._collect(pipes)
        except BaseException:
            self.close(size)
            raise

    def close(self, *sizes: int) -> None:
        """End the ranks of `sizes`, by default all."""
        for size in sizes or list(self._pools):
            if size in self._pools:
                workers, folder = self._pools.pop(size)
                for process, pipe in workers:
                    process.kill()
                    process.join()
                    pipe.close()
                folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(self, size: int) -> list[tuple[Any, Connection]]:
        if size not in self._pools:
            # An import that only asks whether CUDA exists already makes it unusable after a fork.
            context: Any = multiprocessing.get_context("spawn" if self.cuda and not self._simulate else "forkserver")
            context.set_forkserver_preload(self._preload)
            workers, folder = self._pools[size] = list[Any](), tempfile.TemporaryDirectory(prefix="equishard-")
            for rank in range(size):
                ours, theirs = context.Pipe()
                arguments = theirs, rank, size, folder.name, self.cuda, self._simulate
                process = context.Process(target=_serve, args=arguments, daemon=True)
                process.start()
                theirs.close()
                workers.append((process, ours))
        return self._pools[size][0]

    def _collect(self, pipes: list[Connection]) -> list[Any]:
        results, deadline = {}, time.monotonic() + self.timeout
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise RankFailure(f"Ranks {[pipes.index(p) for p in waiting]} took over {self.timeout:g} s.")
            for pipe in (pipe for pipe in waiting if pipe in ready):
                try:
                    outcome, value = pickle.loads(pipe.recv_bytes())  # from our own child
                except (EOFError, ConnectionError):
                    raise RankFailure(f"Rank {pipes.index(pipe)} died.") from None
                if outcome == "refused":
                    raise EquishardError(value)
                if outcome == "failed":
                    raise RankFailure(f"Rank {pipes.index(pipe)} failed:\n{value}")
                results[pipe] = value
        return [results[pipe] for pipe in pipes]


def import_before_forking(*modules: str) -> None:
    """Import what every rank needs, and `modules`, so that forked ranks do not each import them again."""
    for module in (*_PRELOAD, *modules):
        importlib.import_module(module)
    gc.freeze()  # or each rank's collections would walk, and so copy, all that was imported


def share_cores() -> None:
    """Call in a rank before it joins a process group. With more ranks than cores, gloo's socket threads preempt the
    thread whose lock they then spin on; batch scheduling stops that, and makes small collectives three times faster.
    """
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _serve(
    pipe: Connection, rank: int, size: int, folder: str, cuda: bool, simulate: Callable[[], object] | None
) -> None:
    import torch
    import torch.distributed as dist

    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    share_cores()
    if simulate is not None:
        simulate()
    gc.freeze()  # collections would otherwise walk, and so copy, all that the server imported
    if cuda:
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if size > torch.cuda.device_count():  # NCCL lets ranks share a GPU if it takes them for separate hosts
            os.environ["NCCL_HOSTID"] = f"equishard-{rank}"
    if not dist.is_initialized():  # a simulated GPU that stands for many ranks has a group already
        store = dist.FileStore(os.path.join(folder, "store"), size)
        backend = "nccl" if cuda else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(0, 600))
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            job = pipe.recv_bytes()
            try:
                function, args, kwargs = pickle.loads(job)  # from our own parent
                answer = pickle.dumps(("done", function(*args, **kwargs)))
            except EquishardError as error:
                answer = pickle.dumps(("refused", str(error)))
            except BaseException:  # pytest's failures are not Exceptions
                answer = pickle.dumps(("failed", traceback.format_exc()))
            pipe.send_bytes(answer)
