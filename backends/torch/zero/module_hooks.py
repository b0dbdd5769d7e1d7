"""Tells the engine when a module's forward and backward begin and end.

A forward is wrapped. Each of its results passes through a `_Boundary` node, which runs before the call's own nodes in
backward. Autograd runs nodes latest first, so when one call's boundary runs, the backward of every call that started
after it is over. Whatever is still open ends with the backward pass.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch import parts
from equishard.backends.torch.checks.hooks import GradientHooks, refuse_hooks_inside
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import call_with, map_tensors, tensors_in
from equishard.backends.torch.zero import precision
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.kept import KeptTensors
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.storage import Storage, views_in_graph
from equishard.backends.torch.zero.unfreeze import adopt_unfrozen
from equishard.backends.torch.zero.unit import Unit
from equishard.errors import EquishardError

_SCALED = "_equishard_scaled"


@dataclass(eq=False)
class Call:
    """One forward of a wrapped module, and later its backward."""

    units: Sequence[Unit]
    outermost: bool
    start: int
    end: int = 0
    held_in_backward: Sequence[Unit] = ()  # its `units`, unless its backward reads no weights
    scales: bool = False  # True if the gradients of its results get the loss scale
    task: int | None = None  # the backward pass in which it is open
    storages: Sequence[Storage] = ()  # those that are freed after it
    users: Sequence[int] = ()  # of each storage, when it began
    first_node: int = 0
    inputs: Sequence[Tensor] = ()  # until its forward ends
    handles: list[Any] = field(default_factory=list)


class ModuleHooks:
    """The hooks of one model.

    Autograd's graphs refer to them, and Python's collector cannot see through a graph. So they refer to modules only
    weakly: a module that keeps one of its results would otherwise never be freed.

    Attributes:
        passes_on: True while the model's results go to the next stage of a pipeline. Their gradients come back scaled.
        weightless: the modules whose backward reads no weights, and so needs no gather.
        borrowed: the parameters whose next gradient comes from a use outside the model.
    """

    def __init__(self, engine: Engine, model: nn.Module) -> None:
        self.engine, self._model = engine, weakref.ref(model)
        self.passes_on, self.borrowed = False, set[str]()
        self.weightless = weakref.WeakSet[nn.Module]()
        self.units_of = weakref.WeakKeyDictionary[nn.Module, list[Unit]]()
        in_terms = engine.world.tokens.size > 1 or engine.plan.fpdt is not None or engine.scaler.dynamic
        self._gradient_hooks = GradientHooks(
            {param.name: param.parameter for param in engine.params.values()},
            partial={param.name for param in engine.params.values() if in_terms or param.placement},
        )
        self._clock = itertools.count()
        self._depth = 0
        self._open: list[Call] = []
        self._tasks: list[int] = []
        self._kept = KeptTensors() if engine.scaler.dynamic and not hf_compat.is_stock(self.model) else None
        self._exposed: dict[tuple[weakref.ref[nn.Module], int], list[weakref.ref[nn.Module]]] = {}
        self._saved_views: dict[tuple[Any, ...], list[int]] = {}

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    @property
    def idle(self) -> bool:
        """True outside any forward or backward of the model."""
        return not self._depth and not self._open

    @torch.compiler.disable(recursive=False)
    def forward(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for unit in self.units_of[module]:
            if not unit.running:
                break
        else:
            if self._depth:  # an outer call holds all that this one needs
                return inner(*args, **kwargs)
        call, *inputs = self._enter(module, args, kwargs)
        if call is None:
            return inner(*inputs[0], **inputs[1])
        try:
            cast = inputs[0] is not args or inputs[1] is not kwargs
            with self._kept.watching(module.training) if self._kept and call.scales else contextlib.nullcontext():
                result = call_with(inner, (args, kwargs), inputs) if cast else inner(*args, **kwargs)
            result = self._finish(call, module, result, (args, kwargs))
        except BaseException:
            self._leave(call, failed=True)
            raise
        self._leave(call)
        return result

    def in_place_of(self, module: nn.Module, function: Callable[[], Any], backward_reads_weights: bool) -> Any:
        """`function()`, which uses the weights of `module` without calling it."""
        weightless = self.weightless if backward_reads_weights else self.weightless | {module}
        with temporarily([(self, "weightless", weightless)]):
            return self.forward(module, function) if module in self.units_of else function()

    @contextlib.contextmanager
    def holding(self, module: nn.Module, graph: object = None) -> Iterator[None]:
        """Keep `module` whole across many calls, for a caller that runs its forward and backward by hand.

        If that forward keeps its graph, both pass the same `graph`: any object that lives as long.
        """
        backward = self.join_backward() is not None
        units = self._take(module)
        users = {storage: storage.users() for unit in units for storage in unit.storages if graph is not None}
        self._depth += 1
        try:
            yield
            for storage, before in users.items():
                storage.saved[graph] = 0 if backward else storage.saved.get(graph, 0) + storage.users() - before
        finally:
            self._depth -= 1
            self._give_back(units, edited=not backward)
        for unit in units:
            if backward and not unit.holds:
                self.engine.backward_ended(unit)

    def take_gradient(self, name: str, unit: int, parameter: Tensor) -> None:
        """Runs each time autograd has put something into `.grad`."""
        param = self.engine.params[name]
        if type(parameter) is nn.Parameter:
            grad, parameter.grad = parameter.grad, None
        else:
            with torch_compat.unguarded():
                grad = Tensor.grad.__get__(parameter)  # type: ignore[union-attr]
                Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]
        if grad is None:
            return
        if not param.trainable:
            raise EquishardError(
                f"{param.name} got a gradient before the model had run with it unfrozen. Unfreeze it before the "
                "model's forward, not during it or after it."
            )
        if param.spread and self.engine.world.pipeline.size > 1:
            self._check_stage(param)
        if not self._open:
            self.join_backward()
        param.bucket.gradients.add(param, grad if type(grad) is Tensor else parts.whole(grad))
        self.engine.units[unit].fresh = True

    def _check_stage(self, param: ShardedParam) -> None:
        if not param.held:
            raise EquishardError(
                f"{param.name} is held by another stage of the pipeline, but this call used it in this one too. Such a "
                "call needs a plan without a pipeline."
            )
        if self.engine.world.in_stage:
            return
        if param.name not in self.borrowed:
            raise EquishardError(
                f"{param.name} got a gradient through a tensor that a hook or an attribute took from inside the model. "
                "In a pipeline, only one stage has that tensor. Return it from the model's forward instead."
            )
        self.borrowed.discard(param.name)

    def recover(self) -> None:
        """Forget a backward pass that an exception cut short."""
        if self._tasks and torch_compat.backward_pass() is None:
            self._tasks.clear()
            self.engine.in_backward = False
            while self._open:
                for unit in self._open.pop().held_in_backward:
                    self.engine.release(unit)
            self.engine.drop_prefetched()

    def zero_grad(self, inner: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.recover()  # the units that a failed backward left unsharded would hide their gradients
        inner(*args, **kwargs)

    def open(self, call: Call) -> None:
        """Begin the backward of `call`."""
        task = self.join_backward()
        self._close(lambda other: other.start > call.end)
        if call not in self._open:
            for unit in call.held_in_backward:
                self.engine.hold(unit)
            self._open.append(call)
        call.task = task

    def join_backward(self) -> int | None:
        """Make sure that the engine knows of the running backward pass, and return its number."""
        task = torch_compat.backward_pass()
        if task is not None and task not in self._tasks:
            if not self._tasks:
                self.engine.begin_backward()
            self._tasks.append(task)
            torch_compat.after_backward(functools.partial(self._end_backward, task))
        return task

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Call | None, Any, Any]:
        """The call is None under `torch.func`, which cannot pass through a boundary."""
        if torch_compat.in_torch_func():
            self._check_torch_func()
            args, kwargs = precision.cast_inputs(self.engine, (args, kwargs), outermost=False)
            return None, args, kwargs
        self.recover()
        outermost = self.idle
        if outermost:
            self._begin_forward(module)
        if outermost or module is self._model():
            args, kwargs = precision.cast_inputs(self.engine, (args, kwargs), outermost)
        call = Call(self._take(module), outermost, next(self._clock))
        call.held_in_backward = () if module in self.weightless else call.units
        call.inputs = tensors_in((args, kwargs))
        call.scales = outermost and not self.passes_on
        self._depth += 1
        if torch.is_grad_enabled() and (storages := [storage for unit in call.units for storage in unit.storages]):
            call.storages, call.users = storages, [storage.users() for storage in storages]
            call.first_node = torch_compat.next_node_number()
            # A user's hook may keep an inner result and put it in the loss; its backward needs the weights too.
            for inner in filter(torch_compat.has_forward_hooks, self._freed_by(call, module)[1:]):
                call.handles.append(inner.register_forward_hook(_Watch(self, call)))
        return call, args, kwargs

    def _begin_forward(self, module: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._gradient_hooks.check()
            adopt_unfrozen(self.engine)
        if torch_compat.backward_pass() is None:
            self.engine.begin_forward(id(module))

    def _check_torch_func(self) -> None:
        engine = self.engine
        if engine.plan.zero == 3 or engine.world.model.size > 1 or engine.plan.fpdt or engine.scaler.dynamic:
            raise EquishardError(
                "torch.func's transforms cannot pass through this plan's collectives. Use torch.autograd.grad, or "
                "call torch.func inside `with backend.gathered(model):`."
            )

    @torch.compiler.disable
    def _finish(self, call: Call, module: nn.Module, result: Any, inputs: Any) -> Any:
        call.end = next(self._clock)
        if hasattr(result, "__dict__") and not tensors_in(result):  # such as a distribution
            vars(result).update(self._mark(call, module, vars(result), inputs))
            return result
        return self._mark(call, module, result, inputs)

    def _mark(self, call: Call, module: nn.Module, results: Any, inputs: Any) -> Any:
        """`results`, behind the call's boundary."""
        scaled = call.scales and self.engine.scaler.dynamic
        if scaled and self._kept is not None:
            attributes = [value for inner in module.modules() for value in vars(inner).values()]
            handled = results, inputs, [value for value in attributes if isinstance(value, Tensor)]
            self._kept.scale(module.training, handled, functools.partial(self._scaled_from_outside, call))
        if scaled:
            results = precision.widen_results(results)
        if call.storages:  # a view of the weights would keep them gathered
            results = map_tensors(lambda t: t.clone() if any(s.holds(t) for s in call.storages) else t, results)
        if not torch.is_grad_enabled():
            return results
        given = set(map(id, call.inputs))
        tables = [table for table in (*inputs[0], *inputs[1].values()) if isinstance(table, MutableMapping | list)]
        written = [tensor for tensor in tensors_in(tables) if id(tensor) not in given]  # these are results too
        returned = [tensor for tensor in tensors_in(results) if scaled or id(tensor) not in given]
        made = {id(tensor): tensor for tensor in (*returned, *written) if tensor.requires_grad}
        if scaled:
            self._scale_side_results(call, module)
        if call.storages:  # a balancing loss, say, may be kept as an attribute
            kept = [
                v
                for m in self._freed_by(call, module)
                for v in vars(m).values()
                if type(v) in (Tensor, parts.Part, parts.TokenPart)
            ]
            _Watch(self, call)(module, None, kept)
            self._count_saved_views(call, module, [*made.values(), *kept])
        # One node for each, so that backward never enters the graph of a result that the loss does not use.
        marked = {key: _Boundary.apply(self, call, tensor) for key, tensor in made.items()}
        for table in tables if written else ():
            for key in list(table) if isinstance(table, MutableMapping) else range(len(table)):
                table[key] = map_tensors(lambda t: marked.get(id(t), t), table[key])
        return map_tensors(lambda t: marked.get(id(t), t), results)

    def _scaled_from_outside(self, call: Call, grad: Tensor) -> Tensor:
        """A reentrant checkpoint's own backward brings gradients that have the scale already."""
        self.open(call)
        return grad * self.engine.loss_scale if len(self._tasks) == 1 else grad

    def _scale_side_results(self, call: Call, module: nn.Module) -> None:
        """What leaves the model by another way than its result must get the loss scale too."""
        reason = "In fp16, a loss made from what a hook sees would miss the loss scale."
        refuse_hooks_inside(module, reason, 'use precision="bf16"')
        for inner in module.modules():
            for key, value in list(vars(inner).items()):
                if isinstance(value, Tensor) and value.grad_fn is not None and not hasattr(value, _SCALED):
                    vars(inner)[key] = _Boundary.apply(self, call, value.float())
                    setattr(vars(inner)[key], _SCALED, True)

    def _count_saved_views(self, call: Call, module: nn.Module, results: list[Tensor]) -> None:
        """Tell the storages which of their new views are autograd's. The graph is searched when their number is new."""
        new = tuple(storage.users() - before for storage, before in zip(call.storages, call.users, strict=True))
        if max(new) > 0 and torch_compat.backward_pass() is None:
            key = weakref.ref(module), new, any(storage.aliased for storage in call.storages)
            if key not in self._saved_views:
                self._saved_views[key] = views_in_graph(results, call.first_node, call.storages)
            for storage, count in zip(call.storages, self._saved_views[key], strict=True):
                storage.saved[call] = count

    def _freed_by(self, call: Call, module: nn.Module) -> list[nn.Module]:
        """`module`, and the modules in it whose weights this call frees. Those of inner calls are left to them."""
        if (key := (weakref.ref(module), len(call.units))) not in self._exposed:
            self._exposed[key] = list(map(weakref.ref, self._walk(module, call.units)))
        return [inner for known in self._exposed[key] if (inner := known()) is not None]

    def _walk(self, parent: nn.Module, units: Sequence[Unit]) -> Iterator[nn.Module]:
        yield parent
        for child in parent.children():
            if set(self.units_of.get(child, ())) <= set(self.units_of.get(parent, units)):
                yield from self._walk(child, units)

    @torch.compiler.disable
    def _leave(self, call: Call, failed: bool = False) -> None:
        for handle in call.handles:
            handle.remove()
        call.inputs = ()
        self._depth -= 1
        in_backward = torch_compat.backward_pass() is not None
        has_graph = torch.is_grad_enabled() and not failed
        if in_backward and has_graph and any(unit.holds == 1 for unit in call.units):
            self.open(call)  # reentrant checkpointing: this call's backward comes next, so gather only once
        self._give_back(call.units, edited=not in_backward)
        for unit in call.units if has_graph and not in_backward else ():
            for bucket in () if unit.holds else unit.evictable:
                bucket.evict()
        if call.outermost and not in_backward:
            if failed:
                self.engine.drop_prefetched()
            else:
                self.engine.end_forward()

    def _take(self, module: nn.Module) -> list[Unit]:
        units = [unit for unit in self.units_of.get(module, ()) if not unit.running]
        for unit in units:
            self.engine.hold(unit)
            unit.running = True
        return units

    def _give_back(self, units: Sequence[Unit], edited: bool) -> None:
        for unit in units:
            if edited:
                unit.keep_edits()
            unit.running = False
            self.engine.release(unit)

    def _close(self, is_over: Callable[[Call], bool]) -> None:
        for call in [call for call in reversed(self._open) if is_over(call)]:
            self._open.remove(call)
            for storage in () if torch_compat.backward_keeps_graph() else call.storages:
                storage.saved.pop(call, None)
            for unit in call.units:
                if call.held_in_backward:
                    self.engine.release(unit)
                if not unit.holds:
                    self.engine.backward_ended(unit)

    def _end_backward(self, task: int) -> None:
        self._tasks.remove(task)
        self._close(lambda call: call.task == task or not self._tasks)
        if not self._tasks:
            self.engine.end_backward()


@dataclass
class _Watch:
    """A forward hook: the backward of any result that it sees opens `call`."""

    module_hooks: ModuleHooks
    call: Call

    @torch.compiler.disable
    def __call__(self, module: nn.Module, inputs: Any, results: Any) -> None:
        for tensor in tensors_in(results):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.module_hooks.open(self.call))


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, module_hooks: ModuleHooks, call: Call, tensor: Tensor) -> Tensor:
        ctx.module_hooks, ctx.call = module_hooks, call
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.module_hooks.open(ctx.call)
        scale = ctx.module_hooks.engine.loss_scale if ctx.call.scales else 1
        return None, None, grad if grad is None or scale == 1 else grad * scale
