"""Counts one forward and backward pass, part by part. Of equal blocks only the first runs."""

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.research.measuring.shapes import AsOnDevice, LoneGroup, Shapes

_PRODUCTS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}  # with the place of the left factor
ATTENTION_BACKWARD = ("attention_backward", "causal_attention_backward")
_ATTENTION = ("attention", "causal_attention", *ATTENTION_BACKWARD)


@dataclass
class Phase:
    """A part's forward or backward: its `Work`, and by operator the bytes that the part held after each call."""

    work: Counter[str] = field(default_factory=Counter)
    held: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))


@dataclass(eq=False)
class Part:
    """A block, or what comes before or after the blocks. `Usage` explains the counts."""

    live: int = 0  # bytes that it allocated and that are not yet freed
    given: int = 0
    saved: int = 0
    kept: int = 0
    heads: tuple[int, int, int] | None = None  # of its fused attention: query heads, KV heads and their size
    forward: Phase = field(default_factory=Phase)
    backward: Phase = field(default_factory=Phase)


class Pass:
    """Runs `forward`, which returns a loss or the head's input, and then its backward.

    Args:
        model: on the meta device.
        kinds: each block, with a value that is equal for blocks that compute the same.
        forward: calls the model.
        device: the kind of device whose attention operators are imitated.
        group: the tensor group that the model is split over, if it is.

    Attributes:
        before: all that runs outside the blocks, up to the last of them.
        after: all that runs after the last block.
        parts: for each block that ran, the counts of the first block of its kind.
        calls: how often each block ran with gradients enabled.
    """

    def __init__(
        self,
        model: nn.Module,
        kinds: Mapping[nn.Module, Hashable],
        forward: Callable[[], Tensor],
        device: str,
        group: LoneGroup | None,
    ) -> None:
        if group is not None:
            group.observe = self._observe
        self.before = self._part = Part()
        self.after, self.parts, self.calls = Part(), dict[nn.Module, Part](), Counter[nn.Module]()
        self._order = [self.before]  # the parts as they ran; backward goes down this list
        self._results: dict[Hashable, tuple[Part, Any]] = {}
        self._owners: dict[int, tuple[Part, int, Any]] = {}  # by storage: its part, its bytes and a weak reference
        self._in_backward = False
        patches = Patches()
        for block, kind in kinds.items():
            patches.wrap(block, functools.partial(self._call_block, block, kind))
        for parameter in model.parameters():  # the backend too takes each gradient as it arrives
            patches.hook_gradient(parameter, Tensor.register_post_accumulate_grad_hook, _drop_gradient)
        try:
            with torch.enable_grad(), Shapes(self._observe):
                with AsOnDevice(self._observe, device):
                    result = forward()
                for part in (*self._order, self.after):
                    part.saved = part.live
                self._in_backward, self._step = True, len(self._order)
                result.backward(torch.empty_like(result))
        finally:
            patches.undo()
            patches.remove_hooks()

    def _call_block(
        self, block: nn.Module, kind: Hashable, inner: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._part not in (self.before, self.after):  # a block that another one calls is part of that
            return inner(*args, **kwargs)
        self._move_after_to_before()
        self.before.kept = self.before.live
        tensors = tensors_in((args, kwargs))
        hidden = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        key = kind, tuple(tensor.shape for tensor in tensors), hidden is not None and hidden.requires_grad
        self.calls[block] += torch.is_grad_enabled()
        if key in self._results and hidden is not None:
            self.parts[block], example = self._results[key]
            self._part, first = self.after, tensors_in(example)[0]
            return map_tensors(lambda tensor: hidden if tensor is first else tensor, example)

        self.parts[block] = self._part = part = Part(given=hidden.nbytes if hidden is not None else 0)
        self._switch_at(hidden, self.before)
        result = inner(*args, **kwargs)
        outputs = tensors_in(result)
        self._switch_at(outputs[0] if outputs else None, part)
        if outputs and hidden is not None and (outputs[0].shape, outputs[0].requires_grad) == (hidden.shape, key[2]):
            self._part = Part()  # the example belongs to no part
            self._results[key] = part, map_tensors(torch.zeros_like, result)
        self._part = self.after
        return result

    def _move_after_to_before(self) -> None:
        """Another block begins, so what ran since the last one was not the end of the model."""
        for storage, (part, size, reference) in list(self._owners.items()):
            if part is self.after:
                self._owners[storage] = self.before, size, reference
        self.before.live += self.after.live
        self.before.forward.work += self.after.forward.work
        self.after = Part()

    def _switch_at(self, tensor: Tensor | None, part: Part) -> None:
        """When the gradient of `tensor` is complete, backward enters `part`."""
        step = len(self._order)
        self._order.append(part)

        def switch(_: Tensor) -> None:
            if step < self._step:  # a block's input is also the output of the one before, whose hook ran first
                self._step, self._part = step, part

        if tensor is not None and tensor.requires_grad:
            tensor.register_hook(switch)

    def _observe(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        part = self._part
        phase, given = part.backward if self._in_backward else part.forward, {id(t.untyped_storage()) for t in inputs}
        for storage in (tensor.untyped_storage() for tensor in results):
            if (key := id(storage)) not in given and key not in self._owners:
                self._owners[key] = part, storage.nbytes(), weakref.ref(storage, functools.partial(self._freed, key))
                part.live += storage.nbytes()
        phase.held[name].append(part.live)
        if name in _ATTENTION:
            q, k, v = inputs
            pairs = q.shape[:-1].numel() * k.shape[-2] * (1 if name.startswith("causal") else 2)  # counted twice
            phase.work["attention"] += pairs * (q.shape[-1] + v.shape[-1]) * (5 if self._in_backward else 2) // 2
            part.heads = q.shape[1], k.shape[1], max(q.shape[-1], v.shape[-1])
            part.kept += 0 if self._in_backward else sum(tensor.nbytes for tensor in results)
        elif name == "all_reduce":
            phase.work.update(reductions=1, reduced=inputs[0].nbytes)
        elif "empty" not in name:
            size = sum(tensor.nbytes for tensor in (*inputs, *results))
            phase.work.update({"calls": 1, "operands" if name in _PRODUCTS else "moved": size})
        if name in _PRODUCTS:
            left, right = inputs[_PRODUCTS[name] :][:2]
            phase.work["matmul" if left.element_size() < 4 else "matmul_fp32"] += 2 * left.numel() * right.shape[-1]

    def _freed(self, key: int, _: object) -> None:
        part, size, _ = self._owners.pop(key)
        part.live -= size


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None
