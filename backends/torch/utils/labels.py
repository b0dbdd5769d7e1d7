"""Names the phases of a step for `torch.profiler`."""

import contextlib
from typing import Literal

import torch

from equishard.backends.torch.utils import torch_compat

Phase = Literal["gather", "reduce", "attention", "copy", "update"]


def labelled(phase: Phase) -> contextlib.AbstractContextManager[object]:
    """A range named "equishard::PHASE". It costs the host next to nothing while no profiler runs."""
    if torch_compat.is_profiling():
        return torch.profiler.record_function(f"equishard::{phase}")
    return contextlib.nullcontext()
