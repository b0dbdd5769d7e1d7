"""`--plan auto`."""

import dataclasses

from equishard.backends.torch.comm.world import ProcessGroups, World
from equishard.mesh import Mesh
from equishard.research.planning import choose_plan
from equishard.research.train import builtin
from equishard.research.train.job import Job
from equishard.research.train.scratch import scratch_folder


def with_chosen_plan(job: Job, process_groups: ProcessGroups) -> Job:
    """Collective."""
    recipe = job.recipe(World(process_groups, Mesh()).all.size)
    with scratch_folder() as scratch:
        plan = choose_plan(
            recipe.model or builtin.write_model(scratch, recipe.seed),
            recipe.seq_len,
            recipe.batch,
            job.plan,
            lora=recipe.lora,
            lora_targets=recipe.lora_targets or (),
            quantize=recipe.quantize,
        )
    options = dataclasses.replace(job.options, accumulate=plan.microbatches)
    return dataclasses.replace(job, plan=dataclasses.replace(plan, microbatches=None), options=options)
