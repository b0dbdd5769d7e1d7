"""A user's hook on a module whose features are split sees all of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equishard import rules
from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.features import Features
from equishard.backends.torch.tensor.own_heads import HeadLayout
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError

Forward = Callable[..., Any]


class FeatureHooks:
    """Each such module gets two wrappers: one around its hooks that joins, and one inside them that cuts again."""

    def __init__(self, split: TensorSplit) -> None:
        self.split = split
        self.placing = split.placing
        self._hooked: set[str] = set()
        self._wrapped: set[str] = set()
        self._running: dict[str, _Sides] = {}
        self._known: dict[tuple[str, HeadLayout], Features] = {}

    def find(self) -> list[str]:
        return [name for name, module in self.placing.modules.items() if name and hooks.sees_whole(module)]

    def is_observed(self) -> bool:
        """Whether, on a GPU, any hook of the user's rules out overlap. A `piecewise` one does too."""
        return self.split.device.type == "cuda" and any(map(hooks.has_any_users_hook, self.placing.modules.values()))

    def prepare(self, names: set[str]) -> None:
        """Joining is collective, so `names` has the modules that any tensor rank has hooked."""
        self._hooked = names
        for name in sorted(names - self._wrapped):
            module = self.placing.modules[name]
            self.split.patches.wrap(module, functools.partial(self._around_hooks, name), torch_compat.CALL)
            self.split.patches.wrap(module, functools.partial(self._inside_hooks, name))
        self._wrapped |= names

    @torch.compiler.disable(recursive=False)
    def _around_hooks(self, name: str, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if name not in self._hooked:
            return inner(*args, **kwargs)
        sides = self._running[name] = self._sides(name)
        try:
            args, kwargs = map_tensors(sides.inputs.join, (args, kwargs))
            return map_tensors(sides.results.cut, inner(*args, **kwargs))
        finally:
            del self._running[name]

    @torch.compiler.disable(recursive=False)
    def _inside_hooks(self, name: str, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (sides := self._running.get(name)) is None:
            return inner(*args, **kwargs)
        args, kwargs = map_tensors(sides.inputs.cut, (args, kwargs))
        return map_tensors(sides.results.join, inner(*args, **kwargs))

    @torch.inference_mode(False)
    def _features(self, layer: str) -> Features:
        key = layer, self.split.head_layout
        if key not in self._known:
            self._known[key] = Features(self.placing, layer, self.split.group, self.split.device)
        return self._known[key]

    def _sides(self, name: str) -> "_Sides":
        placing = self.placing
        style = placing.styles.get(name)
        linear = (*rules.COLUMN_STYLES, *rules.ROW_STYLES)
        if any(name.startswith(f"{other}.") for other, kind in placing.styles.items() if kind in (*linear, "experts")):
            raise _refusal(name)  # inside an adapter, the ranks hold terms of a sum
        if self.split.joins_heads and name in placing.attention and placing.attention[name].keeps_all_heads:
            return _Sides(_Whole(), _Whole())
        if style in rules.COLUMN_STYLES:
            return _Sides(_Whole(), _ByFeature(name, [self._features(name)]))
        if style in rules.ROW_STYLES:
            return _Sides(_ByFeature(name, [self._features(name)]), _Whole())
        if (column := self.split.split_by) is not None:
            parent = column.rpartition(".")[0]
            rows = [other for other, kind in placing.styles.items() if kind in rules.ROW_STYLES]
            rows = [other for other in rows if other.rpartition(".")[0] == parent]
            layers = [placing.layer_of_norm(name)] if style in ("partial", "across") else [column, *rows]
            side = _ByFeature(name, list(map(self._features, layers)))
            return _Sides(side, side)
        attention = next((one for one in placing.attention.values() if one.module is placing.modules[name]), None)
        if attention is not None and not attention.keeps_all_heads:
            return _Sides(_Whole(), _ByHead([len(heads.query) for heads in attention.heads], self.split))
        return _Sides(_Whole(), _Whole())


class _Whole:
    """Tensors that every tensor rank has whole."""

    def join(self, x: Tensor) -> Tensor:
        return x

    def cut(self, x: Tensor) -> Tensor:
        return x


class _ByFeature(_Whole):
    """Tensors whose last dimension has the features of one of some layers, or whose last two have them by head."""

    def __init__(self, name: str, candidates: list[Features]) -> None:
        self.name = name
        self.candidates = candidates

    def join(self, x: Tensor) -> Tensor:
        return self._convert(x, lambda features: features.width, Features.join)

    def cut(self, x: Tensor) -> Tensor:
        return self._convert(x, lambda features: features.count, Features.cut)

    def _convert(self, x: Tensor, width: Callable[[Features], int], convert: Callable[..., Tensor]) -> Tensor:
        if not x.is_floating_point() or x.ndim < 2:
            return x
        for features in self.candidates:
            if x.ndim == 4 and x.shape[-2] * x.shape[-1] == width(features):
                return convert(features, x.flatten(-2)).unflatten(-1, (-1, x.shape[-1]))
            if x.ndim < 4 and x.shape[-1] == width(features):
                return convert(features, x)
        raise _refusal(self.name)


class _ByHead(_Whole):
    """An attention's results, among which its weights are [rows, heads, tokens, tokens]."""

    def __init__(self, heads: list[int], split: TensorSplit) -> None:
        self.heads = heads
        self.group = split.group

    def join(self, x: Tensor) -> Tensor:
        return collectives.gather(x, 1, self.group, self.heads) if x.ndim == 4 else x

    def cut(self, x: Tensor) -> Tensor:
        return collectives.scatter(x, 1, self.group, self.heads) if x.ndim == 4 else x


class _Sides:
    def __init__(self, inputs: _Whole, results: _Whole) -> None:
        self.inputs = inputs
        self.results = results


def _refusal(name: str) -> EquishardError:
    return EquishardError(
        f"{name} has a hook, which under tensor parallelism would see one rank's share of its values. Hook the layer "
        "around it, or use tensor=1. If a share is enough, set `hook.piecewise = True`."
    )
