"""A JAX model, sharded or not, as lazy tensors under the names and shapes that a torch model has."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from equishard.backends.jax.arrays import check_dtype
from equishard.backends.jax.checkpoint import lazy_contents
from equishard.backends.jax.decoder.module import Decoder, match_weights
from equishard.backends.jax.model import ShardedModel
from equishard.backends.jax.modules.graph import Graph, dotted, named_arrays, take_apart
from equishard.checkpoint import Lazy
from equishard.checkpoint.lazy import in_memory
from equishard.errors import EquishardError, suggest
from equishard.interop.names import counterpart, inverse, transposed, untransposed

_TORCH_ONLY = "num_batches_tracked"


class FlaxSide:
    """`torch_names` maps every name in the torch model's state to the first name of the same tensor.

    `inputs_first` are the torch weights that are [inputs, outputs], as flax's are.
    """

    def __init__(self, model: Any, torch_names: Mapping[str, str], inputs_first: Collection[str]) -> None:
        if isinstance(model, ShardedModel):
            module, contents = model.structure.module, lazy_contents(model)
            tensors = contents.weights | contents.buffers
        elif isinstance(model, nnx.Module):
            module = model.config if isinstance(model, Decoder) else take_apart(model)[0]
            tensors = {name: _lazy(array) for name, array in named_arrays(model).items()}
        else:
            raise EquishardError(
                "copy_weights takes a torch.nn.Module and a JAX model, which is an nnx.Module or the result of the JAX "
                f"backend's shard. It got a {type(model).__name__}."
            )
        modules, random = (module.modules(), module.random) if isinstance(module, Graph) else ({}, frozenset())
        self.model, self.tensors = model, {name: x for name, x in tensors.items() if name not in random}
        self.pairs = {}
        for name, tensor in self.tensors.items():
            other = untransposed(counterpart(name, len(tensor.shape), modules, torch_names), inputs_first)
            if other.name not in torch_names:
                raise EquishardError(
                    f"The torch model has no {other.name!r} for the JAX model's {name}. "
                    f"{suggest(other.name, torch_names)} Of flax's layers, only those in docs/interop.md are renamed; "
                    "copy the weights of others with to_torch and to_jax."
                )
            self.pairs[name] = other._replace(name=torch_names[other.name])
        paired = {other.name for other in self.pairs.values()}
        for name in torch_names.values():
            if name not in paired and not name.endswith(_TORCH_ONLY):
                raise EquishardError(
                    f"The JAX model has nothing for the torch model's {name}. Use the same architecture."
                )

    def read(self) -> dict[str, Lazy]:
        """The JAX model's tensors by torch's first names. Several for one name must be equal."""
        found: dict[str, Lazy] = {}
        for name, other in self.pairs.items():
            tensor = transposed(self.tensors[name], other.order)
            if other.name in found and not np.array_equal(found[other.name].read(), tensor.read(), equal_nan=True):
                raise EquishardError(f"The torch model ties {other.name} to {name}, but JAX's two differ. Untie them.")
            found[other.name] = tensor
        return found

    def write(self, theirs: Mapping[str, Lazy]) -> None:
        """Fill the JAX model from tensors by torch's names, one at a time. Nothing changes if a shape differs."""
        given = {name: transposed(theirs[other.name], inverse(other.order)) for name, other in self.pairs.items()}
        given = match_weights(given, {name: tensor.shape for name, tensor in self.tensors.items()}, {})
        if isinstance(self.model, ShardedModel):
            self.model.fill(given)
            return
        for tensor in self.tensors.values():
            check_dtype(tensor.dtype)
        root = self.model.weights if isinstance(self.model, Decoder) else self.model
        for path, variable in nnx.to_flat_state(nnx.state(root)):
            if (name := dotted(path)) in given:
                value = given[name].read(out=np.empty(given[name].shape, self.tensors[name].dtype))
                new = jax.tree.map(lambda old, value=value: jax.device_put(value, _placement(old)), variable)
                nnx.update(root, nnx.from_flat_state([(path, new)]))


def _placement(array: Any) -> Any:
    return array.sharding if isinstance(array, jax.Array) and array.committed else None


def _lazy(array: Any) -> Lazy:
    return Lazy(array.shape, array.dtype, lambda box, out: in_memory(np.asarray(array)).fill(box, out))
