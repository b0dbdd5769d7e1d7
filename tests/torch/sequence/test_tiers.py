"""Chunks on disk, and blocks that keep everything, attention's results or their input alone."""

import copy
import errno
import itertools
import os
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.sequence.ranges import Ranges
from equishard.backends.torch.sequence.store import Store
from equishard.keeping import Block, Keeping, Room, choose
from equishard.research.ranks import Ranks
from tests.sampling import slow
from tests.torch.sequence.own_models import GPT, gpt_batch
from tests.torch.support import assert_same, build, compare, make_batch, plain_gradients, plain_loss

BLOCKS = [Block(input=10, attention=20, everything=100, seconds=1.0)] * 4


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (Room(0, 200), Keeping(4, host=125)),
        (Room(250, 200), Keeping(4, everything=2, activations=200, device=50, host=75)),
        (Room(100, 50), Keeping(4, device=100, host=25)),  # the device first spares the blocks a rerun of attention
        (Room(0, 110, disk=500, disk_rate=100), Keeping(4, input_only=2, host=105)),
        (Room(0, 110, disk=500, disk_rate=100, is_offered=True), Keeping(4, host=110, disk=15)),
        (Room(0, 110, disk=500, disk_rate=1, is_offered=True), Keeping(4, input_only=2, host=105)),
        (Room(0, 10, disk=500, disk_rate=100), Keeping(4, host=10, disk=115)),
        (Room(0, 10), Keeping(4, input_only=4, host=10, disk=55)),
    ],
)
def test_the_fastest_choice_that_fits(room, expected):
    assert choose(BLOCKS, 5, room) == expected


def test_free_ranges_join_up():
    ranges = Ranges(10)
    assert [ranges.take(size) for size in (3, 3, 3, 3)] == [0, 3, 6, None]
    for start in (0, 6, 3):
        ranges.give_back(start, 3)
    assert ranges.take(10) == 0


def on_disk(folder, mesh, budget, family):
    plan = Plan(mesh=mesh, zero=3, fpdt=FPDT(chunk=6, host_budget=budget), offload=Offload(path=folder))
    with mock.patch.object(os, "preadv", wraps=os.preadv) as read:
        model = compare(build(family), plan, [make_batch(2, 17), make_batch(2, 23, "packed")], 1e-5)
    (line,) = (line for line in backend.describe(model).splitlines() if line.startswith("attention:"))
    assert read.call_count and "on disk" in line and not list(folder.iterdir())


@pytest.mark.parametrize(
    ("mesh", "budget", "family"),
    [
        (Mesh(sequence=2), 0, "qwen3"),
        (Mesh(), 6000, "gpt2"),
        slow(Mesh(tensor=2), 9000, "gemma3_text"),
        slow(Mesh(pipeline=2), 0, "qwen3"),
    ],
)
def test_chunks_on_disk_give_the_plain_gradients(ranks, tmp_path, mesh, budget, family):
    ranks.run(2, on_disk, tmp_path, mesh, budget, family)


def test_a_model_of_ones_own_keeps_its_chunks_on_disk_too(tmp_path):
    torch.manual_seed(0)
    plain, batch = GPT(), gpt_batch(2, 17, 0)
    model = backend.shard(copy.deepcopy(plain), Plan(fpdt=FPDT(chunk=5, host_budget=0), offload=Offload(path=tmp_path)))
    with mock.patch.object(os, "preadv", wraps=os.preadv) as read:
        for one in (plain, model):
            one(**batch)[1].backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    assert read.call_count


def mixed_choice(mesh):
    plan = Plan(mesh=mesh, zero=3, fpdt=FPDT(chunk=6))
    mixed = Keeping(4, input_only=1, everything=2)
    with mock.patch(
        "equishard.keeping.choose", lambda blocks, *rest: mixed if len(blocks) == 4 else choose(blocks, *rest)
    ):
        model = compare(build("qwen3", num_hidden_layers=4), plan, [make_batch(2, 17)] * 2, 1e-5)
    assert "2 keep everything, 1 keeps attention's results, 1 keeps the input alone" in backend.describe(model)
    loss = model(**backend.local_batch(model, make_batch(2, 17))).loss
    assert loss.requires_grad and all(b.resident or b.storage.freed for b in sharded(model).engine.buckets)


@pytest.mark.parametrize("mesh", [Mesh(sequence=2), slow(Mesh()), slow(Mesh(tensor=2))])
def test_each_block_may_keep_something_else(ranks, mesh):
    ranks.run(2, mixed_choice, mesh)


def failing_disk(folder, mesh, call, after):
    plain = build("qwen3")
    plan = Plan(mesh=mesh, zero=2, fpdt=FPDT(chunk=6, host_budget=0), offload=Offload(path=folder), timeout=60)
    model, real, calls = backend.shard(copy.deepcopy(plain), plan), getattr(os, call), itertools.count()

    def failing(*args):
        if dist.get_rank() == 1 and next(calls) >= after:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*args)

    with mock.patch.object(os, call, failing), pytest.raises(EquishardError, match=r"No space left.*Offload\.path"):
        backend.forward_backward(model, make_batch())
    model.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)
    backend.forward_backward(model, make_batch())
    plain_loss(plain, make_batch()).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    ("mesh", "call", "after"),
    [
        (Mesh(), "posix_fallocate", 0),
        (Mesh(sequence=2), "pwritev", 5),
        (Mesh(), "preadv", 20),
        slow(Mesh(pipeline=2), "pwritev", 2),
    ],
)
def test_a_failing_disk_is_an_error_on_every_rank_and_the_run_can_go_on(ranks, tmp_path, mesh, call, after):
    ranks.run(2, failing_disk, tmp_path, mesh, call, after)


def resident_and_stored(folder, tokens):
    """The most resident memory between a step's blocks, and the bytes of its chunks.

    Each call of a block keeps about 0.1 MB of autograd's nodes, whatever its size.
    """
    sizes = {"hidden_size": 512, "head_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 12}
    plan = Plan(fpdt=FPDT(chunk=1024, host_budget=0, recompute=False), offload=Offload(path=folder))
    model, seen = backend.shard(build("qwen3", torch.float32, **sizes), plan), []
    drop = Store.drop

    def watched(store, key):
        seen.append(psutil.Process().memory_info().rss)
        drop(store, key)

    with mock.patch.object(Store, "drop", watched):
        backend.forward_backward(model, make_batch(2, tokens))
    return max(seen), sharded(model).lm.pieces.memory.last.disk


@pytest.mark.slow
def test_resident_memory_hardly_grows_with_the_length(tmp_path):
    with Ranks() as fresh:
        fresh.run(2, resident_and_stored, tmp_path, 1100)
        short, long = (fresh.run(2, resident_and_stored, tmp_path, tokens)[0] for tokens in (2048, 16384))
    print(f"resident memory grows by {long[0] - short[0]:,} bytes, and the chunks by {long[1] - short[1]:,}")
    assert long[0] - short[0] < (long[1] - short[1]) / 10
