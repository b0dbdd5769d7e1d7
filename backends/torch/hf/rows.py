"""Takes some rows of a batch, also where its tensors are not one row for each sample.

Multimodal models get their images, videos and sounds as one flat list for the whole batch. The placeholder tokens in
`input_ids` say which rows they belong to.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Cut, Part, Peers, as_part, cut_from, parts_in, whole
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.devices import take_rows
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError

Place = Callable[[str, Tensor], Tensor]
"""Takes the name of an entry of the batch, and a tensor in it."""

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
        self.batch = batch
        self.config = getattr(model, "config", None)
        named = batch if isinstance(batch, Mapping) else {}
        self.ids: Any = named.get("input_ids")
        names = (*_LEADING, getattr(model, "main_input_name", ""))
        self.leading = [named[key] for key in names if _is_array(named.get(key))]
        self.count = len(self.leading[0]) if self.leading else max(map(len, _arrays(batch)), default=0)

    def take(self, rows: range) -> Any:
        """Tensors of one row beside longer ones, and all that has no rows, stay as they are."""
        if len(rows) == self.count:
            return self.batch
        if not isinstance(self.batch, Mapping):
            return self._take("The batch", self.batch, rows, top=True)
        media = self._media_edges()
        taken = {}
        for key, value in self.batch.items():
            if key not in media:
                taken[key] = self._take(key, value, rows)
            elif media[key][rows.start] < media[key][rows.stop]:
                taken[key] = value[media[key][rows.start] : media[key][rows.stop]]
        return taken

    def as_parts(self, cut: Cut | None, place: Place = lambda _, tensor: tensor, strict: bool = False) -> Any:
        """The batch, with a part for each tensor that has its rows. `place` puts a piece on its device.

        With `strict`, a tensor of another length than the batch or one is an error, rather than whole on every rank.
        """
        media = self._media_edges() if cut else {}

        def convert(name: str, tensor: Tensor) -> Tensor:
            if type(tensor) is Part:
                return tensor
            if cut is None or not tensor.ndim or name in DOCUMENT_EDGES:
                return place(name, tensor)
            axis = int(name == "position_ids" and self._rows_come_second(tensor))
            own = _through(media[name], cut) if name in media else cut
            if tensor.shape[axis] != own.total:
                if strict and len(tensor) != 1:
                    raise _unclear(name, len(tensor), self.count)
                return place(name, tensor)
            if tensor.requires_grad:
                return cut_from(place(name, tensor), axis, own)
            return Part(place(name, own.own(tensor, axis)), axis, own)

        def entry(name: str, value: Any) -> Any:
            if cut is not None and name in media and not isinstance(value, Tensor):
                return _MediaList(value, _through(media[name], cut))
            if (
                isinstance(value, list)
                and len(value) == self.count
                and any(len(a) != self.count for a in _arrays(value))
            ):
                return map_tensors(functools.partial(place, name), value)  # a tensor for each row
            return map_tensors(functools.partial(convert, name), value)

        if not isinstance(self.batch, Mapping):
            return map_tensors(functools.partial(convert, "The batch"), self.batch)
        return {name: entry(name, value) for name, value in self.batch.items()}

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
            raise _unclear(name, len(value), self.count)
        if len(value) == 1:
            return value
        return take_rows(value, rows) if isinstance(value, Tensor) else value[rows.start : rows.stop]

    def _rows_come_second(self, value: Any) -> bool:
        """As in the positions [axes, rows, tokens] of Qwen2-VL."""
        return value.ndim == 3 and _is_array(self.ids) and value.shape[1:] == self.ids.shape and len(value) in (3, 4)

    def _media_edges(self) -> dict[str, list[int]]:
        """For each input of images, videos or sounds, where each row's entries start, and then its length."""
        return {key: edges for kind in _MEDIA for key, edges in self._edges_of(kind).items()}

    def _edges_of(self, kind: str) -> dict[str, list[int]]:
        token = getattr(self.config, f"{kind}_token_id", None)
        if token is None or not isinstance(self.ids, Tensor):
            return {}
        inputs = {
            key: value
            for key, value in self.batch.items()
            if _kind_of(key) == kind and (_is_array(value) or type(value) is list) and type(value) is not Part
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
        by_length = {items: edges}
        if grid is not None:
            patches = [0, *grid.prod(-1).cumsum(0).tolist()]
            by_length.setdefault(patches[-1], [patches[item] for item in edges])
        return {key: by_length[len(value)] for key, value in inputs.items() if len(value) in by_length}


class _MediaList(list[Any]):
    """A list with an entry for each image or video of the whole batch. `cut` says which are whose."""

    def __init__(self, entries: Any, cut: Cut | None = None) -> None:
        super().__init__(entries)
        self.cut = cut


def match_rows(model: nn.Module, inputs: dict[str, Any]) -> tuple[dict[str, Any], Part]:
    """A decoder's arguments, of which some are parts, all cut by the same rows. Also returns one that has those."""
    lead = (parts_in(BatchRows(model, inputs).leading) or parts_in(inputs))[0]
    peers = lead.cut.peers
    if peers.own_shapes or peers.by_documents:
        return inputs, lead
    count = BatchRows(model, inputs).count
    cut = lead.cut if (lead.axis, lead.cut.total) == (0, count) else peers.even(count)

    def fits(name: str, value: Any) -> bool:
        axis = int(name == "position_ids" and getattr(value, "ndim", 0) == 3)
        return _kind_of(name) is not None or all((part.axis, part.cut) == (axis, cut) for part in parts_in(value))

    given = {name: value if fits(name, value) else whole(value) for name, value in inputs.items()}
    # A vector is a list of positions, whose length may equal the rows' by chance.
    vectors = {name: value for name, value in given.items() if getattr(value, "ndim", 0) == 1 and not _kind_of(name)}
    matched = BatchRows(model, {name: value for name, value in given.items() if name not in vectors}).as_parts(cut)
    matched = {name: vectors[name] if name in vectors else matched[name] for name in inputs}
    return matched, parts_in(BatchRows(model, matched).leading or matched)[0]


def bare_entries(given: dict[str, Any], pieces: dict[str, Any], cut: Cut, first: int, size: int) -> dict[str, Any]:
    """`pieces`, with what is no part cut to the `size` rows from `first`, and without media that none of them has."""
    entries = {}
    for name, value in pieces.items():
        if cut.peers.own_shapes:
            entries[name] = value
        elif name in DOCUMENT_EDGES and isinstance(value, Tensor):
            tokens = 1 if cut.peers.by_documents else parts_in(given)[0].piece.shape[1]
            entries[name] = edges_within(value, first * tokens, (first + size) * tokens)
        elif isinstance(value, _MediaList) and value.cut is not None:
            entries[name] = list(value[value.cut.start :][: value.cut.size]) or None
        elif type(given[name]) is Part and not value.numel():
            entries[name] = None
        else:
            entries[name] = own_entry(value, cut.total, first, size) if not parts_in(given[name]) else value
    return entries


def own_entries(batch: dict[str, Any], cut: Cut) -> dict[str, Any]:
    """`batch`, in which the lists and arrays that have an entry for each row keep only this rank's."""
    return {
        name: own_entries(value, cut) if type(value) is dict else own_entry(value, cut.total, cut.start, cut.size)
        for name, value in batch.items()
    }


def join_own_rows(model: nn.Module, batch: Any, world: World, own_shapes: bool = False) -> Any:
    """Parts, from each data rank's own `batch`. With `own_shapes`, the ranks' rows may differ in length. Collective."""
    peers = Peers(world, own_shapes)
    rows = BatchRows(model, batch)
    named = batch if isinstance(batch, Mapping) else {"The batch": batch}
    cut = Cut(peers.exchange(rows.count, "the rows of a batch"), peers)
    multimodal = hf_compat.is_multimodal_lm(hf_compat.unwrap_adapters(model))
    if not own_shapes:
        named = _with_same_entries(dict(named), world, multimodal)

    def convert(name: str, tensor: Tensor) -> Tensor:
        is_media = multimodal and _kind_of(name) is not None
        if not tensor.ndim or (own_shapes and (is_media or name in DOCUMENT_EDGES)):
            return tensor
        if name in DOCUMENT_EDGES:
            edges = world.data_ranks.exchange((tensor[1:] + cut.start * rows.ids.shape[1]).tolist())
            return tensor.new_tensor([0, *itertools.chain(*edges)])
        axis = int(name == "position_ids" and tensor.ndim == 3)
        sizes = cut.sizes if own_shapes else peers.exchange(tensor.shape[axis], name)
        if tensor.shape[axis] != sizes[peers.index] or (sizes != cut.sizes and set(sizes) == {1} and not is_media):
            return tensor
        return as_part(tensor, axis, Cut(sizes, peers))

    joined = {name: map_tensors(functools.partial(convert, name), value) for name, value in named.items()}
    return joined if isinstance(batch, Mapping) else joined["The batch"]


def _with_same_entries(batch: dict[str, Any], world: World, multimodal: bool) -> dict[str, Any]:
    """Checks the ranks' shapes. A rank whose rows have no images gets an empty tensor of them."""

    def shapes(name: str, value: Any) -> list[Any]:
        skip = 2 if name == "position_ids" and getattr(value, "ndim", 0) == 3 else 1
        return [[list(tensor.shape[skip:]), str(tensor.dtype).removeprefix("torch.")] for tensor in tensors_in(value)]

    said = world.data_ranks.exchange({name: shapes(name, value) for name, value in batch.items() if tensors_in(value)})
    for name in dict.fromkeys(name for entries in said for name in entries):
        found = [entries[name] for entries in said if name in entries]
        if any(other != found[0] for other in found) or (
            len(found) < len(said) and not (multimodal and _kind_of(name))
        ):
            raise EquishardError(
                f"The data ranks' rows differ in {name}: after the first dimension they have "
                f"{[entries.get(name) for entries in said]}. Pad every rank's rows to one shape."
            )
        ((shape, dtype), *_) = found[0]
        own = batch.pop(name, None)  # so that all ranks have one order
        batch[name] = torch.empty(0, *shape, dtype=getattr(torch, dtype), device=world.device) if own is None else own
    return batch


def own_entry(value: Any, total: int, first: int, size: int) -> Any:
    has_rows = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim)
    is_fields = isinstance(value, tuple) and any(map(_is_array, value))
    return value[first : first + size] if has_rows and not is_fields and len(value) == total else value


def _through(edges: list[int], cut: Cut) -> Cut:
    """The cut of an input whose entries for row r start at `edges[r]`."""
    bounds = [edges[row] for row in itertools.accumulate(cut.sizes, initial=0)]
    return Cut(tuple(stop - start for start, stop in itertools.pairwise(bounds)), cut.peers)


def _unclear(name: str, rows: int, count: int) -> EquishardError:
    return EquishardError(
        f"{name} has {rows} rows, and the batch {count}, so it is not clear which belong to which sample. Give it the "
        "batch's first dimension, or add it to the batch after local_batch."
    )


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
