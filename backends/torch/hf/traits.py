"""What the probes found out about a model. All of it travels between the ranks as JSON."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class BalancingTraits:
    """Its balancing loss, which has the formula of `loss/balancing.py`."""

    router_class: str
    router_name: str  # the attribute that holds a router
    index: int  # of the logits, if a router returns a tuple
    top_k: int
    counts_padding: bool
    coefficient: str  # the path from the model to the attribute

    def is_router(self, name: str, module: object) -> bool:
        return type(module).__name__ == self.router_class and name.rpartition(".")[2] == self.router_name


@dataclass(frozen=True)
class MaskTraits:
    """How it reads a batch's mask and positions. `RowMask` explains the first two."""

    counts_positions: bool = False
    reads_documents: bool = True
    drops_padding: bool = False  # its rows give the same results without their padding, joined into one


@dataclass(frozen=True)
class ModelTraits:
    """Its head, loss and masks."""

    plain_loss: bool = False  # its loss is the mean cross-entropy of its next tokens
    known_head: bool = False  # also, its logits are softcap × tanh(scale × head(hidden) / softcap)
    scale: float = 1.0
    softcap: float | None = None
    masks: MaskTraits | None = None  # None if its attention stays its own on whole tokens
    why_own_attention: str = ""
    why_unchecked: str = ""  # if the probe could not run, so that all of these have their defaults
    takes_embeddings: bool = False  # `inputs_embeds` from its embedding give what `input_ids` give
    ignores_routers: bool = False  # `output_router_logits` leaves its loss as it is
    balancing: BalancingTraits | None = None
    noisy: list[str] = field(default_factory=list)  # the classes that draw noise in training, dropout aside

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "ModelTraits":
        balancing = fields["balancing"] and BalancingTraits(**fields["balancing"])
        masks = fields["masks"] and MaskTraits(**fields["masks"])
        return replace(ModelTraits(**fields), balancing=balancing, masks=masks)


@dataclass(frozen=True)
class ChunkTraits:
    """How its blocks run on chunks. Modules are named by their class, and the last three lists are by block."""

    counts_positions: bool = False
    reads_documents: bool = True
    tail_needs_ids: bool = False  # it does not run from `inputs_embeds` alone
    whole_embedding: bool = False  # what comes before the blocks runs on all tokens at once
    carriers: list[str] = field(default_factory=list)  # keep recurrent or convolutional state in the cache
    divides_carriers: bool = False  # the sequence ranks each run some of their heads, where the layout is known
    masked: list[str] = field(default_factory=list)  # the carriers that are given the padding mask
    offset_readers: list[str] = field(default_factory=list)  # ask the cache how many tokens came before
    results: list[int] = field(default_factory=list)  # the length of the tuple that it returns; 0 for a tensor
    attention: list[list[list[int]]] = field(default_factory=list)  # see `sequence/memory.py`
    why_whole: list[str] = field(default_factory=list)  # empty for a block that runs on chunks

    @property
    def whole(self) -> list[int]:
        return [layer for layer, why in enumerate(self.why_whole) if why]

    @property
    def needs_stack(self) -> bool:
        """False if the model's own forward can run on a rank's tokens, with only its attention replaced."""
        return bool(self.carriers or self.offset_readers or self.whole_embedding)
