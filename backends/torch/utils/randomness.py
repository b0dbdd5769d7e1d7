"""Random streams that ranks share or keep apart, and that a recomputation can replay."""

import contextlib
import hashlib
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor


def draw_seed() -> int:
    """A seed from the CPU generator, which activation checkpointing restores and which costs no device sync."""
    return int(torch.randint(2**62, (), device="cpu"))


def mix(*parts: object) -> int:
    """A seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def fingerprint(device: torch.device) -> int:
    """A seed that stands for the state of the default generators."""
    return mix(*(zlib.crc32(generator.get_state().numpy().tobytes()) for generator in _generators(device)))


class Stream:
    """Swaps torch's default generators for a seeded stream of their own, and back."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = _generators(device)
        self._other: list[Tensor] = [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]
        self._inside = False

    def switch(self, inside: bool) -> None:
        if inside != self._inside:
            states = [generator.get_state() for generator in self._generators]
            for generator, state in zip(self._generators, self._other, strict=True):
                generator.set_state(state)
            self._other, self._inside = states, inside


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside, and leave the caller's generators as they were."""
    stream = Stream(seed, device)
    stream.switch(True)
    try:
        yield
    finally:
        stream.switch(False)
