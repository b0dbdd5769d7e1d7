"""Measures any transformers model on the meta device, for the cost model. See docs/planning.md."""

from equishard.research.measuring.architecture import measure_architecture

__all__ = ["measure_architecture"]
