"""Reads and collates one data rank's rows of a batch, where that gives what the whole batch would have in them.

It runs wherever a DataLoader reads, which may be a worker process, and so needs no other rank. If reading draws random
numbers, changes the data set or the collator, or lets rows depend on each other, the reader undoes what it can see of
that and reads whole batches from then on.
"""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from equishard.backends.torch.utils.randomness import PythonGenerators
from equishard.layout import split

Collate = Callable[[list[Any]], Any]
Shapes = dict[str, list[int]]

_STATEFUL = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, Iterator)


@dataclass
class Rows:
    """What a reader has made of one batch.

    Attributes:
        batch: all rows if `whole_since` is set. Otherwise the rank's own, padded as far as they and `neighbour` need.
        whole_since: how many batches the reader had made when it began to read whole ones.
        examples: the rank's own, not collated.
        alone: each of those, collated by itself.
        neighbour: the next rank's first example, collated by itself.
    """

    indices: list[Any]
    batch: Any
    whole_since: int | None = None
    examples: list[Any] = field(default_factory=list)
    alone: list[Any] = field(default_factory=list)
    neighbour: Any = None

    def to(self, finish: Callable[["Rows"], Any], **_: Any) -> Any:
        """accelerate calls this in the main process, with the loader's `device`. That is where the ranks meet."""
        return finish(self)


class RowReader:
    """Stands for `dataset` in a DataLoader of data rank `rank` of `ranks`."""

    def __init__(self, dataset: Any, collate: Collate, rank: int, ranks: int) -> None:
        self.dataset = dataset
        self.collate = collate
        self.rank = rank
        self.ranks = ranks
        self._count = 0
        self._whole_since: int | None = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("dataset"), name)

    def __getitems__(self, indices: list[Any]) -> Rows:
        self._count += 1
        if self._whole_since is None and len(indices) >= self.ranks:
            before = _Traces([*_parts_of(self.dataset), *_parts_of(self.collate)])
            rows = self._own_rows(indices)
            if rows is not None and not before.changed():
                return rows
            before.put_back()
            self._whole_since = self._count
        return Rows(indices, self.collate(self.read(indices)), self._whole_since or self._count)

    def read(self, indices: Sequence[Any]) -> list[Any]:
        batched = getattr(self.dataset, "__getitems__", None)
        return batched(list(indices)) if batched else [self.dataset[index] for index in indices]

    def beside(self, others: list[Any], examples: list[Any], alone: list[Any]) -> dict[str, Tensor] | None:
        """The rows of `examples` in a batch that begins with `others`. None unless each is as it is `alone`."""
        batch = self.collate(list(map(_copied, [*others, *examples])))
        if not _has_rows(batch, len(others) + len(examples)) or any(batch.keys() != one.keys() for one in alone):
            return None
        own = {name: tensor[len(others) :] for name, tensor in batch.items()}
        fits = all(_is_padded(own[name][row], one[name][0]) for row, one in enumerate(alone) for name in one)
        return type(batch)(own) if fits else None

    def _own_rows(self, indices: list[Any]) -> Rows | None:
        run = split(len(indices), self.ranks)[self.rank]
        neighbour, *examples = self.read([indices[run.stop % len(indices)], *indices[run.start : run.stop]])
        try:
            other, *alone = (self.collate([_copied(example)]) for example in (neighbour, *examples))
            has_rows = all(_has_rows(one, 1) for one in (other, *alone))
            batch = self.beside([neighbour], examples, alone) if has_rows else None
        except (ValueError, RuntimeError, LookupError, AssertionError):
            return None  # it may need a full batch. If it fails on that too, the user sees the error.
        return None if batch is None else Rows(indices, batch, None, examples, alone, other)


def reads_rows_alone(dataset: Any, collate: Collate) -> bool:
    """False if either says so with `piecewise = False`, or holds state that a reader could not put back."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if hasattr(dataset, "__getitems__"):  # it sees the whole batch; a transform of `datasets` does too
        is_table = type(dataset).__module__.startswith("datasets.")
        if not is_table or dataset.format["type"] == "custom":
            return False
    parts = [*_parts_of(dataset), *_parts_of(collate)]
    return not any(isinstance(part, _STATEFUL) or _attributes(part).get("piecewise") is False for part in parts)


def _attributes(value: Any) -> Mapping[str, Any]:
    own = getattr(value, "__dict__", {})
    return {**own, "piecewise": getattr(type(value), "piecewise", None), **own}


def _parts_of(value: Any, depth: int = 3) -> list[Any]:
    """`value`, and what it holds or names, as far as that is the user's."""
    if not depth or inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, str | int | float | Tensor):
        return []
    home = getattr(value, "__module__", None) or ""
    if hasattr(value, "data_collator"):  # the trainer's wrapper, which only drops columns
        return _parts_of(value.data_collator, depth)
    if isinstance(value, _STATEFUL) or home.startswith(("datasets.", "tokenizers", "transformers.tokenization")):
        return [value]
    held = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, functools.partial):
        held += [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        held += [value.__self__, value.__func__]
    methods = [value, *(getattr(type(value), name, None) for name in ("__call__", "__getitem__"))]
    for function in filter(inspect.isfunction, methods):
        held += [one for one in function.__globals__.values() if isinstance(one, _STATEFUL[:-1])]
        held += inspect.getclosurevars(function).nonlocals.values() if function.__closure__ else ()
    return [value, *(part for one in held for part in _parts_of(one, depth - 1))]


class _Traces:
    """The process's generators, and the attributes of `holders`."""

    def __init__(self, holders: list[Any]) -> None:
        self._python = PythonGenerators()
        self._states = _generator_states()
        self._torch = torch.get_rng_state()
        own = (one for one in holders if not (getattr(one, "__module__", None) or "").startswith("datasets."))
        self._attributes = [(vars(one), dict(vars(one))) for one in own if hasattr(one, "__dict__")]

    def changed(self) -> bool:
        if self._states != _generator_states():
            return True
        pairs = self._attributes
        return any(now.keys() != then.keys() or any(now[key] is not then[key] for key in now) for now, then in pairs)

    def put_back(self) -> None:
        self._python.put_back()
        torch.set_rng_state(self._torch)
        for now, then in self._attributes:
            now.clear()
            now.update(then)


def _generator_states() -> tuple[Any, ...]:
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:], torch.get_rng_state().numpy().tobytes()


def _copied(example: Any) -> Any:
    """A collator may change its examples."""
    return {name: copy.copy(value) for name, value in example.items()} if type(example) is dict else copy.copy(example)


def _has_rows(batch: Any, rows: int) -> bool:
    return isinstance(batch, Mapping) and all(type(x) is Tensor and x.shape[:1] == (rows,) for x in batch.values())


def _is_padded(row: Tensor, alone: Tensor) -> bool:
    """Whether `row` is `alone` with one value on its right, or on its left."""
    if row.ndim != alone.ndim or row.dtype != alone.dtype or any(map(int.__lt__, row.shape, alone.shape)):
        return False
    lengths = list(zip(row.shape, alone.shape, strict=True))
    for corner in ([slice(own) for _, own in lengths], [slice(padded - own, None) for padded, own in lengths]):
        rest = torch.ones_like(row, dtype=torch.bool)
        rest[tuple(corner)] = False
        if torch.equal(row[tuple(corner)], alone) and (row[rest] == row[rest][:1]).all():
            return True
    return False
