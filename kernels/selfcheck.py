"""The safety net: before a GPU kernel or attention operator is first used, it must match its plain version.

Whether a kernel works is a fact about this process's driver and libraries, so the verdicts are kept for the process.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["KernelWarning"]

_TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-7}
"""Of each result's norm. Rounding gives about a tenth of this, and a fault far more. Other dtypes get 1e-3."""

Random = Callable[..., Tensor]
"""Gives seeded normal values of a shape, on the GPU and in the dtype that is being checked."""

Sample = Callable[[Random, int, bool], Sequence[Tensor]]
"""(random, size, fused) → the results and gradients on a small input, by the kernel or else by its plain version."""


class KernelWarning(UserWarning):
    """A kernel or an attention operator failed its check, and a slower one runs in its place."""


class Use(NamedTuple):
    """`size` is the head size or width for which the kernel is compiled, or 0 if there is none."""

    name: str
    dtype: str
    size: int

    def __str__(self) -> str:
        return f"{self.name} in {self.dtype}{f' at size {self.size}' if self.size else ''}"


class Verdicts:
    def __init__(self) -> None:
        self.checked: set[Use] = set()
        self.failed: dict[Use, str] = {}  # with the reason
        self.unshared = False  # True if the other ranks have not been told of a failure

    def share(self, exchange: Callable[[object], Iterable[list]]) -> None:
        """Give up what failed on any rank. `exchange` returns every rank's value, so all ranks call this together."""
        for rank, failures in enumerate(exchange(list(self.failed.items()))):
            for use, why in failures:
                self.checked.add(Use(*use))
                self.failed.setdefault(Use(*use), f"{why} on rank {rank}")
        self.unshared = False


@functools.cache
def verdicts() -> Verdicts:
    return Verdicts()


@torch.compiler.assume_constant_result
def passes(name: str, sample: Sample, device: torch.device, dtype: torch.dtype, size: int = 0) -> bool:
    """Whether the kernel `name` may be used. The first call for a dtype and size runs `sample` both ways."""
    if device.type != "cuda":
        return True
    known, use = verdicts(), Use(name, str(dtype).removeprefix("torch."), size)
    if use not in known.checked:
        known.checked.add(use)  # first, because the sample asks this same question
        # A new thread has none of the caller's autocast, checkpointing, or dispatch modes.
        with ThreadPoolExecutor(1) as thread:
            why = thread.submit(_fault, sample, device, dtype, size).result()
        if why is not None:
            known.failed[use], known.unshared = why, True
            warnings.warn(f"{use} failed its check: {why}. The next fastest takes its place.", KernelWarning, 2)
    return use not in known.failed


def with_gradients(random: Random, function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    """For a sample: the result of `function`, and its gradient for each of `inputs`."""
    result = function(*(tensor.requires_grad_() for tensor in inputs))
    return [result.detach(), *torch.autograd.grad(result, inputs, random(*result.shape).to(result.dtype))]


def _fault(sample: Sample, device: torch.device, dtype: torch.dtype, size: int) -> str | None:
    def run(fused: bool) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

        return [result.cpu().double() for result in sample(random, size, fused)]

    # The caller may be autograd's thread for this GPU, which then cannot run the sample's backward.
    with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        expected = run(fused=False)
        try:
            results = run(fused=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it raised {type(error).__name__} ({str(error).strip().partition(chr(10))[0][:200]})"
    for got, wanted in zip(results, expected, strict=True):
        if got.shape != wanted.shape or not got.isfinite().all():
            return "it gave NaN, infinity or a wrong shape"
        if (error_size := float((got - wanted).norm() / wanted.norm())) > _TOLERANCES.get(dtype, 1e-3):
            return f"it differs from the plain version by {error_size:.1%}"
    return None
