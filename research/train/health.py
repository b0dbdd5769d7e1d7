"""Tells a run that has diverged from one that has met a bad batch, or an overflow in fp16."""

import math

MAX_BAD_STEPS = 10
"""Steps in a row whose loss or gradients are not finite. The optimizer skips such a step."""
MAX_BAD_STEPS_FP16 = 24
"""The loss scale halves on each, and takes 16 to reach 1."""
EXPLODED = 3
"""A loss is out of control above this multiple of the first loss, or of a uniform guess's if that is larger."""
MAX_WEIGHT = 1e9
"""With larger weights, norms overflow and give zeros, so that the loss can look like an untrained model's."""


class Diverged(Exception):
    """The weights in memory are of no use. The message says how that shows."""


class Health:
    """Judges each step's loss and gradient norm, which are the same on all ranks.

    Args:
        vocabulary: the model's.
        fp16: whether the loss is scaled.
        first_loss: of the run, if it is resumed.
    """

    def __init__(self, vocabulary: int, fp16: bool, first_loss: float | None) -> None:
        self.first_loss, self.fp16, self._guess = first_loss, fp16, math.log(max(vocabulary, 2))
        self.bad_steps = 0

    def is_sound(self, loss: float) -> bool:
        return loss <= EXPLODED * max(self.first_loss or 0, self._guess)  # False for NaN

    def observe(self, loss: float, grad_norm: float) -> bool:
        """Returns whether the step shows that the weights which it started from were good."""
        if self.first_loss is None and math.isfinite(loss):
            self.first_loss = loss
        self.bad_steps = 0 if math.isfinite(loss) and math.isfinite(grad_norm) else self.bad_steps + 1
        return not self.bad_steps and self.is_sound(loss)

    def check(self) -> None:
        if self.bad_steps >= (MAX_BAD_STEPS_FP16 if self.fp16 else MAX_BAD_STEPS):
            raise Diverged(f"the loss or the gradients were not finite for {self.bad_steps} steps in a row")
