import pytest
from hypothesis import settings

from equishard.research.equivalence import Harness

settings.register_profile("thorough", max_examples=1000)


@pytest.fixture(scope="session")
def harness(ranks):
    with Harness(ranks) as running:
        yield running
