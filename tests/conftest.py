import collections
import contextlib
import functools
import gc
import os
import sys
import zlib
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tensors are tiny, and spinning threads would starve the ranks
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it builds


SLICES = 64


def pytest_addoption(parser):
    help = f"of the slow tests, run only the one in {SLICES} that this text, such as a commit's hash, picks"
    parser.addoption("--slice", metavar="TEXT", help=help)


def pytest_configure(config):
    if config.getoption("--hypothesis-profile", None):  # the GPU tests can run without Hypothesis
        from hypothesis import settings

        settings.register_profile("thorough", max_examples=1000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    mark_samples(items)
    if (text := config.getoption("--slice")) is not None:
        chosen = zlib.crc32(text.encode()) % SLICES
        slow = [item for item in items if item.get_closest_marker("slow")]
        left_out = {item for index, item in enumerate(slow) if index % SLICES != chosen or outlasts_ci(item)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def outlasts_ci(item):
    limit = item.get_closest_marker("timeout")
    return limit is not None and limit.args[0] >= 3600


def mark_samples(items):
    """Of the quick cases of a test marked `sample(n)`, n stay quick: the last, and others evenly spread."""
    cases = collections.defaultdict(list)
    for item in items:
        on_gpu_only = item.get_closest_marker("gpu") and not item.get_closest_marker("simulated")
        if item.get_closest_marker("sample") and not item.get_closest_marker("slow") and not on_gpu_only:
            cases[item.function].append(item)
    for group in cases.values():
        (count,) = group[0].get_closest_marker("sample").args
        quick = {round((len(group) - 1) * (1 - index / max(count - 1, 1))) for index in range(count)}
        for index, item in enumerate(group):
            if index not in quick:
                item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.get_closest_marker("simulated"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def preloaded():
    """What the server imports before it forks any rank."""
    from equishard.research.equivalence.models import FAMILIES

    modules = [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]
    return [*modules, "peft", "pytest", "equishard.research.equivalence", "equishard.research.simulated_gpu"]


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(size, function, *args)` calls a module-level function on real gloo ranks."""
    from equishard.research.ranks import Ranks

    with Ranks(timeout=300, preload=preloaded()) as pool:
        yield pool


@pytest.fixture(scope="session")
def simulated():
    """`simulated(profile, values)` is a pool of ranks on simulated GPUs. A finding fails the `run` that caused it."""
    from equishard.research.simulated_gpu import SimulatedRanks

    with contextlib.ExitStack() as pools:

        @functools.cache
        def pool(profile, values):
            return pools.enter_context(SimulatedRanks(profile, values=values, preload=preloaded()))

        yield lambda profile="h100", values=True: pool(profile, values)


@pytest.fixture(scope="session")
def gpu_ranks(simulated):
    """NCCL ranks on the GPU, or without one on a simulated H100."""
    import torch

    from equishard.research.ranks import Ranks

    with Ranks(cuda=True) if torch.cuda.is_available() else contextlib.nullcontext(simulated()) as pool:
        yield pool


@pytest.fixture(autouse=True)
def compiled_programs_freed():
    """Each program that XLA keeps has memory mappings of its own, and it aborts once the process has 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if "jax" in sys.modules and maps.exists() and maps.read_bytes().count(b"\n") > 20_000:
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def launch():
    """`launch(function, *args)` runs a module-level function on two fresh ranks, and returns how they ended."""
    from tests.integrations import launcher

    with launcher.started() as launch:
        yield launch
