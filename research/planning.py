"""Lets the plan choose itself."""

import dataclasses
import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from equishard.cost import Architecture, Hardware, Workload, rank_plans
from equishard.cost.architecture import has_formulas, read_config
from equishard.cost.search import tensor_sizes
from equishard.errors import EquishardError
from equishard.flags import plan_flags
from equishard.mesh import Mesh
from equishard.plan import Plan
from equishard.quantization import bitsandbytes_settings, format_of
from equishard.tables import size

if TYPE_CHECKING:
    from equishard.backends.torch.comm.world import World

__all__ = ["choose_plan"]


def choose_plan(
    model: Any,
    seq_len: int,
    batch: int,
    base: Plan | None = None,
    *,
    lora: int | None = None,
    lora_targets: Sequence[str] = (),
    quantize: str | None = None,
) -> Plan:
    """The fastest plan that is predicted to fit the ranks at hand, with AdamW. All ranks call it; rank 0 prints it.

    Args:
        model: a hub name, a folder, or a transformers model. Only its config is read.
        seq_len, batch: the tokens of a row, and the rows of a step over all ranks.
        base: a plan whose precision, kernels, timeout and `Offload.path` are kept.
        lora, lora_targets: the rank of an adapter that alone is trained, and its layers. By default all linear ones.
        quantize: "nf4" or "fp4", for the weights under that adapter.

    Example:
        plan = choose_plan("meta-llama/Llama-3.1-8B", 131072, 1, Plan(precision="bf16"))
    """
    from equishard.backends.torch.comm.launch import start
    from equishard.backends.torch.comm.world import World, find_process_groups

    if not isinstance(model, str | os.PathLike) and not hasattr(getattr(model, "config", None), "to_dict"):
        raise EquishardError(
            f"choose_plan predicts from a transformers config, and {type(model).__name__} has none. "
            "Choose its plan by hand, as docs/choosing.md describes."
        )
    base = base or Plan()
    world, chosen = World(find_process_groups(start(base.timeout), base.timeout), Mesh()), None
    hardware = hardware_at_hand(world, base.offload.path)
    least = [min(sizes) for sizes in zip(*world.all.exchange([hardware.memory, hardware.host_memory]), strict=True)]
    hardware = dataclasses.replace(hardware, memory=least[0], host_memory=least[1])
    with world.together():
        if world.rank == 0:
            config = read_config(model) if isinstance(model, str | os.PathLike) else model.config.to_dict()
            found = architecture_of(config, base, hardware, lora, lora_targets, quantize, tensor_sizes(hardware))
            workload = Workload(seq_len=min(seq_len, found.positions or seq_len), batch=batch, masked=True)
            chosen = _fastest(found, workload, hardware, base)
            print(f"The chosen plan: {shlex.join(plan_flags(chosen))}", flush=True)
    return Plan.from_dict(world.all.from_rank(0, chosen and chosen.to_dict()))


def _fastest(model: Architecture, workload: Workload, hardware: Hardware, base: Plan) -> Plan:
    for best in rank_plans(model, workload, hardware, base):
        return dataclasses.replace(best.plan, microbatches=best.passes)
    raise EquishardError(
        f"No plan is predicted to fit {workload.seq_len:,} tokens on {hardware.devices} devices with "
        f"{size(hardware.memory or 0)} each. Use more devices, shorter rows, bf16 or LoRA."
    )


def hardware_at_hand(world: "World", folder: str | None = None) -> Hardware:
    """What this rank may use. `folder` is on the disk."""
    import torch

    from equishard.backends.torch.sequence import host_memory
    from equishard.backends.torch.sequence.disk import Disk

    device, node = world.device, world.process_groups.machine_ranks
    memory = host = max(host_memory.available() // node, 1)
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory // -(-node // torch.cuda.device_count())
    disk = Disk(folder, False).free_bytes() // node or None
    return Hardware(devices=world.all.size, memory=memory, host_memory=host, disk=disk, node=node, kind=device.type)


def architecture_of(
    config: Any,
    plan: Plan,
    hardware: Hardware,
    lora: int | None,
    lora_targets: Sequence[str],
    quantize: str | None,
    tensor: Sequence[int],
) -> Architecture:
    """By formulas where there are any. Otherwise it is measured, also on each number of `tensor` ranks."""
    if quantize and not config.get("quantization_config"):
        config = {**config, "quantization_config": bitsandbytes_settings(quantize)}
    if (quantization := config.get("quantization_config")) and not lora:
        raise EquishardError(f"Weights in {format_of(quantization)} cannot be trained. Add --lora.")
    if has_formulas(config) and not lora:
        return Architecture.from_config(config)
    from equishard.research.measuring import lora_config, measure_architecture  # imports torch and transformers

    adapter = lora_config(lora, list(lora_targets)) if lora else None
    return measure_architecture(config, plan, lora=adapter, device=hardware.kind, tensor=tensor)
