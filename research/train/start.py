"""From a job to the processes that run it."""

import functools
import importlib.util
import sys

import psutil

from equishard.errors import EquishardError
from equishard.research.ranks import import_before_forking
from equishard.research.train.job import Job


def _require(packages: tuple[str, ...], flag: str, extra: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise EquishardError(f"{flag} needs {missing[0]}. Install it with: pip install 'equishard[{extra}]'")


def _torch_rank(job: Job) -> int:
    from equishard.research.train.loop import train
    from equishard.research.train.torch_engine import started

    with started(job.plan) as engine:
        return train(job, engine)


def run_job(job: Job) -> int:
    """Train in this process, or in as many as the plan needs if no launcher has started them."""
    if "lora" in job.given and job.backend == "torch":
        _require(("peft",), "--lora", "lora")
    if job.backend == "jax":
        _require(("jax", "flax", "optax"), "--backend jax", "jax")
        from equishard.research.train.jax_engine import JaxEngine
        from equishard.research.train.loop import train

        return train(job, JaxEngine(job.plan))

    single_threaded = sys.platform == "linux" and psutil.Process().num_threads() == 1  # asked before torch is imported

    import torch

    from equishard.backends.torch.comm.launch import launched
    from equishard.research.train.local import count_ranks, run_ranks

    gpus = torch.cuda.device_count()
    if launched() or (ranks := count_ranks(job.plan.mesh, gpus)) == 1:
        return _torch_rank(job)
    if fork := single_threaded and not gpus:
        import_before_forking(f"{__package__}.loop", f"{__package__}.torch_engine")
    return run_ranks(functools.partial(_torch_rank, job), ranks, fork, max(job.plan.timeout, 60))
