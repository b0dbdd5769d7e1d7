"""Splits a test's cases between `make test`, which runs a sample, and `make test-all`, which runs them all."""

import pytest


def slow(*values, id=None):
    """One case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """The cases of a test with one parameter. `make test` runs only those in `quick`."""
    values = list(values)
    assert all(value in values for value in quick), "a quick case is not among the cases"
    return [value if value in quick else slow(value) for value in values]
