"""What both backends offer. A script that keeps to it runs on either, with only its import changed."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from equishard.cost.state import State
from equishard.plan import Plan
from equishard.traffic import Traffic

__all__ = ["Backend"]

Folder = str | os.PathLike[str]
Batch = Mapping[str, Any]
LossFunction = Callable[[Any, Any], Any]


@runtime_checkable
class Backend(Protocol):
    """The modules `equishard.backends.torch` and `equishard.backends.jax` are instances.

    A batch is global, and holds NumPy arrays or the backend's own. A loss is a scalar that `float` takes.
    """

    def from_pretrained(self, name_or_path: Folder, plan: Plan) -> Any:
        """A Hugging Face model, sharded as `plan` says, in evaluation mode."""

    def optimizer(self, model: Any, kind: str, /, *, max_grad_norm: float | None = None, **settings: Any) -> Any:
        """`kind` is "adamw", "adam" or "sgd", with torch's settings and defaults."""

    def forward_backward(self, model: Any, batch: Batch, loss_fn: LossFunction | None = None) -> Any:
        """Add the gradients of the batch's loss, and return it. `loss_fn(output, batch)` replaces the model's."""

    def step(self, optimizer: Any, lr: float | None = None) -> float:
        """Update the weights and clear the gradients. Returns the gradients' norm before clipping."""

    def evaluate(self, model: Any, batch: Batch, loss_fn: LossFunction | None = None) -> Any:
        """The loss, without gradients."""

    def describe(self, model: Any) -> str:
        """A few lines on the devices, the plan and the attention."""

    def memory(self, model: Any, *optimizers: Any) -> State:
        """The bytes of model state on one device."""

    def traffic(self, model: Any) -> Traffic:
        """The live count of what one device sends."""

    def full_state_dict(self, model: Any) -> Mapping[str, Any]:
        """The whole weights, by their Hugging Face names."""

    def full_gradients(self, model: Any) -> Mapping[str, Any]:
        """The whole gradients so far."""

    def save(self, path: Folder, model: Any, optimizer: Any = None, extra: Any = None, *, frozen: bool = True) -> Any:
        """Write a checkpoint that either backend loads on any mesh."""

    def load(self, path: Folder, model: Any, optimizer: Any = None) -> Any:
        """Restore a checkpoint, and return its `extra`."""

    def export(self, path: Folder, model: Any, *, dtype: str | None = None) -> None:
        """Write a Hugging Face folder."""
