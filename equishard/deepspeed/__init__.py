"""DeepSpeed configs, read without DeepSpeed. See docs/deepspeed.md."""

from equishard.deepspeed.config import DeepSpeedConfig, read_config

__all__ = ["DeepSpeedConfig", "read_config"]
