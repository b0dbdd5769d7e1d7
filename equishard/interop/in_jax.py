"""A torch function as a JAX operation: a host callback, whose backward is another one."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, ShapeDtypeStruct
from torch import Tensor

from equishard.errors import EquishardError
from equishard.interop.arrays import share_with_jax
from equishard.interop.dtypes import (
    is_differentiable,
    jax_dtype,
    narrow_indices,
    tensor_bytes,
    tensor_from_bytes,
    torch_dtype,
)
from equishard.interop.trees import Template, take_arrays

FlatFunction = Callable[..., Sequence[Tensor]]


def jax_function(torch_fn: Callable[..., Any], *, result_shapes: Any = None) -> Callable[..., Any]:
    """Return `torch_fn` as a function of JAX arrays that works under `jax.jit`, `jax.grad` and `jax.vmap`.

    It gets copies of the arrays, as CPU tensors, and runs again in backward. So it must be a pure function: no random
    draws, and no state. Without JAX's x64 mode, int64 results come back as int32 if their values fit.

    Args:
        torch_fn: a torch function or module. Its arguments and results may be nested, and values that are not arrays
            or tensors pass through unchanged. Tensors that it closes over get no gradient.
        result_shapes: the results as `jax.ShapeDtypeStruct`s, in their nesting. By default, tracing finds them by
            calling `torch_fn` on zeros.

    Example:
        softplus = interop.jax_function(torch.nn.functional.softplus)
    """
    if not callable(torch_fn):
        raise EquishardError(f"jax_function takes a torch function, not a {type(torch_fn).__name__}.")

    @functools.wraps(torch_fn, updated=())
    def in_jax(*args: Any, **kwargs: Any) -> Any:
        arrays, inputs = take_arrays((args, kwargs), Array | np.ndarray)
        for array in arrays:
            if array.dtype != np.int64:
                jax_dtype(torch_dtype(array.dtype))
            elif isinstance(array, np.ndarray):
                narrow_indices(torch.tensor(array.copy()))  # raises if JAX would change a value

        def run(*tensors: Tensor) -> tuple[list[Tensor], Template]:
            args, kwargs = inputs.fill([x.clone() for x in tensors])  # it may change them in place
            return take_arrays(torch_fn(*args, **kwargs), Tensor)

        if not any(isinstance(x, jax.core.Tracer) for x in arrays):
            with torch.no_grad():
                results, outputs = run(*(tensor_from_bytes(x, x.shape, x.dtype) for x in arrays))
            return outputs.fill([share_with_jax(narrow_indices(x.cpu()), copy=True) for x in results])
        if result_shapes is None:
            shapes, outputs = _probe(run, arrays)
            return outputs.fill(_operation(lambda *tensors: run(*tensors)[0], shapes)(*arrays))
        shapes = jax.tree.leaves(result_shapes)
        tree: Any = jax.tree.structure(result_shapes)

        def as_promised(*tensors: Tensor) -> list[Any]:
            results, outputs = _without_random_draws(run, *tensors)
            return tree.flatten_up_to(outputs.fill(results))

        return jax.tree.unflatten(tree, _operation(as_promised, shapes)(*arrays))

    return in_jax


def _probe(run: Callable[..., Any], arrays: Sequence[Any]) -> tuple[list[ShapeDtypeStruct], Template]:
    """The shapes and the nesting of the results. Traced arrays have no values yet, so zeros stand in for them."""

    def stand_in(x: Any) -> Tensor:
        return tensor_from_bytes(np.zeros(x.shape, x.dtype) if isinstance(x, jax.core.Tracer) else x, x.shape, x.dtype)

    try:
        with torch.no_grad():
            results, outputs = _without_random_draws(run, *map(stand_in, arrays))
    except EquishardError:
        raise
    except Exception as error:
        raise EquishardError(
            f"The torch function failed on zeros, which jax_function passes to learn the shapes of its results: "
            f"{error}\nIf the zeros are the cause, give the shapes as jax_function(torch_fn, result_shapes=...)."
        ) from error
    # JAX never runs a callback for empty results, so it would not notice that the real ones are not empty.
    if any(not x.numel() for x in results) and all(x.size for x in arrays):
        raise EquishardError(
            "The torch function returned an empty tensor for zeros. Under JAX's transforms, shapes must not depend on "
            "values: use a mask instead. If it is always empty, say so with jax_function(torch_fn, result_shapes=...)."
        )
    dtypes = [narrow_indices(torch.zeros((), dtype=x.dtype)).dtype for x in results]
    return [ShapeDtypeStruct(x.shape, jax_dtype(dtype)) for x, dtype in zip(results, dtypes, strict=True)], outputs


def _without_random_draws(function: Callable[..., Any], *tensors: Tensor) -> Any:
    before = torch.get_rng_state()
    result = function(*tensors)
    if not torch.equal(torch.get_rng_state(), before):
        raise EquishardError(
            "The torch function draws random numbers, so its backward would see others than its forward. Turn dropout "
            "off with .eval(), or draw the noise in JAX and pass it as an argument."
        )
    return result


def _operation(function: FlatFunction, shapes: Sequence[ShapeDtypeStruct]) -> Callable[..., list[Array]]:
    """`function`, whose results have `shapes`, with a backward that can be differentiated in its turn."""

    @jax.custom_vjp
    def operation(*arrays: Array) -> list[Array]:
        return _call_on_host(function, shapes, arrays)

    def backward(arrays: Sequence[Array], cotangents: Sequence[Array]) -> tuple[Array | None, ...]:
        arrays = [jnp.asarray(x) for x in arrays]
        varied = [index for index, x in enumerate(arrays) if is_differentiable(x)]
        floating = [index for index, x in enumerate(shapes) if is_differentiable(x)]
        pull_back = functools.partial(_pull_back, function, varied, floating)
        like_inputs = [ShapeDtypeStruct(arrays[index].shape, arrays[index].dtype) for index in varied]
        gradients = _operation(pull_back, like_inputs)(*arrays, *(cotangents[index] for index in floating))
        return tuple(map(dict(zip(varied, gradients, strict=True)).get, range(len(arrays))))

    operation.defvjp(lambda *arrays: (operation(*arrays), arrays), backward)
    return operation


def _pull_back(function: FlatFunction, varied: list[int], floating: list[int], *tensors: Tensor) -> list[Tensor]:
    """The gradients of the `varied` inputs. `tensors` are the inputs, then a cotangent for each `floating` result."""
    count, nested = len(tensors) - len(floating), any(x.requires_grad for x in tensors)
    with torch.enable_grad():
        inputs = [
            x.detach().requires_grad_() if i in varied and not nested else x for i, x in enumerate(tensors[:count])
        ]
        results, wanted = function(*inputs), [inputs[index] for index in varied]
        # torch's gradient of a complex number is the conjugate of JAX's.
        pairs = [(results[index], x.conj()) for index, x in zip(floating, tensors[count:], strict=True)]
        pairs = [(result, cotangent.to(result.device)) for result, cotangent in pairs if result.requires_grad]
        if not pairs:
            return [torch.zeros_like(x) for x in wanted]
        roots, cotangents = zip(*pairs, strict=True)
        gradients = torch.autograd.grad(roots, wanted, cotangents, create_graph=nested, materialize_grads=True)
        if nested:
            _check_twice_differentiable(gradients)
        return [x.conj() for x in gradients]


def _check_twice_differentiable(gradients: Sequence[Tensor]) -> None:
    """`torch.autograd.grad` takes the second derivative of a `once_differentiable` operation for zero."""
    waiting, seen = [x.grad_fn for x in gradients], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if node.name().endswith("::Error"):
                raise EquishardError("The torch function can be differentiated only once. Take no second derivative.")


def _call_on_host(function: FlatFunction, shapes: Sequence[ShapeDtypeStruct], arrays: Sequence[Array]) -> list[Array]:
    """The arrays cross as bytes. The callback's thread does not see `with jax.enable_x64()`, and would narrow them."""
    arrays = [jnp.asarray(x) for x in arrays]  # JAX may hand over a Python scalar
    inputs = [(x.shape, x.dtype) for x in arrays]

    def result_bytes(result: Tensor, expected: ShapeDtypeStruct) -> np.ndarray:
        if expected.dtype == np.int32:
            with jax.enable_x64(False):
                result = narrow_indices(result)
        if (result.shape, result.dtype) != (expected.shape, torch_dtype(expected.dtype)):
            raise EquishardError(
                f"The torch function returned {result.dtype}{list(result.shape)}, where JAX was promised "
                f"{expected.dtype}{list(expected.shape)}. Shapes must not depend on values; check result_shapes."
            )
        return tensor_bytes(result).copy()

    def callback(*data: Any) -> list[np.ndarray]:
        with torch.no_grad():
            results = function(*(tensor_from_bytes(x, *kind) for x, kind in zip(data, inputs, strict=True)))
        return [result_bytes(*pair) for pair in zip(results, shapes, strict=True)]

    sizes = [ShapeDtypeStruct((math.prod(x.shape) * x.dtype.itemsize,), jnp.uint8) for x in shapes]
    data = jax.pure_callback(callback, sizes, *(x.reshape(-1).view(np.uint8) for x in arrays), vmap_method="sequential")
    return [x.view(shape.dtype).reshape(shape.shape) for x, shape in zip(data, shapes, strict=True)]
