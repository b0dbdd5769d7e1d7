"""Runs a model without weights or arithmetic.

Floating-point tensors are on the meta device. Integers and booleans are real CPU tensors, because models branch on
masks, positions and routing. Where those come from floating-point values, they are made up: a router chooses its
experts in turn, and anything else is zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.hf.kernels import apply_kernels
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.recomputed import recomputed
from equishard.backends.torch.utils.trees import map_tensors, tensors_in

_CHOICES = ("topk", "sort", "argmax", "argmin", "max", "min")
_FLOAT_FACTORIES = ("empty", "zeros", "ones", "eye", "rand", "randn")
_INDEXING = ("index", "index_put", "_index_put_impl")  # with a boolean index, its values decide the shape

Observer = Callable[[str, list[Tensor], list[Tensor]], None]
"""Gets an operator's name, its inputs and its results."""


def _inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def blank(like: Tensor, device: str = "meta") -> Tensor:
    """A new tensor with the same shape, strides and dtype."""
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


class Shapes(TorchDispatchMode):
    """Inside, operators run as the module's docstring says, and `observe` sees each one that is not a view."""

    def __init__(self, observe: Observer) -> None:
        super().__init__()
        self.observe = observe
        self._known: dict[Any, Any] = {}  # torch works out many meta results in Python, which is slow in a loop

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.__name__.partition(".")[0], dict(kwargs or {})
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view":
            return operator(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        dtype = kwargs.get("dtype") or (torch.get_default_dtype() if name in _FLOAT_FACTORIES else None)
        if name == "_to_copy" and dtype in (None, args[0].dtype) and kwargs.get("device") not in (None, args[0].device):
            return args[0].detach()  # all tensors would be on one device
        if not any(tensor.is_meta for tensor in inputs) and not _inexact(dtype):
            result = operator(*args, **self._on("cpu", kwargs))
            if not name.endswith("_"):
                result = map_tensors(lambda tensor: blank(tensor) if _inexact(tensor.dtype) else tensor, result)
        elif name == "_local_scalar_dense":
            return 0.0 if _inexact(args[0].dtype) else 0
        elif name.endswith("_") and isinstance(args[0], Tensor):
            result = args[0]
        else:
            result = self._without_values(name, operator, args, self._on("meta", kwargs))
            result = map_tensors(lambda tensor: self._made_up(name, tensor, args, kwargs), result)
        self.observe(name, inputs, tensors_in(result))
        return result

    @staticmethod
    def _on(device: str, kwargs: dict[str, Any]) -> dict[str, Any]:
        return kwargs | {"device": torch.device(device)} if "device" in kwargs else kwargs

    def _without_values(self, name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "_grouped_mm":  # torch's own rule takes only bf16
            left, right = args[:2]
            groups = [len(args[2])] if left.ndim == right.ndim == 2 else left.shape[:1] * (left.ndim == right.ndim)
            return left.new_empty(*groups, left.shape[-2], right.shape[-1])
        if name in _INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1]):
            return operator(blank(args[0]), *args[1:], **kwargs)
        key = operator, _described(args), _described(list(kwargs.items()))
        if key not in self._known:
            args, kwargs = map_tensors(lambda tensor: tensor if tensor.is_meta else blank(tensor), (args, kwargs))
            self._known[key] = map_tensors(blank, operator(*args, **kwargs))
        return map_tensors(blank, self._known[key])

    @staticmethod
    def _made_up(name: str, result: Tensor, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if _inexact(result.dtype):
            return result
        if name in _CHOICES and args[0].ndim:
            place = 2 if name == "topk" else 1
            dim = args[place] if len(args) > place and isinstance(args[place], int) else kwargs.get("dim", -1)
            return torch.arange(result.numel()).remainder_(args[0].shape[dim]).view(result.shape)
        return torch.zeros(result.shape, dtype=result.dtype)


class LoneGroup(Group):
    """A group whose other ranks do not exist. `observe` sees each all-reduce."""

    observe: Observer

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Pending:
        self.observe("all_reduce", [tensor], [])
        return Pending()


class _Attention(torch.autograd.Function):
    """Allocates and saves what a fused attention operator does."""

    @staticmethod
    def forward(ctx: Any, observe: Observer, causal: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        output = q.new_empty(len(q), q.shape[-2], q.shape[-3], v.shape[-1]).transpose(1, 2)
        log_sum_exp = q.new_empty(q.shape[:-1], dtype=torch.float32)
        ctx.save_for_backward(q, k, v, output, log_sum_exp, mask)
        ctx.observe, ctx.name = observe, "causal_attention" if causal else "attention"
        observe(ctx.name, [q, k, v], [output, log_sum_exp])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs = list(ctx.saved_tensors[:3])
        grads = [torch.empty_like(tensor) for tensor in inputs]
        ctx.observe(f"{ctx.name}_backward", inputs, grads)
        return None, None, *grads, None


class AsOnDevice(TorchFunctionMode):
    """Hides the meta device from the model. Attention is fused where it would be on `device`, and dropout is off."""

    def __init__(self, observe: Observer, device: str) -> None:
        super().__init__()
        self.observe, self.device = observe, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.dropout:
            return args[0]
        if function == Tensor.device.__get__:
            return torch.device("cpu")  # autocast, for one, refuses the meta device
        if function is Tensor.split and isinstance(args[1], list) and not any(args[1]):  # made-up counts of tokens
            return args[0].tensor_split(len(args[1]), *args[2:], **(kwargs or {}))
        return (self._attend if function is F.scaled_dot_product_attention else function)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_empty(attn_mask.shape)
        learns_bias = attn_mask is not None and attn_mask.requires_grad
        if query.ndim != 4 or (self.device == "cpu" and (learns_bias or query.shape[-1] != value.shape[-1])):
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
        return _Attention.apply(self.observe, is_causal, query, key, value, attn_mask)


class _Norm(torch.autograd.Function):
    """Allocates and saves what the RMSNorm kernel does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.neg()  # like the kernel, one read and one write

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, _ = ctx.saved_tensors
        return grad * x, torch.empty_like(weight) if ctx.needs_input_grad[1] else None


def imitate_kernels(model: nn.Module, patches: Patches) -> None:
    """Make the modules that get a Triton kernel on a GPU save what the kernel saves. RoPE saves nothing either way."""
    trial, own = Patches(), {module for module in model.modules() if "forward" in vars(module)}
    apply_kernels(model, trial, torch.device("cpu"))
    fused = {module: module.forward for module in model.modules() if "forward" in vars(module) and module not in own}
    trial.undo()
    blocks = {block for _, block in find_blocks(model)}  # their fused additions save nothing either
    for module in (module for module in fused if module not in blocks):
        if not list(module.children()):
            patches.set(module, "forward", lambda x, norm=module: _Norm.apply(x, norm.weight))
        elif projections := getattr(fused[module], "projections", None):
            patches.set(module, "forward", functools.partial(_gated, module, *projections))


def _gated(module: nn.Module, down: str, ups: Sequence[str], x: Tensor) -> Tensor:
    """The kernel saves its inputs, as a bare product does, and runs again for backward."""
    return recomputed(getattr(module, down), _product, *(getattr(module, name)(x) for name in ups))


def _product(*inputs: Tensor) -> Tensor:
    gate, up = inputs if len(inputs) == 2 else inputs[0].chunk(2, -1)
    return gate * up
