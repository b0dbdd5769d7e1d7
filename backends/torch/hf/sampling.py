"""Lets each rank continue some rows, and still sample the tokens that the plain model samples for the whole batch.

torch samples by dividing the probabilities by exponential noise, and taking the largest. So every rank draws the whole
batch's noise, and uses its own rows of it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily


class Sampler:
    """For the `rows` of a batch of `total`. It starts from the state that the device's generator has now."""

    def __init__(self, device: torch.device, rows: range, total: int) -> None:
        self.default = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self.generator = torch.Generator(device)
        self.generator.set_state(self.default.get_state())
        self.rows = rows
        self.total = total
        self.steps = 0
        self._noise: Tensor | None = None

    @contextlib.contextmanager
    def choosing(self, module: nn.Module) -> Iterator[None]:
        """Inside, it has the last word on the scores of the models in `module`."""

        def with_sampler(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            processors = inner(*args, **kwargs)
            processors.append(self)
            return processors

        name = hf_compat.PROCESSORS
        models = [model for model in module.modules() if hasattr(type(model), name)]
        with temporarily([(model, name, functools.partial(with_sampler, getattr(model, name))) for model in models]):
            yield

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        """Scores under which the sampled token is certain."""
        each = len(scores) // len(self.rows)  # sequences for one row
        self._noise = scores.new_empty(self.total * each, scores.shape[1])
        own = self._draw()[self.rows.start * each : self.rows.stop * each]
        tokens = (scores.softmax(-1) / own).argmax(-1, keepdim=True)
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, 0)

    def finish(self, steps: int) -> None:
        """Leave the device's generator as the plain model does, whose longest row has taken `steps`."""
        while self._noise is not None and self.steps < steps:
            self._draw()
        self.default.set_state(self.generator.get_state())

    def _draw(self) -> Tensor:
        assert self._noise is not None
        self.steps += 1
        return self._noise.exponential_(generator=self.generator)
