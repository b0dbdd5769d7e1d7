"""Notes what a module's forward does across the cut, from which `runtime/judge.py` decides if it may run bare."""

import enum
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from equishard.backends.torch.utils.patches import temporarily


class Crossing(enum.Enum):
    """What an operation across the cut says about the module that ran it."""

    COUPLES = "its rows change each other's results"
    COUNTS = "it counts or reads values of all rows"  # harmless only as a part of routing
    MOVES = "it moves rows"  # as routing does; only the values can show whether that couples them


@dataclass(eq=False)
class Frame:
    """One call of one module.

    Attributes:
        born: the number of the first part that was made in it.
        inputs: the ids of the parts that it was given.
        crossings: the first operation of each kind, in it or in a module that it called.
        flaw: why bare pieces would not do for this module itself. That says nothing about its callers.
        made: the parts and the gathered tensors that were made in it.
        sized: True if it has made a plain tensor with the length of the cut dimension.
        spanned: True if it has cut a plain tensor to match a part.
        read_length: True if it has itself read the shape of a part.
        compared: True if it has compared that length with another, so that other lengths may take other paths.
    """

    born: int
    inputs: set[int]
    crossings: dict[Crossing, str] = field(default_factory=dict)
    flaw: str | None = None
    made: list[weakref.ref[Tensor]] = field(default_factory=list)
    sized: bool = False
    spanned: bool = False
    read_length: bool = False
    compared: bool = False


class Watch:
    """One outermost call of a model. Every part that is made in it refers to it.

    Attributes:
        verdicts: those that were known when it began. A block that backward runs again must take the same path.
        frames: the calls under way of modules that have no verdict, the innermost last.
        running: False once the call has returned.
        blocks: how many blocks are running.
        has_kept: True once a module has kept a part.
    """

    def __init__(self, verdicts: dict[Any, Any]) -> None:
        self.verdicts = verdicts
        self.frames: list[Frame] = []
        self.running = True
        self.blocks = 0
        self.has_kept = False
        self.numbers = itertools.count(1)

    def note(self, crossing: Crossing, operation: str) -> None:
        if self.frames:
            self.frames[-1].crossings.setdefault(crossing, operation)

    def note_made(self, tensor: Tensor) -> None:
        if self.frames:
            self.frames[-1].made.append(weakref.ref(tensor))

    def note_operands(self, parts: Iterable[Any]) -> None:
        """A part that is neither an input nor made here would meet bare pieces."""
        for part in parts:
            born = part.born if part.watch is self else 0
            for frame in reversed(self.frames):
                if born >= frame.born or id(part) in frame.inputs:
                    break
                frame.flaw = frame.flaw or "it reads a tensor of the batch that is not among its inputs"

    def note_spanning(self, plain: Tensor, dim: int) -> None:
        """A plain tensor is cut to match. If all its rows are alike, no piece needs to know its position."""
        if not self.frames:
            return
        self.frames[-1].spanned = True
        with temporarily([(self, "frames", [])]):
            varies = plain.stride(dim) and plain.shape[dim] and not (plain == plain.narrow(dim, 0, 1)).all()
        if varies:
            self.note(Crossing.MOVES, "a tensor that differs from row to row")


class Length(int):
    """The length of the cut dimension, while a module is watched. It notes the uses that bare pieces would change."""

    pieces: tuple[int, ...]
    watch: Watch

    def __new__(cls, value: int, pieces: tuple[int, ...], watch: Watch) -> "Length":
        length = super().__new__(cls, value)
        length.pieces = pieces
        length.watch = watch
        return length

    def __reduce__(self) -> Any:
        return int, (self.real,)

    def __hash__(self) -> int:
        return hash(self.real)

    def __int__(self) -> int:
        self.watch.note(Crossing.MOVES, "the number of rows")
        return self.real

    def __float__(self) -> float:
        self.watch.note(Crossing.COUPLES, "the number of rows")
        return float(self.real)

    def combine(self, function: Callable[[Any, Any], Any], other: Any, reflected: bool) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        others = other.pieces if isinstance(other, Length) else itertools.repeat(other)

        def apply(own: Any, theirs: Any) -> Any:
            return function(theirs, own) if reflected else function(own, theirs)

        result = apply(self.real, other.real)
        if function in (operator.eq, operator.ne) and self.real == other.real and not isinstance(other, Length):
            return result  # a check of a tensor that was made with this length
        try:
            pieces = tuple(map(apply, self.pieces, others))
        except ZeroDivisionError:
            pieces = ()
        if set(pieces) == {result}:
            for frame in self.watch.frames:
                frame.compared = True
        elif type(result) is int and pieces:
            return Length(result, pieces, self.watch)
        else:
            self.watch.note(Crossing.COUNTS if type(result) is bool else Crossing.COUPLES, "the number of rows")
        return result


def _method(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[[Length, Any], Any]:
    return lambda length, other: length.combine(function, other, reflected)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow"):
    setattr(Length, f"__{_name}__", _method(getattr(operator, _name), reflected=False))
    setattr(Length, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Length, f"__{_name}__", _method(getattr(operator, _name), reflected=False))

_RESHAPING = frozenset(("view", "reshape", "unflatten"))
_MAKING = frozenset(
    "zeros ones empty full new_zeros new_ones new_empty new_full expand repeat tile broadcast_to".split()  # noqa: SIM905
)
RANDOM = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like bernoulli bernoulli_ multinomial normal normal_
    uniform_ exponential_ poisson gumbel_softmax _standard_gamma _sample_dirichlet""".split()  # noqa: SIM905
)
_READING = frozenset(("__bool__", "__float__", "__int__", "__index__", "item", "tolist", "equal", "allclose"))
_POSITIONS = frozenset(("arange", "eye", "narrow", "split", "repeat_interleave", "__getitem__", "__setitem__"))


class PlainOperations(TorchFunctionMode):
    """Shows `watch` where a `Length` goes. Operations on plain tensors pass no rule of a part."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self.watch.frames:
            if name in RANDOM:
                self.watch.note(Crossing.COUPLES, "random numbers")
            elif name in _READING and type(args[0]) in (Tensor, torch.nn.Parameter):
                if not _callers_module().startswith("equishard.backends."):
                    self.watch.note(Crossing.COUNTS, "a read of a tensor's value, on which its path may depend")
            elif name not in _RESHAPING and _holds_length([*args, *kwargs.values()]):
                self._note_length(name, args)
            elif func == Tensor.data.__get__ and type(args[0]) is Tensor:  # type: ignore[attr-defined]
                self.watch.note(Crossing.COUPLES, "a use of .data, which may change a buffer unseen")
        return func(*args, **kwargs)

    def _note_length(self, name: str, args: Any) -> None:
        fills_with_it = name.endswith("full") and isinstance(args[-1], Length)
        if name in _MAKING and not fills_with_it:
            self.watch.frames[-1].sized = True
        else:
            self.watch.note(Crossing.MOVES if name in _POSITIONS else Crossing.COUPLES, "the number of rows")


def _callers_module() -> str:
    """Of the code that called the torch function that is being handled."""
    return inspect.currentframe().f_back.f_back.f_globals.get("__name__", "")  # type: ignore[union-attr]


def _holds_length(values: Iterable[Any]) -> bool:
    return any(type(value) is Length or (isinstance(value, tuple | list) and _holds_length(value)) for value in values)
