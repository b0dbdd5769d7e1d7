"""The token-wise kernels, forward and backward. `variant` is "ours", "torch" (the plain formula) or "liger"."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.loss.tiled import Head
from equishard.kernels.adamw import adamw_step_
from equishard.kernels.glu import glu
from equishard.kernels.merge import merge_
from equishard.kernels.norm import rms_norm
from equishard.kernels.rope import rope
from equishard.research.bench.inputs import differentiate, randn
from equishard.research.bench.records import Size, Trial, Unavailable

CALLS = 20


def copy(size: Size, device: torch.device) -> Trial:
    source = randn(size, device, size.tokens, size.mlp)
    target = torch.empty_like(source)
    return Trial(lambda: {"out": target.copy_(source)}, calls=CALLS, traffic=2 * source.nbytes)


def norm(size: Size, device: torch.device, variant: str) -> Trial:
    x, grad = (randn(size, device, size.tokens, size.hidden) for _ in range(2))
    forward = _choose(variant, device, rms_norm, lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), "liger_rms_norm")
    step = differentiate(lambda x, w: forward(x, w, 1e-5), {"x": x, "weight": randn(size, device, size.hidden)}, grad)
    return Trial(step, calls=CALLS, traffic=5 * x.nbytes)


def rotary(size: Size, device: torch.device, variant: str) -> Trial:
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    counts = (size.heads, size.kv_heads) * 2
    q, k, *grads = (randn(size, device, 1, size.tokens, heads, size.dim).transpose(1, 2) for heads in counts)
    angles = randn(size, device, 1, size.tokens, size.dim // 2).repeat(1, 1, 2)
    cos, sin = angles.cos(), angles.sin()
    forward = _choose(variant, device, lambda q, k, *t: (rope(q, *t), rope(k, *t)), apply_rotary_pos_emb, "liger_rope")
    step = differentiate(lambda q, k: forward(q, k, cos, sin), {"q": q, "k": k}, *grads)
    return Trial(step, calls=CALLS, traffic=4 * (q.nbytes + k.nbytes + cos.nbytes))


def swiglu(size: Size, device: torch.device, variant: str) -> Trial:
    gate, up, grad = (randn(size, device, size.tokens, size.mlp) for _ in range(3))
    forward = _choose(variant, device, glu, lambda gate, up: F.silu(gate) * up, "liger_swiglu")
    return Trial(differentiate(forward, {"gate": gate, "up": up}, grad), calls=CALLS, traffic=8 * gate.nbytes)


def loss(size: Size, device: torch.device, variant: str) -> Trial:
    """On one chunk of tokens. The weight's gradient is added in fp32, by Liger too."""
    hidden, weight = randn(size, device, size.chunk, size.hidden), randn(size, device, size.vocabulary, size.hidden)
    labels = torch.randint(size.vocabulary, (size.chunk,), device=device)
    head, factor = Head(1.0, None, Group(), 0, size.vocabulary), torch.tensor(1 / size.chunk, device=device)
    forward = _choose(
        variant,
        device,
        lambda hidden, weight, labels: head.total(hidden, weight, None, labels, factor),
        lambda hidden, weight, labels: F.cross_entropy(F.linear(hidden, weight).float(), labels),
        "liger_fused_linear_cross_entropy",
        accum_dtype=torch.float32,
    )
    inputs = {"hidden": hidden, "weight": weight * size.hidden**-0.5}
    step = differentiate(lambda *both: forward(*both, labels), inputs, torch.ones((), device=device))
    return Trial(step, flops=6 * size.chunk * weight.numel())


def accumulate(size: Size, device: torch.device, variant: str) -> Trial:
    """A gradient into the fp32 buffer. The engine leaves this to torch's `add_`."""
    grad = randn(size, device, size.vocabulary * size.hidden)
    total = torch.zeros_like(grad, dtype=torch.float32)
    return Trial(lambda: {"out": total.add_(grad)}, calls=CALLS, traffic=grad.nbytes + 2 * total.nbytes)


def adamw(size: Size, device: torch.device, variant: str) -> Trial:
    """Clipping, the update and the 16-bit copy. The weights start at zero, so that the update is what is compared."""
    grad = torch.randn(size.vocabulary * size.hidden, device=device)
    master, shard = torch.zeros_like(grad), torch.empty_like(grad, dtype=size.dtype)
    factor = torch.ones((), device=device)
    state, skip = (torch.zeros_like(grad), torch.zeros_like(grad), torch.ones((), device=device)), factor == 0
    settings: dict[str, Any] = {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 1e-2}
    master.grad, optimizer = grad, torch.optim.AdamW([master], fused=True)

    def step() -> dict[str, Tensor]:
        if variant == "ours":
            adamw_step_(master, grad, *state, shard, grad_scale=factor, skip=skip, **settings)
        else:
            grad.mul_(factor)
            optimizer.step()
            shard.copy_(master)
        return {"master": master, "shard": shard}

    return Trial(step, calls=CALLS, traffic=7 * grad.nbytes + shard.nbytes)


def merge(size: Size, device: torch.device, variant: str) -> Trial:
    block = randn(size, device, 1, size.tokens, size.heads, size.dim)
    out = torch.randn_like(block, dtype=torch.float32)
    lse, block_lse = torch.randn(2, 1, size.heads, size.tokens, device=device)
    lse = lse.double()

    def step() -> dict[str, Tensor]:
        merge_(out, lse, block, block_lse, fused=variant == "ours")
        return {"out": out, "lse": lse}

    return Trial(step, calls=CALLS, traffic=2 * out.nbytes + block.nbytes + 2 * lse.nbytes + block_lse.nbytes)


def _choose(
    variant: str, device: torch.device, ours: Callable[..., Any], plain: Callable[..., Any], liger: str, **options: Any
) -> Callable[..., Any]:
    if variant != "liger":
        return ours if variant == "ours" else plain
    if device.type != "cuda":
        raise Unavailable("Liger needs a GPU")
    return functools.partial(getattr(importlib.import_module("liger_kernel.transformers.functional"), liger), **options)
