"""Training data: files → records → tokens → packed batches. Every stage streams, and none depends on the mesh."""

from equishard.research.data.batches import Batch
from equishard.research.data.dataset import Dataset
from equishard.research.data.position import Position
from equishard.research.data.records import IGNORED
from equishard.research.data.tokens import Encoder, byte_tokenizer

__all__ = ["IGNORED", "Batch", "Dataset", "Encoder", "Position", "byte_tokenizer"]
