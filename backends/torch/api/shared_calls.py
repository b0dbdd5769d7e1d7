"""Ranks that differ only in sequence or tensor run one call together: on the same inputs, with one random stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World, why_out_of_step
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import draw_seed, fingerprint, seeded
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError


class SharedCalls:
    """The modules inside `by_pieces` get each rank's own tokens, and are left alone."""

    def __init__(
        self, model: nn.Module, world: World, patches: Patches, sharded_parameters: bool, by_pieces: nn.Module | None
    ) -> None:
        apart = set(by_pieces.modules()) - {by_pieces} if by_pieces else set()
        self.world, self.sharded_parameters = world, sharded_parameters
        self._inside, self._checked = False, False
        for module in model.modules():
            entry = module is model or (hf_compat.is_pretrained_model(module) and module not in apart)
            if entry and world.model.size > 1:
                patches.wrap(module, functools.partial(self._call, module))
            if callable(getattr(type(module), "generate", None)):
                patches.wrap(module, functools.partial(self._call, None), "generate")

    def _call(self, module: nn.Module | None, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`module` is None for `generate`."""
        if self._inside:
            return inner(*args, **kwargs)
        self._inside = True
        try:
            seed = self._agree(tensors_in((args, kwargs)), random=module is None or module.training)
            if seed is None:
                result = inner(*args, **kwargs)
            else:
                with seeded(seed, self.world.device):
                    result = inner(*args, **kwargs)
        finally:
            self._inside = False
        if module is None and self.sharded_parameters:  # serve the ranks whose answers are longer
            self.world.control.meet("the end of generate()")
        return result

    @torch.compiler.disable
    def _agree(self, tensors: list[Tensor], random: bool) -> int | None:
        """Checks the inputs. Returns a seed for all peers if their generators differ."""
        if self.world.model.size == 1:
            return None
        # Reading a device tensor makes the host wait, so those are compared only on the first call.
        readable = [t for t in tensors if not t.is_floating_point() and (t.is_cpu or not self._checked)]
        sums = [int((t.flatten().long() * torch.arange(1, t.numel() + 1, device=t.device)).sum()) for t in readable]
        self._checked = True
        own = [fingerprint(self.world.device) if random else None, [list(t.shape[:1]) for t in tensors], sums]
        said = self.world.model.exchange([*own, self.world.process_groups.launches(("tensor", "sequence"))])
        if why := why_out_of_step([other[-1] for other in said]):  # as after an error that one rank caught
            self.world.process_groups.end(why)
            raise EquishardError(why)
        if any(other[1:3] != said[0][1:3] for other in said):
            raise EquishardError(
                "Ranks that differ only in sequence or tensor were given different inputs, but must get the same "
                "whole rows. Give every rank the global batch and call backend.local_batch(model, batch)."
            )
        if all(other[0] == said[0][0] for other in said):  # seeded alike, they sample as the plain model would
            return None
        draw_seed()  # so that the next call gets another stream
        return said[0][0]
