"""Runs each ATen operator as the GPU would: checks its devices, queues it on a stream, and places its results."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from equishard.backends.torch.utils import torch_compat
from equishard.research.simulated_gpu import attention
from equishard.research.simulated_gpu.durations import Duration, bytes_of
from equishard.research.simulated_gpu.gpu import (
    HUGE,
    Place,
    SimulatedGPU,
    accesses,
    allocation_of,
    byte_range,
    is_wrapper,
    place_of,
    storage_of,
)

_READ_BACK = {"_local_scalar_dense", "equal", "is_nonzero", "allclose"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_METADATA = {"_unsafe_view", "set_", "is_set_to", "is_same_size", "_has_compatible_shallow_copy_type", "resize_"}
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "_grouped_mm": 0}  # the left factor's position
_OVERWRITING = {"copy_", "fill_", "zero_"}
_PICKING = {"embedding", "index_select", "gather", "index", "nll_loss_forward", "nll_loss_backward"}
"""These read only a few elements of their largest argument."""


class _Kind(NamedTuple):
    name: str
    arguments: list[str]
    written: list[str]
    launches: bool
    reads: bool
    random: bool


@functools.cache
def _kind(operator: Any) -> _Kind:
    name, arguments = operator.overloadpacket.__name__, operator._schema.arguments
    written = [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    metadata = operator.is_view or name in _METADATA or torch.Tag.inplace_view in operator.tags
    return _Kind(
        name,
        [argument.name for argument in arguments],
        written,
        launches=not (metadata or name in _UNWRITTEN),
        reads=not (name.endswith("_like") or name.startswith("new_")),
        random=torch.Tag.nondeterministic_seeded in operator.tags,
    )


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [tensor for value in values for tensor in tensors_in(value)] if isinstance(values, list | tuple) else []


class Operators(TorchDispatchMode):
    def __init__(self, gpu: SimulatedGPU) -> None:
        super().__init__()
        self.gpu = gpu
        self._blanks: dict[Any, Any] = {}  # torch works out many meta results in Python, which is slow

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # the subclass goes first, and its own operators come back here
        if operator.is_view and torch_compat.is_composite(operator):  # such as a reshape, which may copy
            with self, torch._C.DisableTorchFunction():
                return operator.decompose(*args, **(kwargs or {}))
        kind, thread = _kind(operator), self.gpu.thread
        outer, thread.inside_torch = thread.inside_torch, True
        try:
            with torch._C.DisableTorchFunction():
                return (
                    operator(*args, **(kwargs or {}))
                    if operator.is_view
                    else self._run(operator, kind, args, kwargs or {})
                )
        finally:
            thread.inside_torch = outer

    def _run(self, operator: Any, kind: _Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        gpu, thread = self.gpu, self.gpu.thread
        given = dict(zip(kind.arguments, args, strict=False)) | kwargs
        inputs, written = tensors_in(list(given.values())), tensors_in([given.get(name) for name in kind.written])
        read = inputs if kind.reads else []
        on_gpu = any(place_of(tensor) == "gpu" for tensor in inputs)
        if inputs:
            thread.inherited = "gpu" if on_gpu else "host"
        place: Place = thread.target or thread.inherited
        if kind.launches:
            self._check_not_freed(kind.name, read)
        if kind.name == "copy_" and on_gpu and place_of(args[0]) != place_of(args[1]):
            return self._copy(args[0], args[1], given.get("non_blocking", False))
        if on_gpu and kind.launches and kind.reads:
            self._check_devices(kind.name, given, inputs, written)

        result = self._compute(operator, kind, given, args, kwargs, inputs, on_gpu or place == "gpu")
        known = [storage_of(tensor) for tensor in inputs]
        made = [t for t in tensors_in(result) if not any(storage_of(t) is storage for storage in known)]
        for tensor in made:
            gpu.allocate(tensor, place)
            if kind.name in _UNWRITTEN and place == "gpu" and tensor.is_floating_point() and self._has_values([tensor]):
                tensor.fill_(torch.nan)  # so that reading what nothing wrote shows
        for tensor in written:
            if (allocation := allocation_of(tensor)) and allocation.size < storage_of(tensor).nbytes():
                allocation.resize(storage_of(tensor).nbytes())
        if kind.launches and (place == "gpu" or (on_gpu and kind.reads)):
            duration = self._duration(kind.name, given, args, _bytes_moved(kind.name, given, read, written + made))
            gpu.launch(kind.name, accesses(read, False) + accesses(written + made, True), duration)
            if _waits(kind.name, given):
                gpu.host_waits(kind.name)
        elif kind.launches:
            gpu.host_touches(accesses(read, False) + accesses(written, True))
            gpu.timeline.spend_on_host(gpu.durations.on_host(_bytes_moved(kind.name, given, read, written + made)))
        return result

    def _duration(self, name: str, given: dict[str, Any], args: Any, moved: int) -> Duration:
        gpu = self.gpu
        if name in attention.TIMED:
            return attention.duration(gpu, name, given)
        if name not in _PRODUCTS:
            return gpu.durations.memory_bound(moved)
        left, right = args[_PRODUCTS[name] :][:2]
        if left.shape[-1] == 1:  # an outer product, as of positions and frequencies, sums nothing
            return gpu.durations.memory_bound(moved)
        flops = 2 * left.numel() * right.shape[-1]
        gpu.report.product_flops += flops
        return gpu.durations.product(flops, moved, left.dtype)

    def _compute(
        self, operator: Any, kind: _Kind, given: Any, args: Any, kwargs: Any, inputs: list[Tensor], on_gpu: bool
    ) -> Any:
        if kind.name in attention.OPERATORS:
            return attention.run(self.gpu, operator, given, self._has_values(inputs))
        if not on_gpu:
            skipped = kind.launches and not self.gpu.values and _is_huge(kind, given, inputs)
            return self._without_values(operator, kind, given, args, kwargs) if skipped else operator(*args, **kwargs)
        if kind.name == "_assert_async" and not self.gpu.values:  # it may check a sample of what was never computed
            return None
        size = given.get("size")
        if kind.name in _PRODUCTS:  # an adapter's thin factors have a large product
            left, right = args[_PRODUCTS[kind.name] :][:2]
            size = [*left.shape[:-1], right.shape[-1]]
        if kind.launches and not self._has_values(inputs, size) and not _waits(kind.name, given):
            return self._without_values(operator, kind, given, args, kwargs)
        if kind.name in _PRODUCTS and "out_dtype" in given:  # the CPU lacks these
            factors = [tensor.to(given["out_dtype"]) for tensor in tensors_in(args)]
            return getattr(torch, kind.name)(*factors, **{k: v for k, v in kwargs.items() if k != "out_dtype"})
        if kind.name == "histc" and not args[0].is_floating_point():  # the CPU takes only floats
            return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        with self._gpu_generator() if kind.random and given.get("generator") is None else contextlib.nullcontext():
            return operator(*args, **kwargs)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
        """Between the host and the GPU. Only a copy from or to pinned memory can leave the host free."""
        gpu, inward = self.gpu, place_of(target) == "gpu"
        duration = gpu.durations.copy(target.nbytes, inward)
        gpu.launch(duration.kind, accesses([source], False) + accesses([target], True), duration)
        gpu.report.bytes_to_device += target.nbytes * inward
        gpu.report.bytes_to_host += target.nbytes * (not inward)
        if not non_blocking:
            gpu.host_waits("a blocking copy")
        elif place_of(source if inward else target) == "host":  # the driver stages it, which need not drain the stream
            gpu.host_waits("a copy with pageable memory", [] if inward else None, debugged=False)
        return target.copy_(source) if self._has_values([target]) else target

    def _check_devices(self, name: str, given: Any, inputs: list[Tensor], written: list[Tensor]) -> None:
        """As in torch, a scalar and the indices of a GPU tensor may be on the host."""
        indices = tensors_in(given["indices"]) if name in _INDEXING else []
        for tensor in inputs:
            excused = any(tensor is index for index in indices) or (
                not tensor.ndim and not any(tensor is t for t in written)
            )
            if place_of(tensor) != "gpu" and not excused and not tensor.is_sparse and not tensor.is_meta:
                self.gpu.fail(
                    "mixed devices",
                    f"Expected all tensors to be on the same device, but {name} got one of shape "
                    f"{list(tensor.shape)} on the host",
                )

    def _check_not_freed(self, name: str, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (
                (allocation := allocation_of(tensor))
                and not allocation.size
                and byte_range(tensor)[1]
                and tensor.numel()
            ):
                self.gpu.fail("use after free", f"{name} got a tensor whose storage was resized to 0")

    def _has_values(self, tensors: list[Tensor], size: Any = None) -> bool:
        """`size` is that of the result, for an operator that is given one."""
        large_result = isinstance(size, list) and torch.Size(size).numel() >= HUGE
        return self.gpu.values or (self.gpu.has_values(tensors) and not large_result)

    def _without_values(self, operator: Any, kind: _Kind, given: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """Results of the right shapes, in memory that is never touched and so costs nothing."""

        def blank(tensor: Tensor, device: str = "meta") -> Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

        def on_cpu(tensor: Tensor) -> Tensor:
            result = blank(tensor, "cpu")
            return result.zero_() if self.gpu.has_values([result]) else result

        if kind.written:
            return given[kind.written[0]] if operator._schema.returns else None
        key = operator, _described(args), _described(list(kwargs.items()))
        if key not in self._blanks:
            args, kwargs = tree_map_only(Tensor, blank, (args, kwargs))
            self._blanks[key] = operator(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        result = tree_map_only(Tensor, on_cpu, self._blanks[key])
        if kind.name == "topk" and self.gpu.has_values([picks := result[1]]):  # so a router loads its experts evenly
            picks.copy_(torch.arange(picks.numel()).view(picks.shape) % given["self"].shape[given.get("dim", -1)])
        return result

    @contextlib.contextmanager
    def _gpu_generator(self) -> Iterator[None]:
        host_state = torch.default_generator.get_state()
        torch.default_generator.set_state(self.gpu.generator.get_state())
        try:
            yield
        finally:
            self.gpu.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host_state)


def _waits(name: str, given: dict[str, Any]) -> bool:
    """Whether the host must read a result, or copy indices from pageable memory, to go on."""
    if name in _INDEXING:
        indices = tensors_in(given["indices"])
        fills = name != "index" and given["values"].numel() == 1 and place_of(given["values"]) != "gpu"
        return any(place_of(index) != "gpu" or (index.dtype == torch.bool and not fills) for index in indices)
    counted = name == "repeat_interleave" and given.get("output_size") is None
    return name in _READ_BACK or name in _SIZED_BY_VALUES or counted


def _is_huge(kind: _Kind, given: dict[str, Any], inputs: list[Tensor]) -> bool:
    """Whether work on the host is as large as an offloaded optimizer's."""
    written = sum(t.numel() for t in tensors_in([given.get(name) for name in kind.written]))
    sizes = [math.prod(given.get("size") or ()), *(t.numel() for t in inputs if t.is_floating_point())]
    return max(written, *sizes) >= HUGE


def _bytes_moved(name: str, given: dict[str, Any], read: list[Tensor], written: list[Tensor]) -> int:
    unread = [given.get("out"), given.get("self") if name in _OVERWRITING else None]
    sizes = [bytes_of(tensor) for tensor in read if not any(tensor is other for other in unread)]
    stored = sum(map(bytes_of, written))
    if name in _PICKING:
        sizes[sizes.index(max(sizes))] = 0 if name.startswith("nll_loss") else stored
    if name == "_fused_adamw_":  # its schema says that it writes the gradients, which it does only to unscale them
        stored -= sum(map(bytes_of, given["grads"]))
    return sum(sizes) + stored


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
