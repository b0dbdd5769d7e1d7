"""A model's own `.loss`, whatever its head, as the plain model has it on the global batch."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad
from equishard.backends.torch.checks.loss_trace import Formula, LossTrace, NotSeparable, Roles
from equishard.backends.torch.checks.separable import find_roles
from equishard.backends.torch.checks.stand_in import make_stand_in, on_cpu
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.global_loss import sum_over_ranks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.blocks import callable_children, find_blocks
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.errors import EquishardError

Forward = Callable[..., Any]


def loss_in(result: Any) -> Tensor | None:
    """The `loss` entry or attribute of a model's result. Else the result itself, if it is one number.

    Of a tuple it is the first item, or else the only item that is one number, as in `(logits, loss)`.
    """
    if type(result) in (tuple, list):
        numbers = [item for item in result if isinstance(item, Tensor) and item.is_floating_point() and not item.ndim]
        result = numbers if len(numbers) == 1 and isinstance(result[0], Tensor) else result
    result = result[0] if type(result) in (tuple, list) and result else result
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    return loss if isinstance(loss, Tensor) and (loss is not result or not loss.ndim) else None


class ModelLoss:
    """Wraps the outermost transformers models in `model`, other than `handled`, whose loss is global already.

    Attributes:
        finish: while it is set, a call of `model` returns `finish(the formula of this rank's loss)` instead.
        also_global: a user's module, `model` or a child of it, whose loss is to be made global too.
        prepare: is called on each stand-in before its probe.
    """

    def __init__(self, model: nn.Module, world: World, patches: Patches, handled: nn.Module | None) -> None:
        self.model, self.world = model, world
        self.finish: Callable[[Any], Tensor] | None = None
        self.also_global: nn.Module | None = None
        self.prepare: Callable[[nn.Module], None] = lambda _: None
        self._roles: dict[tuple[nn.Module, str], Roles] = {}  # of each formula that has passed the probe
        self._no_loss: set[tuple[Any, ...]] = set()
        for module in hf_compat.outermost_models(model):
            if handled is None or hf_compat.unwrap_adapters(module) is not handled:
                patches.wrap(module, functools.partial(self._forward, module))
                for _, block in find_blocks(module) if world.batch.size > 1 else ():
                    patches.wrap(block, _untraced)
        models = set(hf_compat.outermost_models(model))
        for module in () if model in models else {model, *dict(callable_children(model)).values()} - models:
            if type(module).forward is not nn.Module.forward:
                patches.wrap(module, functools.partial(self._own_loss, module))
        patches.wrap(model, self._finished)

    @torch.compiler.disable
    def combine(self, formula: Formula | NotSeparable, name: str, others: Tensor | None = None) -> Tensor:
        """The global loss, from each rank's formula and the terms of the `others`, the other micro-batches."""
        terms = self.sum_terms(formula, name)
        assert isinstance(formula, Formula)
        loss = formula.evaluate(terms if others is None else terms + others)
        if self.world.batch.size > 1:
            autograd_grad.refuse_through(loss, self.model)
        return loss

    def sum_terms(self, formula: Formula | NotSeparable, name: str) -> Tensor:
        """Collective. Raises on every rank if any rank's loss cannot be split."""
        world, failed = self.world, isinstance(formula, NotSeparable)
        notes = world.control.meet(
            "the loss of a batch", digest(formula.fixed()) if isinstance(formula, Formula) else ""
        )
        if failed or len(set(notes)) > 1:
            reasons = world.all.exchange(str(formula) if failed else None)
            raise EquishardError(
                f"{name} cannot be split over data ranks or micro-batches: "
                f"{next(filter(None, reasons), 'it is computed differently on different ranks')}. Keep the batch "
                "whole, with tensor parallelism alone and microbatches=1. Or compute a loss from the outputs of each "
                "rank's rows, and call backward() on it yourself."
            )
        assert isinstance(formula, Formula)
        return sum_over_ranks(formula.terms(), world.batch, world.rows.current)

    @torch.compiler.disable(recursive=False)
    def _own_loss(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.also_global:
            return inner(*args, **kwargs)
        result, formula = self._trace(module, inner, args, kwargs)
        if (own := loss_in(result)) is None:
            return result
        loss = self.combine(formula, f"{type(module).__name__}'s loss")
        return map_tensors(lambda tensor: loss if tensor is own else tensor, result)

    def _finished(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.finish is None:
            return inner(*args, **kwargs)
        result, formula = self._trace(self.model, inner, args, kwargs)
        if loss_in(result) is None:
            raise EquishardError(
                f"{type(self.model).__name__} returned no loss. Put the labels into the batch, or pass a loss_fn."
            )
        return self.finish(formula)

    @torch.compiler.disable(recursive=False)
    def _forward(self, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not hf_compat.is_causal_lm(hf_compat.unwrap_adapters(module)):
            kwargs.pop("return_logits", None)  # it always returns them
        signature = (
            module,
            module.training,
            len(args),
            *(k for k, v in kwargs.items() if v is not None and v is not False),
        )
        if self.world.batch.size == 1 or signature in self._no_loss or LossTrace.active():
            return inner(*args, **kwargs)
        as_tuple = not _first_given(kwargs.get("return_dict"), getattr(module.config, "return_dict", None), True)
        result, formula = self._trace(module, inner, args, kwargs | {"return_dict": True} if as_tuple else kwargs)
        if not isinstance(result, Mapping) or loss_in(result) is None:
            self._no_loss.add(signature)
        else:
            result["loss"] = self.combine(formula, f"{type(module).__name__}'s loss")  # type: ignore[index]
        return result.to_tuple() if as_tuple else result

    @torch.compiler.disable(recursive=False)
    def _trace(self, module: nn.Module, inner: Forward, args: Any, kwargs: Any) -> tuple[Any, Formula | NotSeparable]:
        with LossTrace() as trace:
            result = inner(*args, **kwargs)
        return result, self._checked(module, trace, result, args, kwargs)

    @torch.compiler.disable
    def _checked(self, module: nn.Module, trace: LossTrace, result: Any, args: Any, kwargs: Any) -> Any:
        if (loss := loss_in(result)) is None:
            return None
        try:
            formula = trace.formula(loss)
            if (module, formula.structure) not in self._roles:
                inputs = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
                self._roles[module, formula.structure] = _probe(module, formula, inputs, self.prepare)
        except NotSeparable as why:
            return why
        formula.assign(self._roles[module, formula.structure])
        return formula


def _probe(module: nn.Module, formula: Formula, inputs: dict[str, Any], prepare: Callable[[nn.Module], None]) -> Roles:
    """The formula's roles, from a stand-in on two of the rows.

    One of torch's losses on the caller's labels needs no probe, which for a large vocabulary would take minutes.
    """
    given_count = inputs.get("num_items_in_batch")
    unscaled = len(formula.constants) == (given_count is not None)
    labelled = any("label" in name and value is not None for name, value in inputs.items())
    if hf_compat.is_stock(module) and labelled and unscaled and all(one.standard for one in formula.reductions):
        return Roles()

    def run(batch: dict[str, Any]) -> Formula:
        with ModuleState(stand_in).restored(), LossTrace() as trace:
            loss = loss_in(stand_in(**batch))
        if loss is None:
            raise NotSeparable("a copy of it gives no loss")
        return trace.formula(loss)

    try:
        stand_in, batches = make_stand_in(module, whole_shape), on_cpu(BatchRows(module, inputs).pair())
        prepare(stand_in)
        for training in (False, True):  # without dropout if it can, but some terms exist only in training
            stand_in.train(training)
            structure, roles = find_roles(run, batches, tolerance=1e-4)
            if structure == formula.structure:
                return roles
    except NotSeparable:
        raise
    except Exception as error:
        raise NotSeparable(
            f"a copy of it does not run on two rows on the CPU, so it cannot be checked ({error!r})"
        ) from error
    raise NotSeparable("a shortened copy of it computes it differently, so it cannot be checked")


@torch.compiler.disable(recursive=False)
def _untraced(inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    trace = LossTrace.active()
    if trace is None:
        return inner(*args, **kwargs)
    with trace.paused():
        return inner(*args, **kwargs)


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)
