"""The features of a split layer: from each rank's to all of them, and back."""

import torch
from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.tensor.placing import Placing


class Features:
    """Of the linear layer named `layer`.

    Attributes:
        own: the indices of this rank's features.
        count: the number of all features.
        among_zeros: True if the model's tensors have all features, with zeros for the other ranks'.
    """

    def __init__(self, placing: Placing, layer: str, group: Group, device: torch.device) -> None:
        held = [torch.tensor(placing.features(layer, rank), device="cpu") for rank in range(group.size)]
        holders = torch.cat(held).bincount()
        self.group = group
        self.count = len(holders)
        self.own = held[group.rank].to(device)
        self._copies = holders[held[group.rank]].to(device)
        self.among_zeros = layer in placing.attention and placing.attention[layer].keeps_all_heads

    @property
    def width(self) -> int:
        """Of the model's tensors."""
        return self.count if self.among_zeros else len(self.own)

    def spread(self, own: Tensor) -> Tensor:
        return own.new_zeros(*own.shape[:-1], self.count).index_add(-1, self.own, own)

    def join(self, x: Tensor) -> Tensor:
        """Each rank writes its features into zeros, and the sum is whole. Features that several hold are averaged."""
        own = x.index_select(-1, self.own) if self.among_zeros else x
        return collectives.all_reduce(self.spread(own / self._copies.to(x.dtype)), self.group)

    def cut(self, whole: Tensor) -> Tensor:
        own = collectives.replicate(whole, self.group).index_select(-1, self.own)
        return self.spread(own) if self.among_zeros else own
