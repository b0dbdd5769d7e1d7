"""The edges of a model under a plan's precision: inputs are cast, and the gradients of results get the loss scale."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.backends.torch.zero.engine import Engine


def cast_inputs(engine: Engine, inputs: Any, outermost: bool) -> Any:
    """`inputs` in the plan's precision. The gradients of those that come from outside are freed of the loss scale."""

    def cast(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        original = dtype = tensor.dtype
        if engine.plan.precision and tensor.ndim > 1:  # vectors are time steps, weights or targets, not activations
            dtype = DTYPES[engine.plan.precision]
        if outermost and engine.scaler.dynamic and tensor.requires_grad:
            return linear_map(tensor, lambda x: x.to(dtype), lambda g: (g.float() / engine.loss_scale).to(original))
        return tensor.to(dtype)

    return map_tensors(cast, inputs)


def widen_results(results: Any) -> Any:
    """In fp16, the gradient of a loss computed from the results would underflow before it was scaled."""
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor, results)


def precise_parameters(model: nn.Module) -> set[int]:
    """The ids of those that stay out of 16 bits, because they meet buffers, and those keep their dtype."""
    found = {id(p) for module in model.modules() if isinstance(module, BATCH_NORMS) for p in module.parameters()}
    for module in model.modules():
        if isinstance(module, ParametrizationList) and next(module.buffers(), None) is not None:
            found |= set(map(id, module.parameters(recurse=False)))
        found |= {id(getattr(module, f"{name}_orig")) for name in _spectral_weights(module)}
    return found


def cast_derived_weights(model: nn.Module, dtype: torch.dtype, patches: Patches) -> None:
    """A weight that is computed from precise parameters, as under spectral norm, is used in the plan's precision."""

    def parametrised(inner: Callable[[], Tensor]) -> Tensor:
        return inner().to(dtype)

    def with_cast(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with temporarily([(module, name, getattr(module, name).to(dtype)) for name in _spectral_weights(module)]):
            return inner(*args, **kwargs)

    for module in model.modules():
        if isinstance(module, ParametrizationList) and next(module.buffers(), None) is not None:
            patches.wrap(module, parametrised)
        elif _spectral_weights(module):
            patches.wrap(module, functools.partial(with_cast, module))


def _spectral_weights(module: nn.Module) -> list[str]:
    """The names of those that torch's older `spectral_norm` computes in a hook."""
    return [hook.name for hook in torch_compat.forward_hooks(module) if isinstance(hook, SpectralNorm)]
