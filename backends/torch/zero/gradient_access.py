"""`.grad` of a sharded parameter: reading it, taking its norm and changing it give what they give in plain torch.

A read is a request, which the other ranks serve at their next call into the backend, so one rank alone can log. Every
rank must make a change. Norms and changes by a scalar work on the shards; all else builds the whole gradient.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.copies import read_only
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.metadata import reads_no_values
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.whole import assemble, scatter
from equishard.errors import EquishardError

_CLAMPS = (Tensor.clamp_, Tensor.clip_, Tensor.clamp_min_, Tensor.clamp_max_)
_SCALINGS = (Tensor.mul_, Tensor.div_, Tensor.__imul__, Tensor.__itruediv__)
_NORMS = (Tensor.norm, torch.norm, torch.linalg.vector_norm)


class GradientAccess:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.world, self._params = engine, engine.world, list(engine.params.values())
        self._index = {param: index for index, param in enumerate(self._params)}
        self._id = self.world.control.register(self)
        self._norms: dict[ShardedParam, tuple[int, Tensor]] = {}  # each with the engine's count of backwards
        self._answer: list[Tensor] = []

    def handle(self, param: ShardedParam) -> Tensor:
        """What `.grad` returns."""
        with torch.no_grad():
            handle = param.view.new_empty(()).expand(param.shape).as_subclass(ShardedGradient)
        handle.param = param
        return handle

    def whole(self, param: ShardedParam) -> Tensor:
        return self._ask("gradient", param)

    def norm(self, param: ShardedParam) -> Tensor:
        backwards, norm = self._norms.get(param, (None, None))
        if norm is None or backwards != self.engine.backwards or self.engine.context.gradients_cleared:
            norm = self._ask("norms", param)
        return norm.clone()

    def change(self, param: ShardedParam, edit: Callable[[Tensor], object], linear: bool = False) -> None:
        """Apply `edit` to this rank's flat piece of the true gradient. One that is `linear` needs no unscaling."""
        engine, gradients = self.engine, param.bucket.gradients
        complete = engine.gradients_complete and param.used and gradients.reduced is not None
        param.used = True
        if "more" in self.world.control.meet("a change to a gradient", "" if complete else "more"):
            engine.complete_gradients()
        piece = param.piece(gradients.ready())
        with torch.no_grad():
            if linear:
                edit(piece)
            else:
                true = piece.to(param.bucket.master.dtype) * engine.gradient_factor
                edit(true)
                true /= engine.gradient_factor
                # An overflow must survive, so that the step is skipped and the loss scale falls.
                piece.copy_(torch.where(piece.isfinite(), true, piece) if engine.scaler.dynamic else true)
        param.holds = True
        gradients.changed()
        self._norms.pop(param, None)

    def forget_norms(self) -> None:
        self._norms.clear()

    def assign(self, param: ShardedParam, whole: Tensor) -> None:
        if whole.shape != param.shape or not param.trainable:
            raise EquishardError(
                f"The gradient of {param.name} can be set only while it trains, and to a tensor of its whole shape "
                f"{list(param.shape)}. This one has {list(whole.shape)}."
            )
        self.change(param, lambda piece: scatter(param, whole.to_dense(), piece))

    def serve(self, action: str, index: int, asked: bool) -> None:
        engine, param = self.engine, self._params[index]
        states = self.world.all.exchange(
            [engine.in_backward, engine.context.gradients_cleared, engine.gradients_complete]
        )
        if any(in_backward or cleared != states[0][1] for in_backward, cleared, _ in states):
            return
        if not all(complete for _, _, complete in states) or engine.context.gradients_cleared:
            engine.complete_gradients()
        if action == "norms":
            self._find_norms([other for other in param.bucket.params if other.used or other is param])
            answer = self._norms[param][1]
        elif param.used:
            whole = assemble(param, param.piece(param.bucket.gradients.ready()))
            answer = whole.to(param.bucket.master.dtype) * engine.gradient_factor
        else:
            answer = param.bucket.master.new_zeros(param.shape, device=self.world.device)
        self._answer = [answer] if asked else self._answer

    def _ask(self, action: str, param: ShardedParam) -> Tensor:
        _refuse_plain_optimizer(param)
        if not self.engine.in_backward:
            self.world.control.request(self._id, action, self._index[param], f"The read of {param.name}.grad")
        if not self._answer:
            raise EquishardError(
                f"The gradient of {param.name} is spread over the ranks, and one of them is in a backward or has "
                "cleared it. Read it between backward() and step(), or read it on every rank."
            )
        return self._answer.pop()

    def _find_norms(self, params: list[ShardedParam]) -> None:
        squares = torch.zeros(len(params), dtype=torch.float64, device=self.world.device)
        for square, param in zip(squares, params, strict=True):
            if param.used and (own := param.bucket.gradients.owned_square([param])) is not None:
                square.add_(own)
        self.world.all.all_reduce(squares).wait()
        norms = (squares.sqrt() * self.engine.gradient_factor).to(params[0].bucket.master.dtype)
        self._norms |= {param: (self.engine.backwards, norm) for param, norm in zip(params, norms, strict=True)}


class ShardedGradient(Tensor):
    """Stands for `.grad`. It has no values of its own."""

    param: ShardedParam

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_compat.unguarded():
            if reads_no_values(func):
                return func(*args, **kwargs)
            if args and isinstance(args[0], cls):
                result = _on_shards(func, args[0], args[1:], kwargs)
                if result is not None:
                    return result
            return _on_wholes(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"The sharded gradient of {self.param.name}"


def _on_shards(func: Any, grad: ShardedGradient, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """None if `func` needs the whole gradient."""
    param, others = grad.param, [*args, *kwargs.values()]
    if func in (Tensor.detach, Tensor.detach_, torch.detach) or func == Tensor.data.__get__:  # type: ignore[attr-defined]
        return grad
    if func is Tensor.zero_:
        param.bucket.gradients.clear([param], set_to_none=False)
        return grad
    if func in _NORMS and _asks_for_two_norm(*args, **kwargs):
        return param.access.norm(param)
    if func in (*_SCALINGS, *_CLAMPS) and _scalars(others) and kwargs.get("rounding_mode") is None:

        def edit(piece: Tensor) -> None:
            here = map_tensors(lambda tensor: tensor.reshape(()).to(piece.device), (args, kwargs))
            func(piece, *here[0], **here[1])

        param.access.change(param, edit, linear=func in _SCALINGS)
        return grad
    return None


def _asks_for_two_norm(order: Any = 2, dim: Any = None, keepdim: bool = False, **named: Any) -> bool:
    order = named.pop("ord", named.pop("p", order))
    return order in (2, "fro") and dim is None and not keepdim and all(value is None for value in named.values())


def _scalars(values: Iterable[Any]) -> bool:
    return all(tensor.numel() == 1 and not isinstance(tensor, ShardedGradient) for tensor in tensors_in(list(values)))


def _on_wholes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func == Tensor.data.__set__:  # type: ignore[attr-defined]
        func = Tensor.copy_
    handles = {id(t): t for t in tensors_in((args, kwargs)) if isinstance(t, ShardedGradient)}
    wholes = {key: handle.param.access.whole(handle.param) for key, handle in handles.items()}
    before = torch_compat.versions(wholes.values())
    args, kwargs = map_tensors(lambda tensor: wholes.get(id(tensor), tensor), (args, kwargs))
    result = func(*args, **kwargs)
    for handle, whole, version in zip(handles.values(), wholes.values(), before, strict=True):
        if torch_compat.version(whole) != version:
            handle.param.access.assign(handle.param, whole)
            result = handle if result is whole else result
        else:
            refusal = f"This is a copy of the gradient of {handle.param.name}. To change that, assign to `.grad`."
            result = read_only(result, whole, refusal)
    return result


def _refuse_plain_optimizer(param: ShardedParam) -> None:
    """It would keep whole state on every rank, and step the 16-bit weights instead of their master."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(caller, torch.optim.Optimizer) and not hasattr(type(caller), "skipped"):  # ours runs closures
            raise EquishardError(
                f"The gradient of {param.name} is spread over the ranks, so a plain optimizer cannot step it. "
                f"Use backend.optimizer(model, {type(caller).__name__}, ...)."
            )
        frame = frame.f_back
