"""What a `Stack` is given."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from equishard.backends.torch.sequence.step import Step
from equishard.keeping import Keeping

Holding = Callable[..., AbstractContextManager[None]]
"""Keeps a module's parameters whole. See `ModuleHooks.holding`."""

Embedded = tuple[Tensor, list[Any]]
"""The first block's input, and whatever else each block needs."""


class Decoder(Protocol):
    """A model that is an embedding, a chain of blocks, and a tail."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def blocks(self) -> Iterable[nn.Module]: ...

    @property
    def embedding(self) -> nn.Module: ...

    def before(self, inputs: dict[str, Any], last_position: int) -> Embedded: ...

    def run_block(self, block: nn.Module, hidden: Tensor, arguments: Any, step: Step) -> Tensor: ...


class Tail(NamedTuple):
    """What follows the last block. Both parts take a piece and its chunk's index.

    Attributes:
        body: runs again in backward, like a block.
        head: runs once on the body's result, and gives the piece's result. What it saves waits in the store.
        modules: those whose weights the two use, besides the model's own.
    """

    body: Callable[[Tensor, int], Tensor]
    head: Callable[[Tensor, int], Tensor] = lambda result, _: result
    modules: Sequence[nn.Module] = ()


class Settings(NamedTuple):
    """How a stack runs.

    Attributes:
        kept: what its blocks keep for backward.
        watching: goes around each call that keeps its graph, with the block and the number of tokens.
        check: runs after each pass, and raises if the store has lost something.
        fused: use the Triton kernels.
        name: what errors call this technique.
        by_chunks: each chunk goes through all blocks before the next begins, rather than each block over all chunks.
    """

    holding: Holding = lambda *_: nullcontext()
    kept: Keeping = Keeping(0)
    watching: Callable[[nn.Module, int], AbstractContextManager[None]] = lambda *_: nullcontext()
    check: Callable[[], None] = lambda: None
    fused: bool = True
    name: str = "FPDT"
    by_chunks: bool = False


class Relay(Protocol):
    """Passes single chunks to and from a neighbouring stage, while both run."""

    def send(self, kind: str, tensor: Tensor | None, differentiable: bool = False) -> None: ...

    def receive(self, kind: str) -> tuple[Any, bool]: ...


class Ends(NamedTuple):
    """How a stage of a pipeline gets its chunks and passes them on.

    Attributes:
        entering: each piece's hidden states from the stage before, on any device.
        before: if set, those come one by one through it instead, and their gradients go back so.
        after: the same for the next stage. The tail is then not run.
    """

    entering: Sequence[Tensor] = ()
    before: Relay | None = None
    after: Relay | None = None
