"""One block of attention, on the fastest operator that can take it. Tensors are [batch, tokens, heads, dim]."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.devices import to_device
from equishard.kernels import selfcheck
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward, sample_inputs, sample_mask
from equishard.schedule import Sequences

OPERATORS: dict[str, tuple[Callable[..., Sequence[Tensor]], Callable[..., Sequence[Tensor]]]] = {
    "cuDNN": (torch_compat.cudnn_forward, torch_compat.cudnn_backward),
    "flash": (torch_compat.flash_forward, torch_compat.flash_backward),
    "efficient": (torch_compat.efficient_forward, torch_compat.efficient_backward),
    "CPU flash": (torch_compat.cpu_forward, torch_compat.cpu_backward),
}

CUDNN_MULTIPLE = 128
"""Before 9.26, cuDNN's backward on Hopper gives NaN for very negative scores at some other lengths."""


class Varlen:
    """Attention within each of a block's `sequences`: torch's varlen operator on a GPU, and one by one on a CPU."""

    def __init__(self, sequences: Sequences, rows: int, device: torch.device) -> None:
        first = np.broadcast_to(sequences.first, (rows, sequences.first.shape[1]))
        edges = np.append(np.flatnonzero(first), first.size).astype(np.int32)
        self.runs = [slice(start, stop) for start, stop in itertools.pairwise(edges.tolist())]
        self.settings = to_device(torch.from_numpy(edges), device), int(np.diff(edges).max()), sequences.window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        """As the `OPERATORS`, on [batch, heads, tokens, dim]."""
        rows, _, tokens, _ = q.shape
        flat = [_as_one_row(tensor) for tensor in (q, k, v)]
        if q.is_cuda:
            out, lse = torch_compat.varlen_forward(flat, *self.settings, scale)
        else:
            sequences = ([_of_run(tensor, run) for tensor in flat] for run in self.runs)
            results = [torch_compat.cpu_forward(q, k, v, True, scale) for q, k, v in sequences]
            out = torch.cat([out[0].transpose(0, 1) for out, _ in results])
            lse = torch.cat([lse[0] for _, lse in results], 1)
        return _as_rows(out, rows), lse.view(-1, rows, tokens).transpose(0, 1)

    def backward(self, tensors: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        flat = [_as_one_row(tensor) for tensor in tensors[:5]]
        lse = tensors[5].transpose(0, 1).flatten(1).contiguous()
        if lse.is_cuda:
            grads = torch_compat.varlen_backward([*flat, lse], *self.settings, scale)
        else:
            grads = [torch.empty_like(tensor) for tensor in flat[1:4]]
            for run in self.runs:
                own = torch_compat.cpu_backward([*(_of_run(t, run) for t in flat), lse[None, :, run]], True, scale)
                for grad, part in zip(grads, own, strict=True):
                    _of_run(grad, run).copy_(part)
        return [_as_rows(grad, len(tensors[0])) for grad in grads]


Operator = str | Varlen | None
"""One of `OPERATORS`, or a `Varlen`. None is the masked kernel."""


def _as_one_row(tensor: Tensor) -> Tensor:
    """[batch, heads, tokens, dim] → [batch × tokens, heads, dim]."""
    return tensor.transpose(1, 2).flatten(0, 1)


def _as_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor.unflatten(0, (rows, -1)).transpose(1, 2)


def _of_run(tensor: Tensor, run: slice) -> Tensor:
    return tensor[run].transpose(0, 1)[None]


def display_name(operator: str) -> str:
    """FlashAttention-3 or 4 takes the place of torch's own flash operators once the user has activated it."""
    newer = torch.nn.attention.current_flash_attention_impl() if operator in ("flash", "varlen") else None
    return f"{operator} ({newer})" if newer else operator


def takes_sequences(q: Tensor, k: Tensor, window: int | None) -> bool:
    """Whether a `Varlen` can run on these queries and keys. On AMD's GPUs its log-sum-exp has another layout."""
    if q.is_cpu:
        return window is None
    if not q.is_cuda or q.shape[-1] % 8 or torch.version.hip or "flash" not in _candidates(q, k, True, False):
        return False
    return selfcheck.passes(f"{display_name('varlen')} attention", _sample_varlen, q.device, q.dtype, q.shape[-1])


def choose(q: Tensor, k: Tensor, causal: bool, recurring: bool) -> str | None:
    """The operator for a block with no mask or a plainly causal one. None leaves it to the masked kernel.

    Args:
        q, k: the block's queries and keys. Only their shapes, dtype and device matter.
        causal: whether the block lies on the diagonal.
        recurring: False for a short last chunk. Its length changes from batch to batch, and cuDNN takes half a second
            to plan each new one.
    """
    if q.is_cpu:
        return "CPU flash"
    if not q.is_cuda or q.shape[-1] % 8:
        return None
    for name in _candidates(q, k, causal, recurring):
        sample = functools.partial(_sample, name)
        if selfcheck.passes(f"{display_name(name)} attention", sample, q.device, q.dtype, q.shape[-1]):
            return name
    return None


def _candidates(q: Tensor, k: Tensor, causal: bool, recurring: bool) -> Iterator[str]:
    def params(q: Tensor, k: Tensor) -> object:
        with torch.inference_mode(False):  # some shapes have a forward but no backward
            q, k = (
                torch.empty(t.shape, dtype=t.dtype, device=t.device).transpose(1, 2).requires_grad_() for t in (q, k)
            )
        return torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, q.shape[1] != k.shape[1])

    # Elsewhere than on Hopper and datacentre Blackwell, cuDNN is slower than flash.
    fast = not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] in (9, 10)
    even = recurring and q.shape[1] == k.shape[1] and q.shape[1] % CUDNN_MULTIPLE == 0
    api, repeated = torch.backends.cuda, k[:, :, :1].expand(-1, -1, q.shape[2], -1)
    with torch.enable_grad():
        usable = {
            "cuDNN": fast and even and api.can_use_cudnn_attention(params(q, k)),  # type: ignore[arg-type]
            "flash": api.can_use_flash_attention(params(q, k)),  # type: ignore[arg-type]
            # In 16 bits the Triton kernel is faster, unless wide heads shrink its tiles.
            "efficient": (q.dtype == torch.float32 or q.shape[-1] > 256)
            and api.can_use_efficient_attention(params(q, repeated)),  # type: ignore[arg-type]
        }
    order = ["flash", "cuDNN", "efficient"] if display_name("flash") != "flash" else list(usable)
    return (name for name in order if usable[name])


def block_forward(
    operator: Operator,
    tensors: Sequence[Tensor],
    causal: bool,
    mask: Callable[[], BlockMask],
    scale: float,
    fused: bool,
) -> tuple[Tensor, Tensor]:
    """Contiguous (q, k, v) → the block's output, and its log-sum-exp [batch, heads, tokens]."""
    q, k, v = tensors
    if operator is None:
        return attention_forward(q, k, v, mask(), scale, fused=fused)
    forward: Any = operator.forward if isinstance(operator, Varlen) else OPERATORS[operator][0]
    out, lse = forward(*_of_one_width(tensors), causal, scale)
    return out.transpose(1, 2)[..., : v.shape[-1]], lse


def block_backward(
    operator: Operator,
    tensors: Sequence[Tensor],
    causal: bool,
    mask: Callable[[], BlockMask],
    scale: float,
    fused: bool,
) -> Sequence[Tensor]:
    """(grad, q, k, v, out, lse) → the block's share of (dq, dk, dv). `out` and `lse` are merged over all blocks."""
    grad, q, k, v, out, lse = tensors
    if operator is None:
        return attention_backward(grad, q, k, v, out, lse, mask(), scale, fused=fused)
    backward = operator.backward if isinstance(operator, Varlen) else OPERATORS[operator][1]
    grads = backward([*_of_one_width(tensors[:5]), lse], causal, scale)
    return [grad.transpose(1, 2)[..., : like.shape[-1]] for grad, like in zip(grads, (q, k, v), strict=True)]


def _of_one_width(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As torch's operators take them: [batch, heads, tokens, dim], with zeros where keys or values are narrower."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [(t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1]))).transpose(1, 2) for t in tensors]


def _sample(name: str, random: selfcheck.Random, size: int, fused: bool) -> list[Tensor]:
    tokens, results = CUDNN_MULTIPLE if name == "cuDNN" else 72, list[Tensor]()
    grad, q, k, v = sample_inputs(random, tokens, size)
    for causal in (False, True):
        how = causal, functools.partial(sample_mask, tokens, q.device, causal), size**-0.5, False
        out, lse = (t.contiguous() for t in block_forward(name if fused else None, (q, k, v), *how))
        results += [out, lse, *block_backward(name if fused else None, (grad, q, k, v, out, lse), *how)]
    return [row for result in results for row in result]


def _sample_varlen(random: selfcheck.Random, size: int, fused: bool) -> list[Tensor]:
    """Documents of 50, 1 and 21 tokens, without a window and with one."""
    grad, q, k, v = sample_inputs(random, 72, size)
    index = np.arange(72)[None]
    first = np.isin(index, (0, 50, 51))
    results = list[Tensor]()
    for window in (None, 9):
        start = np.maximum(np.maximum.accumulate(index * first, axis=1), index + 1 - (window or 72))
        low, high = (torch.tensor(bound, dtype=torch.int32, device=q.device) for bound in (start, index + 1))
        operator = Varlen(Sequences(first, window), len(q), q.device) if fused else None
        how = True, functools.partial(BlockMask, low, high), size**-0.5, False
        out, lse = (t.contiguous() for t in block_forward(operator, (q, k, v), *how))
        results += [out, lse, *block_backward(operator, (grad, q, k, v, out, lse), *how)]
    return [row for result in results for row in result]
