"""Takes an `nnx` module apart into its named arrays and a hashable description of everything else."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from equishard.backends.jax.decoder.module import Decoder
from equishard.errors import EquishardError


@jax.tree_util.register_static
@dataclass(frozen=True)
class Graph:
    """An `nnx` module without its values.

    Attributes:
        paths: where each variable, or array outside a variable, is in the module.
        variables: the pytree of the list of those.
        names: the name of each of its leaves: the path, joined with dots.
        parameters: the names that are `nnx.Param`s. All others are buffers.
        random: the buffers that belong to random streams.
    """

    definition: nnx.GraphDef
    paths: tuple[tuple[Any, ...], ...]
    variables: Any
    names: tuple[str, ...]
    parameters: tuple[str, ...]
    random: frozenset[str]

    def build(self, values: Mapping[str, Any]) -> Any:
        variables = jax.tree.unflatten(self.variables, [values[name] for name in self.names])
        return nnx.merge(self.definition, nnx.from_flat_state(list(zip(self.paths, variables, strict=True))))

    def modules(self) -> dict[str, nnx.Module]:
        """Every submodule by name. Each variable holds its name in the place of its value."""
        module = self.build({name: name for name in self.names})
        return {dotted(path): child for path, child in nnx.iter_modules(module)}


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def take_apart(module: nnx.Module, before: Graph | None = None) -> tuple[Graph, dict[str, Any]]:
    """The module's graph and its arrays by name.

    If `module` was built from the graph `before`, it must still have those parameters. The values that it has sown
    since are removed, as they would pile up from step to step.
    """

    def sown(path: tuple[Any, ...], variable: Any) -> bool:
        return before is not None and isinstance(variable, nnx.Intermediate) and path not in before.paths

    definition, state = nnx.split(module)
    if any(sown(*entry) for entry in nnx.to_flat_state(state)):
        nnx.pop(module, sown)
        definition, state = nnx.split(module)
    variables = dict(nnx.to_flat_state(state))
    values, owners = {}, {}
    for path, variable in variables.items():
        leaves = jax.tree.leaves(variable)
        for index, leaf in enumerate(leaves):
            name = dotted(path if len(leaves) == 1 else (*path, index))
            if name in values:
                raise EquishardError(f"Two variables are named {name}. Take the dots out of the module's keys.")
            values[name], owners[name] = leaf, variable
    parameters = tuple(name for name in values if isinstance(owners[name], nnx.Param))
    if before is not None and (odd := sorted({*parameters} ^ {*before.parameters})):
        raise EquishardError(f"A sharded module cannot gain or lose a parameter, such as {odd[0]}. Shard it anew.")
    random = frozenset(name for name in values if isinstance(owners[name], nnx.RngState))
    tree = jax.tree.structure(list(variables.values()))
    return Graph(definition, tuple(variables), tree, tuple(values), parameters, random), values


def named_arrays(module: nnx.Module) -> dict[str, Any]:
    """An unsharded module's arrays: a decoder's by Hugging Face name, and any other's by path."""
    if isinstance(module, Decoder):
        return {name: weight[...] for name, weight in module.weights.items()}
    return take_apart(module)[1]


def _is_random_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_numbers(value: Any) -> Any:
    """A random key's integers, which numpy and files can hold. Any other value stays as it is."""
    return jax.random.key_data(value) if _is_random_key(value) else value


def from_numbers(numbers: Any, like: Any) -> Any:
    """The inverse of `as_numbers`: an array with the dtype of `like`."""
    if _is_random_key(like):
        return jax.random.wrap_key_data(jnp.asarray(numbers, np.uint32), dtype=like.dtype)
    return np.asarray(numbers, jnp.result_type(like))
