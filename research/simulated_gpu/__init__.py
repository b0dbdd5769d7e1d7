"""A simulated GPU, on which unchanged CUDA code runs with real values. See docs/simulated-gpu.md."""

from equishard.research.simulated_gpu.process import current, install
from equishard.research.simulated_gpu.ranks import SimulatedRanks
from equishard.research.simulated_gpu.report import Report, write_trace

__all__ = ["Report", "SimulatedRanks", "current", "install", "write_trace"]
