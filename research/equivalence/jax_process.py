"""JAX in a process of its own: it needs settings that are process-wide, and it can compile while the ranks work."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from equishard.research.equivalence.trial import Outcome

DEVICES = 16


class JaxProcess:
    """Starts on first use, with float64 and `DEVICES` CPU devices, and keeps what it has compiled until `close`."""

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._context = multiprocessing.get_context("spawn")  # JAX does not survive a fork

    def submit(self, function: Callable[..., Any], /, *args: Any) -> Future[Any]:
        if self._executor is None:
            theirs, self._lifeline = self._context.Pipe(duplex=False)
            self._executor = ProcessPoolExecutor(1, self._context, _start, (theirs,))
        return self._executor.submit(function, *args)

    def close(self) -> None:
        if self._executor is not None:
            self._lifeline.close()
            self._executor.shutdown(cancel_futures=True)
            self._executor = None


def _start(lifeline: Any) -> None:
    def follow_parent() -> None:
        lifeline.poll(None)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    # The programs are tiny and run a few times each, so compiling is all that costs.
    os.environ.update(JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_cpu_use_fusion_emitters=false")
    import jax

    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)


def train(*args: Any) -> Outcome:
    """`on_jax.train`, under a name that the parent can send without importing JAX."""
    from equishard.research.equivalence import on_jax

    return on_jax.train(*args)
