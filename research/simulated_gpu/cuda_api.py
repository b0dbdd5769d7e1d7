"""Makes `torch.cuda`, and the other parts of torch that ask about a GPU, answer for the simulated one."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from equishard.backends.torch.quantized.weight import Source
from equishard.backends.torch.utils import torch_compat
from equishard.research.simulated_gpu import attention
from equishard.research.simulated_gpu.durations import Duration
from equishard.research.simulated_gpu.gpu import SimulatedGPU, allocation_of, place_of
from equishard.research.simulated_gpu.operators import Operators
from equishard.research.simulated_gpu.placement import Placement
from equishard.research.simulated_gpu.streams import Event, Stream

_HERTZ = 2e9


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `around(original, ...)`, for the rest of this process."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def patch_torch(gpu: SimulatedGPU, gpus: int) -> None:
    _patch_tensors(gpu)
    _patch_device_queries(gpu, gpus)
    _patch_streams(gpu)
    _patch_accelerator()
    _patch_generators(gpu, gpus)
    _patch_attention_queries(gpu)
    _patch_autocast()
    _enter_modes(gpu)


def _patch_tensors(gpu: SimulatedGPU) -> None:
    def on_gpu(tensor: Tensor) -> bool:
        return not gpu.thread.inside_torch and place_of(tensor) == "gpu"

    def real_device(tensor: Tensor) -> torch.device:
        with torch._C.DisableTorchFunction():
            return vars(torch._C.TensorBase)["device"].__get__(tensor)

    def resize(original: Any, storage: Any, size: int) -> Any:
        if (allocation := getattr(storage, "_allocation", None)) and size != storage.nbytes():
            allocation.resize(size)
        with gpu.bypassed():
            return original(storage, size)

    def record_stream(_: Any, tensor: Tensor, stream: Stream) -> None:
        if allocation := allocation_of(tensor):
            allocation.recorded.add(stream)

    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not str(map_location).startswith("cuda"):
            return original(file, map_location, *args, **kwargs)
        return tree_map_only(Tensor, Tensor.cuda, original(file, "cpu", *args, **kwargs))

    def group_by_device(original: Any, *args: Any) -> Any:
        groups = original(*args)
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups.items()}

    def make_wrapper(original: Any, *args: Any, **kwargs: Any) -> Tensor:
        return original(*args, **kwargs | {"device": "cpu"})

    properties = {
        "device": lambda tensor: gpu.device if on_gpu(tensor) else real_device(tensor),
        "is_cuda": on_gpu,
        "is_cpu": lambda tensor: not on_gpu(tensor) and real_device(tensor).type == "cpu",
    }
    for name, getter in properties.items():
        setattr(Tensor, name, property(getter))
    wrap(Tensor, "get_device", lambda _, tensor: gpu.device.index if on_gpu(tensor) else -1)
    wrap(Tensor, "_make_wrapper_subclass", make_wrapper)
    wrap(Tensor, "record_stream", record_stream)
    wrap(torch, "load", load)
    wrap(torch.UntypedStorage, "resize_", resize)
    wrap(torch._C, "_group_tensors_by_device_and_dtype", group_by_device)


def _patch_device_queries(gpu: SimulatedGPU, gpus: int) -> None:
    profile = gpu.profile

    def set_device(device: Any) -> None:
        gpu.device = torch.device("cuda", device if isinstance(device, int) else torch.device(device).index or 0)

    def properties(device: Any = None) -> Any:
        major, minor = profile.capability
        identity = {"name": profile.name, "uuid": f"simulated-{gpu.device.index}", "gcnArchName": profile.rocm}
        # transformers chooses how to run experts by the memory's bandwidth. These are an H100's, in kHz and bits.
        memory = {"total_memory": profile.memory, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}
        return types.SimpleNamespace(major=major, minor=minor, **memory, **identity)

    def reset_peak(device: Any = None) -> None:
        gpu.most_used = gpu.used["gpu"]

    vars(torch.cuda).update(
        is_available=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: gpus,
        current_device=lambda: gpu.device.index,
        set_device=set_device,
        device=contextlib.nullcontext,
        device_of=contextlib.nullcontext,
        get_device_name=lambda device=None: profile.name,
        get_device_capability=lambda device=None: profile.capability,
        get_device_properties=properties,
        memory_allocated=lambda device=None: gpu.used["gpu"],
        memory_reserved=lambda device=None: gpu.used["gpu"],
        max_memory_allocated=lambda device=None: gpu.most_used,
        mem_get_info=lambda device=None: (profile.memory - gpu.used["gpu"], profile.memory),
        reset_peak_memory_stats=reset_peak,
        empty_cache=lambda: None,
    )
    vars(torch._C).setdefault("_cuda_getCurrentRawStream", lambda device: 0)  # bitsandbytes reads it on import
    vars(torch.version).update(hip="7.0" if profile.rocm else None)
    wrap(torch.backends.cudnn, "version", lambda _: profile.cudnn)


def _patch_streams(gpu: SimulatedGPU) -> None:
    class CudaStream(Stream):
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__(gpu)

    class CudaEvent(Event):
        def __init__(self, *_: Any, **__: Any) -> None:
            super().__init__(gpu)

    @contextlib.contextmanager
    def on_stream(stream: Stream | None) -> Iterator[None]:
        outer, gpu.thread.stream = gpu.thread.stream, stream or gpu.thread.stream
        try:
            yield
        finally:
            gpu.thread.stream = outer

    def set_sync_debug_mode(mode: int | str) -> None:
        gpu.sync_debug_mode = mode if isinstance(mode, int) else ("default", "warn", "error").index(mode)

    vars(torch.cuda).update(
        Stream=CudaStream,
        Event=CudaEvent,
        stream=on_stream,
        current_stream=lambda device=None: gpu.current_stream(),
        default_stream=lambda device=None: gpu.default_stream,
        synchronize=lambda device=None: gpu.host_waits("synchronize", [stream.clock for stream in gpu.streams]),
        set_sync_debug_mode=set_sync_debug_mode,
        get_sync_debug_mode=lambda: gpu.sync_debug_mode,
        _sleep=lambda cycles: gpu.launch("sleep", [], Duration("sleep", cycles / _HERTZ, 0.0)),
    )


def _patch_accelerator() -> None:
    """A CUDA build of torch answers these from the driver. They get the answers of `torch.cuda`."""
    cuda = vars(torch.cuda)
    same: tuple[str, ...] = ("is_available", "device_count", "current_stream", "synchronize", "empty_cache")
    same += ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")
    vars(torch.accelerator).update(
        {name: cuda[name] for name in same},
        current_accelerator=lambda check_available=False: torch.device("cuda"),
        current_device_index=cuda["current_device"],
        set_device_index=cuda["set_device"],
        get_memory_info=cuda["mem_get_info"],
    )


def _patch_generators(gpu: SimulatedGPU, gpus: int) -> None:
    """The GPU has a random stream of its own, as a real one does, but it draws the CPU's numbers."""
    real = torch.Generator

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    class Generator(real, metaclass=AnyGenerator):  # type: ignore[misc,valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real()

    vars(torch)["Generator"] = Generator
    vars(torch.cuda).update(
        default_generators=(gpu.generator,) * gpus,
        get_rng_state=lambda device=None: gpu.generator.get_state(),
        set_rng_state=lambda state, device=None: gpu.generator.set_state(state),
        get_rng_state_all=lambda: [gpu.generator.get_state()] * gpus,
        set_rng_state_all=lambda states: gpu.generator.set_state(states[gpu.device.index]),
        manual_seed=gpu.generator.manual_seed,
        manual_seed_all=gpu.generator.manual_seed,
    )


def _patch_attention_queries(gpu: SimulatedGPU) -> None:
    def can_use(backend: str, enabled: Callable[[], bool], params: Any, debug: bool = False) -> bool:
        q, k, v, _, _, causal, _ = params
        return enabled() and attention.objection(gpu, backend, q, k, v, causal) is None

    api = torch.backends.cuda
    vars(api).update(
        SDPAParams=lambda *params: params,
        can_use_cudnn_attention=functools.partial(can_use, "cudnn", api.cudnn_sdp_enabled),
        can_use_flash_attention=functools.partial(can_use, "flash", api.flash_sdp_enabled),
        can_use_efficient_attention=functools.partial(can_use, "efficient", api.mem_efficient_sdp_enabled),
    )


def _patch_autocast() -> None:
    """The tensors are the CPU's, so CUDA's autocast is the CPU's."""

    def on_cpu(original: Any, device_type: str = "cuda", *args: Any) -> Any:
        return original("cpu" if device_type == "cuda" else device_type, *args)

    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        wrap(torch, name, on_cpu)


def _enter_modes(gpu: SimulatedGPU) -> None:
    """In this thread, in every later one, and in backward and its hooks, from which torch drops the function mode."""

    def in_modes(run: Callable[[], None]) -> None:
        with Placement(gpu), Operators(gpu):
            run()

    def start_thread(original: Any, thread: threading.Thread) -> None:
        vars(thread)["run"] = functools.partial(in_modes, thread.run)
        original(thread)

    def as_users_code(function: Any, *args: Any, **kwargs: Any) -> Any:
        entered = any(isinstance(mode, Placement) for mode in torch.overrides._get_current_function_mode_stack())
        outer = gpu.thread.inside_torch, gpu.thread.target
        gpu.thread.inside_torch, gpu.thread.target = False, None
        try:
            with contextlib.nullcontext() if entered else Placement(gpu):
                return function(*args, **kwargs)
        finally:
            gpu.thread.inside_torch, gpu.thread.target = outer

    def push_saved_tensor_hooks(original: Any, *hooks: Any) -> None:
        original(*(functools.partial(as_users_code, hook) for hook in hooks))

    def decode(original: Any, source: Source) -> Tensor:
        """It runs in the middle of an operator, and chooses a kernel by the device."""
        with torch_compat.guarded():
            return as_users_code(original, source)

    wrap(Source, "decode", decode)
    wrap(threading.Thread, "start", start_thread)
    wrap(torch.autograd, "_engine_run_backward", as_users_code)
    wrap(torch._C._autograd, "_push_saved_tensors_default_hooks", push_saved_tensor_hooks)
    Placement(gpu).__enter__()
    Operators(gpu).__enter__()
