"""What each token of a batch may see, worked out on the host from the batch's mask, positions and documents."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from equishard.backends.torch.utils.devices import on_host
from equishard.errors import EquishardError
from equishard.schedule import Visibility, visibility

EDGES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""Where packed documents start, counted through all rows. Flash attention reads them if it gets all four."""
DOCUMENT_ARGUMENTS = (*EDGES, "seq_idx")


class Flash(NamedTuple):
    """Whether a layer passes the documents' edges, and the positions, on to flash attention."""

    edges: bool
    positions: bool


class Reach(NamedTuple):
    """How far back a query sees: fewer than `window` positions, or within its run of `run` tokens, as in Llama 4.

    `flash` is None unless the model is set to flash attention, which has rules of its own for documents and padding.
    With `restarts`, each packed document starts a new run.
    """

    window: int | None = None
    run: int | None = None
    flash: Flash | None = None
    restarts: bool = True


class RowMask:
    """Of a call's `inputs`. The probes find the two conventions from the model's behaviour.

    Args:
        inputs: the call's arguments.
        rows, tokens: the shape of its batch.
        counts_positions: default positions skip padding, as OPT's do.
        reads_documents: positions that restart separate documents when there is no attention mask.

    Attributes:
        valid: the attention mask, [rows or 1, tokens]. None if there is none.
        positions: the given ones, or else the model's default.
        given: how many tokens of each row came from the caller. The rest are fillers.
    """

    def __init__(
        self, inputs: Mapping[str, Any], rows: int, tokens: int, counts_positions: bool, reads_documents: bool
    ) -> None:
        self.rows = rows
        self.tokens = self.given = tokens
        self._arguments = {key: inputs[key] for key in DOCUMENT_ARGUMENTS if inputs.get(key) is not None}
        mask = self._per_token("attention_mask", inputs)
        positions = self._per_token("position_ids", inputs)
        self.valid = mask
        self.documents: Any = None
        if positions is None:
            counted = counts_positions and mask is not None
            positions = mask.cumsum(1) * mask - 1 if counted else np.arange(tokens)[None]
        elif mask is None and reads_documents:
            self.documents = (np.diff(positions, prepend=positions[:, :1] - 1) != 1).cumsum(1)
        self.positions = positions

    @property
    def padded(self) -> bool:
        return self.valid is not None and not self.valid[:, : self.given].all()

    @property
    def packed(self) -> bool:
        return self.documents is not None and bool(self.documents.any())

    @property
    def has_edges(self) -> bool:
        return self._arguments.keys() >= set(EDGES)

    def names_documents(self) -> bool:
        """Whether `seq_idx` or the documents' edges put several documents into a row."""
        if "seq_idx" in self._arguments and np.diff(on_host(self._arguments["seq_idx"]).numpy()).any():
            return True
        return EDGES[0] in self._arguments and bool((self._edges(EDGES[0]) % self.given).any())

    def visibility(self, reach: Reach) -> Visibility:
        if reach.flash is not None and reach.run is None:
            return self._under_flash(reach.window, reach.flash)
        documents = self.documents if reach.run is None else self._runs(reach.run, reach.restarts)
        return visibility(self.tokens, window=reach.window, documents=documents, valid=self.valid)

    def _under_flash(self, window: int | None, flash: Flash) -> Visibility:
        """It takes padding out first, and then knows no documents. Else the edges decide, or a lone row's positions."""
        if self.padded:
            return self._without_padding(window)
        starts = np.zeros((self.rows, self.tokens), bool)
        if flash.edges and self.has_edges:
            edges = self._edges(EDGES[0])
            whole_rows = np.isin(np.arange(self.rows + 1) * self.given, edges).all()
            if not whole_rows or not np.array_equal(edges, self._edges(EDGES[1])):
                raise EquishardError(
                    f"cu_seq_lens_q and cu_seq_lens_k must be equal, and have an edge at each end of each row of "
                    f"{self.given} tokens, not {edges.tolist()}. Fix the collator."
                )
            starts[np.divmod(edges[edges < self.rows * self.given], self.given)] = True
        elif flash.positions and self.rows == 1:
            starts = self.positions == self.positions[:, : self.given].min()
        return visibility(self.tokens, window=window, documents=starts.cumsum(1))

    def _without_padding(self, window: int | None) -> Visibility:
        """Padding sees nothing, and takes no place in a window."""
        mask = visibility(self.tokens, valid=self.valid)
        start = mask.start
        if window is not None:
            real_first = np.argsort(~self.valid, axis=1, kind="stable")
            start = np.take_along_axis(real_first, np.maximum(self.valid.cumsum(1) - window, 0), 1).astype(np.int32)
        return Visibility(start, np.where(self.valid, mask.stop, start), mask.valid)

    def _runs(self, size: int, restarts: bool) -> NDArray[np.int64]:
        """Runs of `size` tokens, counted from a row's first real token, or as `Reach.restarts` says in a packed row."""
        if self.packed:
            runs = (self.positions if restarts else np.arange(self.tokens)) // size
            return self.documents * (runs.max() + 1) + runs
        padding = 0 if self.valid is None else self.valid.argmax(1)[:, None]
        return (np.arange(self.tokens)[None] - padding) // size

    def _edges(self, name: str) -> NDArray[np.int32]:
        return on_host(self._arguments[name]).numpy().ravel()

    def _per_token(self, name: str, inputs: Mapping[str, Any]) -> Any:
        if (tensor := inputs.get(name)) is None:
            return None
        shape = list(getattr(tensor, "shape", ()))
        if shape not in ([self.rows, self.tokens], [1, self.tokens]):
            raise EquishardError(f"{name} must have the shape {[self.rows, self.tokens]} in this plan, not {shape}.")
        return (on_host(tensor) if name == "position_ids" else on_host(tensor) != 0).numpy()


def blind_queries(valid: NDArray[np.bool_], window: int | None) -> NDArray[np.bool_]:
    """Which tokens have only padding among the keys that a causal `window` shows them."""
    index = np.arange(valid.shape[1])
    latest = np.maximum.accumulate(np.where(valid, index, -1), 1)
    return (latest < 0) | (index - latest >= (window or len(index)))
