"""A batch of whole rows, and the pieces of it that this sequence rank runs."""

import functools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.sequence.chunked import BlockPlan
from equishard.backends.torch.sequence.row_mask import DOCUMENT_ARGUMENTS, Reach, RowMask
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError
from equishard.schedule import Schedule

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")

FILLER, PADDING, REAL = 0, 1, 2
"""Kinds of token. The plain model never sees a filler, which only evens out the ranks' pieces."""


class Batch:
    """`counts_positions` and `reads_documents` are as for `RowMask`.

    Attributes:
        others: the tensors among the inputs that are not per token, such as images.
    """

    def __init__(
        self,
        inputs: dict[str, Any],
        world: World,
        chunk: int | None,
        multiple: int,
        counts_positions: bool,
        reads_documents: bool,
    ) -> None:
        self.world = world
        self.group = world.sequence
        self.per_token = {key: to_device(inputs[key], world.device) for key in _PER_TOKEN if key in inputs}
        if not self.per_token or (first := next(iter(self.per_token.values()))).ndim < 2 or not first.shape[1]:
            raise EquishardError("The model needs input_ids of the shape [rows, tokens], or inputs_embeds.")
        self.rows, self.tokens = first.shape[:2]
        self.schedule = Schedule(self.tokens, chunk or self.tokens, self.group.size, multiple)
        self.mask = RowMask(inputs, self.rows, self.tokens, counts_positions, reads_documents)
        self.last_position = int(self.mask.positions.max())
        self.per_token["position_ids"] = to_device(torch.tensor(self.mask.positions), world.device)
        read = (*_PER_TOKEN, "attention_mask", "position_ids", *DOCUMENT_ARGUMENTS)
        inputs = {key: value for key, value in inputs.items() if key not in read}
        if "inputs_embeds" in self.per_token:  # whole on every rank, so its gradient must be too
            shared = collectives.replicate(self.per_token["inputs_embeds"], self.group)
            self.per_token["inputs_embeds"] = collectives.scale_gradient(shared, 1 / self.group.size)
        self.others = {key: value for key, value in inputs.items() if tensors_in(value)}
        self.settings = {key: value for key, value in inputs.items() if key not in self.others}
        if self.mask.has_edges:  # this one of them shows which layers would pass them on
            self.settings["max_length_q"] = self.tokens
        self._block_plans: dict[Reach, BlockPlan] = {}

    def block_plan(self, reach: Reach) -> BlockPlan:
        if reach not in self._block_plans:
            self._block_plans[reach] = BlockPlan(self.schedule, self.mask.visibility(reach), self.world.device)
        return self._block_plans[reach]

    def padding_mask(self, index: int) -> Tensor | None:
        """Of all tokens of a chunk, as [rows, tokens]. None if the batch has no padding."""
        valid = self.mask.valid
        if valid is None or valid.all():
            return None
        span = self.schedule.span(index)
        return to_device(torch.tensor(valid[:, span.start : span.stop]), self.world.device).expand(self.rows, -1)

    def kinds(self, index: int | None) -> Tensor:
        """The kind of each token of this rank's piece of a chunk, or of all tokens, as [rows, tokens]."""
        return self._kinds if index is None else self.piece(self._kinds, index, FILLER)

    @functools.cached_property
    def _kinds(self) -> Tensor:
        kinds = np.full((self.rows, self.tokens), REAL, np.int8)
        if self.mask.valid is not None:
            kinds[:] = np.where(self.mask.valid, REAL, PADDING)
        kinds[:, self.mask.given :] = FILLER
        return to_device(torch.from_numpy(kinds), self.world.device)

    def token_dim(self, whole: Tensor) -> Any:
        """The dimension of the tokens, which follows that of the rows if it can. None if there is none."""
        dims = [dim for dim, size in enumerate(whole.shape) if size == self.tokens]
        return next((dim for dim in dims if dim and whole.shape[dim - 1] in (1, self.rows)), next(iter(dims), None))

    def cut(self, whole: Tensor, index: int) -> Tensor:
        """`piece`, for a tensor of any layout. One without tokens is returned as it is."""
        dim, span = self.token_dim(whole), self.schedule.span(index)
        return whole if dim is None else self.scatter(whole.narrow(dim, span.start, len(span)), index, dim)

    def gather(self, piece: Tensor, index: int, dim: int = 1) -> Tensor:
        """Each rank's piece → the chunk, for a use on each rank whose gradients are summed."""
        chunk = piece if self.group.size == 1 else collectives.all_gather(piece, dim, self.group)
        return chunk.narrow(dim, 0, len(self.schedule.span(index)))

    def scatter(self, chunk: Tensor, index: int, dim: int = 1) -> Tensor:
        """A chunk that each rank has computed → this rank's piece."""
        width, own = self.schedule.width(index), len(self.schedule.piece(index, self.group.rank))
        part = chunk.narrow(dim, min(self.group.rank * width, chunk.shape[dim]), own)
        return F.pad(part, (*(0, 0) * (chunk.ndim - dim - 1), 0, width - own)) if own < width else part

    def sum_and_scatter(self, term: Tensor, index: int) -> Tensor:
        """Each rank's term of a chunk → this rank's piece of their sum."""
        padding = self.schedule.width(index) * self.group.size - term.shape[1]
        return collectives.reduce_scatter(F.pad(term, (*(0, 0) * (term.ndim - 2), 0, padding)), 1, self.group)

    def piece(self, whole: Tensor, index: int, fill: int = 0) -> Tensor:
        """This rank's tokens of chunk `index`, filled up to the common width."""
        run = self.schedule.piece(index, self.group.rank)
        part = whole[:, run.start : run.stop]
        return F.pad(part, (*(0, 0) * (whole.ndim - 2), 0, self.schedule.width(index) - len(run)), value=fill)

    def inputs(self, index: int) -> dict[str, Any]:
        """The model's arguments for a piece. A mask of ones stops transformers from looking for documents in it."""
        ones = torch.ones(self.rows, self.schedule.width(index), dtype=torch.bool, device=self.world.device)
        pieces = {key: self.piece(value, index) for key, value in self.per_token.items()}
        return self.settings | pieces | {"attention_mask": ones}

    def join(self, pieces: list[Tensor]) -> Tensor:
        """Whole rows, on every rank, from each rank's per-token results.

        Every sequence rank then computes the same loss. The engine averages over them, so the gradient is scaled up.
        """
        parts = [
            collectives.gather(piece, 1, self.group)[:, : len(self.schedule.span(i))] for i, piece in enumerate(pieces)
        ]
        return collectives.scale_gradient(torch.cat(parts, 1)[:, : self.mask.given], self.group.size)
