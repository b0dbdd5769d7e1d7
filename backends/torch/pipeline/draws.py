"""The random numbers of one pass through a pipeline. Every stage's forward starts from the same generators."""

import contextlib
from collections.abc import Iterator

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils.randomness import (
    Generators,
    draw_seed,
    fingerprint,
    mix,
    read_states,
    seeded,
    write_states,
)


class Draws:
    """Making it is collective.

    If the micro-batches are one batch, and the script has seeded the stages alike, those generators are the script's,
    so the model draws what the plain one draws. Otherwise each micro-batch has a stream of its own.

    Attributes:
        drew: True once a forward on this rank has drawn anything.
    """

    def __init__(self, world: World, is_one_batch: bool) -> None:
        self.world = world
        self.is_one_batch = is_one_batch
        seeds = world.control.meet("a pass through the pipeline", str(fingerprint(world.device)))
        own = [int(seeds[rank]) for rank in world.mesh.group(world.rank, ("pipeline",))]
        self.drew = False
        self._seed = own[0]
        self._is_plain = is_one_batch and len(set(own)) == 1
        self._reached: list[str] = []

    @contextlib.contextmanager
    def forward(self, microbatch: int) -> Iterator[None]:
        device = self.world.device
        seed = mix(self._seed, 0 if self.is_one_batch else microbatch)
        with Generators(device).restored() if self._is_plain else seeded(seed, device):
            before = read_states(device)
            yield
            self._reached = read_states(device)
            self.drew |= self._reached != before

    def finish(self, any_drew: bool) -> None:
        """Leave the generators as the last stage has, or else move them on. Collective."""
        if not any_drew:
            return
        device = self.world.device
        before = read_states(device)
        reached = self.world.pipeline.exchange(self._reached)[-1]
        if self._is_plain and reached and reached != before:
            write_states(device, reached)
        else:
            draw_seed()
