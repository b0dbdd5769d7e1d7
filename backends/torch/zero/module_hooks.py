"""Tells the engine when a module's forward and backward begin and end.

A forward is wrapped. Its results pass through a `_Boundary` node, which is the first of the call's nodes to run in
backward. Autograd runs nodes latest first, so when one call's boundary runs, the backward of every call that started
after it is over. Whatever is still open ends with the backward pass.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks.hooks import refuse_hooks_inside, refuse_hooks_on_gradient
from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.unit import Unit


@dataclass(eq=False)
class Call:
    units: Sequence[Unit]
    outermost: bool
    start: int
    end: int = 0
    task: int | None = None  # the backward pass in which it is open


class ModuleHooks:
    def __init__(self, engine: Engine, model: nn.Module) -> None:
        self.engine, self.model = engine, model
        self.units_of: dict[nn.Module, list[Unit]] = {}
        self._clock = itertools.count()
        self._depth = 0
        self._open: list[Call] = []
        self._tasks: list[int] = []

    @torch.compiler.disable(recursive=False)
    def forward(self, module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_whole(module):
            return inner(*args, **kwargs)
        call, hooks, args, kwargs = self._enter(module, args, kwargs)
        try:
            result = inner(*args, **kwargs)
        except BaseException:
            self._leave(call, hooks, failed=True)
            raise
        result = self._mark(call, module, result, (args, kwargs))
        self._leave(call, hooks)
        return result

    @contextlib.contextmanager
    def holding(self, module: nn.Module) -> Iterator[None]:
        """Keep `module` whole across many calls, for a caller that runs its forward and backward by hand."""
        backward = self._join_backward() is not None
        units = self._take(module)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._give_back(units)
        for unit in units:
            if backward and not unit.holds:
                self.engine.backward_ended(unit)

    def take_gradient(self, param: ShardedParam, unit: Unit, parameter: Tensor) -> None:
        """Runs each time autograd has put something into `.grad`."""
        with torch_compat.unguarded():
            grad = Tensor.grad.__get__(parameter)  # type: ignore[union-attr]
            Tensor.grad.__set__(parameter, None)  # type: ignore[union-attr]
        if grad is not None:
            self._join_backward()
            self.engine.add_gradient(param, unit, grad)

    def borrow(self, param: ShardedParam, unit: Unit) -> Tensor:
        """A differentiable copy of a parameter, for code outside its unit."""
        tracked = torch.is_grad_enabled() and param.parameter.requires_grad
        with torch.inference_mode(False), torch.set_grad_enabled(tracked):
            return _Borrow.apply(param.parameter, self, param, unit, not self._depth and not self._open)

    def recover(self) -> None:
        """Forget a backward pass that an exception cut short."""
        if self._tasks and torch_compat.backward_pass() is None:
            self._tasks.clear()
            while self._open:
                for unit in self._open.pop().units:
                    self.engine.release(unit)
            self.engine.drop_prefetched()

    def zero_grad(self, inner: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self.recover()  # the units that a failed backward left awake would hide their gradients
        inner(*args, **kwargs)

    @torch.compiler.disable
    def _is_whole(self, module: nn.Module) -> bool:
        return bool(self._depth) and all(unit.running for unit in self.units_of[module])

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Call, list[Any], Any, Any]:
        self.recover()
        outermost = not self._depth and not self._open
        if outermost and torch.is_grad_enabled():
            self._check_gradient_hooks()
        if outermost or module is self.model:
            args, kwargs = map_tensors(functools.partial(self._admit, outermost), (args, kwargs))
        call = Call(self._take(module), outermost, next(self._clock))
        self._depth += 1
        # A user's hook may keep an inner result and put it in the loss; its backward needs the weights too.
        watch = functools.partial(self._watch, call)
        hooked = filter(torch_compat.has_forward_hooks, self._exposed(call, module))
        hooks = [
            inner.register_forward_hook(lambda _, given, made: watch(made)) for inner in hooked if inner is not module
        ]
        return call, hooks, args, kwargs

    @torch.compiler.disable
    def _leave(self, call: Call, hooks: list[Any], failed: bool = False) -> None:
        for hook in hooks:
            hook.remove()
        self._depth -= 1
        in_backward = torch_compat.backward_pass() is not None
        if in_backward and not failed and torch.is_grad_enabled() and any(unit.holds == 1 for unit in call.units):
            self.open(call)  # reentrant checkpointing: this call's backward comes next, so gather only once
        self._give_back(call.units)
        if call.outermost and not in_backward:
            if failed:
                self.engine.drop_prefetched()
            else:
                self.engine.end_pass(backward=False)

    def _check_gradient_hooks(self) -> None:
        engine = self.engine
        in_terms = engine.world.tokens.size > 1 or engine.plan.fpdt or engine.scaler.dynamic
        for param in engine.params.values():
            if in_terms or param.placement:
                refuse_hooks_on_gradient(param.name, param.parameter)

    def _take(self, module: nn.Module) -> list[Unit]:
        units = [unit for unit in self.units_of.get(module, ()) if not unit.running]
        for unit in units:
            self.engine.hold(unit)
            unit.running = True
        return units

    def _give_back(self, units: Sequence[Unit]) -> None:
        for unit in units:
            unit.running = False
            self.engine.release(unit)

    def _admit(self, outermost: bool, tensor: Tensor) -> Tensor:
        """An input, in the plan's precision and with its gradient free of the loss scale."""
        if not tensor.is_floating_point():
            return tensor
        engine, dtype = self.engine, tensor.dtype
        if engine.plan.precision and tensor.ndim > 1:  # vectors are time steps, weights or targets, not activations
            dtype = DTYPES[engine.plan.precision]
        if outermost and engine.scaler.dynamic and tensor.requires_grad:
            original = tensor.dtype
            return linear_map(tensor, lambda x: x.to(dtype), lambda g: (g.float() / engine.loss_scale).to(original))
        return tensor.to(dtype)

    @torch.compiler.disable
    def _mark(self, call: Call, module: nn.Module, result: Any, inputs: Any) -> Any:
        call.end = next(self._clock)
        scaled = call.outermost and self.engine.scaler.dynamic
        opaque = not tensors_in(result) and hasattr(result, "__dict__")  # such as a distribution
        tree = vars(result) if opaque else result
        if scaled:  # in fp16, the gradient of a loss computed from the result would underflow before it was scaled
            tree = map_tensors(lambda t: t.float() if t.dtype == torch.float16 else t, tree)
        passed_on = set() if scaled else set(map(id, tensors_in(inputs)))
        made = {id(t): t for t in tensors_in(tree) if t.requires_grad and id(t) not in passed_on}
        if made and torch.is_grad_enabled():
            marked = dict(zip(made, _Boundary.apply(self, call, scaled, *made.values()), strict=True))
            tree = map_tensors(lambda t: marked.get(id(t), t), tree)
        if scaled and torch.is_grad_enabled():
            self._scale_side_results(call, module)
        for inner in self._exposed(call, module):  # a balancing loss, say, kept as an attribute
            self._watch(call, [value for value in vars(inner).values() if isinstance(value, Tensor)])
        if opaque:
            vars(result).update(tree)
        return result if opaque else tree

    def _scale_side_results(self, call: Call, module: nn.Module) -> None:
        """What leaves the model by another way than its result must get the loss scale too."""
        reason = "In fp16, a loss made from what a hook sees would miss the loss scale."
        refuse_hooks_inside(module, reason, 'use precision="bf16"')
        for inner in module.modules():
            for key, value in list(vars(inner).items()):
                if isinstance(value, Tensor) and value.grad_fn is not None and not hasattr(value, "_scaled"):
                    (vars(inner)[key],) = _Boundary.apply(self, call, True, value.float())
                    vars(inner)[key]._scaled = True

    def _exposed(self, call: Call, module: nn.Module) -> Iterator[nn.Module]:
        """The modules whose weights this call frees. Those of inner calls are left to them."""
        if torch.is_grad_enabled() and not all(unit.resident for unit in call.units):
            yield module
            for child in module.children():
                if not set(self.units_of.get(child, ())) - set(self.units_of.get(module, call.units)):
                    yield from self._exposed(call, child)

    @torch.compiler.disable
    def _watch(self, call: Call, tree: Any) -> None:
        for tensor in tensors_in(tree):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self.open(call))

    def open(self, call: Call) -> None:
        task = self._join_backward()
        self._close(lambda other: other.start > call.end)
        if call not in self._open:
            for unit in call.units:
                self.engine.hold(unit)
            self._open.append(call)
        call.task = task

    def _close(self, is_over: Callable[[Call], bool]) -> None:
        for call in [call for call in reversed(self._open) if is_over(call)]:
            self._open.remove(call)
            for unit in call.units:
                self.engine.release(unit)
                if not unit.holds:
                    self.engine.backward_ended(unit)

    def _join_backward(self) -> int | None:
        task = torch_compat.backward_pass()
        if task is not None and task not in self._tasks:
            if not self._tasks:
                self.engine.begin_backward()
            self._tasks.append(task)
            torch_compat.after_backward(functools.partial(self._end_backward, task))
        return task

    def _end_backward(self, task: int) -> None:
        self._tasks.remove(task)
        self._close(lambda call: call.task == task or not self._tasks)
        if not self._tasks:
            self.engine.end_pass(backward=True)


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: ModuleHooks, call: Call, scaled: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.passes, ctx.call, ctx.scaled = passes, call, scaled
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.passes.open(ctx.call)
        if ctx.scaled:
            grads = map_tensors(lambda grad: grad * ctx.passes.engine.loss_scale, grads)
        return None, None, None, *grads


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parameter: Tensor, passes: ModuleHooks, param: ShardedParam, unit: Unit, outside: bool
    ) -> Tensor:
        ctx.passes, ctx.outside = passes, outside
        with passes.engine.holding(unit):
            widen = outside and param.dtype == torch.float16
            return param.view.float() if widen else param.view.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.passes._join_backward()
        return grad * ctx.passes.engine.loss_scale if ctx.outside else grad, None, None, None, None
