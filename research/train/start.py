"""From a job to the processes that run it."""

import dataclasses
import functools
import sys

import psutil

from equishard.research.extras import require
from equishard.research.ranks import import_before_forking
from equishard.research.train.job import Job
from equishard.research.train.scratch import remove_abandoned


def _torch_rank(job: Job) -> int:
    from equishard.research.train.auto import with_chosen_plan
    from equishard.research.train.engine import Engine
    from equishard.research.train.loop import train
    from equishard.research.train.torch_process import TorchProcess, started

    with started(job.plan.timeout) as process_groups:
        job = with_chosen_plan(job, process_groups) if job.chooses_plan else job
        return train(job, Engine(TorchProcess(process_groups, job.plan.mesh)))


def run_job(job: Job) -> int:
    """Train in this process, or in as many as the plan needs if no launcher has started them."""
    for tracker in job.options.report_to:
        require((tracker,), f"--report-to {tracker}", tracker)
    if ("lora" in job.given or (job.saved and job.saved.recipe.lora)) and job.backend == "torch":
        require(("peft",), "--lora", "lora")
    if job.backend == "jax":
        require(("jax", "flax", "optax"), "--backend jax", "jax")
        from equishard.research.train.engine import Engine
        from equishard.research.train.jax_process import JaxProcess
        from equishard.research.train.loop import train

        process = JaxProcess(job.plan, job.inherits_mesh)
        return train(
            dataclasses.replace(job, plan=dataclasses.replace(job.plan, mesh=process.asked_mesh)), Engine(process)
        )

    single_threaded = sys.platform == "linux" and psutil.Process().num_threads() == 1  # asked before torch is imported

    import torch

    from equishard.backends.torch.comm.launch import find_launch
    from equishard.research.train.local import count_ranks, fit_mesh, run_ranks

    gpus, launch = torch.cuda.device_count(), find_launch()
    if job.inherits_mesh:
        mesh = fit_mesh(job.plan.mesh, gpus, launch.ranks if launch else None)
        job = dataclasses.replace(job, plan=dataclasses.replace(job.plan, mesh=mesh))
    if launch or (ranks := count_ranks(job.plan.mesh, gpus)) == 1:
        return _torch_rank(job)
    if fork := single_threaded and not gpus:
        import_before_forking(f"{__package__}.loop", f"{__package__}.torch_process")
    try:
        return run_ranks(functools.partial(_torch_rank, job), ranks, fork, max(job.plan.timeout, 60))
    finally:
        remove_abandoned()  # of ranks that were killed
