import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tensors are tiny, and spinning threads would starve the ranks


def pytest_configure(config):
    if config.getoption("--hypothesis-profile", None):  # the GPU tests can run without Hypothesis
        from hypothesis import settings

        settings.register_profile("thorough", max_examples=1000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(size, function, *args)` calls a module-level function on real gloo ranks."""
    from equishard.research.equivalence.models import FAMILIES
    from equishard.research.ranks import Ranks

    modules = [f"transformers.models.{family}.modeling_{family}" for family in FAMILIES]
    with Ranks(timeout=300, preload=[*modules, "peft", "pytest", "equishard.research.equivalence"]) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    from equishard.research.ranks import Ranks

    with Ranks(cuda=True) as pool:
        yield pool
