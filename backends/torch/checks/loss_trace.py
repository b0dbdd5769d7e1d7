"""Finds out how a loss is normalised, by watching it being computed.

A loss that can be split is a formula in a few sums and means over the rows of the batch: one mean for most models, two
for question answering. A trace records those reductions and the scalar arithmetic after them. Adding up the reductions'
totals and counts over ranks and micro-batches, and then replaying the arithmetic, gives the loss of the whole batch.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import tensors_in

_REDUCTIONS = {torch.mean: "mean", Tensor.mean: "mean", torch.sum: "sum", Tensor.sum: "sum"}
_LOSSES = {
    function: inspect.signature(function)
    for name, function in vars(F).items()
    if (name.endswith(("_loss", "_div")) or "cross_entropy" in name) and inspect.isfunction(function)
    if "reduction" in inspect.signature(function).parameters
}


class NotSeparable(Exception):
    """The loss of a batch cannot be put together from its parts. The message says why."""


@dataclass(eq=False)
class Reduction:
    """A sum over the rows, or with `count` a mean. `size` is its input's, and `standard` marks torch's own losses."""

    total: Tensor
    count: Tensor | int | None
    size: int
    standard: bool


@dataclass(eq=False)
class Constant:
    value: Any


@dataclass(eq=False)
class Operation:
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]


Node = Reduction | Constant | Operation


class Roles(NamedTuple):
    """What a probe has found out about a formula.

    Attributes:
        counts: the indices of the constants that count something in a part, such as its rows, and so add up too.
        shared: the indices of the reductions that are the same in every part, such as a penalty on the weights.
    """

    counts: tuple[int, ...] = ()
    shared: tuple[int, ...] = ()


@dataclass
class Formula:
    """How one part of a batch gave its loss."""

    root: Node
    dtype: torch.dtype
    reductions: list[Reduction] = field(default_factory=list)
    constants: list[Constant] = field(default_factory=list)
    roles: Roles = field(default_factory=Roles)

    def __post_init__(self) -> None:
        self.structure = repr(self._describe(self.root, {}))

    def _describe(self, node: Any, seen: dict[Node, int]) -> Any:
        """Also lists the reductions and the constants."""
        if isinstance(node, list | tuple):
            return [self._describe(item, seen) for item in node]
        if not isinstance(node, Node):
            return repr(node)
        if node in seen:
            return seen[node]
        seen[node] = len(seen)
        if isinstance(node, Operation):
            return node.function.__name__, self._describe([node.args, list(node.kwargs.items())], seen)
        if isinstance(node, Constant):
            self.constants.append(node)
            return "constant"
        self.reductions.append(node)
        return "sum" if node.count is None else "mean"

    def assign(self, roles: Roles) -> None:
        self.roles = roles
        for shared in (self.reductions[index] for index in roles.shared):  # its mean over the parts is its value
            shared.count = 1 if shared.count is None else shared.count

    def fixed(self) -> list[Any]:
        """What must be the same in every part."""
        others = (constant.value for index, constant in enumerate(self.constants) if index not in self.roles.counts)
        return [self.structure, self.roles, *(value for value in others if not isinstance(value, Tensor))]

    def terms(self) -> Tensor:
        """All that adds up over the parts of a batch, as one differentiable float64 vector."""
        like = self.reductions[0].total
        values = [value for one in self.reductions for value in (one.total, one.count) if value is not None]
        values += [self.constants[index].value for index in self.roles.counts]
        number = {"dtype": torch.float64, "device": like.device}
        return torch.stack(
            [v.reshape(()).to(**number) if isinstance(v, Tensor) else torch.full((), v, **number) for v in values]  # type: ignore[call-overload]
        )

    def evaluate(self, terms: Tensor) -> Tensor:
        """The loss, from the sum of the parts' `terms`. A mean over nothing is 0."""
        remaining, known = iter(terms), dict[Node, Any]()
        for one in self.reductions:
            total = next(remaining)
            count = 1 if one.count is None else next(remaining)
            known[one] = total / (count + (count == 0))
        known |= {self.constants[index]: next(remaining) for index in self.roles.counts}
        return _value_of(self.root, known).to(torch.float32 if self.dtype == torch.float16 else self.dtype)


def _value_of(node: Any, known: dict[Node, Any]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(_value_of(item, known) for item in node)
    if isinstance(node, Operation) and node not in known:
        args = [arg.clone() if isinstance(arg, Tensor) else arg for arg in _value_of(node.args, known)]  # for `+=`
        known[node] = node.function(*args, **{key: _value_of(value, known) for key, value in node.kwargs.items()})
    if isinstance(node, Constant) and node not in known:
        return node.value
    return known[node] if isinstance(node, Node) else node


class LossTrace(TorchFunctionMode):
    """Run the code that computes a loss inside `with LossTrace() as trace:`, and then ask for `formula(loss)`."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # the tensor is held, so that its id stays its own

    @staticmethod
    def active() -> "LossTrace | None":
        return next((mode for mode in torch_compat.function_modes() if isinstance(mode, LossTrace)), None)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For code that holds no part of the loss, and should run at full speed."""
        innermost = torch_compat.function_modes()[-1] is self
        if innermost:
            self.__exit__(None, None, None)
        try:
            yield
        finally:
            if innermost:
                self.__enter__()

    def mean(self, total: Tensor, count: Tensor) -> Tensor:
        """total / count, for a loss that is computed where the trace cannot follow."""
        with self.paused():
            result = total / count.clamp(min=1)
        self._nodes[id(result)] = result, Reduction(total, count, 0, standard=True)
        return result

    def sum(self, total: Tensor, shown: Tensor | None = None) -> Tensor:
        """The same for a sum. If its value over all parts is known already, that can be `shown` in its place."""
        with self.paused():
            result = (total if shown is None else shown).clone()
        self._nodes[id(result)] = result, Reduction(total, None, 0, standard=True)
        return result

    def formula(self, loss: Tensor) -> Formula:
        if id(loss) not in self._nodes or loss.numel() != 1:
            raise NotSeparable("it is not one number made of sums and means over the rows")
        return Formula(self._nodes[id(loss)][1], loss.dtype)

    @torch.compiler.disable
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        traced = [id(tensor) in self._nodes for tensor in inputs]
        node: Node | None = None
        if any(traced) and all(known or _is_constant(tensor) for known, tensor in zip(traced, inputs, strict=True)):
            takes_numbers = function.__name__ not in _SHAPING  # other numbers are sizes and dimensions
            named = {key: self._node(value, takes_numbers) for key, value in kwargs.items()}
            node = Operation(function, self._node(args, takes_numbers), named)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            if node is None and not result.ndim and inputs and not any(traced):
                node = _reduction(function, args, kwargs, result)
            if node is not None:
                self._nodes[id(result)] = result, node
            else:
                self._nodes.pop(id(result), None)  # it was changed in place, by something that is not in the formula
        return result

    def _node(self, value: Any, takes_numbers: bool) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(self._node(item, takes_numbers) for item in value)
        if isinstance(value, Tensor):
            return self._nodes[id(value)][1] if id(value) in self._nodes else Constant(value.clone())
        return Constant(value) if takes_numbers and type(value) in (int, float) else value


_SHAPING = ("view", "reshape", "squeeze", "unsqueeze", "stack", "cat", "sum", "mean", "expand", "__getitem__", "to")


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() == 1 and not tensor.requires_grad


def _reduction(function: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Reduction | None:
    first = tensors_in((args, kwargs))[0]
    count: Tensor | int
    if function in _LOSSES:
        call = _LOSSES[function].bind(*args, **kwargs)
        call.apply_defaults()
        kind = call.arguments["reduction"]
        if kind == "none" or any(call.arguments.get(old) is not None for old in ("size_average", "reduce")):
            return None
        count = 0 if kind == "sum" else len(first) if kind == "batchmean" else _count(function, call.arguments)
    elif function in _REDUCTIONS:
        kind, count = _REDUCTIONS[function], first.numel()
    else:
        return None
    total = result.double().clone()  # the model may go on to change its result in place
    if kind == "sum":
        return Reduction(total, None, first.numel(), function in _LOSSES)
    something = count > 0 if isinstance(count, Tensor) else result.new_full((), count > 0, dtype=torch.bool)
    return Reduction(torch.where(something, total, 0) * count, count, first.numel(), function in _LOSSES)


@torch.no_grad()
def _count(function: Any, arguments: dict[str, Any]) -> Tensor | int:
    """What one of torch's losses divides by for its mean."""
    target, weight = arguments.get("target"), arguments.get("weight")
    if function in (F.cross_entropy, F.nll_loss) and target is not None and not target.is_floating_point():
        counted = target != arguments["ignore_index"]
        return counted.sum() if weight is None else (weight[target * counted] * counted).sum()
    if function in (F.mse_loss, F.l1_loss) and weight is not None:
        return weight.sum()
    return function(**(arguments | {"reduction": "none"})).numel()
