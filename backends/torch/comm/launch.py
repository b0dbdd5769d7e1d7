"""Finding this process's rank in a launcher's environment, and starting the process group."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from equishard.backends.torch.comm.interface import choose_interface, interface_advice
from equishard.errors import EquishardError

_LAUNCHERS = (  # rank, ranks, rank on this node, ranks on this node
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),  # torchrun
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH
    # Only srun sets the step's variables: the batch script itself is one process, whatever SLURM_NTASKS says.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
)
_JOB_IDS = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


@dataclass(frozen=True)
class Launch:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int


def find_launch(environ: Mapping[str, str] = os.environ) -> Launch | None:
    """What the launcher says of this process; None without one, or if it started one rank, as `srun -n1` does."""
    found = [names for names in _LAUNCHERS if names[0] in environ and names[1] in environ]
    if not found:
        return None
    names = next((names for names in found if names[2] in environ), found[0])  # srun may set PMI_RANK as well
    try:
        rank, ranks = int(environ[names[0]]), int(environ[names[1]])
        local_ranks = int(re.split(r"[(,]", environ.get(names[3], str(ranks)))[0])  # SLURM writes "4(x2),3"
        local_rank = int(environ.get(names[2], rank % max(local_ranks, 1)))
    except ValueError as error:
        raise EquishardError(f"{', '.join(names)} must be whole numbers: {error}.") from None
    if not 0 <= rank < ranks:
        raise EquishardError(f"{names[0]}={rank} is outside {names[1]}={ranks}. Fix the launcher's environment.")
    return Launch(rank, ranks, local_rank, local_ranks) if ranks > 1 else None


def launched() -> bool:
    """Whether torchrun, srun or mpirun started this process as one of several."""
    return find_launch() is not None


def rendezvous(launch: Launch, environ: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Where rank 0 listens: MASTER_ADDR and MASTER_PORT, else what all ranks of the job can work out alike."""
    address = environ.get("MASTER_ADDR")
    if address is None and launch.local_ranks == launch.ranks:
        address = "127.0.0.1"
    if address is None and "SLURM_STEP_NODELIST" in environ:  # "gpu[03-05,9],x" starts with gpu03
        address = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environ["SLURM_STEP_NODELIST"]).split(",")[0]
    if address is None:
        raise EquishardError("The ranks are on several nodes. Set MASTER_ADDR to the first node's name on all of them.")
    job = "".join(environ.get(name, "") for name in _JOB_IDS)
    return address, int(environ.get("MASTER_PORT") or (20000 + zlib.crc32(job.encode()) % 9000 if job else 29500))


def _store(address: str, port: int, launch: Launch, limit: timedelta) -> dist.Store:
    """torch's store listens on every interface. A run that meets on loopback gets sockets on loopback alone."""
    hosts = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = None
    if address in ("127.0.0.1", "localhost"):
        address = "127.0.0.1"
        listener = socket.create_server((address, port)).detach() if hosts else None
    store = dist.TCPStore(address, port, None, hosts, limit, wait_for_workers=False, master_listen_fd=listener)
    return dist.PrefixStore(f"attempt {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def start(timeout: float = 1800.0) -> torch.device:
    """Start the default process group if a launcher asks for one and none exists. Returns this rank's device."""
    launch = find_launch()
    cuda = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in str(dist.get_backend_config()))
    if cuda and launch and torch.cuda.current_device() == 0:
        torch.cuda.set_device(launch.local_rank % torch.cuda.device_count())
    if launch and not dist.is_initialized():
        join(launch, *rendezvous(launch), cuda, timeout)
    return torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")


def join(launch: Launch, address: str, port: int, cuda: bool, timeout: float) -> None:
    """Start the default process group."""
    limit = timedelta(seconds=max(timeout, 60))  # ranks start at different times
    try:
        store = _store(address, port, launch, limit)
        choose_interface(store, address, launch.ranks)
        dist.init_process_group(
            "nccl" if cuda else "gloo", store=store, rank=launch.rank, world_size=launch.ranks, timeout=limit
        )
    except (RuntimeError, OSError) as error:
        raise EquishardError(
            f"Rank {launch.rank} of {launch.ranks} could not meet the others at {address}:{port}. "
            f"Check that all started, and that MASTER_ADDR and MASTER_PORT are reachable and free. "
            f"{interface_advice()} ({error})"
        ) from None
