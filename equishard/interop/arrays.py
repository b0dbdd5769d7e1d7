"""Arrays cross by DLPack, which hands over memory without a copy."""

from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from equishard.backends.torch.parts import whole
from equishard.errors import EquishardError
from equishard.interop.borrowed import borrow
from equishard.interop.dtypes import jax_dtype, narrow_indices, torch_dtype
from equishard.interop.trees import map_leaves


def to_jax(tree: Any, *, copy: bool = True) -> Any:
    """Turn each torch tensor in `tree` into a JAX array of the same dtype, on the same device.

    Without JAX's x64 mode, int64 becomes int32 if its values fit. Gradients do not cross: see `torch_function`.

    Args:
        tree: a tensor, or tensors in dicts, lists, tuples, dataclasses or JAX pytrees. Other values stay as they are.
        copy: False shares the memory of a contiguous tensor, which you must then not change while the array is in use.
            Parameters are always copied, since their optimizer changes them.

    Example:
        batch = interop.to_jax({"input_ids": ids})
    """

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        leaf = narrow_indices(whole(leaf, "to_jax"))
        return share_with_jax(
            leaf, copy or isinstance(leaf, torch.nn.Parameter) or (leaf.requires_grad and leaf.is_leaf)
        )

    return map_leaves(convert, tree)


def to_torch(tree: Any, *, copy: bool = False) -> Any:
    """Turn each JAX array in `tree` into a torch tensor of the same dtype, on the same device.

    The tensor shares the array's memory until torch first writes to it, and then moves to a copy. An array on several
    devices is gathered on the first of them. Gradients do not cross: see `jax_function`.

    Args:
        tree: an array, or arrays in dicts, lists, tuples, dataclasses or JAX pytrees. Other values stay as they are.
        copy: return plain tensors with memory of their own.

    Example:
        logits = interop.to_torch(output.logits)
    """

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Array):
            return leaf
        return share_with_torch(leaf).clone() if copy else borrow(share_with_torch(leaf))

    return map_leaves(convert, tree)


def share_with_jax(tensor: Tensor, copy: bool = False) -> Array:
    """An array on the tensor's memory, if JAX can use that as it lies. Nothing guards it."""
    jax_dtype(tensor.dtype)
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise EquishardError(f"A {kind} tensor cannot cross to JAX. Make it dense first, as with .to_dense().")
    _check_device(tensor.device)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    # JAX takes pinned memory for a GPU's, and reads the strides of empty tensors and of dimensions of length 1.
    if copy or not tensor.is_contiguous() or not tensor.numel() or tensor.is_pinned():
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
    return jax.dlpack.from_dlpack(tensor.view(-1).view(tensor.shape))


def _check_device(device: torch.device) -> None:
    if device.type == "cpu":
        return
    if device.type != "cuda":
        raise EquishardError(f"A tensor on the device {device} cannot cross to JAX. Put its data on the CPU or a GPU.")
    if jax.default_backend() != "gpu":
        raise EquishardError(
            f"This tensor is on {device}, but JAX has no GPU. Install JAX's GPU build, or move the tensor with .cpu()."
        )


def share_with_torch(array: Array) -> Tensor:
    """A tensor on the array's memory. Nothing guards it."""
    if isinstance(array, jax.core.Tracer):
        raise EquishardError(
            "An array inside jax.jit, jax.grad or jax.vmap has no memory to hand to torch. Wrap the torch code in "
            "interop.jax_function."
        )
    torch_dtype(array.dtype)
    if array.is_deleted():
        raise EquishardError("This JAX array was deleted or donated, as by an optimizer's step. Use its successor.")
    device = min(array.devices(), key=lambda device: device.id)
    if device.platform != "cpu" and not (device.platform == "gpu" and torch.cuda.is_available()):
        raise EquishardError(
            f'This array is on {device}, which torch cannot use. Move it with jax.device_put(x, jax.devices("cpu")[0]).'
        )
    with jax.enable_x64(True):  # an array may be wider than the present mode allows
        if len(array.devices()) > 1:
            array = (
                array.addressable_data(0) if array.is_fully_replicated else jax.device_put(np.asarray(array), device)
            )
        return torch.from_dlpack(array.block_until_ready())
