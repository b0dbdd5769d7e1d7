"""Triton's own interpreter, with bf16 arithmetic, and with many programs run in lockstep.

The stock interpreter runs one program at a time, and spends most of its time in Python. Here every value has a leading
axis over programs, so one pass through the kernel serves them all. Programs that disagree on a branch or a loop count
are undone, split by their answers, and run again. A kernel that uses an operation with no lockstep form, such as an
atomic or a scan, runs one program at a time. Making an `Interpreter` changes Triton for the whole process.
"""

import builtins
import dataclasses
import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Protocol

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

_TOGETHER = 256  # programs in one pass
_NOT_IN_LOCKSTEP = (
    *("atomic_cas", "atomic_rmw", "cat", "gather", "histogram", "unsplat", "print"),
    *("make_block_ptr", "make_tensor_descriptor"),
)


class Memory(Protocol):
    def locate(
        self, addresses: NDArray[np.uint64], dtype: np.dtype, write: bool
    ) -> tuple[NDArray[Any], NDArray[Any]]: ...


class _Diverged(Exception):
    """The programs need different paths. Those with equal `answers` can stay together."""

    def __init__(self, answers: NDArray[Any]) -> None:
        self.answers = answers


class _NoLockstep(Exception):
    pass


def _refuse_lockstep(*_: Any, **__: Any) -> NoReturn:
    raise _NoLockstep


def _numpy_dtype(dtype: Any) -> np.dtype:
    return np.dtype(np.uint64) if dtype.is_ptr() else _element_dtype(dtype)


@functools.cache
def _element_dtype(dtype: Any, stock_dtype: Callable[[Any], np.dtype] = stock._get_np_dtype) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16) if dtype == tl.bfloat16 else stock_dtype(dtype)


def _uniform(values: NDArray[Any]) -> Any:
    if values.size > 1 and (values != values.flat[0]).any():
        raise _Diverged(values.ravel())
    return values.flat[0]


class _OneProgram(stock.InterpreterBuilder):
    """Adds bf16, and sends loads and stores through `memory`."""

    memory: Memory

    def __init__(self) -> None:
        super().__init__()
        self.options: Any = dataclasses.replace(self.options, sanitize_overflow=False)
        self.undo: list[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = []

    def get_bf16(self, value: float) -> Any:
        return TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return TensorHandle(source.data.astype(_numpy_dtype(dtype.scalar)), dtype.scalar)

    def create_dot(self, left: Any, right: Any, total: Any, *_: Any) -> Any:
        wide = total.data.dtype
        return TensorHandle(left.data.astype(wide) @ right.data.astype(wide) + total.data, total.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *_: Any, **__: Any) -> Any:
        element = pointers.get_element_ty()
        addresses, wanted = np.broadcast_arrays(pointers.data, mask.data.astype(bool, copy=False))
        result = np.empty(addresses.shape, _numpy_dtype(element))
        if other is None:  # undefined on a GPU
            result[...] = np.nan if element.is_floating() else 0
        else:
            addresses, wanted, fill = np.broadcast_arrays(addresses, wanted, other.data)
            result = fill.astype(result.dtype, order="C")
        if wanted.any():
            values, indices = self.memory.locate(addresses[wanted], result.dtype, write=False)
            result[wanted] = values[indices]
        return TensorHandle(result, element)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *_: Any) -> None:
        addresses, new, wanted = np.broadcast_arrays(pointers.data, value.data, mask.data.astype(bool, copy=False))
        if wanted.any():
            values, indices = self.memory.locate(addresses[wanted], new.dtype, write=True)
            self.undo.append((values, indices, values[indices]))
            values[indices] = new[wanted]

    def create_atomic_rmw(self, operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        if mask.data.any():
            self.memory.locate(pointers.data[mask.data.astype(bool)], value.data.dtype, write=True)
        return super().create_atomic_rmw(operation, pointers, value, mask, *rest)


class _Lockstep(_OneProgram):
    """A value of Triton's shape `s` is an array of the shape [programs or 1, *s]."""

    programs: NDArray[np.int32]  # [programs, 3]

    def __init__(self) -> None:
        super().__init__()
        for name in _NOT_IN_LOCKSTEP:
            setattr(self, f"create_{name}", _refuse_lockstep)

    def create_get_program_id(self, axis: int) -> Any:
        return TensorHandle(self.programs[:, axis], tl.int32)

    def create_make_range(self, *arguments: Any) -> Any:
        return TensorHandle(np.arange(*arguments[-2:], dtype=np.int32)[None], tl.int32)

    def create_splat(self, block_type: Any, scalar: Any) -> Any:
        data = scalar.data.astype(_numpy_dtype(scalar.dtype.scalar)).reshape(-1, *[1] * len(block_type.shape))
        return self.create_broadcast(TensorHandle(data, scalar.dtype.scalar), block_type.shape)

    def create_broadcast(self, value: Any, shape: Iterable[int]) -> Any:
        return TensorHandle(np.broadcast_to(value.data, (len(value.data), *map(int, shape))), value.dtype.scalar)

    def create_expand_dims(self, value: Any, axis: int) -> Any:
        return TensorHandle(np.expand_dims(value.data, axis + 1), value.dtype.scalar)

    def create_reshape(self, value: Any, shape: Iterable[int], *_: Any) -> Any:
        return TensorHandle(value.data.reshape(len(value.data), *map(int, shape)), value.dtype.scalar)

    def create_trans(self, value: Any, order: Iterable[int]) -> Any:
        return TensorHandle(value.data.transpose(0, *(axis + 1 for axis in order)), value.dtype.scalar)

    def create_join(self, left: Any, right: Any) -> Any:
        return TensorHandle(np.stack(np.broadcast_arrays(left.data, right.data), -1), left.dtype.scalar)

    def reduce(self, value: Any, axis: int | None, combine: Any, keep_dims: bool = False, **_: Any) -> Any:
        folds: dict[Any, Any] = {
            tl.standard._sum_combine.fn: np.add,
            tl.standard._elementwise_max.fn: np.fmax,
            tl.standard._elementwise_min.fn: np.fmin,
        }
        if combine.fn not in folds:
            raise _NoLockstep
        data = value.handle.data
        axes = tuple(range(1, data.ndim)) if axis is None else int(axis) % (data.ndim - 1) + 1
        data = folds[combine.fn].reduce(data, axes, keepdims=bool(keep_dims)).astype(data.dtype)
        kind = tl.block_type(value.dtype, list(data.shape[1:])) if data.ndim > 1 else value.dtype
        return tl.tensor(TensorHandle(data, value.dtype), kind)


def _range(start: Any, stop: Any = None, step: Any = 1, **_: Any) -> Iterable[Any]:
    """Programs stay together in a loop of equal length, even if each starts elsewhere."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(start, tl.tensor):
        return builtins.range(start, stop, step)
    first, end, stride = (v.handle.data if isinstance(v, tl.tensor) else int(v) for v in (start, stop, step))
    return (start + index * step for index in builtins.range(_uniform(np.maximum(-((first - end) // stride), 0))))


class Interpreter:
    def __init__(self) -> None:
        self._one, self._lockstep = _OneProgram(), _Lockstep()
        self._rewritten: dict[Any, Callable[..., Any]] = {}
        stock._get_np_dtype = lambda dtype: _numpy_dtype(dtype.scalar)
        vars(stock)["TritonSemantic"] = lambda _: stock.interpreter_semantic  # 3.6 makes one for each builtin
        stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        stock_reduce, stock_scan = tl.core.reduce, tl.core.associative_scan
        for module in (tl, tl.core):
            module.range = _range
            module.reduce = lambda *a, **k: (self._lockstep.reduce if self._in_lockstep else stock_reduce)(*a, **k)
            module.associative_scan = lambda *a, **k: (_refuse_lockstep if self._in_lockstep else stock_scan)(*a, **k)
        tl.tensor.__index__ = lambda tensor: int(_uniform(tensor.handle.data))
        tl.tensor.__bool__ = lambda tensor: tensor.type.is_block() or bool(_uniform(tensor.handle.data != 0))
        tl.tensor.T = property(tl.trans)
        triton.JITFunction.__call__ = lambda function, *a, **k: self._python(function)(*a, **k)
        triton.JITFunction.__get__ = lambda function, owner, _: (
            function if owner is None else functools.partial(function, owner)
        )

    @property
    def _in_lockstep(self) -> bool:
        return stock.interpreter_semantic.builder is self._lockstep

    def launch(self, kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], memory: Memory) -> None:
        constant = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
        values = {name: value if name in constant else stock._implicit_cvt(value) for name, value in arguments.items()}
        grid, function = (*grid, 1, 1)[:3], self._python(kernel)
        for builder in (self._one, self._lockstep):
            builder.set_grid_dim(*grid)
            builder.memory = memory
        programs = np.indices(grid, np.int32).reshape(3, -1).T
        waiting = [programs[first : first + _TOGETHER] for first in range(0, len(programs), _TOGETHER)]
        with np.errstate(all="ignore"):
            while waiting:
                waiting += self._run_together(functools.partial(function, **values), waiting.pop())

    def _run_together(self, call: Callable[[], None], programs: NDArray[np.int32]) -> list[NDArray[np.int32]]:
        """Returns the groups of programs that are still to run."""
        builder = stock.interpreter_semantic.builder = self._lockstep
        builder.programs, builder.undo = programs, []
        try:
            call()
            return []
        except (_Diverged, _NoLockstep) as stop:
            for values, indices, old in reversed(builder.undo):
                values[indices] = old
            if isinstance(stop, _Diverged):
                return [programs[stop.answers == answer] for answer in np.unique(stop.answers)]
        stock.interpreter_semantic.builder = self._one
        for program in programs:
            self._one.set_grid_idx(*program)
            self._one.undo = []
            call()
        return []

    def _python(self, kernel: Any) -> Callable[..., Any]:
        """The kernel as a Python function, in which `range` is the lockstep one."""
        if kernel.fn not in self._rewritten:
            function = stock.FunctionRewriter(kernel.fn).rewrite_ast()
            namespace = function.__globals__ | {"range": _range}
            own = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
            own.__kwdefaults__ = function.__kwdefaults__
            self._rewritten[kernel.fn] = own
        return self._rewritten[kernel.fn]
