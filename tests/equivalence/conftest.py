import pytest

from equishard.research.equivalence import Harness


@pytest.fixture(scope="session")
def harness(ranks):
    with Harness(ranks) as running:
        yield running
