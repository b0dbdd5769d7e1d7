"""The edges of a model under a plan's precision: inputs are cast, and the gradients of results get the loss scale."""

from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.utils.trees import map_tensors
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
