"""A property check of a torch function against a JAX one, in values and gradients, over drawn shapes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from equishard.errors import EquishardError, suggest
from equishard.records import check_integer
from equishard.research.equivalence.report import TOLERANCE, relative_error

_LENGTHS = (1, 2, 3, 4, 5, 7)
_FACTOR = r"(?:[A-Za-z_]\w*|\d+)"
_DIMENSION = rf"{_FACTOR}(?:\*{_FACTOR})*"
_PATTERN = re.compile(rf"(?:({_DIMENSION})(?: {_DIMENSION})*)?(?: ?< ?(?P<bound>{_DIMENSION}))?")


@dataclass(frozen=True)
class _Input:
    """Each dimension is a product of names and numbers. With a `bound`, the input holds integers below it."""

    dimensions: tuple[tuple[str, ...], ...]
    bound: tuple[str, ...] | None

    @classmethod
    def parse(cls, pattern: Any) -> "_Input":
        found = _PATTERN.fullmatch(" ".join(pattern.split())) if isinstance(pattern, str) else None
        if found is None:
            raise EquishardError(f'An input is a pattern such as "rows 2*width" or "rows < classes", not {pattern!r}.')
        dimensions = tuple(tuple(each.split("*")) for each in pattern.partition("<")[0].split())
        return cls(dimensions, tuple(found["bound"].split("*")) if found["bound"] else None)

    @property
    def names(self) -> list[str]:
        return [factor for each in (*self.dimensions, self.bound or ()) for factor in each if not factor.isdigit()]

    def draw(self, lengths: Mapping[str, int], generator: np.random.Generator) -> np.ndarray:
        def product(factors: tuple[str, ...]) -> int:
            return math.prod(int(factor) if factor.isdigit() else lengths[factor] for factor in factors)

        shape = tuple(map(product, self.dimensions))
        return (
            generator.normal(size=shape) if self.bound is None else generator.integers(product(self.bound), size=shape)
        )


def check_function(
    torch_fn: Callable[..., Any],
    jax_fn: Callable[..., Any],
    *inputs: str,
    sizes: Mapping[str, int | Sequence[int]] | None = None,
    examples: int = 20,
    seed: int = 0,
    tolerance: float = TOLERANCE,
) -> float:
    """Check that two functions give the same results and gradients in float64, on inputs of drawn shapes.

    Raises `AssertionError` with the smallest shapes found on which they differ. Needs the `jax` and `equivalence`
    extras.

    Args:
        torch_fn: takes a tensor for each of `inputs`, and returns tensors in any nesting.
        jax_fn: the same in JAX. It runs under `jax.jit`.
        *inputs: a pattern for each argument. "rows 2*width" is standard normal, with a length drawn for each name.
            "rows < classes" holds integers from 0 to below `classes`. "" is a scalar.
        sizes: the length, or the lengths to draw from, for some names. The others take 1 to 7.
        examples: how many inputs to draw.
        seed: the seed of all draws.
        tolerance: the largest error, relative to max(1, the tensor's largest value).

    Returns:
        The largest error that was seen.

    Example:
        check_function(torch.tanh, jax.numpy.tanh, "rows width")
    """
    import hypothesis
    from hypothesis import strategies as st

    check_integer("examples", examples, 1)
    if not inputs:
        raise EquishardError('Give a pattern for each argument, as in check_function(f, g, "rows width", "width").')
    parsed, errors = [_Input.parse(pattern) for pattern in inputs], [0.0]
    choices = _choices([name for each in parsed for name in each.names], sizes or {})

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.fixed_dictionaries({k: st.sampled_from(v) for k, v in choices.items()}), st.integers(0, 999))
    def functions_agree(lengths: dict[str, int], draw: int) -> None:
        generator = np.random.default_rng([seed, draw])
        for what, error in _compare(torch_fn, jax_fn, [each.draw(lengths, generator) for each in parsed], generator):
            if error > tolerance:
                size = "in shape, or is not finite" if error == math.inf else f"by {error:.1e}"
                shapes = ", ".join(f"{name}={length}" for name, length in lengths.items())
                raise AssertionError(f"{what} differs between torch and JAX {size}{f', at {shapes}' * bool(shapes)}.")
            errors.append(error)

    functions_agree()
    return max(errors)


def _choices(names: Sequence[str], sizes: Mapping[str, int | Sequence[int]]) -> dict[str, Sequence[int]]:
    choices: dict[str, Sequence[int]] = dict.fromkeys(names, _LENGTHS)
    for name, given in sizes.items():
        if name not in choices:
            raise EquishardError(f"sizes has {name!r}, which no input's pattern names. {suggest(name, choices)}")
        lengths = given if isinstance(given, Sequence) and given else [given]
        for length in lengths:
            check_integer(f"sizes[{name!r}]", length, 0)
        choices[name] = sorted(lengths)  # type: ignore[arg-type]
    return choices


def _compare(
    torch_fn: Callable[..., Any], jax_fn: Callable[..., Any], arrays: list[np.ndarray], generator: np.random.Generator
) -> list[tuple[str, float]]:
    """The error in each result, and in each input's gradient of a random weighting of the results."""
    import jax

    varied = [index for index, x in enumerate(arrays) if x.dtype == np.float64]
    with torch.enable_grad():
        tensors = [torch.tensor(x, requires_grad=index in varied) for index, x in enumerate(arrays)]
        results = _results(torch_fn(*(x.clone() for x in tensors)), torch.Tensor)
        weights = {i: generator.normal(size=x.shape) for i, x in enumerate(results) if x.is_floating_point()}
        total = sum(((results[i] * torch.tensor(weight)).sum() for i, weight in weights.items()), torch.zeros(()))
        wanted = [tensors[index] for index in varied]
        differentiable = total.requires_grad and wanted
        gradients = (
            torch.autograd.grad(total, wanted, materialize_grads=True) if differentiable else [0 * x for x in wanted]
        )

    def weighted(changed: dict[int, Any], arrays: list[Any], weights: dict[int, Any]) -> tuple[Any, list[Any]]:
        theirs = _results(jax_fn(*(changed.get(index, x) for index, x in enumerate(arrays))), jax.Array)
        if len(theirs) != len(results):
            raise AssertionError(f"torch returns {len(results)} tensors, and JAX {len(theirs)}.")
        return sum(((theirs[i] * w).sum() for i, w in weights.items() if theirs[i].shape == w.shape), 0.0), theirs

    with jax.enable_x64(True):
        differentiate = jax.jit(jax.grad(weighted, has_aux=True))
        their_gradients, theirs = differentiate({index: arrays[index] for index in varied}, arrays, weights)
    pairs = {f"Result {index}": pair for index, pair in enumerate(zip(results, theirs, strict=True))}
    pairs |= {f"The gradient of input {i}": (x, their_gradients[i]) for i, x in zip(varied, gradients, strict=True)}
    return [(what, relative_error(x.detach().cpu().double().numpy(), np.asarray(y))) for what, (x, y) in pairs.items()]


def _results(tree: Any, kind: type) -> list[Any]:
    """The arrays in a function's result. A dict's come in the order of its sorted keys."""
    import jax

    from equishard.interop.trees import take_arrays

    arrays = take_arrays(jax.tree.leaves(tree), kind)[0]
    if not arrays:
        raise EquishardError(
            f"A function returned no {kind.__name__}, so there is nothing to compare. Return its result."
        )
    if any("complex" in str(x.dtype) for x in arrays):
        raise EquishardError("A function returned complex numbers. Return their real and imaginary parts.")
    return arrays
