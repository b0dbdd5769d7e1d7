"""Takes some rows of a batch, also where its tensors are not one row for each sample.

Multimodal models get their images, videos and sounds as one flat list for the whole batch. The placeholder tokens in
`input_ids` say which rows they belong to.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError

_LEADING = ("input_ids", "inputs_embeds", "labels")
DOCUMENT_EDGES = ("cu_seq_lens_q", "cu_seq_lens_k")
"""Where packed documents start, counted through all rows."""
_MEDIA = {
    "video": ("video", "second_per_grid"),
    "image": ("image", "pixel", "aspect_ratio"),
    "audio": ("audio", "input_features", "feature_attention_mask"),
}
"""Parts of the names of each kind's inputs. A name belongs to the first kind that it fits."""


class BatchRows:
    """`batch` is a tensor, or any nesting of dicts, tuples and lists. `count` is its number of rows."""

    def __init__(self, model: nn.Module, batch: Any) -> None:
        self.batch, self.config = batch, getattr(model, "config", None)
        named = batch if isinstance(batch, Mapping) else {}
        self.ids: Any = named.get("input_ids")
        leading = [
            named[key] for key in (*_LEADING, getattr(model, "main_input_name", "")) if _is_array(named.get(key))
        ]
        self.count = len(leading[0]) if leading else max(map(len, _arrays(batch)), default=0)

    def take(self, rows: range) -> Any:
        """Tensors of one row beside longer ones, and all that has no rows, stay as they are."""
        if len(rows) == self.count:
            return map_tensors(lambda tensor: tensor[:] if tensor.ndim else tensor, self.batch)
        if not isinstance(self.batch, Mapping):
            return self._take("The batch", self.batch, rows, top=True)
        media = {key: value for kind in _MEDIA for key, value in self._media(kind, rows).items()}
        taken = {key: media[key] if key in media else self._take(key, value, rows) for key, value in self.batch.items()}
        return {key: value for key, value in taken.items() if value is not None or key not in media}

    def pair(self) -> list[Any]:
        """For a probe: one row, another, and both together. From a lone row, a different one is made."""
        if self.count > 1:
            return [self.take(rows) for rows in (range(1), range(1, 2), range(2))]

        def varied(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point():
                return 0.5 * tensor + 0.25 if tensor.ndim else tensor
            per_token = tensor.ndim == 2 and (self.ids is None or tensor.shape == self.ids.shape)
            return tensor.flip(1) if per_token and tensor is not self.batch.get("position_ids") else tensor

        def joined(tensor: Tensor) -> Tensor:
            return torch.cat([tensor, varied(tensor)], int(self._rows_come_second(tensor))) if tensor.ndim else tensor

        return [self.batch, map_tensors(varied, self.batch), map_tensors(joined, self.batch)]

    def _take(self, name: str, value: Any, rows: range, top: bool = False) -> Any:
        if isinstance(value, Mapping):
            taken = {key: self._take(key, inner, rows) for key, inner in value.items()}
            return type(value)(**taken) if hasattr(value, "to_tuple") else taken
        if isinstance(value, list | tuple):
            fields = top or (isinstance(value, tuple) and any(map(_is_array, value)))
            if len(value) == self.count and not (fields and all(len(a) == self.count for a in _arrays(value))):
                return value[rows.start : rows.stop]
            items = [self._take(name, item, rows) for item in value] if fields else value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not _is_array(value):
            return value
        if name in DOCUMENT_EDGES and _is_array(self.ids):
            return edges_within(value, rows.start * self.ids.shape[1], rows.stop * self.ids.shape[1])
        if name == "position_ids" and self._rows_come_second(value):
            return value[:, rows.start : rows.stop]
        if len(value) not in (1, self.count):
            raise EquishardError(
                f"{name} has {len(value)} rows, and the batch {self.count}, so it is not clear which belong to which "
                "sample. Give it the batch's first dimension, or add it to this rank's batch after local_batch."
            )
        return value[rows.start : rows.stop] if len(value) > 1 else value[:]

    def _rows_come_second(self, value: Any) -> bool:
        """As in the positions [axes, rows, tokens] of Qwen2-VL."""
        return value.ndim == 3 and _is_array(self.ids) and value.shape[1:] == self.ids.shape and len(value) in (3, 4)

    def _media(self, kind: str, rows: range) -> dict[str, Any]:
        """The inputs of this kind that belong to `rows`, each None if nothing does."""
        token = getattr(self.config, f"{kind}_token_id", None)
        if token is None or not isinstance(self.ids, Tensor):
            return {}
        inputs = {
            key: value
            for key, value in self.batch.items()
            if _kind_of(key) == kind and (_is_array(value) or isinstance(value, list))
            if tuple(getattr(value, "shape", ()))[:2] != self.ids.shape  # those are per token
        }
        grid = next((torch.as_tensor(value).cpu() for key, value in inputs.items() if "grid_thw" in key), None)
        items = len(grid) if grid is not None else min(map(len, inputs.values()), default=0)
        padded = (
            grid is None and "image_sizes" not in inputs and any(getattr(v, "ndim", 0) == 5 for v in inputs.values())
        )
        if not items or (padded and items == self.count and kind == "image"):  # [rows, images, ...], as Idefics has it
            return {}
        edges = _first_items((self.ids == token).cpu(), items, None if grid is None else grid.prod(-1), kind)
        if edges is None:
            return {}
        start, stop = edges[rows.start], edges[rows.stop]
        cuts = {items: slice(start, stop)}
        if grid is not None:
            cuts.setdefault(int(grid.prod(-1).sum()), slice(*(int(grid[:at].prod(-1).sum()) for at in (start, stop))))
        found = {key: value for key, value in inputs.items() if len(value) in cuts}
        return {key: value[cuts[len(value)]] if start < stop else None for key, value in found.items()}


def edges_within(edges: Tensor, start: int, stop: int) -> Tensor:
    return edges.clamp(start, stop).unique_consecutive() - start


def _first_items(placeholders: Tensor, items: int, sizes: Tensor | None, kind: str) -> list[int] | None:
    """The index of each row's first item, and then the number of items. None if there are no placeholders."""
    tokens = placeholders.sum(1)
    if not (total := int(tokens.sum())):
        return None
    runs = placeholders[:, 0] + (placeholders[:, 1:] & ~placeholders[:, :-1]).sum(1)
    for per_row in () if sizes is not None else (runs, (tokens > 0).long()):
        if int(per_row.sum()) == items:
            return [0, *per_row.cumsum(0).tolist()]
    # Each item's tokens are in proportion to its size.
    ends = [0, *itertools.accumulate([1] * items if sizes is None else sizes.tolist())]
    item_at = {end * total: item for item, end in enumerate(ends)}
    edges = [item_at.get(before * ends[-1]) for before in (0, *tokens.cumsum(0).tolist())]
    if None in edges:
        raise EquishardError(
            f"The batch's {items} {kind} inputs do not fit the rows' placeholder tokens, {tokens.tolist()}. Check that "
            "none was cut off, or give each data rank its own batch with a DistributedSampler."
        )
    return edges  # type: ignore[return-value]


def _kind_of(name: str) -> str | None:
    return next((kind for kind, parts in _MEDIA.items() if any(part in name for part in parts)), None)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _arrays(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping | list | tuple):
        return [array for item in (tree.values() if isinstance(tree, Mapping) else tree) for array in _arrays(item)]
    return [tree] if _is_array(tree) else []
