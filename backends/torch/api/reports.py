"""What a sharded model holds, what it sends, and which path it takes."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.extensions import Groups
from equishard.backends.torch.hf.attention_kinds import attention_kind
from equishard.backends.torch.hf.causal_lm import CausalLM
from equishard.backends.torch.optim.libraries import as_plain_tensors
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import Sharded, sharded
from equishard.backends.torch.utils import hf_compat
from equishard.cost.state import State
from equishard.keeping import Keeping
from equishard.kernels import adamw, attention, loss, runtime, selfcheck
from equishard.mesh import AXES
from equishard.plan import Plan
from equishard.tables import size
from equishard.traffic import Traffic


def memory(model: nn.Module, *optimizers: ShardedOptimizer) -> State:
    """Bytes of model state that this rank holds now, read from the tensors' storage. Activations are not counted.

    Args:
        model: a sharded model.
        optimizers: those whose state is to be counted.

    Example:
        print(backend.memory(model, optimizer).total)
    """
    engine, seen, offloaded = sharded(model).engine, set[int](), 0

    def count(tensors: Iterable[object], away: str | None) -> int:
        nonlocal offloaded
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if isinstance(t, Tensor)}
        total = sum(storage.nbytes() for address, storage in storages.items() if address not in seen)
        seen.update(storages)
        offloaded += total if away else 0
        return total

    buckets, offload = engine.buckets, engine.plan.offload
    parameters = count((b.whole for b in buckets), None) + count((b.shard for b in buckets), offload.parameters)
    gradients = count((tensor for b in buckets for tensor in b.gradients.unreduced()), None)
    gradients += count((b.gradients.reduced for b in buckets), offload.optimizer)
    master = count((b.master for b in buckets), offload.optimizer)
    updates = [update for optimizer in optimizers for update in optimizer.updates]
    states = [as_plain_tensors(own) for update in updates for own in update.inner.state.values()]
    state = [value for own in states for value in own.values()]
    state += [tensor for update in updates for tensor in update.tensors.values()]
    return State(parameters, gradients, master, count(state, offload.optimizer), offloaded)


def traffic(model: nn.Module) -> Traffic:
    """The live count of this rank's collectives for `model`, since `shard` or its last `reset()`.

    Args:
        model: a sharded model.

    Example:
        print(backend.traffic(model).bytes["all_gather", "shard"])
    """
    return sharded(model).world.traffic


def groups(model: nn.Module) -> Groups:
    """This rank's groups, for `collectives`.

    Args:
        model: a sharded model.

    Example:
        total = backend.collectives.all_reduce(count, backend.groups(model).data)
    """
    return sharded(model).world.groups


def describe(model: nn.Module) -> str:
    """A few lines on the ranks, the plan, and the attention and kernel paths that this run takes.

    Args:
        model: a sharded model.

    Example:
        print(backend.describe(model))
    """
    state = sharded(model)
    plan, world, device = state.plan, state.world, state.world.device
    cuda, dtype = device.type == "cuda", state.engine.dtype
    where = f"{torch.cuda.get_device_name(device)} (NCCL)" if cuda else "CPU (gloo)"
    axes = [axis for axis in (*AXES, "expert") if axis not in ("pipeline", "expert") or world.mesh.size(axis) > 1]
    mesh = ", ".join(f"{axis}={world.mesh.size(axis)}" for axis in axes)
    lines = [f"ranks: {world.all.size} on {where}; {mesh}; ZeRO stage {plan.zero}; {str(dtype).removeprefix('torch.')}"]
    if state.pipeline is not None:
        stages = ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in state.pipeline.layout.cut)
        lines.append(f"pipeline: {plan.schedule}; the stages have the blocks {stages}")
    if world.tensor.size > 1 or world.expert.size > 1 or state.pipeline is not None:
        whole = sum(math.prod(param.shape) for param in state.engine.params.values())
        own = sum(param.size for param in state.engine.params.values())
        lines.append(f"parameters: {whole:,}, of which this rank's slices have {own:,}")
    failed = selfcheck.verdicts().failed
    unusable = {use.name for use in failed}
    if state.lm is not None and state.lm.pieces is not None:
        fused = cuda and plan.kernels and runtime.supported(device) and attention.NAME not in unusable
        masked = "the Triton kernel" if fused else "plain torch"
        how = (
            "an extension's" if world.extensions.attention else _how_tokens_are_split(plan, state.lm.pieces.memory.last)
        )
        lines.append(
            f"attention: {how}; whole blocks on {state.lm.pieces.operator(dtype) or masked}, cut ones on {masked}"
        )
    elif state.calls.tokens is not None:
        lines.append(
            f"attention: {_how_tokens_are_split(plan, state.calls.tokens.memory.last)}, wherever a block calls torch's"
        )
    elif own_attention := hf_compat.attention_name(getattr(model, "config", None)):
        lines.append(f"attention: the model's own ({own_attention}){_masked_rows(state.lm, own_attention)}")
    tiled = state.lm is not None and state.lm.traits.known_head
    if cuda and plan.kernels and runtime.supported(device):
        kernels = {f"Triton {kind}": f"{kind} × {count}" for kind, count in state.kernels.items()}
        kernels |= {loss.NAME: "tiled loss"} if tiled else {}
        kernels[adamw.NAME] = "AdamW"
        lines.append(f"kernels: Triton ({', '.join(text for name, text in kernels.items() if name not in unusable)})")
    else:
        lines.append(f"kernels: plain torch{', with the loss in tiles' * tiled}")
    lines += _kept_for_backward(state)
    lines += [f"not split: {line}" for line in state.fallbacks]
    lines += _slow_paths(state)
    return "\n".join([*lines, *(f"not used: {use}, because {why}" for use, why in failed.items())])


def _how_tokens_are_split(plan: Plan, kept: Keeping | None) -> str:
    if (fpdt := plan.fpdt) is None:
        return "Ulysses"
    place = "on the host" if fpdt.offload else "on the device"
    if fpdt.offload and (kept.disk if kept else fpdt.host_budget is not None):
        host = kept.host if kept else fpdt.host_budget
        place = f"on the host up to {size(host)}, and then on disk" if host else "on disk"
    return f"FPDT in chunks of {fpdt.chunk:,} kept {place}"


def _kept_for_backward(state: Sharded) -> list[str]:
    """In the last forward."""
    memories = [one.memory for one in (state.lm and state.lm.pieces, state.calls.tokens) if one]
    return [f"kept for backward: {one.last}" for one in (*memories, state.checkpoints) if one and one.last]


def _slow_paths(state: Sharded) -> list[str]:
    """What the calls so far have shown."""
    kinds = {type(module).__name__: why for module, why in state.calls.verdicts.on_parts().items() if why}
    lines = [f"on parts: {kind}, because {why}" for kind, why in kinds.items()]
    lines += [f"not split: {line}" for line in state.calls.tokens.describe()] if state.calls.tokens else []
    gathers = sorted(state.world.gathers.items(), key=lambda gather: -gather[1])
    return lines + [f"gathered: {count:,} bytes for {operation}, at {line}" for (operation, line), count in gathers]


def _masked_rows(lm: CausalLM | None, own_attention: str) -> str:
    kind = attention_kind(own_attention) if lm else None
    if lm is None or kind is None:
        return ""
    if lm.traits.masks is None:
        why = lm.traits.why_own_attention
        return f", also for packed and padded rows, because {why}" if why else ""
    ours = {"flash": "", "eager": ", computed by ours"}.get(kind, "; ours for packed, padded and windowed rows")
    return ours + "; a loss leaves padding out" * lm.traits.masks.drops_padding
