"""How a tensor is sharded over the mesh.

JAX shards only evenly, so a tensor is *stored* padded. It takes these forms:

    whole    as in a Hugging Face file
    local    one tensor rank's indices of dimension `dim`, padded with zeros to equal lengths; the forward works on this
    stored   the global `jax.Array`: every local tensor, its `shard_dim` padded to a multiple of `shards`, joined
    shard    one ZeRO rank's run of `shard_dim` of a padded local tensor

So each device holds one box of the whole tensor, or one for each part of a fused weight, followed by padding. Boxes
overlap where a KV head is replicated.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from equishard.backends.jax.arrays import pad_to
from equishard.backends.jax.decoder.config import DOWN, GATE_UP, HEAD, Config
from equishard.backends.jax.parallel.collectives import SHARDS, local_slice
from equishard.checkpoint import Lazy, Share
from equishard.checkpoint.lazy import in_memory
from equishard.layout import Box, Shape, split_heads
from equishard.mesh import Mesh


@dataclass(frozen=True)
class Layout:
    """Tensor rank r holds the indices `ranges[r]` of dimension `dim`; without a `dim`, each holds everything.

    `summed` is True if tensor ranks hold copies but use them differently, so their gradients must be summed.
    `fused` counts the equal parts of `dim`, such as Q, K and V. `ranges` then index each part.
    `experts` is the expert degree of a stack of experts. Of the `shards` ranks, number i works with run i % `experts`
    of dimension 0, and holds a shard of that run at every ZeRO stage: a `PartitionSpec` cannot say less.
    """

    shape: Shape
    shards: int = 1
    dim: int | None = None
    ranges: tuple[range, ...] = ()
    summed: bool = False
    fused: int = 1
    shard_dim: int = 0
    experts: int = 1

    @property
    def local_shape(self) -> Shape:
        width = self.fused * max(map(len, self.ranges), default=0)
        shape = (-(-self.shape[0] // self.experts), *self.shape[1:]) if self.experts > 1 else self.shape
        return tuple(width if dim == self.dim else n for dim, n in enumerate(shape))

    @property
    def holders(self) -> list[list[int]] | None:
        """Among data × sequence, the groups that work with the same experts. None if all work with all of them."""
        return [list(range(i, self.shards, self.experts)) for i in range(self.experts)] if self.experts > 1 else None

    @property
    def shard_shape(self) -> Shape:
        pieces = self.shards // self.experts
        return tuple(-(-n // pieces) if dim == self.shard_dim else n for dim, n in enumerate(self.local_shape))

    def axes(self, dim: int, sharded: bool = True) -> tuple[str, ...]:
        """The mesh axes that split dimension `dim` of the stored tensor, with or without ZeRO's."""
        sharded |= self.experts > 1
        return ("tensor",) * (dim == self.dim) + SHARDS * (sharded and dim == self.shard_dim and self.shards > 1)

    def spec(self, sharded: bool = True) -> PartitionSpec:
        return PartitionSpec(*(self.axes(dim, sharded) or None for dim in range(len(self.shape))))

    def indices(self, dim: int) -> np.ndarray:
        """For each stored index of `dim`, its index in the whole tensor; -1 for padding."""
        if self.experts > 1 and dim == 0:
            width, groups = self.shard_shape[0], even_split(self.shape[0], self.experts)
            held = (groups[i % self.experts][i // self.experts * width :][:width] for i in range(self.shards))
            return np.array([[*run, *[-1] * (width - len(run))] for run in held], np.int32).ravel()
        runs, parts = (self.ranges, self.fused) if dim == self.dim else ((range(self.shape[dim]),), 1)
        table = np.full(
            (len(runs), self.shard_shape[dim] * (self.shards if dim == self.shard_dim else 1)), -1, np.int32
        )
        for (row, run), part in itertools.product(zip(table, runs, strict=True), range(parts)):
            start = part * self.local_shape[dim] // parts
            row[start : start + len(run)] = np.arange(run.start, run.stop) + part * self.shape[dim] // parts
        return table.ravel()

    def positions(self, dim: int) -> np.ndarray:
        """For each index of `dim` of the whole tensor, the stored index of its first copy."""
        indices, first = np.unique(self.indices(dim), return_index=True)
        return first[indices >= 0]

    def real(self, dim: int) -> np.ndarray:
        """Whether each stored index of `dim` is not padding."""
        return self.indices(dim) >= 0

    def first_copies(self, dim: int) -> np.ndarray:
        """For each stored index of `dim`, True if it is the first copy of that index of the whole tensor."""
        first = np.zeros(len(self.indices(dim)), bool)
        first[self.positions(dim)] = True
        return first

    def select(self, shard: Array, keep: Callable[[int], np.ndarray]) -> Array:
        """Inside `shard_map`: `shard` with zeros wherever `keep(dim)`, a mask of stored indices, is False."""
        for dim in range(shard.ndim):
            if not (mask := keep(dim)).all():
                own = local_slice(jnp.asarray(mask), self.axes(dim), 0)
                shard = jnp.where(own.reshape(-1, *[1] * (shard.ndim - dim - 1)), shard, 0)
        return shard

    def whole(self, stored: Any) -> Any:
        """Stored → whole, for a numpy or a JAX array."""
        for dim, n in enumerate(self.shape):
            if not np.array_equal(positions := self.positions(dim), np.arange(n)):
                stored = stored.take(positions, dim)
            elif stored.shape[dim] > n:
                stored = stored[(*[slice(None)] * dim, slice(n))]
        return stored

    def store(self, whole: Array) -> Array:
        """Whole → stored, inside a traced program."""
        for dim, n in enumerate(self.shape):
            indices = self.indices(dim)
            if np.array_equal(indices[:n], np.arange(n)) and (indices[n:] < 0).all():
                whole = pad_to(whole, dim, len(indices))
            else:
                whole = jnp.take(whole, np.where(indices < 0, n, indices), dim, fill_value=0)
        return whole

    def place(self, read: Callable[[Box], np.ndarray], dtype: Any, mesh: jax.sharding.Mesh, sharded: bool) -> Array:
        """The stored tensor on its devices. `read` is asked only for the boxes that a device holds."""
        tables = [self.indices(dim) for dim in range(len(self.shape))]

        def load(index: Any) -> np.ndarray:
            held = [table[part] for table, part in zip(tables, index, strict=True)]
            data = np.zeros([len(run) for run in held], dtype)
            for local, box in _boxes(held):
                data[local.slices()] = read(box)
            return data

        return jax.make_array_from_callback(tuple(map(len, tables)), NamedSharding(mesh, self.spec(sharded)), load)

    def share(self, stored: Array) -> Share:
        """Boxes that hold each element of the whole tensor once. They stay on their devices until they are read."""
        tables = [np.where(self.first_copies(dim), self.indices(dim), -1) for dim in range(len(self.shape))]
        boxes = [
            (box, _on_device(shard.data).view(local))
            for shard in stored.addressable_shards
            if shard.replica_id == 0
            for local, box in _boxes([table[part] for table, part in zip(tables, shard.index, strict=True)])
        ]
        return Share(self.shape, stored.dtype, boxes)


def _on_device(data: Array) -> Lazy:
    return Lazy(data.shape, data.dtype, lambda box, out: in_memory(np.asarray(data)).fill(box, out))


def _boxes(held: Sequence[np.ndarray]) -> Iterator[tuple[Box, Box]]:
    """Each box of a device's array, and its place in the whole tensor. `held` has its `indices` in each dimension."""

    def runs(indices: np.ndarray) -> list[tuple[int, int, int]]:
        starts = np.flatnonzero((np.diff(indices, prepend=-3) != 1) | (indices == 0))
        lengths = np.diff(starts, append=len(indices))
        return [(int(at), int(indices[at]), int(n)) for at, n in zip(starts, lengths, strict=True) if indices[at] >= 0]

    for chosen in itertools.product(*map(runs, held)):
        local, whole, shape = (tuple(run[field] for run in chosen) for field in range(3))
        yield Box(local, shape), Box(whole, shape)


def even_split(count: int, ranks: int) -> tuple[range, ...]:
    """Equal runs of `range(count)`. The last ones are shorter or empty, so that all padding is at the end."""
    width = -(-count // ranks)
    return tuple(range(count)[rank * width : (rank + 1) * width] for rank in range(ranks))


def decoder_layouts(config: Config, mesh: Mesh, shards: int) -> dict[str, Layout]:
    """The layout of each of a decoder's parameters on `mesh`, with `shards` ZeRO ranks."""
    ranks = mesh.tensor

    def features(heads: range) -> range:
        return range(heads.start * config.head_dim, heads.stop * config.head_dim)

    heads = split_heads(config.heads, config.key_value_heads, ranks)
    queries, keys = tuple(features(own.query) for own in heads), tuple(features(own.key_value) for own in heads)
    copied = sum(len(own.key_value) for own in heads) > config.key_value_heads
    words, units = even_split(config.vocabulary, ranks), even_split(config.intermediate, ranks)
    columns: dict[str, dict[str, Any]] = {
        "q_proj": {"ranges": queries},
        "k_proj": {"ranges": keys, "summed": copied},
        "v_proj": {"ranges": keys, "summed": copied},
        "c_attn": {"ranges": queries, "fused": 3},
        "gate_proj": {"ranges": units},
        "up_proj": {"ranges": units},
        "c_fc": {"ranges": units},
    }
    rows = {"self_attn.o_proj": queries, "mlp.down_proj": units, "attn.c_proj": queries, "mlp.c_proj": units}

    def layout(name: str, shape: Shape) -> Layout:
        path = name.split(".")[:-1]
        layer, within = path[-1], ".".join(path[-2:])
        outputs = len(shape) - 1 if config.gpt2 else 0  # GPT-2's weights are [inputs, outputs]
        if name.endswith((GATE_UP, DOWN)):
            dim, fused = (1, 2) if name.endswith(GATE_UP) else (2, 1)
            own = Layout(shape, shards) if ranks == 1 else Layout(shape, shards, dim, units, fused=fused)
            return replace(own, shards=mesh.size(*SHARDS), experts=mesh.expert) if mesh.expert > 1 else own
        if ranks == 1:
            return Layout(shape, shards)
        if name in (config.embedding, HEAD):
            return Layout(shape, shards, 0, words)
        if layer in columns:
            return Layout(shape, shards, outputs, **columns[layer])
        if within in rows and len(shape) == 2:
            return Layout(shape, shards, 1 - outputs, rows[within])
        return Layout(shape, shards, summed=layer in ("q_norm", "k_norm"))

    return {name: layout(name, shape) for name, shape in config.shapes().items()}
