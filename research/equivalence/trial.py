"""The inputs and outputs of one training run in a check, for the reference and the backends alike."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Batch = dict[str, Any]
Loss = Callable[[Any, Batch], Tensor]
Arrays = dict[str, np.ndarray]

ENTRIES = ("call", "forward_backward", "trainer", "command")


@dataclass(frozen=True)
class Trial:
    """A few training steps, independent of any plan.

    Attributes:
        model: whole and in float64. Each side trains a copy.
        steps: each step's micro-batches, all global.
        loss: `own_loss`, or any function of the model and a batch. None stands for a causal language model's mean
            over the step's labels.
        optimizer: a key of `OPTIMIZERS`.
        loss_fn: `loss` as a function of the model, its output and the batch, if it is neither of the model's own.
        entry: one of `ENTRIES`. None is "forward_backward" where the plan has micro-batches, and else "call".
        quantized: by name, the codes and scales that the ranks get in the place of some frozen weights.
    """

    model: nn.Module
    steps: list[list[Batch]]
    loss: Loss | None
    optimizer: str
    max_grad_norm: float | None
    loss_fn: Callable[[nn.Module, Any, Batch], Tensor] | None = None
    entry: str | None = None
    quantized: Mapping[str, Any] = field(default_factory=dict)


@dataclass
class Outcome:
    """Each step's loss, raw gradients and their norm; the final weights; and each module's first outputs, if traced."""

    losses: list[float] = field(default_factory=list)
    gradients: list[Arrays] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    weights: Arrays = field(default_factory=dict)
    outputs: dict[str, list[np.ndarray]] = field(default_factory=dict)


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The output's `loss`, the one number in a tuple such as `(logits, loss)`, or the output itself."""
    output = model(**batch)
    if isinstance(output, tuple | list):
        return next(item for item in output if isinstance(item, Tensor) and not item.ndim)
    return output["loss"] if isinstance(output, Mapping) else getattr(output, "loss", output)


@dataclass(frozen=True)
class OfOutput:
    """A `loss_fn(output, batch)`, as `forward_backward` takes it, in the two forms that a trial needs."""

    loss_fn: Callable[[Any, Batch], Tensor]

    def of_model(self, model: nn.Module, batch: Batch) -> Tensor:
        inner: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
        names, is_stock = inspect.signature(type(inner).forward).parameters, hasattr(inner, "config_class")
        takes_all = not is_stock and any(one.kind is one.VAR_KEYWORD for one in names.values())
        inputs = {key: value for key, value in batch.items() if key != "labels" and (takes_all or key in names)}
        return self.loss_fn(model(**inputs), batch)

    def of_output(self, model: nn.Module, output: Any, batch: Batch) -> Tensor:
        return self.loss_fn(output, batch)


def arrays(tensors: Mapping[str, Any]) -> Arrays:
    return {name: value.detach().numpy().copy() for name, value in tensors.items() if isinstance(value, Tensor)}


def count_labels(batches: list[Batch]) -> int:
    return sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)


@contextlib.contextmanager
def tracing(model: nn.Module, outputs: dict[str, list[np.ndarray]], mask: Tensor | None = None) -> Iterator[None]:
    """Collects the modules' outputs, flat, in the order in which they first finish, but for tokens at 0 in `mask`."""

    def record(name: str, module: nn.Module, args: Any, result: Any) -> None:
        values = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else [result]
        first = next(iter(values), None)
        if isinstance(first, Tensor) and first.dtype == torch.float64 and first.ndim:  # a loss is no output
            first = getattr(first, "piece", first)  # of a part
            if mask is not None and first.shape[: mask.ndim] == mask.shape:
                first = first[mask != 0]
            outputs.setdefault(name, []).append(first.detach().flatten().numpy().copy())

    # Inside a LoRA layer, tensor ranks hold addends of the plain values.
    adapted = tuple(f"{name}." for name, module in model.named_modules() if hasattr(module, "base_layer"))
    watched = [(name, module) for name, module in model.named_modules() if name and not name.startswith(adapted)]
    hooks = []
    for name, module in watched:
        hook: Any = functools.partial(record, name)
        hook.piecewise = True
        hooks.append(module.register_forward_hook(hook))
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
