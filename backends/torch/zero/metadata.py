"""The uses of a tensor that read none of its values."""

from typing import Any

MEMORY = frozenset(("data_ptr", "is_contiguous", "storage_offset", "stride", "untyped_storage"))
_LIKE = frozenset(("empty_like", "zeros_like", "ones_like", "full_like"))
_SHAPE = _LIKE | {"size", "numel", "nelement", "__len__"}
_METADATA = frozenset(
    """__len__ __hash__ __dir__ dim element_size get_device is_complex is_floating_point is_shared is_inference
    ndimension nelement numel register_hook register_post_accumulate_grad_hook requires_grad_ size
    new_empty new_full new_ones new_tensor new_zeros""".split()  # noqa: SIM905
).union(MEMORY, _LIKE)
_VALUES = ("data", "T", "mT", "H", "mH", "real", "imag")


def reads_no_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ not in _VALUES if name in ("__get__", "__set__") else name in _METADATA


def reads_shape(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _SHAPE or (name == "__get__" and func.__self__.__name__ in ("shape", "nbytes"))
