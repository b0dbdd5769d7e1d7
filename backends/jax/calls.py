"""The decoder as a loss function sees it: it takes the global batch's rows, and returns global arrays.

Between two `shard_map`s, every device keeps its own value of an activation or a gradient. Such an array has one more
dimension in front, with an entry for each device, and the spec `EACH`. JAX neither sums nor scales its gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from equishard.backends.jax.batch import check_loss, check_rows, row_specs
from equishard.backends.jax.decoder.llama import Output, Rows, check_inputs
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError
from equishard.mesh import AXES

EACH = PartitionSpec(AXES)
_GLOBAL = Output(PartitionSpec(), PartitionSpec(BATCH))  # type: ignore[arg-type]

LossFunction = Callable[[Any, Any], Array]
Run = Callable[[Rows, Array | None], Output]
"""From the global rows and `num_items_in_batch` to each device's output, with the spec `EACH`."""


def on_each_device(structure: Structure, function: Callable[..., Any], specs: Any, whole: Any = None) -> Any:
    """Map `function(given, own) -> (result, own)` over the devices.

    `given` has the `specs` and `result` the specs `whole`. Each `own` is a tree of values with the spec `EACH`.
    """

    def on_device(given: Any, own: Any) -> Any:
        result, own = function(given, jax.tree.map(lambda x: x[0], own))
        return result, jax.tree.map(lambda x: x[None], own)

    return structure.on_devices(on_device, (specs, EACH), (PartitionSpec() if whole is None else whole, EACH))


class GlobalDecoder:
    def __init__(self, structure: Structure, run: Run) -> None:
        self.config = structure.module
        self.plan = structure.plan
        self.outputs: list[Output] = []
        self._structure = structure
        self._run = run

    @property
    def weights(self) -> NoReturn:
        raise EquishardError(
            "A loss cannot read the decoder's weights, of which each device has a part, nor pass the decoder to a "
            "JAX transform. For an L2 penalty, put optax.add_decayed_weights first in the transform."
        )

    def __call__(
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        num_items_in_batch: Array | int | None = None,
        **others: Any,
    ) -> Output:
        check_inputs(others)
        rows = Rows(input_ids, labels, attention_mask, position_ids)
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, input_ids.shape), rows)
        count = None if num_items_in_batch is None else jnp.asarray(num_items_in_batch)
        self.outputs.append(_join(self._structure, self._run(*jax.lax.stop_gradient((rows, count)))))
        return self.outputs[-1]


# `nnx.state(model)` and `jax.tree.leaves(model)` flatten the decoder. They get the same error as `model.weights`.
jax.tree_util.register_pytree_node(GlobalDecoder, lambda decoder: decoder.weights, lambda _, decoder: decoder)


def divided(structure: Structure, rows: Rows) -> Any:
    """The specs that give each device its rows."""
    check_rows({"input_ids": rows.input_ids}, structure.plan.mesh.size(*BATCH))
    return row_specs(rows)


def decoder_of(structure: Structure, weights: dict[str, Array], grad_slots: dict[str, Array]) -> GlobalDecoder:
    """Without a pipeline. The gradients of `weights` reach `grad_slots`, which have the spec `EACH`."""

    def on_device(given: Any, grad_slots: dict[str, Array]) -> tuple[None, Output]:
        weights, rows, count = given
        return None, structure.local_decoder(weights, grad_slots)(**rows._asdict(), num_items_in_batch=count)

    def run(rows: Rows, count: Array | None) -> Output:
        specs = structure.specs(weights, 3), divided(structure, rows), PartitionSpec()
        return on_each_device(structure, on_device, specs)((weights, rows, count), grad_slots)[1]

    return GlobalDecoder(structure, run)


def loss_of(loss_fn: LossFunction, decoder: GlobalDecoder, batch: Any) -> Array:
    try:
        return check_loss(loss_fn(decoder, batch))
    except NameError as error:
        if "unbound axis name" not in str(error):
            raise
        raise EquishardError(
            "loss_fn names a mesh axis, but it sees the global batch, so its sums and means are already those of all "
            "devices. Remove the collective."
        ) from error


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _join(structure: Structure, each: Output) -> Output:
    return on_each_device(structure, lambda _, own: (own, None), None, _GLOBAL)(None, each)[0]


def _join_backward(structure: Structure, _: None, gradient: Output) -> tuple[Output]:
    """ZeRO takes the mean over the data ranks, so each one's rows get that many times their gradient."""
    ranks = structure.plan.mesh.size(*BATCH)
    scaled = Output(gradient.loss, None if gradient.logits is None else gradient.logits * ranks)
    return (on_each_device(structure, lambda given, _: (None, given), _GLOBAL)(scaled, None)[1],)


_join.defvjp(lambda structure, each: (_join(structure, each), None), _join_backward)
