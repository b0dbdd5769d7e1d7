"""Lightning under a plan."""

from equishard.integrations.lightning.strategy import Strategy

__all__ = ["Strategy"]
