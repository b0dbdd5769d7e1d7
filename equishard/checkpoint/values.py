"""Python data as strict JSON, in place of pickle. What JSON lacks becomes `{"$kind": ...}`."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from equishard.errors import EquishardError

MAX_DEPTH = 64


def encode(value: Any, where: str, store: Callable[[Any, str], str], depth: int = 0) -> Any:
    """`value` as JSON data. `store(array, where)` keeps an array or a backend's tensor and returns its key."""
    if depth > MAX_DEPTH:
        raise EquishardError(f"{where[:60]}... nests deeper than {MAX_DEPTH} levels, or contains itself.")

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{where}[{key!r}]", store, depth + 1)

    if isinstance(value, np.ndarray):
        return {"$array": store(value, where)}
    if isinstance(value, np.generic) and not isinstance(value, str | bytes):
        return {"$scalar": store(np.asarray(value), where)}
    if hasattr(value, "__dlpack__"):
        return {"$tensor": store(value, where)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if isinstance(value, list | tuple | set):
        items = [inner(item, index) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple" if isinstance(value, tuple) else "$set": items}
    if isinstance(value, Mapping):
        if not isinstance(value, Counter) and all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        pairs = [[inner(key, key), inner(item, key)] for key, item in value.items()]
        return {"$counter" if isinstance(value, Counter) else "$dict": pairs}
    raise EquishardError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold without pickle. Use numbers, strings, "
        "bytes, lists, tuples, sets, dicts, arrays and tensors; for an object, its state_dict()."
    )


def decode(data: Any, fetch: Callable[[str], np.ndarray], to_tensor: Callable[[np.ndarray], Any]) -> Any:
    """The inverse of `encode`."""
    kinds: dict[str, Callable[[Any], Any]] = {
        "$array": fetch,
        "$scalar": lambda key: fetch(key)[()],
        "$tensor": lambda key: to_tensor(fetch(key)),
        "$float": float,
        "$bytes": bytes.fromhex,
        "$tuple": tuple,
        "$set": set,
        "$dict": dict,
        "$counter": lambda pairs: Counter(dict(pairs)),
    }

    def walk(item: Any) -> Any:
        if isinstance(item, list):
            return [walk(inner) for inner in item]
        if not isinstance(item, dict):
            return item
        if (kind := next(iter(item), "")).startswith("$"):
            return kinds[kind](walk(item[kind]))
        return {key: walk(inner) for key, inner in item.items()}

    return walk(data)
