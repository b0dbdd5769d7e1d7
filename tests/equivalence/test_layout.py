"""Layouts tile a tensor exactly once."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from equishard import layout
from equishard.mesh import AXES
from equishard.research.equivalence.strategies import meshes
from tests.equivalence.search import SCALE, seeded

pytestmark = pytest.mark.equivalence


@st.composite
def placements(draw, shape, ranks):
    """Runs of one dimension, each held by some of the ranks, in any order."""
    dim = draw(st.integers(0, len(shape) - 1))
    edges = sorted({0, shape[dim], *draw(st.lists(st.integers(0, shape[dim]), max_size=4))})
    held = [[] for _ in range(ranks)]
    for run in draw(st.permutations([range(*pair) for pair in itertools.pairwise(edges)])):
        for rank in draw(st.sets(st.integers(0, ranks - 1), min_size=1)):
            joins = held[rank] and held[rank][-1].stop == run.start
            held[rank].append(range(held[rank].pop().start, run.stop) if joins else run)
    return layout.Placement(dim, tuple(map(tuple, held)))


@seeded(300 * SCALE)
@given(st.lists(st.integers(0, 6), max_size=4).map(tuple), st.integers(1, 4), st.integers(1, 5), st.data())
def test_parts_tile_a_tensor_exactly_once(shape, ranks, shards, data):
    placement = data.draw(st.none() | placements(shape, ranks)) if shape else None
    whole, owners = np.arange(math.prod(shape)).reshape(shape), np.zeros(shape, int)
    for rank in range(ranks):
        local = whole
        if placement:
            local = whole.take(np.array([i for run in placement.ranges[rank] for i in run], int), placement.dim)
            assert placement.local_shape(shape, rank) == local.shape
        for run in layout.split(local.size, shards):
            covered = np.zeros(local.shape, int)
            for part in layout.parts(shape, placement, rank, run):
                np.testing.assert_array_equal(local[part.local.slices()], whole[part.box.slices()])
                covered[part.local.slices()] += 1
                owners[part.box.slices()] += part.first
            assert covered.ravel().tolist() == [index in run for index in range(local.size)]
    assert (owners == 1).all()


@seeded(100 * SCALE)
@given(st.lists(st.integers(0, 40), max_size=6), st.integers(1, 8))
def test_packed_tensors_are_aligned_and_apart(sizes, shards):
    offsets, total = layout.pack(sizes, shards)
    assert total % (shards * layout.ALIGNMENT) == 0
    for offset, size, following in zip(offsets, sizes, [*offsets, total][1:], strict=True):
        assert offset % layout.ALIGNMENT == 0 and offset + size <= following


@seeded(200 * SCALE)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 12))
def test_each_query_head_has_one_rank_and_finds_its_keys_there(key_value, group, ranks):
    shares = layout.split_heads(key_value * group, key_value, ranks)
    assert [head for share in shares for head in share.query] == list(range(key_value * group))
    for share in (share for share in shares if share.query):
        served = np.repeat([share.key_value[held] for held in share.expand], len(share.query) // len(share.expand))
        assert served.tolist() == [head // group for head in share.query]


@seeded(100 * SCALE)
@given(meshes(12), st.lists(st.sampled_from(AXES), min_size=1, unique=True))
def test_groups_are_the_slices_of_the_grid(mesh, axes):
    grid = np.arange(mesh.size()).reshape([mesh.size(axis) for axis in AXES])
    inner = sorted(map(AXES.index, axes))
    assert mesh.groups(axes) == np.moveaxis(grid, inner, range(-len(inner), 0)).reshape(-1, mesh.size(*axes)).tolist()
