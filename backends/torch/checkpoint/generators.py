"""The state of the process's random generators: torch's, Python's and numpy's."""

import random
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from equishard.backends.torch.comm.group import Group


def generators_to_save(device: torch.device, ranks: Group) -> dict[str, Any]:
    """With whether all ranks' are the same, so that a load need not read them all to know. Collective."""
    digests = ranks.exchange(zlib.crc32(torch.get_rng_state().numpy().data))
    return pack_generators(device) | {"in step": len(set(digests)) == 1}


def pack_generators(device: torch.device) -> dict[str, Any]:
    version, words, gaussian = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, np.array(words, np.uint32), gaussian),
        "numpy": np.random.get_state(legacy=False),
    }
    return state | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def unpack_generators(states: Mapping[int, Any], rank: int, device: torch.device) -> None:
    """A rank that the saved run did not have goes on like the others if they were in step, else with its own."""
    state = states.get(rank)
    if state is None and states and _were_in_step(states):
        state = states[0]
    if state is None:
        return
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"], device)


def _were_in_step(states: Mapping[int, Any]) -> bool:
    if "in step" in states[0]:
        return states[0]["in step"]
    return all(torch.equal(other["torch"], states[0]["torch"]) for other in states.values())  # of version 1
