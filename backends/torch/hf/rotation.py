"""Runs the fused rotary embedding inside a stock attention module, whose `forward` stays as it is.

transformers rotates with `x * cos + rotate_half(x) * sin`, from two tables that the module is given. In their place the
module gets a `Rotation`, whose product with x is the whole rotated x, and a `Zero`, which makes the second term vanish.
Between those two products, a slice of x is `_Unused`, so that `rotate_half` computes nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.stand_in import differs, make_stand_in
from equishard.backends.torch.utils.trees import tensors_in
from equishard.backends.torch.utils.trials import attempt
from equishard.kernels.rope import rope

TABLES = "position_embeddings"


class _Unused:
    """What `rotate_half` makes of x."""

    def __neg__(self) -> "_Unused":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls() if function is torch.cat else NotImplemented


class _Rotated(Tensor):
    """The class that x has from its product with `cos` until that with `sin`."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    def __getitem__(self, index: Any) -> Any:
        return _Unused()


class Zero:
    """Takes the place of `sin`."""

    def __init__(self) -> None:
        self.rotated: Tensor | None = None

    def unsqueeze(self, dim: int) -> "Zero":
        return self

    def restore(self) -> None:
        if self.rotated is not None:
            self.rotated.__class__ = Tensor
            self.rotated = None

    def __rmul__(self, half_turned: object) -> "Zero":
        self.restore()
        return self

    def __radd__(self, x: Tensor) -> Tensor:
        return x


class Rotation:
    """Takes the place of `cos`. It has no other use than transformers' formula makes, so any other fails the probe."""

    def __init__(self, cos: Tensor, sin: Tensor, zero: Zero) -> None:
        self.cos = cos
        self.sin = sin
        self.zero = zero
        self.shape = cos.shape

    def unsqueeze(self, dim: int) -> "Rotation":
        if dim != 1:
            raise NotImplementedError("The fused rotation takes [batch, heads, tokens, dim].")
        return self

    def __rmul__(self, x: Tensor) -> Tensor:
        self.zero.restore()
        result = rope(x, self.cos, self.sin)
        if type(x) is Tensor:
            x.__class__ = _Rotated
            self.zero.rotated = x
        return result


def with_fused_rotation(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The module's own forward. A compiler fuses the stock rotation by itself, and learned tables need it."""
    tables: Any = kwargs.get(TABLES)
    constant = isinstance(tables, tuple) and [(t.ndim, t.requires_grad) for t in tensors_in(tables)] == [(3, False)] * 2
    if not constant or torch.compiler.is_compiling():
        return type(module).forward(module, *args, **kwargs)
    zero = Zero()
    kwargs[TABLES] = Rotation(tables[0], tables[1], zero), zero
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        zero.restore()


@torch.no_grad()
def rotates_as_the_kernel(module: nn.Module, randn: Callable[..., Tensor]) -> bool:
    """Whether a stand-in for this attention module gives the same result with a `Rotation` as with the tables."""
    features = next((child.in_features for child in module.children() if hasattr(child, "in_features")), None)
    head_size = getattr(module, "head_dim", None) or getattr(module, "head_size", None)
    if not (isinstance(features, int) and isinstance(head_size, int)):
        return False

    def compare() -> bool:
        stand_in = make_stand_in(module)
        hidden, cos, sin = randn(2, 5, features), *randn(2, 2, 5, getattr(module, "rotary_ndims", head_size))
        inputs = {"hidden_states": hidden, "attention_mask": None, TABLES: (cos, sin)}
        return not differs(stand_in.forward(**inputs)[0], with_fused_rotation(stand_in, **inputs)[0])

    return bool(attempt(f"{type(module).__name__} with the fused rotation", compare))
