"""A batch of whole rows, and the pieces of it that this sequence rank runs."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.sequence.chunked import BlockPlan
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError
from equishard.schedule import Schedule, visibility

_PER_TOKEN = ("input_ids", "inputs_embeds", "token_type_ids")
FOR_FLASH_ONLY = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Reach(NamedTuple):
    """How far back a query sees: fewer than `window` positions, or within its run of `run` tokens, as in Llama 4."""

    window: int | None = None
    run: int | None = None


class Batch:
    """`counts_positions`: default positions skip padding, as OPT's do. `reads_documents`: positions that restart
    separate documents when there is no attention mask. The probe finds both from the model's behaviour.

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
        inputs = {key: value for key, value in inputs.items() if key not in FOR_FLASH_ONLY}
        self.world, self.group = world, world.sequence
        self.per_token = {key: to_device(inputs.pop(key), world.device) for key in _PER_TOKEN if key in inputs}
        if not self.per_token or (first := next(iter(self.per_token.values()))).ndim < 2 or not first.shape[1]:
            raise EquishardError("The model needs input_ids of the shape [rows, tokens], or inputs_embeds.")
        self.rows, self.tokens = first.shape[:2]
        self.schedule = Schedule(self.tokens, chunk or self.tokens, self.group.size, multiple)
        mask, positions = (self._on_host(key, inputs.pop(key, None)) for key in ("attention_mask", "position_ids"))
        self.valid, self.documents = mask, None
        if positions is None:
            counted = counts_positions and mask is not None
            positions = mask.cumsum(1) * mask - 1 if counted else np.arange(self.tokens)[None]
        elif mask is None and reads_documents:
            self.documents = (np.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(1)
        self.positions, self.last_position = positions, int(positions.max())
        self.per_token["position_ids"] = to_device(torch.tensor(positions), world.device)
        if "inputs_embeds" in self.per_token:  # whole on every rank, so its gradient must be too
            shared = collectives.replicate(self.per_token["inputs_embeds"], self.group)
            self.per_token["inputs_embeds"] = collectives.scale_gradient(shared, 1 / self.group.size)
        self.others = {key: value for key, value in inputs.items() if tensors_in(value)}
        self.settings = {key: value for key, value in inputs.items() if key not in self.others}
        self._block_plans: dict[Reach, BlockPlan] = {}

    def block_plan(self, reach: Reach) -> BlockPlan:
        if reach not in self._block_plans:
            documents = self.documents if reach.run is None else self._runs(reach.run)
            mask = visibility(self.tokens, window=reach.window, documents=documents, valid=self.valid)
            self._block_plans[reach] = BlockPlan(self.schedule, mask, self.world.device)
        return self._block_plans[reach]

    def padding_mask(self, index: int) -> Tensor | None:
        """Of all tokens of a chunk, as [rows, tokens]. None if the batch has no padding."""
        if self.valid is None or self.valid.all():
            return None
        span = self.schedule.span(index)
        return to_device(torch.tensor(self.valid[:, span.start : span.stop]), self.world.device).expand(self.rows, -1)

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
        return collectives.scale_gradient(torch.cat(parts, 1), self.group.size)

    def _runs(self, size: int) -> Any:
        """Runs of `size` tokens, counted from a row's first real token, or in a packed row by position."""
        if self.documents is not None and self.documents.any():
            return self.documents * (self.last_position + 1) + self.positions // size
        padding = 0 if self.valid is None else self.valid.argmax(1)[:, None]
        return (np.arange(self.tokens)[None] - padding) // size

    def _on_host(self, name: str, tensor: Any) -> Any:
        if tensor is None:
            return None
        shape = list(getattr(tensor, "shape", ()))
        if shape not in ([self.rows, self.tokens], [1, self.tokens]):
            raise EquishardError(f"{name} must have the shape {[self.rows, self.tokens]} in this plan, not {shape}.")
        return (tensor if name == "position_ids" else tensor != 0).cpu().numpy()
