"""Inputs and comparisons for the kernel tests."""

from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import torch


@dataclass(frozen=True)
class Target:
    """Where, and in which dtype, a kernel runs."""

    device: str
    dtype: torch.dtype
    TOLERANCES: ClassVar = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-5}

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def close(self, actual, expected, tolerance=None):
        close(actual, expected, tolerance or self.TOLERANCES[self.dtype])

    def run(self, test, arguments):
        """Run a test, and fail it if it only ever compared the reference with itself."""
        from equishard.kernels import runtime

        torch.manual_seed(0)
        kind = type(runtime.tanh)
        with mock.patch.object(kind, "run", autospec=True, side_effect=kind.run) as launches:
            test(**arguments)
        assert launches.called, "no kernel ran"


def close(actual, expected, tolerance=1e-14):
    """Equal shapes and dtypes, and values within `tolerance` of the largest finite one. NaN always fails."""
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            close(*pair, tolerance)
    elif expected is None:
        assert actual is None
    else:
        largest = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest)


def with_gradients(function, *inputs, **settings):
    """A function's result, then its gradients for a fixed random cotangent."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    out = function(*inputs, **settings)
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, inputs, cotangent)
