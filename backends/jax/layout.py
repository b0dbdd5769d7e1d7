"""How a tensor is sharded over the mesh.

JAX shards only evenly, so a tensor is *stored* padded. It takes these forms:

    whole    as in a Hugging Face file
    local    one tensor rank's indices of dimension `dim`, padded with zeros to equal lengths; the forward works on this
    stored   the global `jax.Array`: every local tensor, its rows padded to a multiple of `shards`, joined along `dim`
    shard    one ZeRO rank's run of a padded local tensor's rows

So each device holds one box of the whole tensor, followed by padding. Boxes overlap where a KV head is replicated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from equishard.backends.jax.collectives import SHARDS, local_slice
from equishard.backends.jax.config import Config
from equishard.checkpoint import Lazy, Share
from equishard.checkpoint.lazy import in_memory
from equishard.layout import Box, Shape, split_heads


@dataclass(frozen=True)
class Layout:
    """Tensor rank r holds the indices `ranges[r]` of dimension `dim`; without a `dim`, each holds everything.

    `summed` is True if tensor ranks hold copies but use them differently, so their gradients must be summed.
    """

    shape: Shape
    shards: int = 1
    dim: int | None = None
    ranges: tuple[range, ...] = ()
    summed: bool = False

    @property
    def local_shape(self) -> Shape:
        return tuple(max(map(len, self.ranges)) if dim == self.dim else n for dim, n in enumerate(self.shape))

    @property
    def shard_shape(self) -> Shape:
        return tuple(n if dim else -(-n // self.shards) for dim, n in enumerate(self.local_shape))

    def axes(self, dim: int, sharded: bool = True) -> tuple[str, ...]:
        """The mesh axes that split dimension `dim` of the stored tensor, with or without ZeRO's."""
        return ("tensor",) * (dim == self.dim) + SHARDS * (sharded and dim == 0 and self.shards > 1)

    def spec(self, sharded: bool = True) -> PartitionSpec:
        return PartitionSpec(*(self.axes(dim, sharded) or None for dim in range(len(self.shape))))

    def indices(self, dim: int) -> np.ndarray:
        """For each stored index of `dim`, its index in the whole tensor; -1 for padding."""
        runs = self.ranges if dim == self.dim else (range(self.shape[dim]),)
        table = np.full((len(runs), self.shard_shape[dim] * (1 if dim else self.shards)), -1, np.int32)
        for row, run in zip(table, runs, strict=True):
            row[: len(run)] = np.arange(run.start, run.stop)
        return table.ravel()

    def real(self, dim: int) -> np.ndarray:
        """Whether each stored index of `dim` is not padding."""
        return self.indices(dim) >= 0

    def first_copies(self, dim: int) -> np.ndarray:
        """For each stored index of `dim`, True if it is the first copy of that index of the whole tensor."""
        indices = self.indices(dim)
        return indices > np.maximum.accumulate(np.append(-1, indices))[:-1]

    def select(self, shard: Array, keep: Callable[[int], np.ndarray]) -> Array:
        """Inside `shard_map`: `shard` with zeros wherever `keep(dim)`, a mask of stored indices, is False."""
        for dim in range(shard.ndim):
            if not (mask := keep(dim)).all():
                own = local_slice(jnp.asarray(mask), self.axes(dim), 0)
                shard = jnp.where(own.reshape(-1, *[1] * (shard.ndim - dim - 1)), shard, 0)
        return shard

    def whole(self, stored: Any) -> Any:
        """Stored → whole, for a numpy or a JAX array."""
        for dim in range(len(self.shape)):
            if not (first_copies := self.first_copies(dim)).all():
                stored = stored.take(np.flatnonzero(first_copies), dim)
        return stored

    def store(self, whole: Array) -> Array:
        """Whole → stored, inside a traced program."""
        for dim, n in enumerate(self.shape):
            if not np.array_equal(indices := self.indices(dim), np.arange(n)):
                whole = jnp.take(whole, np.where(indices < 0, n, indices), dim, fill_value=0)
        return whole

    def place(self, read: Callable[[Box], np.ndarray], dtype: Any, mesh: jax.sharding.Mesh, sharded: bool) -> Array:
        """The stored tensor on its devices. `read` is asked only for the box that a device holds."""
        tables = [self.indices(dim) for dim in range(len(self.shape))]

        def load(index: Any) -> np.ndarray:
            held = [table[part] for table, part in zip(tables, index, strict=True)]
            data, box = np.zeros([len(run) for run in held], dtype), _box([run[run >= 0] for run in held])
            if box.size:
                data[box.slices(box)] = read(box)
            return data

        return jax.make_array_from_callback(tuple(map(len, tables)), NamedSharding(mesh, self.spec(sharded)), load)

    def share(self, stored: Array) -> Share:
        """Boxes that hold each element of the whole tensor once. They stay on their devices until they are read."""
        boxes = []
        for shard in stored.addressable_shards:
            first_copies = [self.first_copies(dim)[part] for dim, part in enumerate(shard.index)]
            box = _box([self.indices(dim)[part][first_copies[dim]] for dim, part in enumerate(shard.index)])
            if shard.replica_id == 0 and box.size:
                boxes.append((box, _on_device(shard.data).view(_box([np.flatnonzero(mask) for mask in first_copies]))))
        return Share(self.shape, stored.dtype, boxes)


def _on_device(data: Array) -> Lazy:
    return Lazy(data.shape, data.dtype, lambda box, out: in_memory(np.asarray(data)).fill(box, out))


def _box(runs: list[np.ndarray]) -> Box:
    return Box(tuple(int(run[0]) if len(run) else 0 for run in runs), tuple(map(len, runs)))


def decoder_layouts(config: Config, ranks: int, shards: int) -> dict[str, Layout]:
    """The layout of each of a decoder's parameters on `ranks` tensor ranks and `shards` ZeRO ranks."""

    def even(count: int) -> tuple[range, ...]:
        width = -(-count // ranks)
        return tuple(range(count)[rank * width : (rank + 1) * width] for rank in range(ranks))

    def features(heads: range) -> range:
        return range(heads.start * config.head_dim, heads.stop * config.head_dim)

    heads = split_heads(config.heads, config.key_value_heads, ranks)
    queries, keys = tuple(features(own.query) for own in heads), tuple(features(own.key_value) for own in heads)
    copied = sum(len(own.key_value) for own in heads) > config.key_value_heads
    rules: dict[str, dict[str, Any]] = {
        "embed_tokens": {"dim": 0, "ranges": even(config.vocabulary)},
        "lm_head": {"dim": 0, "ranges": even(config.vocabulary)},
        "q_proj": {"dim": 0, "ranges": queries},
        "k_proj": {"dim": 0, "ranges": keys, "summed": copied},
        "v_proj": {"dim": 0, "ranges": keys, "summed": copied},
        "o_proj": {"dim": 1, "ranges": queries},
        "q_norm": {"summed": True},
        "k_norm": {"summed": True},
        "gate_proj": {"dim": 0, "ranges": even(config.intermediate)},
        "up_proj": {"dim": 0, "ranges": even(config.intermediate)},
        "down_proj": {"dim": 1, "ranges": even(config.intermediate)},
    }

    def layout(name: str, shape: Shape) -> Layout:
        rule = rules.get(name.split(".")[-2], {})
        whole = ranks == 1 or rule.get("dim", 0) >= len(shape)  # the latter is the bias of a row-parallel linear
        return Layout(shape, shards) if whole else Layout(shape, shards, **rule)

    return {name: layout(name, shape) for name, shape in config.shapes().items()}
