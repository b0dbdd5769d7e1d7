"""What the probes found out about a model. All of it travels between the ranks as JSON."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ModelTraits:
    """Its head and loss."""

    plain_loss: bool = False  # its loss is the mean cross-entropy of its next tokens
    known_head: bool = False  # also, its logits are softcap × tanh(scale × head(hidden) / softcap)
    scale: float = 1.0
    softcap: float | None = None
    takes_empty_cache: bool = False
    takes_embeddings: bool = False  # `inputs_embeds` from its embedding give what `input_ids` give


@dataclass(frozen=True)
class ChunkTraits:
    """How its blocks run on chunks. Modules are named by their class, and the last three lists are by block."""

    counts_positions: bool = False
    reads_documents: bool = True
    tail_needs_ids: bool = False  # it does not run from `inputs_embeds` alone
    whole_embedding: bool = False  # what comes before the blocks runs on all tokens at once
    carriers: list[str] = field(default_factory=list)  # keep recurrent or convolutional state in the cache
    masked: list[str] = field(default_factory=list)  # the carriers that are given the padding mask
    offset_readers: list[str] = field(default_factory=list)  # ask the cache how many tokens came before
    results: list[int] = field(default_factory=list)  # the length of the tuple that it returns; 0 for a tensor
    attention: list[list[list[int]]] = field(default_factory=list)  # see `HostMemory`
    why_whole: list[str] = field(default_factory=list)  # empty for a block that runs on chunks

    @property
    def whole(self) -> list[int]:
        return [layer for layer, why in enumerate(self.why_whole) if why]

    @property
    def needs_stack(self) -> bool:
        """False if the model's own forward can run on a rank's tokens, with only its attention replaced."""
        return bool(self.carriers or self.offset_readers or self.whole_embedding)
