"""Planted faults, in plain CUDA code and in the backend: the simulator must name each, and pass the right code."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.sequence import batch, store
from equishard.backends.torch.utils import streams, torch_compat
from equishard.kernels import glu, runtime
from equishard.research.simulated_gpu import current
from tests.torch.support import build, make_batch


def findings_of(function, *args):
    """The simulator raises for a fault that would stop a real GPU too."""
    try:
        function(*args)
    except RuntimeError as error:
        assert str(error).startswith("Simulated GPU"), error
    torch.cuda.synchronize()
    return list(current().take_report().findings)


def side_stream(fault):
    x, side = torch.ones(8, device="cuda"), torch.cuda.Stream()
    if fault != "start":
        side.wait_stream(torch.cuda.current_stream())
    y = torch.empty(8, pin_memory=True)
    with torch.cuda.stream(side):
        y.copy_(x, non_blocking=True)
    if fault != "free":
        x.record_stream(side)
    del x
    if fault != "host":
        side.synchronize()
    assert y.sum() == 8


def collective(fault):
    x = torch.ones(8, device="cuda" if fault != "device" else "cpu")
    work = dist.all_reduce(x, async_op=True)
    if fault != "wait":
        work.wait()
    assert (x * 2).sum().item() == 32


def resized(fault):
    x = torch.ones(8, device="cuda")
    x.untyped_storage().resize_(0 if fault else 64)
    x.neg()


def kernel(fault):
    gate, up, out = (torch.ones(2, 64, device="cuda") for _ in range(3))
    sizes = {"SIZE": 64, "WIDTH": 64, "ROWS": 4, "GELU": False}
    runtime.launch(
        glu._forward, 1, gate, up.cpu() if fault == "host" else up, out, 64, 64, 64, 3 if fault else 2, **sizes
    )


def cudnn(fault):
    q = torch.randn(1, 2, 128, 64, device="cuda", dtype=torch.bfloat16)
    torch_compat.cudnn_forward(q.mT.contiguous().mT if fault else q, q, q, True, 1.0)


@pytest.mark.parametrize(
    ("function", "fault", "kind"),
    [
        (side_stream, "start", "race: the read"),
        (side_stream, "host", "race: the read"),
        (side_stream, "free", "freed in use"),
        (collective, "wait", "race: the read"),
        (collective, "device", "mixed devices"),
        (resized, "zero", "use after free"),
        (kernel, "host", "mixed devices"),
        (kernel, "rows", "out of bounds"),
        (cudnn, "stride", "operator contract"),
    ],
)
def test_a_fault_in_a_users_code_is_found_by_file_and_line(simulated, function, fault, kind):
    size = 2 if function is collective else 1
    assert simulated().run(size, findings_of, function, None)[0] == []
    finding, *_ = simulated().run(size, findings_of, function, fault)[0]
    assert finding.startswith(kind) and "simulated_gpu/test_findings.py:" in finding


def unwaited_gather():
    return mock.patch.object(Pending, "wait", lambda pending: None)


def unwaited_events():
    return mock.patch.object(streams.Event, "wait", lambda event: None)


def key_gradients_changed_while_they_leave():
    get = store.Store.get
    return mock.patch.object(store.Store, "get", lambda self, key, to_change=False: get(self, key))


def chunks_freed_while_they_leave():
    def flush(self, keep=0):
        while self._leaving:
            self._leaving.popleft().device = None

    return mock.patch.object(store.Store, "flush", flush)


def positions_left_on_the_host():
    return mock.patch.object(batch, "to_device", lambda tensor, device: tensor)


def step(plan, fault):
    model = backend.shard(build("llama", torch.float32, head_dim=8), plan)
    with fault():
        model(**backend.local_batch(model, make_batch(2, 20))).loss.backward()


CHUNKS = Plan(fpdt=FPDT(chunk=8, device_budget=0), kernels=False)


@pytest.mark.parametrize(
    ("size", "plan", "fault", "kind", "place"),
    [
        (2, Plan(zero=3, kernels=False), unwaited_gather, "race", "comm/group.py"),
        (1, Plan(zero=3, offload=Offload(parameters="cpu"), kernels=False), unwaited_events, "race", "zero/bucket.py"),
        (1, CHUNKS, key_gradients_changed_while_they_leave, "race: the write", "sequence/chunked.py"),
        (1, CHUNKS, chunks_freed_while_they_leave, "freed in use", "sequence/store.py"),
        (1, CHUNKS, positions_left_on_the_host, "mixed devices", "modeling_llama.py"),
    ],
)
@pytest.mark.sample(3)
def test_a_fault_in_the_backend_is_found(simulated, size, plan, fault, kind, place):
    assert simulated().run(size, findings_of, step, plan, contextlib.nullcontext)[0] == []
    findings = simulated().run(size, findings_of, step, plan, fault)[0]
    simulated().close(size)  # the broken model may still hold buffers
    assert any(finding.startswith(kind) and place in finding for finding in findings), findings


def counted():
    x = torch.ones(256, 128).pin_memory().cuda(non_blocking=True)
    return float((x @ x.T).sum())


def test_operations_bytes_and_waits_are_counted(simulated):
    pool = simulated()
    before = pool.run(1, allocated)
    assert pool.run(1, counted) == [256 * 256 * 128]
    (report,) = pool.reports
    assert (report.operations["mm"], report.product_flops) == (1, 2 * 256 * 256 * 128)
    assert report.bytes_to_device == report.peak_pinned_bytes == 256 * 128 * 4
    assert report.peak_device_bytes - before[0] == 256 * 128 * 4 + 256 * 256 * 4 + 512
    (wait,) = report.host_waits
    assert "test_findings.py:" in wait


def loaded(path):
    torch.save({"x": torch.ones(2, device="cuda")}, path)
    return torch.load(path, map_location="cuda", weights_only=True)["x"].is_cuda


def test_a_file_loads_onto_the_gpu(simulated, tmp_path):
    assert simulated().run(1, loaded, tmp_path / "x.pt") == [True]


def allocated():
    return torch.cuda.memory_allocated()
