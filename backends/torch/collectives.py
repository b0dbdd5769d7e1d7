"""The differentiable collectives under their public name. `comm/collectives.py` defines and explains them."""

from equishard.backends.torch.comm.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    gather,
    reduce_scatter,
    replicate,
    scatter,
)

__all__ = ["all_gather", "all_reduce", "all_to_all", "gather", "reduce_scatter", "replicate", "scatter"]
