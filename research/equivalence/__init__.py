"""Checks that a plan changes no result: one plain process against torch ranks and JAX devices, in float64.

The Hypothesis strategies are in `equishard.research.equivalence.strategies`, and need the `equivalence` extra.
"""

from equishard.research.equivalence.cases import Case, Data
from equishard.research.equivalence.functions import check_function
from equishard.research.equivalence.harness import Harness
from equishard.research.equivalence.head_models import Head
from equishard.research.equivalence.models import Decoder, Network
from equishard.research.equivalence.report import Report
from equishard.research.equivalence.users_code import UsersCode
from equishard.research.equivalence.verification import verify

__all__ = ["Case", "Data", "Decoder", "Harness", "Head", "Network", "Report", "UsersCode", "check_function", "verify"]
