"""Measures any transformers model on the meta device, for the cost model. See docs/planning.md."""

from equishard.research.measuring.architecture import measure_architecture
from equishard.research.measuring.models import lora_config

__all__ = ["lora_config", "measure_architecture"]
