"""Dynamic loss scaling for fp16, and the count of skipped steps in any precision."""

import warnings
from dataclasses import dataclass

from equishard.errors import EquishardError

GROWTH_INTERVAL = 1000
MOST_SKIPS = 32
"""Steps skipped in a row before training is declared broken. Halving from 2¹⁶ reaches 1 in half as many."""


@dataclass
class Scaler:
    dynamic: bool
    scale: float
    good_steps: int = 0
    skips: int = 0

    def record(self, finite: bool) -> None:
        if finite:
            self.good_steps, self.skips = self.good_steps + 1, 0
            if self.dynamic and self.good_steps % GROWTH_INTERVAL == 0:
                self.scale *= 2
            return
        self.good_steps, self.skips = 0, self.skips + 1
        if self.skips >= MOST_SKIPS:
            raise EquishardError(
                f"The gradients held inf or NaN for {self.skips} steps in a row. Check the data and the learning rate"
                + (', or use precision="bf16".' if self.dynamic else ".")
            )
        if self.dynamic:
            self.scale = max(self.scale / 2, 1.0)
        scale = f" The loss scale is now {self.scale:g}." if self.dynamic else ""
        warnings.warn(f"Skipped a step on every rank: the gradients hold inf or NaN.{scale}", stacklevel=2)
