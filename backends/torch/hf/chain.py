"""A stock decoder as a chain of blocks: what goes into each, and what each passes on.

The model's own forward runs with placeholders for its blocks, which record their arguments. Besides the hidden states,
a block may return more values in a tuple, or put them into a dict that all blocks share. Slots stand for those.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.sequence.values import Slot
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import first_tensor, map_tensors
from equishard.errors import EquishardError


class Call(NamedTuple):
    """A block's arguments, with None for the hidden states. `addend` is added to those first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    addend: Any = None


class Links(Protocol):
    """Keeps the tensors that slots stand for."""

    layer: int

    def read(self, slot: Slot) -> Tensor: ...

    def write(self, name: Any, tensor: Tensor) -> Slot: ...


class _Shared:
    """Stands for the dict that all blocks share. `entries` has what each block put in, with slots for its tensors."""

    def __init__(self, kind: type) -> None:
        self.kind, self.entries = kind, dict[int, dict[Any, Any]]()


class _Returned:
    """Stands for an item of a block's tuple. `values` is filled, with slots for tensors, when that block runs."""

    def __init__(self, layer: int, item: int, values: dict[tuple[int, int], Any]) -> None:
        self.place, self.values = (layer, item), values


class _Reached(Exception):
    pass


class Chain:
    """For one forward. `results` has the length of each block's tuple, or 0 where it returns a tensor."""

    def __init__(self, decoder: Decoder, results: Sequence[int]) -> None:
        self.decoder, self.results = decoder, results
        self._shared: _Shared | None = None
        self._returned: dict[tuple[int, int], Any] = {}
        self._passed_on: set[tuple[int, int]] = set()

    def trace(self, inputs: dict[str, Any], with_media: bool = False) -> tuple[Tensor, list[Call]]:
        """The first block's input, and each block's call.

        `with_media`, a model may add image features between its blocks, as Qwen3-VL does. Each placeholder then returns
        zeros, so that what the next one gets is the addend.
        """
        first: list[Tensor] = []
        returned: list[Tensor] = []
        calls: list[Call] = []

        def record(args: Any, kwargs: Any) -> Any:
            given: list[Tensor] = []
            args, kwargs = first_tensor(given.append, args, kwargs)  # type: ignore[arg-type]
            changed = bool(calls) and not _is_alias(given[0], returned[0])
            if len(calls) == len(self.results) or (changed and not (with_media and _adds_to(given[0], returned[0]))):
                raise _NoChain
            calls.append(Call(args, kwargs, given[0] if changed else None))
            first.extend(given[: not first])
            if len(calls) == len(self.results) and not with_media:
                raise _Reached
            if not returned:
                returned.append(torch.zeros_like(first[0]).requires_grad_() if with_media else first[0])
            return self._result(len(calls) - 1, returned[0], lambda *at: _Returned(at[0], at[1], self._returned))

        def head(hidden: Tensor) -> Tensor:
            # In a pipeline, only the last stage has the last norm. The others get NaN, and leave the check to it.
            if not torch.allclose(hidden, hidden[:1, :1].expand_as(hidden), 0, 0, equal_nan=True):
                raise EquishardError(
                    "This model adds image features after its last block, so its tokens cannot be split."
                )
            raise _Reached

        with self.decoder.blocks_replaced(record), self.decoder.head_replaced(head), contextlib.suppress(_Reached):
            self.decoder.stock(**inputs)
        if len(calls) != len(self.results):
            raise _NoChain
        if with_media:
            returned[0].requires_grad_(False)
        map_tensors(lambda item: self._passed_on.add(item.place) or item, calls, _Returned)  # type: ignore[func-returns-value]
        return first[0], self._with_shared_dict(calls)

    def call(self, block: nn.Module, hidden: Tensor, call: Call, links: Links) -> Tensor:
        """The block's hidden states. What else it passes on is written to `links`."""
        layer, shared, names = links.layer, self._shared, itertools.count()
        earlier = (
            {key: v for at, put in sorted(shared.entries.items()) if at < layer for key, v in put.items()}
            if shared
            else {}
        )
        found = map_tensors(links.read, earlier, Slot)
        table = shared.kind(found) if shared else None

        def fill(item: Any) -> Any:
            if isinstance(item, _Shared):
                return table
            return map_tensors(links.read, item.values.get(item.place) if isinstance(item, _Returned) else item, Slot)

        def written(value: Any) -> Any:
            return map_tensors(lambda tensor: links.write(next(names), tensor), value)

        args, kwargs, addend = map_tensors(fill, call, (Slot, _Shared, _Returned))
        args, kwargs = first_tensor(lambda _: hidden if addend is None else hidden + addend, args, kwargs)
        result = block(*args, **kwargs)
        if shared is not None and table is not None:
            shared.entries[layer] = {key: written(v) for key, v in table.items() if v is not found.get(key)}
        for item in range(1, self.results[layer]):
            if (layer, item) in self._passed_on:
                self._returned[layer, item] = written(result[item])
        return result[0] if self.results[layer] else result

    def refuse_passing_on(self, stop: int) -> None:
        """For a stage of a pipeline, whose blocks end before `stop`. Only the hidden states go on to the next."""
        returned = any(value is not None for (layer, _), value in self._returned.items() if layer == stop - 1)
        if returned or (self._shared and any(self._shared.entries.values())):
            raise EquishardError(
                "This model's blocks pass more than hidden states to later ones, which cannot cross a pipeline's "
                "stages in chunks. Use pipeline=1, or neither fpdt nor checkpointing of split tokens."
            )

    @contextlib.contextmanager
    def after(self, hidden: Tensor) -> Iterator[None]:
        """Inside, the model goes on as if its last block had returned `hidden`."""
        layers = itertools.cycle(range(len(self.results)))
        with self.decoder.blocks_replaced(lambda *_: self._result(next(layers), hidden, lambda *_: None)):
            yield

    def _result(self, layer: int, hidden: Tensor, other: Callable[[int, int], Any]) -> Any:
        return (
            (hidden, *(other(layer, item) for item in range(1, self.results[layer]))) if self.results[layer] else hidden
        )

    def _with_shared_dict(self, calls: list[Call]) -> list[Call]:
        """It is the empty one that the first and the last block both get."""
        first, last = ([*call.args, *call.kwargs.values()] for call in (calls[0], calls[-1]))
        tables = [v for v in first if isinstance(v, MutableMapping) and not v and any(v is other for other in last)]
        if not tables:
            return calls
        self._shared = self._shared or _Shared(type(tables[0]))

        def mark(value: Any) -> Any:
            return self._shared if value is tables[0] else value

        return [Call(tuple(map(mark, c.args)), {k: mark(v) for k, v in c.kwargs.items()}, c.addend) for c in calls]


class _NoChain(EquishardError):
    why = "it does not simply pass the hidden states from each block to the next"

    def __init__(self) -> None:
        super().__init__(f"This model cannot be run block by block: {self.why}. Use ZeRO or tensor parallelism alone.")


def _is_alias(a: Tensor, b: Tensor) -> bool:
    same_place = torch_compat.storage_of(a) is torch_compat.storage_of(b) and a.storage_offset() == b.storage_offset()
    return a is b or (same_place and (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype))


def _adds_to(total: Tensor, zeros: Tensor) -> bool:
    if not total.requires_grad or total.shape != zeros.shape:
        return total.shape == zeros.shape
    ones = total.new_ones(()).expand_as(total)
    (grad,) = torch.autograd.grad(total, zeros, ones, retain_graph=True, allow_unused=True)
    return grad is not None and torch.equal(grad, ones)
