"""What a rank finds out about its machine: its network interface, its neighbours and its free memory."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, EquishardError, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm import interface, world
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.sequence import host_memory
from tests.torch.support import build, make_batch

GIB = 2**30
INTERFACES = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "ib0": "192.0.2.1"}


def chosen_on(machine, routes):
    """On a rank. `routes` has this rank's source address for each host. No socket is opened but the store's."""
    addresses = {name: [SimpleNamespace(address=address)] for name, address in machine.items()}
    store = dist.PrefixStore(repr(routes), dist.distributed_c10d._get_default_store())
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(psutil, "net_if_addrs", lambda: addresses),
        mock.patch.object(interface, "source_address", routes[dist.get_rank()].__getitem__),
    ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        interface.choose_interface(store, "first", dist.get_world_size())
        return os.environ["GLOO_SOCKET_IFNAME"]


def test_the_first_machine_takes_the_interface_that_reaches_the_others_though_its_name_is_loopback(ranks):
    machines = INTERFACES | {"eth7": "192.0.2.2"}
    first = {"first": "127.0.0.1", "192.0.2.2": "192.0.2.1"}
    assert ranks.run(2, chosen_on, machines, [first, {"first": "192.0.2.2"}]) == ["ib0", "eth7"]
    assert ranks.run(2, chosen_on, machines, [first, first]) == ["lo", "lo"]


def test_debians_host_address_is_loopback_and_a_users_choice_stands(monkeypatch):
    assert interface.source_address("127.0.1.1") == "127.0.0.1"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "mine")
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: interface.choose_interface(store, "127.0.0.1", 2), range(2)))
    assert os.environ["GLOO_SOCKET_IFNAME"] == "mine"


def test_a_master_that_cannot_be_found_is_explained(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", mock.Mock(side_effect=socket.gaierror("Name or service not known")))
    with pytest.raises(EquishardError, match=r"no route to node-0.*MASTER_ADDR.*GLOO_SOCKET_IFNAME"):
        interface.source_address("node-0")


def refused_connection():
    with mock.patch.object(dist, "new_group", side_effect=RuntimeError("Connection refused")):
        backend.shard(torch.nn.Linear(2, 2), Plan(timeout=77))


def test_a_failed_connection_names_the_interface(ranks):
    with pytest.raises(EquishardError, match=r"Gloo listens on the interface lo\. .*Connection refused"):
        ranks.run(2, refused_connection)


def write_cgroup(root, path, files):
    folder = root / "sys/fs/cgroup" / path
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


@pytest.mark.parametrize("version", [1, 2])
def test_the_limit_of_slurms_job_holds_in_its_nested_task(tmp_path, monkeypatch, version):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=900 * GIB))
    assert host_memory.available(tmp_path) == 900 * GIB
    limit, usage = (
        ("memory.max", "memory.current") if version == 2 else ("memory.limit_in_bytes", "memory.usage_in_bytes")
    )
    top, prefix, unlimited = ("", "", "max") if version == 2 else ("memory/", "total_", 2**63 - 4096)
    (tmp_path / "proc/self").mkdir(parents=True)
    task = "slurm/job_7/step_0/task_3"
    (tmp_path / "proc/self/cgroup").write_text(f"0::/{task}\n" if version == 2 else f"5:cpu:/\n4:memory:/{task}\n")
    cache = {"memory.stat": f"anon 1\n{prefix}inactive_file {2 * GIB}\n{prefix}active_file {GIB}"}
    write_cgroup(tmp_path, top + task, {limit: unlimited, usage: GIB} | cache)
    write_cgroup(tmp_path, top + "slurm/job_7", {limit: 64 * GIB, usage: 10 * GIB} | cache)
    assert host_memory.available(tmp_path) == 57 * GIB


def room(machines, offload, stepped):
    """No launcher's variables are set here, as under Lightning. Each timeout gets process groups of its own."""
    plan = Plan(fpdt=FPDT(chunk=8), zero=1, offload=Offload(optimizer=offload), timeout=200 + len(set(machines)))
    with mock.patch.object(world.socket, "gethostname", lambda: machines[dist.get_rank()]):
        model = backend.shard(build("gpt2"), plan)
    optimizer, host = backend.optimizer(model, torch.optim.AdamW), sharded(model).lm.pieces.memory
    with mock.patch.object(host_memory, "available", lambda: 10**7):
        model(**backend.local_batch(model, make_batch())).loss.backward()
        optimizer.step()
        if stepped:  # as after a resume
            del host.host_room
        return host.host_room, backend.memory(model, optimizer).optimizer


def test_the_host_budget_is_shared_by_a_machines_ranks_and_leaves_room_for_the_optimizer(ranks):
    assert [share for share, _ in ranks.run(2, room, "ab", None, False)] == [8_500_000] * 2
    assert [share for share, _ in ranks.run(2, room, "aa", None, False)] == [4_250_000] * 2
    for share, state in ranks.run(2, room, "aa", "cpu", False):
        assert 4_250_000 - share == pytest.approx(state, rel=0.15)  # its buckets are padded
    for share, state in ranks.run(2, room, "aa", "cpu", True):
        assert 4_250_000 - share < 0.15 * state
