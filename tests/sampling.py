"""Splits a test's cases between `make test`, which runs a sample, and `make test-all`, which runs them all."""

from itertools import product

import pytest


def slow(*values, id=None):
    """One case of a parametrized test that only `make test-all` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)


def slow_except(values, *quick):
    """The cases of a test with one parameter. `make test` runs only those in `quick`."""
    values = list(values)
    assert all(value in values for value in quick), "a quick case is not among the cases"
    return [value if value in quick else slow(value) for value in values]


def diagonal(*axes):
    """Every combination of the axes' values. `make test` runs just enough of them to have each value once."""
    axes = [list(axis) for axis in axes]
    quick = {tuple(step % len(axis) for axis in axes) for step in range(max(map(len, axes)))}
    cases = {at: [axis[i] for axis, i in zip(axes, at, strict=True)] for at in product(*(range(len(a)) for a in axes))}
    return [pytest.param(*case) if at in quick else slow(*case) for at, case in cases.items()]
