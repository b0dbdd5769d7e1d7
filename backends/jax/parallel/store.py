"""The chunk store: an array [chunks, ...] on the device or in pinned host memory, moved one chunk at a time."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def offload_to_host(x: Array, offload: bool) -> Array:
    return jax.device_put(x, jax.memory.Space.Host) if offload else x


def empty(chunks: int, like: jax.ShapeDtypeStruct, offload: bool) -> Array:
    """A store whose chunks are undefined until they are put."""
    return offload_to_host(jnp.zeros((chunks, *like.shape), like.dtype), offload)


def put(store: Array, index: Array, chunk: Array) -> Array:
    return lax.dynamic_update_index_in_dim(store, offload_to_host(chunk, _on_host(store)), index, 0)


def fetch(store: Array, index: Array | int) -> Array:
    chunk = lax.dynamic_index_in_dim(store, index, keepdims=False, allow_negative_indices=False)
    return jax.device_put(chunk, jax.memory.Space.Device) if _on_host(store) else chunk


def _on_host(x: Array) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host
