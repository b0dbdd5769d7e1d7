"""A model given as a list of layers. Every rank builds all of them, and the plan cuts the stages."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from equishard.errors import EquishardError
from equishard.plan import Plan


class LayerSpec:
    """A layer's class and arguments."""

    def __init__(self, kind: type, *args: Any, **kwargs: Any) -> None:
        self.build = functools.partial(kind, *args, **kwargs)


class PipelineModule(nn.Sequential):
    """Each layer gets what the one before has returned.

    Args:
        layers: modules, `LayerSpec`s or functions.
        num_stages: the number of pipeline ranks.
        loss_fn: `loss_fn(outputs, labels)`, for `train_batch` and `eval_batch`.
        activation_checkpoint_interval: above 0, each layer is recomputed in backward.
        partition_method, seed_layers: unused. Stages are balanced by cost, and the cut does not change the weights.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int = 1,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        activation_checkpoint_interval: int = 0,
        partition_method: str = "parameters",
        seed_layers: bool = False,
    ) -> None:
        super().__init__(*map(_built, layers))
        vars(self).update(loss_fn=loss_fn)  # a loss module is no layer
        self.num_stages, self.recomputes = num_stages, activation_checkpoint_interval > 0

    def plan(self, given: Plan) -> Plan:
        mesh = dataclasses.replace(given.mesh, pipeline=max(self.num_stages, given.mesh.pipeline))
        return dataclasses.replace(given, mesh=mesh, checkpointing=given.checkpointing or self.recomputes)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Any) -> Any:
        return self.function(inputs)


def _built(layer: Any) -> nn.Module:
    if hasattr(layer, "tied_weight_attr"):
        raise EquishardError("A TiedLayerSpec is not supported. Build the two layers, and give them one Parameter.")
    if isinstance(layer, nn.Module):
        return layer
    return layer.build() if hasattr(layer, "build") else _Function(layer)
