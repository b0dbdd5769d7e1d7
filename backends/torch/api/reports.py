"""What a sharded model holds, what it sends, and which path it takes."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import sharded
from equishard.backends.torch.comm.traffic import Traffic
from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.sequence.operators import choose
from equishard.cost.state import State
from equishard.mesh import AXES


def memory(model: nn.Module, *optimizers: ShardedOptimizer) -> State:
    """Bytes of model state that this rank holds now, read from the tensors' storage. Activations are not counted."""
    engine, seen, offloaded = sharded(model).engine, set[int](), 0

    def count(tensors: Iterable[object], away: str | None) -> int:
        nonlocal offloaded
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if isinstance(t, Tensor)}
        size = sum(storage.nbytes() for address, storage in storages.items() if address not in seen)
        seen.update(storages)
        offloaded += size if away else 0
        return size

    buckets, offload = engine.buckets, engine.plan.offload
    parameters = count((b.whole for b in buckets), None) + count((b.shard for b in buckets), offload.parameters)
    gradients = count((b.gradients.pending for b in buckets), None)
    gradients += count((b.gradients.reduced for b in buckets), offload.optimizer)
    master = count((b.master for b in buckets), offload.optimizer)
    updates = [update for optimizer in optimizers for update in optimizer.updates]
    state = [value for update in updates for own in update.inner.state.values() for value in own.values()]
    state += [tensor for update in updates for tensor in update.tensors.values()]
    return State(parameters, gradients, master, count(state, offload.optimizer), offloaded)


def traffic(model: nn.Module) -> Traffic:
    """The live count of this rank's collectives for `model`, since `shard` or its last `reset()`."""
    return sharded(model).world.traffic


def describe(model: nn.Module) -> str:
    """A few lines on the ranks, the plan, and the attention and kernel paths that this run takes."""
    state = sharded(model)
    plan, world, device = state.plan, state.world, state.world.device
    cuda, dtype = device.type == "cuda", state.engine.buckets[0].dtype if state.engine.buckets else torch.float32
    where = f"{torch.cuda.get_device_name(device)} (NCCL)" if cuda else "CPU (gloo)"
    mesh = ", ".join(f"{axis}={world.mesh.size(axis)}" for axis in AXES)
    lines = [f"ranks: {world.all.size} on {where}; {mesh}; ZeRO stage {plan.zero}; {str(dtype).removeprefix('torch.')}"]
    if state.lm is not None and splits_tokens(plan):
        config = state.lm.decoder.config.get_text_config()
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        sample = torch.empty(1, 128, 1, dim, dtype=dtype, device=device)
        masked = "the Triton kernel" if cuda and plan.kernels else "plain torch"
        how = "Ulysses"
        if plan.fpdt:
            how = f"FPDT in chunks of {plan.fpdt.chunk:,} kept on the {'host' if plan.fpdt.offload else 'device'}"
        lines.append(
            f"attention: {how}; whole blocks on {choose(sample, sample, True) or masked}, cut ones on {masked}"
        )
    elif hasattr(getattr(model, "config", None), "_attn_implementation"):
        lines.append(f"attention: the model's own ({model.config._attn_implementation})")  # type: ignore[union-attr]
    fused = [f"{kind} × {count}" for kind, count in state.kernels.items()]
    tiled = state.lm is not None and state.lm.traits.known_head
    if cuda and plan.kernels:
        lines.append(f"kernels: Triton ({', '.join([*fused, *['tiled loss'] * tiled, 'AdamW'])})")
    else:
        lines.append(f"kernels: plain torch{', with the loss in tiles' * tiled}")
    return "\n".join(lines)
