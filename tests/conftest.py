import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")


@pytest.fixture(scope="session")
def ranks():
    """`ranks.run(size, function, *args)` calls a module-level function on real gloo ranks."""
    from equishard.research.ranks import Ranks

    with Ranks(timeout=300) as pool:
        yield pool


@pytest.fixture(scope="session")
def gpu_ranks():
    from equishard.research.ranks import Ranks

    with Ranks(cuda=True) as pool:
        yield pool
