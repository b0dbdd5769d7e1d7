"""Every private torch call, and every name that differs between supported torch versions."""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from einops import reduce, repeat
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException
from torch._higher_order_ops.flex_attention import flex_attention
from torch.utils._python_dispatch import _disable_current_modes

from equishard.errors import EquishardError

aten = torch.ops.aten

ATTENTION_OPERATORS = (
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
)

CompilerError = TorchDynamoException

FLEX_ATTENTION = flex_attention
"""The operator behind the function of that name."""

CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
"""The attributes in which a module keeps these."""

MODULE_TABLES = frozenset(vars(torch.nn.Module())) - {"training"}
"""All that torch itself keeps among a module's attributes."""

CONVERT, SAVE_STATE = "_apply", "_save_to_state_dict"
"""The methods behind a module's `to` and `state_dict`."""

INITIALISERS = ("reset_parameters", "_reset_parameters")


def children(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table, with every name of a shared child."""
    return module._modules


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own table. Writing to it skips `register_parameter`'s checks."""
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def all_gather_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(*args, **kwargs)


def reduce_scatter_single(*args: Any, **kwargs: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(*args, **kwargs)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


@contextlib.contextmanager
def groups_made_apart(first: int, reserved: int) -> Iterator[None]:
    """Inside, a process group is made by its members alone. All ranks must enter, with the same `reserved`.

    torch names its groups by counting them, which is why it wants all ranks to make every group. Here the count moves
    on by `reserved` on all ranks, and this rank's groups take their names from the `first` of those on.

    Nor is a group split from the default one, even if `device_id` has bound that to a GPU: all ranks must join a split.
    """
    world: Any = dist.group.WORLD
    registry = dist.distributed_c10d._world
    device, count = world.bound_device_id, registry.group_count
    world.bound_device_id = None
    registry.group_count = count + first
    try:
        yield
    finally:
        world.bound_device_id = device
        registry.group_count = count + reserved


def outside_modes() -> contextlib.AbstractContextManager[Any]:
    """Inside, no dispatch mode sees the operators."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def backward_pass() -> int | None:
    """A number that names the running backward pass; None outside one. A nested pass has its own."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def backward_reaches_all() -> bool:
    """False inside `torch.autograd.grad` and `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def gradient_edge(parameter: Tensor) -> torch.autograd.graph.GradientEdge:
    with unguarded():
        return torch.autograd.graph.get_gradient_edge(parameter)


def is_captured(parameter: Tensor) -> bool:
    """Whether the running backward is a `torch.autograd.grad` that returns this leaf's gradient."""
    if not parameter.requires_grad:
        return False
    node = gradient_edge(parameter).node
    try:
        torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch declines to answer for exactly these leaves
        return True
    return False


def backward_will_run(node: Any) -> bool:
    """Whether the running backward pass reaches `node`."""
    return torch._C._will_engine_execute_node(node)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


unguarded: Any = torch._C.DisableTorchFunctionSubclass
"""A context in which tensor subclasses do not intercept torch functions."""

guarded: Any = torch._C._EnableTorchFunction
"""A context that undoes `unguarded`."""


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass whose results are plain tensors."""


def saved_tensor_hooks() -> Any:
    """Those that apply now, or None."""
    hooks: Any = torch._C._autograd
    return hooks._top_saved_tensors_default_hooks(True)


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing, offloading or a user's hooks decide how autograd saves tensors, or none may be set."""
    hooks: Any = torch._C._autograd
    return hooks._top_saved_tensors_default_hooks(True) is not None or not hooks._saved_tensors_hooks_is_enabled()


def packing_hook() -> Any:
    """The one that decides how autograd saves tensors now, or None."""
    hooks: Any = torch._C._autograd
    return (hooks._top_saved_tensors_default_hooks(True) or (None,))[0]


def past_its_check(function: Any) -> Callable[..., Any]:
    """A copy of a function of `torch.nn.functional` that runs its own code on tensor subclasses, too."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def version(tensor: Tensor) -> int:
    """How often `tensor` was changed in place."""
    with unguarded():
        return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    with unguarded():
        return [tensor._version for tensor in tensors]


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view, or else itself."""
    with unguarded():
        return tensor if tensor._base is None else tensor._base


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    with unguarded():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def storage_users(storage: torch.UntypedStorage) -> int:
    """It grows by one with each tensor on `storage`."""
    return torch._C._storage_Use_Count(storage._cdata)


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def keeping_version(tensor: Tensor) -> Any:
    """A context for an in-place operation that changes no value."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def running_node() -> Any:
    """The one whose backward is under way, or None."""
    return torch._C._current_autograd_node()


def saved_in(node: Any) -> list[Tensor]:
    """The tensors that `node` holds for backward, and their bases. No unpack hook runs."""
    slots = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    held = [one.data for slot in slots for one in (slot if isinstance(slot, tuple) else [slot]) if one is not None]
    with unguarded():
        tensors = [value for value in held if isinstance(value, Tensor)]
        return [*tensors, *(tensor._base for tensor in tensors if tensor._base is not None)]


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def in_torch_func() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def function_modes() -> list[Any]:
    """The active `TorchFunctionMode`s, the innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def add_to_each(tensors: Sequence[Tensor], amount: Tensor) -> None:
    torch._foreach_add_(list(tensors), [amount] * len(tensors))


def forward_hooks(module: torch.nn.Module, before: bool = True) -> list[Callable[..., Any]]:
    """With `before`, the pre-hooks too."""
    return [*module._forward_hooks.values(), *(module._forward_pre_hooks.values() if before else ())]


def hook_tables(module: torch.nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [*forward_hook_tables(module), module._backward_hooks, module._backward_pre_hooks]


def forward_hook_tables(module: torch.nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._forward_hooks, module._forward_pre_hooks]


def gradient_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The table that autograd reads, by the ids of the hooks' handles."""
    with unguarded():
        return tensor._backward_hooks or {}


def count_gradient_hooks(tensors: Iterable[Tensor]) -> int:
    """Of both kinds: before the gradient is accumulated, and after."""
    with unguarded():
        return sum(len(t._backward_hooks or ()) + len(t._post_accumulate_grad_hooks or ()) for t in tensors)


def post_accumulate_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    with unguarded():
        return list((tensor._post_accumulate_grad_hooks or {}).values())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def backward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return [*module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


# The attention operators take [batch, heads, tokens, dim] with grouped KV heads. Forward returns the output and its
# log-sum-exp [batch, heads, tokens]; backward takes (grad, q, k, v, out, lse) and returns (dq, dk, dv).


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, causal, scale=scale)


def cpu_backward(tensors: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal, scale=scale)


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, causal, False, scale=scale)
    return out, lse.reshape(q.shape[:3])


def cudnn_backward(tensors: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
    grad, q, k, v, out, lse = tensors
    unused = q.new_zeros((), dtype=torch.int64)  # the dropout seed and offset
    rest = (unused, unused, None, None, None, q.shape[2], k.shape[2], 0.0, causal)
    return aten._scaled_dot_product_cudnn_attention_backward(grad, q, k, v, out, lse[..., None], *rest, scale=scale)


def flash_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, False, scale=scale)[:2]


def flash_backward(tensors: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
    _, q, k, *_ = tensors
    unused = q.new_empty(2, dtype=torch.uint64)  # the dropout state
    rest = (None, None, q.shape[2], k.shape[2], 0.0, causal, unused, unused)
    return aten._scaled_dot_product_flash_attention_backward(*tensors, *rest, scale=scale)


def varlen_forward(tensors: Sequence[Tensor], edges: Tensor, longest: int, window: int | None, scale: float) -> Any:
    """What `varlen_attn` calls, on [tokens, heads, dim]. The log-sum-exp is [heads, tokens].

    Sequences start at `edges`, which ends with the number of tokens. `varlen_attn` itself cannot take a merged output
    and log-sum-exp into its backward.
    """
    settings = edges, edges, longest, longest, 0.0, True, False
    return aten._flash_attention_forward(*tensors, *settings, scale=scale, **_window(window))[:2]


def varlen_backward(tensors: Sequence[Tensor], edges: Tensor, longest: int, window: int | None, scale: float) -> Any:
    unused = tensors[0].new_empty(2, dtype=torch.uint64)  # the dropout state
    settings = edges, edges, longest, longest, 0.0, True, unused, unused
    return aten._flash_attention_backward(*tensors, *settings, scale=scale, **_window(window))


def _window(window: int | None) -> dict[str, int]:
    return {"window_size_left": -1 if window is None else window - 1, "window_size_right": 0}


def efficient_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
    k, v = (_repeat_heads(t, q.shape[1]) for t in (k, v))
    out, lse, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse[..., : q.shape[2]]


def efficient_backward(tensors: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
    grad, q, k, v, out, lse = tensors
    if not torch.version.hip:  # NVIDIA's kernel reads whole groups of 32
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf)
    unused = q.new_zeros((), dtype=torch.int64)  # the dropout seed and offset
    repeated = (_repeat_heads(t, q.shape[1]) for t in (k, v))
    dq, *dkv, _ = aten._scaled_dot_product_efficient_attention_backward(
        grad, q, *repeated, None, out, lse, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
    )
    return dq, *(reduce(t, "b (kv group) t d -> b kv t d", "sum", kv=k.shape[1]) for t in dkv)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    """The efficient operator takes no grouped heads."""
    return repeat(x, "b kv t d -> b t (kv group) d", group=heads // x.shape[1]).contiguous().transpose(1, 2)


def require(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds. On a GPU the device asserts instead, so that the host need not wait."""
    if not condition.is_cpu:
        torch._assert_async(condition, message)
    elif not condition:
        raise EquishardError(message)


@contextlib.contextmanager
def same_compiled_graphs() -> Iterator[None]:
    """Inside, a call gets the oldest compiled graph that fits it, not the last used. A rerun so gets its forward's."""
    frames: Any = torch._C._dynamo.eval_frame
    frames._set_lru_cache(False)
    try:
        yield
    finally:
        frames._set_lru_cache(True)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def mark_stepped(optimizer: Any) -> None:
    """Keeps its schedulers from warning that it has not stepped, when another steps in its place."""
    optimizer._opt_called = True


SCHEDULERS_ATTRIBUTES = frozenset(("step", "_opt_called"))
"""What a scheduler sets on its optimizer."""


def share_step_hooks(plain: Any, other: Any) -> None:
    """`other` runs the hooks that `plain` has around its step, now or later."""
    other._optimizer_step_pre_hooks = plain._optimizer_step_pre_hooks
    other._optimizer_step_post_hooks = plain._optimizer_step_post_hooks


def forget_gradient_node(parameter: Tensor) -> None:
    """A graph that is still alive keeps a parameter's gradient node, and with it the old shape.

    torch makes a new node when `.data` changes its dtype. The parameter is left without values.
    """
    parameter.data = parameter.new_empty(0, dtype=torch.float64 if parameter.dtype != torch.float64 else torch.float32)


def make_wrapper(kind: Any, values: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """A tensor of the subclass `kind` that has no memory, with the dtype and device of `values`."""
    # A view is an inference tensor only if its base is one.
    same_mode = torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()
    with contextlib.nullcontext() if values.is_inference() else same_mode:
        wrapper = kind._make_wrapper_subclass(kind, shape, strides, dtype=values.dtype, device=values.device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)  # else an extension's kernel would write to address 0
    return wrapper


def empty_wrapper(kind: Any, shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """`make_wrapper`, for a tensor that stands for no other. It is never an inference tensor."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        wrapper = kind._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def reshape_wrapper(wrapper: Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Below autograd."""
    with torch._C._DisableTorchDispatch():
        wrapper.as_strided_(shape, strides)


def arguments_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by name, with its defaults."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes in place."""
    if not op._schema.is_mutable:
        return []
    given = arguments_of(op, args, kwargs)
    values = [given.get(one.name) for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, Tensor)]


def reads_values(op: Any) -> bool:
    """Whether an operator hands values to Python, as its result or as a shape."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def is_composite(op: Any) -> bool:
    """Whether an operator is only a sequence of others."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), torch._C.DispatchKey.CompositeImplicitAutograd)


def in_autograd_function() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_of(node: Any) -> type | None:
    """The `torch.autograd.Function` that made a node of the graph. None for torch's own operators."""
    return getattr(node, "_forward_cls", None)


def is_held_by_python(reference: weakref.ref[Tensor]) -> bool:
    """Whether a tensor is alive for another reason than that autograd has saved it, or that it has a view."""
    unheld = torch.empty(0, device="cpu")
    return reference() is not None and _holders(reference) >= _holders(weakref.ref(unheld))


def _holders(reference: weakref.ref[Any]) -> int:
    """While C++ has several references to a tensor, it holds one to the Python object."""
    with unguarded():
        return sys.getrefcount(reference()) - (reference()._use_count() > 1)  # type: ignore[union-attr]


CALL = "_call_impl"
"""The method that runs a module's hooks around its `forward`."""


def module_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Of all four kinds."""
    return [*forward_hooks(module), *module._backward_hooks.values(), *module._backward_pre_hooks.values()]


def global_module_hooks() -> list[Callable[..., Any]]:
    tables = torch.nn.modules.module
    if not tables._has_any_global_hook():
        return []
    forward = [*tables._global_forward_hooks.values(), *tables._global_forward_pre_hooks.values()]
    return [*forward, *tables._global_backward_hooks.values(), *tables._global_backward_pre_hooks.values()]


@contextlib.contextmanager
def as_default_group(group: dist.ProcessGroup) -> Iterator[None]:
    registry = dist.distributed_c10d._world
    before, registry.default_pg = registry.default_pg, group
    try:
        yield
    finally:
        registry.default_pg = before


def collectives_started(group: Any) -> int:
    """How many this rank has started in `group`, on any device."""
    backends = [group._get_backend(device) for device in group._device_types]
    return sum(backend._get_sequence_number_for_group() for backend in backends if backend.name() in ("gloo", "nccl"))


def wait_for_collective(results: Any) -> None:
    """`results` are those of a `c10d` operator."""
    for result in results if isinstance(results, tuple) else (results,):
        if isinstance(result, torch.ScriptObject) and (work := dist.Work.unbox(result)) is not None:
            work.wait()
