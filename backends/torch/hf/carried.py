"""Recurrent, linear-attention and convolution layers, a chunk at a time.

They reach their state through transformers' cache. Each call gets a cache that holds the state after the chunk before,
and that replaces tensors instead of writing into them, so the state has a gradient.

Over sequence ranks, each rank gets the whole chunk, and runs some of the layer's heads on it (`mixer_heads.py`). A
layer that cannot be divided so runs whole on each rank, which keeps its own piece.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.hf.mixer_heads import MixerHeads
from equishard.backends.torch.hf.traits import ChunkTraits
from equishard.backends.torch.sequence.row_mask import DOCUMENT_ARGUMENTS
from equishard.backends.torch.sequence.step import Step
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import map_tensors

Forward = Callable[..., Any]

_MASKS = ("attention_mask", "conv_mask", "padding_mask")


class _ByIndex:
    def __init__(self, get: Callable[[int], Any]) -> None:
        self._get = get

    def __getitem__(self, index: int) -> Any:
        return self._get(index)


class ChunkCache:
    """`offset` tokens came before. `uses` collects what the module has asked for: "state" or "offset"."""

    def __init__(self, offset: int, step: Step | None = None) -> None:
        self.offset, self.step, self.uses = offset, step, set[str]()
        self._states: dict[Hashable, Tensor | None] = {}

    @property
    def layers(self) -> "_ByIndex":
        """Up to 5.20, transformers' modules read their states as `cache.layers[layer].conv_states[index]`."""

        def states_of(layer: int) -> SimpleNamespace:
            return SimpleNamespace(
                record_past=False,
                conv_states=_ByIndex(functools.partial(self.get_conv_state, layer)),
                recurrent_states=_ByIndex(functools.partial(self.get_recurrent_state, layer)),
            )

        return _ByIndex(states_of)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.uses.add("offset")
        return self.offset

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Attention keeps its keys and values by itself."""
        return keys, values

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.step is not None and bool(self.step.index)

    def is_recording_past(self, layer_idx: int | None = None) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(("conv", layer_idx, state_idx))

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self._state(("recurrent", layer_idx, state_idx))

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: int | None = None, **_: Any
    ) -> Tensor:
        """[rows, channels, tokens], with the last inputs of the chunk before in front."""
        before = self.get_conv_state(layer_idx, state_idx)
        joined = inputs if before is None else torch.cat([before, inputs], -1)
        self._carry(("conv", layer_idx, state_idx), joined[..., -(conv_kernel_size or inputs.shape[-1]) :].clone())
        return joined

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self._carry(("recurrent", layer_idx, state_idx), state)
        return state

    def _state(self, name: Hashable) -> Tensor | None:
        if name not in self._states:
            self._states[name] = self.step.state(name) if self.step else None
        return self._states[name]

    def _carry(self, name: Hashable, state: Tensor) -> None:
        self.uses.add("state")
        if self.step is not None:
            self.step.carry(name, state)


def cache_takers(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    inner = dict.fromkeys(module for block in blocks for module in block.modules() if module is not block)
    return [module for module in inner if hf_compat.cache_parameter(module)]


def with_cache(module: nn.Module, cache: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's arguments with `cache` in its place. All but the first are given by name."""
    names = list(inspect.signature(type(module).forward).parameters)[2:]
    named = dict(zip(names, args[1:], strict=False)) | kwargs
    named = {name: value for name, value in named.items() if name not in hf_compat.CACHE_PARAMETERS}
    return args[:1], named | {str(hf_compat.cache_parameter(module)): cache}


class Carriers:
    """Hands the modules that `traits` name a cache while `step` is set. `ranks` may divide their heads."""

    def __init__(
        self,
        blocks: Iterable[nn.Module],
        traits: ChunkTraits,
        patches: Patches,
        offset: int = 0,
        ranks: Group | None = None,
    ) -> None:
        self.traits, self.offset = traits, offset
        self.step: Step | None = None
        for module in cache_takers(blocks):
            if type(module).__name__ in traits.carriers:
                heads = MixerHeads.of(module, ranks) if ranks is not None and traits.divides_carriers else None
                patches.wrap(module, functools.partial(self._carry, module, heads))
            elif type(module).__name__ in traits.offset_readers:
                patches.wrap(module, functools.partial(self._tell_offset, module))

    def _tell_offset(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (step := self.step) is not None and step.index is not None:
            schedule = step.batch.schedule
            start = schedule.span(step.index).start + step.batch.group.rank * schedule.width(step.index)
            args, kwargs = with_cache(module, ChunkCache(self.offset + start), args, kwargs)
        return inner(*args, **kwargs)

    def _carry(self, module: nn.Module, heads: MixerHeads | None, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if (step := self.step) is None or (index := step.index) is None:
            return inner(*args, **kwargs)
        batch, span = step.batch, step.batch.schedule.span(index)
        # On one token these layers take their decoding path, which has no backward. Only the last chunk is so short.
        extra = int(len(span) == 1)

        def widen(chunk: Tensor) -> Tensor:
            return F.pad(chunk, (*(0, 0) * (chunk.ndim - 2), 0, extra)) if extra else chunk

        def join(piece: Tensor) -> Tensor:
            per_token = (
                piece.ndim > 1 and len(piece) in (1, batch.rows) and piece.shape[1] == batch.schedule.width(index)
            )
            return widen(batch.gather(piece, index)) if per_token else piece

        def own(chunk: Tensor) -> Tensor:
            return (
                batch.scatter(chunk[:, : len(span)], index)
                if chunk.shape[:2] == (batch.rows, len(span) + extra)
                else chunk
            )

        args, kwargs = with_cache(module, ChunkCache(self.offset + span.start, step), args, kwargs)
        kwargs = {name: value for name, value in kwargs.items() if name not in DOCUMENT_ARGUMENTS}
        masked = type(module).__name__ in self.traits.masked
        for name in _MASKS if masked else ():
            kwargs |= {name: None} if name in kwargs else {}
        args, kwargs = map_tensors(join, (args, kwargs))
        if masked and (mask := batch.padding_mask(index)) is not None:
            kwargs[mask_parameter(kwargs)] = widen(mask)
        if heads is None:
            return map_tensors(own, inner(*args, **kwargs))
        with heads.own_heads():
            result = inner(*args, **kwargs)
        return map_tensors(lambda term: batch.sum_and_scatter(term[:, : len(span)], index), result)


def mask_parameter(kwargs: dict[str, Any]) -> str:
    return next((name for name in _MASKS if name in kwargs), _MASKS[0])
