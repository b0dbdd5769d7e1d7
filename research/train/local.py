"""Starts ranks on this machine, and stops them together.

We do not use torch's launcher, because its store listens on every interface, and it stops ranks with SIGTERM, which our
ranks take as a request to save.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

from tqdm import tqdm

from equishard.checkpoint.signals import on_stop_signal
from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.research.ranks import share_cores

MAX_CPU_RANKS = 256
LOOPBACK = "127.0.0.1"
_INHERITED_CPU_RANKS = 8  # or one for each core, if that is more
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def under_launcher() -> bool:
    """Whether this is one of several processes that a launcher started."""
    return any(os.environ.get(name, "1") != "1" for name in _RANK_COUNTS)


def fit_mesh(mesh: Mesh, gpus: int, launched: int | None = None) -> Mesh:
    """An earlier run's mesh if it fits the ranks at hand; else with `data` left open; else the default mesh.

    Args:
        mesh: the earlier run's.
        gpus: on this machine.
        launched: the number of ranks that a launcher started, if one did.
    """
    for candidate in mesh, dataclasses.replace(mesh, data=None):
        with contextlib.suppress(EquishardError):
            ranks = launched or count_ranks(candidate, gpus)
            candidate.resolve(ranks)
            if launched or gpus or ranks <= max(os.cpu_count() or 1, _INHERITED_CPU_RANKS):
                return candidate
    return Mesh()


def count_ranks(mesh: Mesh, gpus: int) -> int:
    """The number of ranks to start: the size of `mesh`, or one per GPU if its `data` is None."""
    need = mesh.size()
    if not gpus:
        if need > MAX_CPU_RANKS:
            raise EquishardError(f"{mesh} needs {need} processes. Choose a --mesh of at most {MAX_CPU_RANKS} ranks.")
        return need
    if need > gpus:
        raise EquishardError(
            f"{mesh} needs {need} GPUs, and this machine has {gpus}. Choose a smaller --mesh, start several machines "
            'with torchrun, or run on the CPU with CUDA_VISIBLE_DEVICES="".'
        )
    if mesh.data is None and gpus % need:
        raise EquishardError(f"{mesh} does not divide {gpus} GPUs. Add data={gpus // need} to leave some of them idle.")
    return gpus if mesh.data is None else need


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _rank(work: Callable[[], int], environment: dict[str, str], threads: int, report: Connection) -> None:
    """Run `work`, and send the parent its exit status or (is a user error, message).

    The rank then waits for the parent to kill it, so that the other ranks do not report a lost connection.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(environment)
    tqdm.set_lock(threading.RLock())  # its default is a named semaphore, which a killed rank would leave behind
    outcome: int | tuple[bool, str]
    try:
        import torch

        torch.set_num_threads(threads)
        if not torch.cuda.is_available():
            share_cores()
        outcome = work()
    except EquishardError as error:
        outcome = True, str(error)
    except Exception:
        outcome = False, traceback.format_exc()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    report.send(outcome)
    with contextlib.suppress(EOFError):
        report.recv()


def _describe_exit(rank: int, code: int) -> tuple[int, str]:
    if code >= 0:
        return 1, f"rank {rank} exited with status {code} before its work was done"
    hint = ". If the system ran out of memory, lower --batch or --seq-len" if code == -signal.SIGKILL else ""
    status = 128 - code if -code in (signal.SIGTERM, signal.SIGUSR1) else 1
    return status, f"rank {rank} was ended by {signal.Signals(-code).name}{hint}"


def _wait_for_ranks(processes: Sequence[Any], reports: list[Connection]) -> int:
    """Wait for every rank's status, or for the first failure."""
    status, sentinels = 0, [process.sentinel for process in processes]
    while reports:
        ready = wait([*sentinels, *reports])
        report = next((report for report in reports if report in ready), None)
        outcome = None
        if report:
            with contextlib.suppress(EOFError, ConnectionError):
                outcome = report.recv()
        if report and isinstance(outcome, int):
            status = max(status, outcome)
            reports = [other for other in reports if other is not report]
            continue
        if dead := wait(sentinels, timeout=0.2 if outcome else None):  # a dead rank explains the others' errors
            rank = sentinels.index(dead[0])
            processes[rank].join()
            status, message = _describe_exit(rank, processes[rank].exitcode)
        elif outcome and outcome[0]:
            raise EquishardError(outcome[1])
        else:
            status, message = 1, f"a rank failed, so all were ended.\n{outcome and outcome[1]}"
        print(f"\nequishard: {message}", file=sys.stderr)
        break
    return status


def _pass_on(processes: Sequence[Any], number: int) -> None:
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, number)


def run_ranks(work: Callable[[], int], ranks: int, fork: bool, timeout: float) -> int:
    """Run `work` in `ranks` processes that meet on loopback, and return their highest status.

    The first rank to fail ends all, as does Ctrl-C or the death of this process. SIGTERM and SIGUSR1 are passed on.
    `fork` saves each rank its imports, but is safe only before threads or CUDA have run.
    """
    import torch

    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    threads = max(torch.get_num_threads() // ranks, 1)
    listener = socket.create_server((LOOPBACK, 0))  # torch's own would listen on every interface
    port, interface = listener.getsockname()[1], "lo0" if sys.platform == "darwin" else "lo"
    environment = {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # this process serves the store, as torchrun does
        "TORCHELASTIC_RESTART_COUNT": "0",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
        "RAYON_NUM_THREADS": str(threads),
    }
    processes, reports = [], []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            own = environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = context.Process(target=_rank, args=(work, own, threads, theirs))
            process.start()
            theirs.close()
            processes.append(process)
            reports.append(ours)
        _store = torch.distributed.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        with on_stop_signal(functools.partial(_pass_on, processes)):
            return _wait_for_ranks(processes, reports)
    finally:
        listener.close()
        for process in processes:  # suspend all before killing any, or each survivor reports a lost connection
            if process.is_alive():
                os.kill(process.pid, signal.SIGSTOP)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()
