"""Checkpoints and Hugging Face folders, read and written with numpy alone. See docs/checkpoint-format.md."""

from equishard.checkpoint.contents import Contents, ModelInfo, OptimizerState, Share
from equishard.checkpoint.export import export_folder
from equishard.checkpoint.hub import read_pretrained
from equishard.checkpoint.lazy import Lazy
from equishard.checkpoint.reader import is_checkpoint, read_checkpoint
from equishard.checkpoint.writer import Shard, commit

__all__ = [
    "Contents",
    "Lazy",
    "ModelInfo",
    "OptimizerState",
    "Shard",
    "Share",
    "commit",
    "export_folder",
    "is_checkpoint",
    "read_checkpoint",
    "read_pretrained",
]
