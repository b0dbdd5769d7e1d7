"""A gradient reduction of one's own: PowerSGD (arXiv 1905.13727), which sends two thin factors of each matrix.

python examples/low_rank_gradients.py
"""

import zlib
from typing import Any

import torch
from torch import Tensor

import equishard as es
from equishard.backends.torch import Extensions, collectives
from equishard.research.equivalence import Decoder, Harness, verify


class PowerSGD:
    """One step of power iteration for each reduction. What the factors miss is added to the next gradient."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.right: dict[str, Tensor] = {}
        self.missed: dict[str, Tensor] = {}

    def __call__(self, name: str, gradient: Tensor, group: Any) -> Tensor:
        if gradient.ndim < 2:
            return collectives.all_reduce(gradient, group)
        matrix = gradient.flatten(1) + self.missed.get(name, 0)
        right = self.right[name] if name in self.right else self._first_factor(name, matrix)
        left = torch.linalg.qr(collectives.all_reduce(matrix @ right, group)).Q
        own = matrix.T @ left
        total = collectives.all_reduce(own, group)
        self.missed[name], self.right[name] = matrix - left @ own.T, torch.linalg.qr(total).Q
        return (left @ total.T).view_as(gradient)

    def _first_factor(self, name: str, matrix: Tensor) -> Tensor:
        """The same on every rank."""
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randn(matrix.shape[1], min(self.rank, *matrix.shape), generator=generator).to(matrix)


def main() -> None:
    model, plan = Decoder(hidden=32).build(), es.Plan(mesh=es.Mesh(data=2), zero=1)
    with Harness() as harness:
        # At full rank nothing is lost, so any difference would be a fault.
        exact = verify(model, plan, extensions=Extensions(reduction=PowerSGD(128)), optimizer="sgd", harness=harness)
        # At a quarter of it, the gradients are only near.
        lossy = verify(
            model, plan, extensions=Extensions(reduction=PowerSGD(8)), optimizer="sgd", harness=harness, tolerance=0.25
        )
    print(exact, lossy, sep="\n\n")
    assert exact.equal and lossy.equal


if __name__ == "__main__":  # the ranks import this file
    main()
