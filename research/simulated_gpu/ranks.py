"""A pool of ranks on simulated GPUs, for tests."""

import functools
import gc
from collections.abc import Callable, Sequence
from typing import Any

from equishard.research.ranks import RankFailure, Ranks
from equishard.research.simulated_gpu.process import current, install
from equishard.research.simulated_gpu.profiles import HOST_MEMORY
from equishard.research.simulated_gpu.report import Report, summarise


class SimulatedRanks(Ranks):
    """`Ranks` whose processes each have a simulated GPU. The calling process stays as it is.

    Args:
        profile, values, trace, stands_for, host: as for `install`. With `stands_for`, run one rank.
        timeout, preload: as for `Ranks`.

    Attributes:
        reports: each rank's report for the last `run`, which raises `RankFailure` if any has a finding.
    """

    def __init__(
        self,
        profile: str = "h100",
        *,
        values: bool = True,
        trace: bool = False,
        stands_for: int = 1,
        host: int = HOST_MEMORY,
        timeout: float = 600,
        preload: Sequence[str] = (),
    ) -> None:
        setup = functools.partial(install, profile, values=values, trace=trace, stands_for=stands_for, host=host)
        super().__init__(cuda=True, timeout=timeout, preload=preload, simulate=setup)
        self.reports: list[Report] = []

    def run(self, size: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        results, reports = zip(*super().run(size, _reported, function, args, kwargs), strict=True)
        self.reports = list(reports)
        if any(report.findings for report in reports):
            raise RankFailure(f"The simulated GPU has findings.\n{summarise(reports)}")
        return list(results)


def _reported(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Report]:
    gpu = current()
    assert gpu is not None
    gpu.take_report()
    result = function(*args, **kwargs)
    gc.collect()  # a buffer freed in use belongs to this job's report
    return result, gpu.take_report()
