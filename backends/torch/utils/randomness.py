"""Random streams that ranks share or keep apart, and that a recomputation can replay."""

import base64
import contextlib
import hashlib
import random
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor


def draw_seed() -> int:
    """A seed from the CPU generator, which activation checkpointing restores and which costs no device sync."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(2**62))


def mix(*parts: object) -> int:
    """A seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def _generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def fingerprint(device: torch.device) -> int:
    """A seed that stands for the state of the default generators."""
    return mix(*(zlib.crc32(generator.get_state().numpy().tobytes()) for generator in _generators(device)))


def read_states(device: torch.device) -> list[str]:
    """Of the default generators, as text that can travel between ranks."""
    return [base64.b64encode(one.get_state().numpy().tobytes()).decode() for one in _generators(device)]


def write_states(device: torch.device, states: Sequence[str]) -> None:
    for generator, state in zip(_generators(device), states, strict=True):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))


class Stream:
    """Swaps torch's default generators for a seeded stream of their own, and back."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = _generators(device)
        self._other: list[Tensor] = [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]
        self._unused = self._other
        self._inside = False

    @property
    def used(self) -> bool:
        """Whether anything was drawn from it. Ask from outside."""
        return not all(map(torch.equal, self._unused, self._other))

    def switch(self, inside: bool) -> None:
        if inside != self._inside:
            states = [generator.get_state() for generator in self._generators]
            for generator, state in zip(self._generators, self._other, strict=True):
                generator.set_state(state)
            self._other, self._inside = states, inside


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[Stream]:
    """Draw from `seed` inside, and leave the caller's generators as they were."""
    stream = Stream(seed, device)
    stream.switch(True)
    try:
        yield stream
    finally:
        stream.switch(False)


@contextlib.contextmanager
def side_stream(device: torch.device, *key: object) -> Iterator[None]:
    """Inside, draw from a stream that depends on `key` and on the caller's generators.

    Those move on by one draw if anything was drawn, however much that was. Otherwise they stay as they were.
    """
    stream = SideStream(device, *key)
    stream.switch(True)
    try:
        yield
    finally:
        stream.close()


class SideStream(Stream):
    """`side_stream`, for a caller that goes in and out of it."""

    def __init__(self, device: torch.device, *key: object) -> None:
        super().__init__(mix(fingerprint(device), *key), device)

    def close(self) -> None:
        self.switch(False)
        if self.used:
            draw_seed()


class Generators:
    """The state of torch's default generators now."""

    def __init__(self, device: torch.device) -> None:
        self._generators = _generators(device)
        self._states = [generator.get_state() for generator in self._generators]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the generators start from that state. Afterwards they are as they were on entering."""
        present = [generator.get_state() for generator in self._generators]
        self._set(self._states)
        try:
            yield
        finally:
            self._reached = [generator.get_state() for generator in self._generators]
            self._set(present)

    def put_back(self) -> None:
        self._set(self._states)

    def move_on(self) -> None:
        """If something was drawn in `restored`, make sure that the next draws are others."""
        if not all(map(torch.equal, self._states, self._reached)):
            draw_seed()

    def _set(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)


class PythonGenerators:
    """The state of Python's and NumPy's generators now."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()

    def put_back(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)


@contextlib.contextmanager
def python_generators_kept() -> Iterator[None]:
    """They are afterwards as they were before."""
    before = PythonGenerators()
    try:
        yield
    finally:
        before.put_back()
