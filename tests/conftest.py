import gc

import pytest

gc.set_threshold(50_000)  # at the default, collections take a fifth of the time of importing torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")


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
