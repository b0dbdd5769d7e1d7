"""What a forward stores on its modules, such as a statistic to log, is copied to the stages that did not compute it."""

import collections
import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Cut, Part, Peers, local
from equishard.backends.torch.pipeline.stage import nodes_of
from equishard.backends.torch.utils.trees import map_tensors

Found = dict[tuple[int, str], Any]
"""Attributes by their module's index and their name."""

_TORCHS_OWN = frozenset(vars(nn.Module()))


class Attributes:
    """Those of `modules` that are numbers or tensors, or lists and dicts of them. `outside` are in no block."""

    def __init__(self, modules: Sequence[nn.Module], outside: Collection[nn.Module], world: World) -> None:
        self.modules, self.outside, self.world = modules, outside, world
        self.nodes: list[Any] = []  # autograd's, of the tensors that the latest pass has stored
        self._put_aside: Found = {}

    @contextlib.contextmanager
    def putting_aside(self) -> Iterator[None]:
        """Around a rank's earlier stage. Its later one runs the same code again, and must not find a step counted."""
        before = self._read()
        try:
            yield
        finally:
            for (index, name), value in _differences(self._read(), before).items():
                if self.modules[index] in self.outside:
                    self._put_aside[index, name] = value
                    del vars(self.modules[index])[name]
                    vars(self.modules[index]).update({name: before[index, name]} if (index, name) in before else {})

    @contextlib.contextmanager
    def sharing_changes(self) -> Iterator[None]:
        """Collective. A rank keeps the tensors that it computed itself, with their graphs."""
        before, self._put_aside, ranks = self._read(), {}, self.world.pipeline
        yield
        own = _merged([self._put_aside, _differences(self._read(), before)])
        self.nodes = nodes_of(own)
        if self.modules and any(ranks.exchange(bool(own))):
            said = list(ranks.exchange_tensors(map_tensors(_packed, own)))
            said = map_tensors(self._unpacked, said, (Tensor, collections.OrderedDict))
            said[ranks.rank] = own
            for (index, name), value in _merged(said).items():
                vars(self.modules[index])[name] = value

    def _unpacked(self, sent: Any) -> Tensor:
        if isinstance(sent, Tensor):
            return sent.to(self.world.device)
        return Part(sent["piece"].to(self.world.device), sent["axis"], Cut(sent["sizes"], Peers(self.world)))

    def _read(self) -> Found:
        return {
            (index, name): value.copy() if type(value) in (list, dict) else value
            for index, module in enumerate(self.modules)
            for name, value in vars(module).items()
            if name not in _TORCHS_OWN and _is_plain(value)
        }


def _packed(tensor: Tensor) -> Any:
    if type(tensor) is not Part:
        return tensor.detach().clone()
    return collections.OrderedDict(piece=tensor.piece.clone(), axis=tensor.axis, sizes=tensor.cut.sizes)


def _merged(tables: list[Found]) -> Found:
    keys = dict.fromkeys(key for table in tables for key in table)
    return {key: _merge([table[key] for table in tables if key in table]) for key in keys}


def _merge(values: list[Any]) -> Any:
    """The last stage's value, except where that was computed from a blank."""
    last = values[-1]
    if type(last) in (list, tuple) and all(type(value) is type(last) for value in values):
        return type(last)(_merge([value[at] for value in values if at < len(value)]) for at in range(len(last)))
    if type(last) is dict and all(type(value) is dict for value in values):
        return {key: _merge([value[key] for value in values if key in value]) for key in last}
    return next((value for value in reversed(values) if not _has_nan(value)), last)


def _has_nan(value: Any) -> bool:
    return (
        bool(local(value).isnan().any())
        if isinstance(value, Tensor)
        else isinstance(value, float) and math.isnan(value)
    )


def _differences(found: Found, other: Found) -> Found:
    return {key: value for key, value in found.items() if key not in other or not _same(value, other[key])}


def _same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(a[key] is b[key] for key in a)
    if type(a) is type(b) is list:
        return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))
    return a is b


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is Part:  # one that holds a micro-batch cannot be read after its call
        return not value.cut.peers.in_turns
    return value is None or type(value) in (bool, int, float, str, Tensor)
