"""Memory, traffic and time of a plan, in plain Python. See docs/planning.md."""

from equishard.cost.architecture import Architecture
from equishard.cost.inputs import Hardware, Workload
from equishard.cost.prediction import Prediction, predict
from equishard.cost.search import frugal_plans, longest_context, rank_plans

__all__ = [
    "Architecture",
    "Hardware",
    "Prediction",
    "Workload",
    "frugal_plans",
    "longest_context",
    "predict",
    "rank_plans",
]
