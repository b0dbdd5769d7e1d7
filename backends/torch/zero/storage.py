"""Frees a bucket's whole buffer, unless the user's code could still read it.

Stage 3 frees gathered weights by resizing their storage to nothing, and gives the storage memory again for backward, so
that the views which autograd saved come back to life. Any other view would read freed memory, and crash the process. So
the tensors on the storage are counted, and while there are more than ours and autograd's, it keeps its memory.
"""

import weakref
from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.tiers import on_huge_pages


class Storage:
    """Make it once our own views of `whole` exist.

    Attributes:
        saved: for each forward whose graph is alive, how many views that graph holds.
        aliased: True if the last `free` found a view that is neither ours nor autograd's.
    """

    def __init__(self, whole: Tensor) -> None:
        self.whole, self.memory = whole, whole.untyped_storage()
        self.saved: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.freed = self.aliased = False
        self._ours = self.users()

    def users(self) -> int:
        return torch_compat.storage_users(self.memory)

    def has_other_users(self, parameters: int = 0) -> bool:
        """Besides our views, autograd's, and so many `parameters` that point at the buffer."""
        return self.users() - sum(self.saved.values()) - parameters > self._ours

    def allocate(self) -> None:
        if self.freed:
            self.memory.resize_(self.whole.nbytes)
            on_huge_pages(self.whole)
            self.freed = False

    def recount(self) -> None:
        """Call when a gather has ended. NCCL may hold on to its tensors for a while, and those are no danger."""
        if not self.aliased:
            self._ours = self.users() - sum(self.saved.values())

    def free(self) -> bool:
        """Call while no parameter points at the buffer. Returns whether it is free."""
        if not self.freed:
            # A storage that numpy has seen can never be resized again.
            self.aliased = self.has_other_users() or not self.memory.resizable()
            if not self.aliased:
                self.memory.resize_(0)
                self.freed = True
        return self.freed

    def holds(self, tensor: Tensor) -> bool:
        return torch_compat.storage_of(tensor) is self.memory


def views_in_graph(results: Iterable[Tensor], first_node: int, storages: Sequence[Storage]) -> list[int]:
    """How many views of each storage the graph of `results` has saved, in the nodes numbered from `first_node`."""
    waiting, seen, saved = [result.grad_fn for result in results], set(), dict[int, Tensor]()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and torch_compat.node_number(node) >= first_node:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            saved |= {id(tensor): tensor for tensor in torch_compat.saved_in(node)}
    views = [tensor for tensor in saved.values() if not isinstance(tensor, nn.Parameter)]
    return [sum(map(storage.holds, views)) for storage in storages]
