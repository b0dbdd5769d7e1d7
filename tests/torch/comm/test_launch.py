"""Starting under torchrun, SLURM and mpirun, all on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed import TCPStore

from equishard import EquishardError, Plan
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.launch import Launch, find_launch, rendezvous
from equishard.backends.torch.comm.world import refuse_shared_gpus
from tests.torch.comm import launched

SCRIPT = [launched.__file__]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_all(*jobs):
    """Each (command, environment) at once; returns (status, output) for each."""
    base = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    base["PYTHONPATH"] = str(Path(__file__).parents[3])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(subprocess.Popen(command, env=base | env, **options)) for command, env in jobs]
        for process in processes:
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=400)[0] for process in processes]
        return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def check(results):
    assert all(status == 0 for status, _ in results), results
    (line,) = [line for _, output in results for line in output.splitlines() if line.startswith("RESULT")]
    weights, groups = json.loads(line.removeprefix("RESULT"))
    assert weights == pytest.approx(launched.train(Plan())[0], abs=1e-12)
    return groups


@pytest.mark.slow
def test_two_torchrun_agents_as_two_nodes():
    listener = socket.create_server(("127.0.0.1", 0))  # the agents' own store would listen on every interface
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
    agent = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
    ]
    agent += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{store.port}", "--rdzv-conf=is_host=0"]
    apart = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    jobs = [([*agent, *SCRIPT], apart | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert {"across nodes", "within node"} <= set(check(run_all(*jobs)))


@pytest.mark.parametrize("name", ["mpirun.mpich", "mpirun.openmpi"])
@pytest.mark.sample(1)
def test_mpirun(name):
    if shutil.which(name) is None:
        pytest.skip(f"needs {name}")
    flags = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
    if "openmpi" in name:
        flags = ["--allow-run-as-root", "--oversubscribe", "--host", "localhost:2", "--mca", "oob_tcp_if_include", "lo"]
    check(run_all(([name, *flags, "-n", "2", sys.executable, *SCRIPT], {"MASTER_PORT": free_port()})))


@pytest.mark.slow
def test_killing_one_rank_ends_the_others_under_slurms_variables():
    step = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "3", "MASTER_PORT": free_port()}
    ids = [{"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(3)]
    first, killed, last = run_all(*(([sys.executable, *SCRIPT, "die"], step | own) for own in ids))
    assert killed[0] == -9
    for status, output in (first, last):
        assert status != 0 and "did not finish" in output, output
    assert "Absent: rank 1." in first[1]


def test_reading_the_environment():
    assert find_launch({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None  # the batch script itself
    one_task = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_LOCALID": "0"}  # `srun -n1`, or `srun --pty`
    assert find_launch(one_task) is None
    assert find_launch(one_task | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3"}) == Launch(3, 4, 3, 4)
    slurm = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "77"}
    slurm |= {
        "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
        "SLURM_STEP_NODELIST": "gpu[03-04,9],x",
        "PMI_RANK": "5",
        "PMI_SIZE": "8",
    }
    assert find_launch(slurm) == Launch(5, 8, 1, 4)
    assert rendezvous(find_launch(slurm), slurm)[0] == "gpu03"
    with pytest.raises(EquishardError, match="MASTER_ADDR"):
        rendezvous(Launch(0, 4, 0, 2), {})
    with pytest.raises(EquishardError, match="outside WORLD_SIZE"):
        find_launch({"RANK": "2", "WORLD_SIZE": "2"})


def claim_gpus():
    everyone = Group.of(None)
    refuse_shared_gpus(everyone, "abc"[everyone.rank])
    with pytest.raises(EquishardError, match="One GPU was given to ranks 0, 2"):
        refuse_shared_gpus(everyone, "aba"[everyone.rank])


def test_ranks_that_share_a_gpu_are_refused_on_every_rank(ranks):
    ranks.run(3, claim_gpus)
