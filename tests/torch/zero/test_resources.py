"""Bytes held, bytes sent, and memory over time."""

import gc
import os
import resource
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.utils.trees import tensors_in
from equishard.research.ranks import Ranks
from tests.sampling import diagonal, slow
from tests.torch.support import Net, build, compare_net, make_batch, net, net_batches, square_loss

WIDTH = 200
PARAMETERS = sum(p.numel() for p in Net(WIDTH).parameters())


def live_bytes():
    """Of every tensor that Python can reach, whoever holds it."""
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor) and not hasattr(type(t), "map_piece")]
    storages = [t.untyped_storage() for t in tensors if not t.is_sparse]  # a part's memory is its piece's
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == "cpu"}.values())


def held(plan):
    before = live_bytes()
    model = backend.shard(Net(WIDTH), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2, 5)).sum().backward()
        report = backend.memory(model, optimizer)
        optimizer.step()
    return report, live_bytes() - before


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize(
    ("precision", "reduce_dtype", "sizes"),
    [("bf16", "bf16", (2, 2, 12)), ("bf16", None, (2, 4, 12)), ("fp32", None, (4, 4, 8))],
)
@pytest.mark.sample(4)
def test_bytes_follow_zeros_formulas(ranks, zero, precision, reduce_dtype, sizes):
    expected = [PARAMETERS * size / (3 if zero >= stage else 1) for size, stage in zip(sizes, (3, 2, 1), strict=True)]
    for report, live in ranks.run(3, held, Plan(zero=zero, precision=precision, reduce_dtype=reduce_dtype)):
        assert [report.parameters, report.gradients, report.master + report.optimizer] == pytest.approx(
            expected, rel=0.01
        )
        assert live == pytest.approx(sum(expected), rel=0.01)
    assert "gradients" in str(report)


def test_optimizer_offload_leaves_two_bytes_a_parameter(ranks):
    ((report, _),) = ranks.run(1, held, Plan(zero=2, precision="bf16", offload=Offload(optimizer="cpu")))
    assert report.total - report.offloaded == pytest.approx(2 * PARAMETERS, rel=0.01)


def sent(plan, micro, node=None):
    with pytest.MonkeyPatch.context() as patch:
        if node:
            rank = dist.get_rank()
            for name, value in {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank % node}.items():
                patch.setenv(name, str(value))
            compare_net(net(), plan, net_batches(4))
        model = backend.shard(Net(WIDTH), plan)
    optimizer, traffic, steps = backend.optimizer(model, torch.optim.SGD, lr=0.0), backend.traffic(model), []
    for _ in range(4):
        traffic.reset()
        for _ in range(micro):
            model(torch.ones(2, 5)).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        steps.append({key: size / 4 / PARAMETERS for key, size in traffic.bytes.items() if key[1] != "world"})
    assert steps[1:] == steps[:-1] and "bytes sent" in str(traffic)
    return steps[0]


@pytest.mark.parametrize(("micro", "replica", "zero"), diagonal([1, 3], [1, 2], [0, 1, 2, 3]))
def test_traffic_follows_the_papers(ranks, zero, replica, micro):
    shards = 4 // replica
    ring = (shards - 1) / shards
    gathers, scatters = {1: (1, 1), 2: (1, micro), 3: (2 * micro, micro)}.get(zero, (0, 0))
    expected = {("all_gather", "shard"): gathers * ring, ("reduce_scatter", "shard"): scatters * ring}
    expected = expected if zero else {("all_reduce", "shard"): 2 * ring}
    if replica > 1:  # once per update, however many micro-batches
        expected["all_reduce", "replica"] = 1 / shards if zero else 1
    assert ranks.run(4, sent, Plan(mesh=Mesh(replica=replica), zero=zero), micro)[3] == pytest.approx(
        expected, rel=1e-3
    )


def test_the_hierarchical_gather_cuts_traffic_between_nodes(ranks):
    counted = ranks.run(4, sent, Plan(zero=3, hierarchical_gather=True), 1, node=2)[0]
    assert 2 * counted["all_gather", "across nodes"] == pytest.approx(
        2 * (4 - 2) / 4, rel=1e-3
    )  # two ranks, two gathers
    assert counted["all_gather", "within node"] == pytest.approx(2 * 1 / 2, rel=1e-3)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen |= {tuple(tensor.shape) for tensor in tensors_in(result)}
        return result


def largest_tensor(plan, kind):
    model, batch = backend.shard(build("mistral", vocab_size=503, sliding_window=200), plan), make_batch(1, 601, kind)
    with Shapes() as shapes:
        model(**batch).loss.backward()
    return max(torch.Size(shape).numel() for shape in shapes.seen), shapes.seen


@pytest.mark.parametrize("kind", ["plain", "packed", "holes"])
@pytest.mark.sample(1)
def test_fpdt_makes_no_tensor_of_tokens_by_tokens_or_by_vocabulary(ranks, kind):
    ((largest, shapes),) = ranks.run(1, largest_tensor, Plan(fpdt=FPDT(chunk=64)), kind)
    assert largest < 601 * 503 / 8
    assert all(torch.Size(shape).numel() <= 601 for shape in shapes if 601 in shape)  # ids, labels and losses only


def leaks(plan):
    model, batch = backend.shard(build("gpt2", n_layer=1), plan), make_batch()
    model(**batch)
    before = live_bytes()
    for _ in range(100):
        model(**batch)
    assert live_bytes() == before
    for _ in range(10):
        other = backend.shard(build("gpt2", n_layer=1), plan)
        optimizer = backend.optimizer(other, torch.optim.AdamW)
        other(**batch).loss.backward()
        optimizer.step()
        alive = weakref.ref(other)
        del other, optimizer
    assert live_bytes() == before and alive() is None


@pytest.mark.parametrize("plan", [Plan(zero=3), Plan(mesh=Mesh(tensor=2), fpdt=FPDT(chunk=9))])
@pytest.mark.slow
def test_forwards_without_backward_and_deleted_models_leave_nothing(ranks, plan):
    ranks.run(2, leaks, plan)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)

    def forward(self, x):
        y = self.down(self.up(x).tanh())
        self.side_loss = y.square().mean()
        return x + y


def outlives_its_last_name(plan):
    model = backend.shard(nn.Sequential(Keeping(), Keeping()), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW)
    for _ in range(2):
        rows = backend.local_batch(model, torch.ones(3, 9, 5))
        # A result that gets no backward keeps its block for a rerun, as under torch's own checkpoint.
        (model(rows).sum() + model[0].side_loss + model[1].side_loss).backward()
        optimizer.step()
    alive = [weakref.ref(one) for one in (*model.modules(), *model.parameters())]
    del model, optimizer
    for _ in range(2):  # freeing the graph leaves further cycles
        gc.collect()
    return any(one() is not None for one in alive)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(zero=3),
        slow(Plan()),
        slow(Plan(zero=2, checkpointing=True)),
        slow(Plan(zero=1, precision="fp16")),
        slow(Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=2))),
        slow(Plan(mesh=Mesh(tensor=2), tensor_rules={"up": "column", "down": "row"})),
    ],
)
def test_a_deleted_model_is_freed_though_it_keeps_a_result(ranks, plan):
    assert ranks.run(2, outlives_its_last_name, plan) == [False, False]


def resident_growth():
    model = backend.shard(Net(64), Plan(zero=3))
    optimizer, batch, sizes = backend.optimizer(model, torch.optim.AdamW), net_batches(dtype=torch.float32)[0], []
    for _ in range(2000):  # torch keeps a record of its last 2,000 collectives
        dist.all_reduce(torch.ones(1))
    gc.disable()  # no cycle may hold a step's tensors
    try:
        for _ in range(550):
            square_loss(model, batch).backward()
            optimizer.step(), optimizer.zero_grad()
            sizes.append(psutil.Process().memory_info().rss)
    finally:
        gc.enable()
    return sizes[-1] - sizes[49]


@pytest.mark.slow
def test_resident_memory_is_flat_over_500_steps(ranks):
    assert max(ranks.run(2, resident_growth)) < 2**20


def peak_growth(folder, layers):
    def step(depth):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(depth)))
        backend.shard(model, Plan(zero=3, offload=Offload(optimizer="disk", parameters="disk", path=folder)))
        optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=1.0)
        losses = []
        for _ in range(3):
            losses.append(model(torch.ones(2, 768)).square().mean())
            losses[-1].backward()
            optimizer.step(), optimizer.zero_grad()
        return [loss.item() for loss in losses], 16 * sum(p.numel() for p in model.parameters())

    step(1)  # loads the libraries
    memory = psutil.Process().memory_info()
    losses, state = step(layers)
    assert not os.listdir(folder)
    return losses, state, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - memory.rss


@pytest.mark.slow
def test_a_model_three_times_a_memory_cap_trains_from_disk(tmp_path):
    cap = 96 * 2**20
    with Ranks() as own:
        ((losses, state, growth),) = own.run(1, peak_growth, tmp_path, 33)
    assert state > 3 * cap > 3 * growth and losses[-1] < losses[0]


def full_disk(folder):
    def no_space(*_):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(os, "posix_fallocate", no_space)
        with pytest.raises(EquishardError, match=r"No space left.*Offload\.path"):
            backend.shard(net(), Plan(zero=1, offload=Offload(optimizer="disk", path=folder)))


def test_a_full_disk_is_an_error_on_every_rank(ranks, tmp_path):
    ranks.run(2, full_disk, tmp_path)
