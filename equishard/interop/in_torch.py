"""A JAX function as an operation of torch's autograd."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from equishard.backends.torch.parts import whole
from equishard.errors import EquishardError
from equishard.interop.arrays import share_with_jax, share_with_torch
from equishard.interop.dtypes import DTYPES, is_differentiable, narrow_indices
from equishard.interop.trees import Template, take_arrays


def torch_function(jax_fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `jax_fn` as a function of torch tensors that torch's autograd can differentiate, to any order.

    Inputs are not copied, and the results are new tensors. As with torch's own operations, backward raises if an input
    was changed in place. Without JAX's x64 mode, int64 inputs arrive as int32 if their values fit.

    Args:
        jax_fn: a JAX function; pass `jax.jit(f)` to compile it. Its arguments and results may be nested, and values
            that are not tensors or arrays pass through unchanged. Arrays that it closes over get no gradient.

    Example:
        interop.torch_function(jax.nn.gelu)(x).sum().backward()
    """
    if not callable(jax_fn):
        raise EquishardError(f"torch_function takes a JAX function, not a {type(jax_fn).__name__}.")

    @functools.wraps(jax_fn, updated=())
    def in_torch(*args: Any, **kwargs: Any) -> Any:
        tensors, inputs = take_arrays((args, kwargs), Tensor)
        tensors = whole(list(tensors), "a JAX function")
        varied = [index for index, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
        call = _Call(jax_fn, inputs, varied)
        # A sharded parameter gives its whole value to torch's functions, but `apply` is not one of them.
        outputs = _Operation.apply(call, *(narrow_indices(x.view_as(x) if _is_subclass(x) else x) for x in tensors))
        return call.outputs.fill(outputs)

    return in_torch


def _is_subclass(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and tensor.layout == torch.strided


@dataclass
class _Call:
    """One call of a JAX function. `varied` lists the inputs that need a gradient, and `outputs` is set by `run`."""

    function: Callable[..., Any]
    inputs: Template
    varied: list[int]
    outputs: Template = Template(None)  # noqa: RUF009

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        args, kwargs = self.inputs.fill(arrays)
        results, self.outputs = take_arrays(self.function(*args, **kwargs), Array)
        return results

    def linearize(self, arrays: Sequence[Array]) -> tuple[list[Array], Any]:
        """The results, and the pullback from cotangents of the floating ones to those of the varied inputs."""

        def floating_results(*varied: Array) -> tuple[list[Array], list[Array]]:
            changed = dict(zip(self.varied, varied, strict=True))
            results = self.run([changed.get(index, x) for index, x in enumerate(arrays)])
            return [x for x in results if is_differentiable(x)], results

        _, pullback, results = jax.vjp(floating_results, *(arrays[index] for index in self.varied), has_aux=True)
        return results, pullback


def _pull_back(pullback: Any, cotangents: Sequence[Array]) -> list[Array]:
    """torch's gradient of a complex number is the conjugate of JAX's."""

    def conjugate(arrays: Sequence[Array]) -> list[Array]:
        return [x.conj() if jnp.iscomplexobj(x) else x for x in arrays]

    return conjugate(pullback(conjugate(cotangents)))


def _is_large_and_local(value: Any) -> bool:
    return isinstance(value, Array) and value.dtype in DTYPES.values() and value.size > 1 and len(value.devices()) == 1


class _Operation(torch.autograd.Function):
    """Saves JAX's residuals as torch tensors, so that they are freed, checkpointed and offloaded like any others."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        arrays = [share_with_jax(x) for x in tensors]
        results, pullback = call.linearize(arrays) if call.varied else (call.run(arrays), None)
        residuals, ctx.pullback = jax.tree.flatten(jax.block_until_ready(pullback))
        saved, ctx.constants, ctx.places = list(tensors), {}, {}
        inputs = {id(x): index for index, x in enumerate(arrays)}
        for index, value in enumerate(residuals):
            if id(value) in inputs:  # backward reads the tensor itself, which ZeRO may have freed and gathered again
                ctx.places[index] = inputs[id(value)], value.sharding
            elif _is_large_and_local(value):
                ctx.places[index] = len(saved), value.sharding
                saved.append(share_with_torch(value))
            else:
                ctx.constants[index] = value
        ctx.save_for_backward(*saved)
        ctx.call, ctx.count, ctx.x64 = call, len(tensors), jax.dtypes.canonicalize_dtype(np.float64) == np.float64
        ctx.floating = [is_differentiable(x) for x in results]
        ctx.shardings = [x.sharding for x in results if is_differentiable(x)]
        outputs = tuple(share_with_torch(x).clone() for x in results)
        ctx.mark_non_differentiable(*(x for x, floating in zip(outputs, ctx.floating, strict=True) if not floating))
        return outputs

    @staticmethod
    def backward(ctx: Any, *all_cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        cotangents = [x for x, floating in zip(all_cotangents, ctx.floating, strict=True) if floating]
        with jax.enable_x64(ctx.x64):  # backward may run in another thread, or after a `with` block has ended
            if torch.is_grad_enabled():  # create_graph: the gradient is itself a JAX function of the inputs
                gradient = torch_function(lambda inputs, cotangents: _pull_back(call.linearize(inputs)[1], cotangents))
                gradients = gradient(saved[: ctx.count], cotangents)
            else:
                values = ctx.constants | {i: _placed(saved[at], where) for i, (at, where) in ctx.places.items()}
                pullback = jax.tree.unflatten(ctx.pullback, [values[index] for index in range(len(values))])
                arrays = _pull_back(pullback, [_placed(*pair) for pair in zip(cotangents, ctx.shardings, strict=True)])
                gradients = [share_with_torch(x).clone() for x in arrays]
        by_input = {index: x.to(saved[index].device) for index, x in zip(call.varied, gradients, strict=True)}
        return None, *(by_input.get(index) for index in range(ctx.count))


def _placed(tensor: Tensor, sharding: jax.sharding.Sharding) -> Array:
    array = share_with_jax(tensor)
    return array if array.sharding == sharding else jax.device_put(array, sharding)
