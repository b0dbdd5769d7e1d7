"""Turns a trainer's arguments into those of one process with the global batch."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from accelerate.utils import DistributedType

from equishard.backends.torch.comm.world import World
from equishard.errors import EquishardError
from equishard.integrations.ranks import launcher_plugins, local_rank
from equishard.integrations.transformers.named_models import is_on_first_rank
from equishard.plan import Plan

_SPLITS = "which splits the model too. Remove it, and say the same in the plan"
_CONFLICTS = {
    "deepspeed": "which splits the model too. Remove it, and pass Plan.from_deepspeed(config) to with_plan",
    "fsdp": f"{_SPLITS}, as Plan(zero=3)",
    "parallelism_config": f"{_SPLITS}, as Plan(mesh=Mesh(sequence=..., tensor=...))",
    "activation_offloading": "which would also move the sharded weights. Use Plan(fpdt=FPDT()) to offload activations",
    "use_vllm": "whose weight updates do not know the plan. Set it to False",
    "use_transformers_continuous_batching": "which casts the model's weights. Set it to False",
    "save_on_each_node": "but the ranks write one checkpoint together. Remove it: rank 0's output_dir is enough",
}


@dataclass
class LoneProcess:
    """Stands in `args.distributed_state`. There is one process, but only the real rank 0 logs and writes.

    `scale` is the factor by which the batch sizes in the arguments were multiplied.
    """

    distributed_type: DistributedType
    process_index: int
    local_process_index: int
    scale: int
    num_processes: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0


def refuse_conflicts(args: Any, world: World) -> None:
    for name, why in _CONFLICTS.items():
        if getattr(args, name, None):
            raise EquishardError(f"The training arguments set {name}, {why}.")
    for name in launcher_plugins():
        raise EquishardError(f"accelerate's config sets {name}, {_SPLITS}. Launch with distributed_type MULTI_GPU.")
    if args.auto_find_batch_size and world.all.size > 1:
        raise EquishardError(
            "The training arguments set auto_find_batch_size, but only one rank may run out of memory. Remove it, and "
            "let `equishard plan` find a size that fits."
        )
    if args.use_cpu and world.device.type != "cpu":
        raise EquishardError('use_cpu=True is not enough to keep a plan off the GPU. Set CUDA_VISIBLE_DEVICES="" too.')


def share_output_dir(args: Any, world: World) -> None:
    """Rank 0's counts. The others may have put another time into the name, or have another working directory."""
    own = os.path.abspath(args.output_dir)
    if (first := world.all.exchange(own)[0]) != own:
        args.output_dir = first


def with_settings(plan: Plan, args: Any) -> Plan:
    """`plan`, with the precision and the compiler that the arguments ask for."""
    if args.torch_compile and not plan.compile:
        choice = args.torch_compile_backend or "inductor", args.torch_compile_mode
        plan = dataclasses.replace(plan, compile=":".join(filter(None, choice)))
    asked = args.mixed_precision if args.mixed_precision in ("bf16", "fp16") else None
    if asked and plan.precision not in (None, asked):
        raise EquishardError(
            f'The training arguments have {asked}=True, and the plan has precision="{plan.precision}". Pass '
            f"{asked}=False, or leave the plan's precision out."
        )
    plan = dataclasses.replace(plan, precision=plan.precision or asked)
    for name in ("bf16", "fp16"):
        if getattr(args, f"{name}_full_eval") and plan.precision != name:
            raise EquishardError(
                f'{name}_full_eval would cast the sharded model. Use Plan(precision="{name}") instead.'
            )
    if getattr(args, "cast_lm_head_to_fp32", False) and plan.precision in ("bf16", "fp16"):
        raise EquishardError(f"cast_lm_head_to_fp32 cannot keep the head out of {plan.precision}. Set it to False.")
    return plan


def make_lone(args: Any, plan: Plan, world: World) -> None:
    """Change `args` in place."""
    before = args.distributed_state
    earlier = getattr(before, "scale", 1)
    scale = plan.mesh.resolve(world.all.size).size("replica", "data")
    if hasattr(args, "generation_batch_size"):  # its config has already counted the processes
        scale = world.all.size
        if args.generation_batch_size * earlier != args.per_device_train_batch_size * args.steps_per_generation * scale:
            raise EquishardError(
                f"The config was made for another number of processes than the {scale} of this run. Make it in the "
                "launched script, and on a CPU pass use_cpu=True."
            )
    elif args.accelerator_config.split_batches:
        scale = 1
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "precompute_ref_batch_size"):
        if getattr(args, name, None):
            setattr(args, name, getattr(args, name) // earlier * scale)
    # TRL reads the real type while it is built, to decide where it loads the reference model.
    on_several_gpus = world.device.type == "cuda" and world.all.size > 1 and not is_on_first_rank(args)
    kind = DistributedType.MULTI_GPU if on_several_gpus else DistributedType.NO
    args.distributed_state = LoneProcess(kind, world.rank, local_rank(world), scale)
    vars(args).update(_setup_devices=world.device, _n_gpu=int(world.device.type == "cuda"))
    args.use_liger_kernel = False  # the plan has kernels for the same layers
