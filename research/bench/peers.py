"""Starting DeepSpeed. It changes the process that imports it, which here lives for one contender."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def start_deepspeed(device: torch.device) -> Any:
    """DeepSpeed, on the process group that exists."""
    job = [os.getpid()]
    dist.broadcast_object_list(job)
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR=device.type, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(job[0]))  # only to name its shared memory
    import deepspeed

    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    dist.barrier()  # every rank has mapped that memory, whose files DeepSpeed would leave behind
    for path in Path("/dev/shm").glob(f"deepspeed_*_127.0.0.1_{job[0]}_{rank}"):
        path.unlink()
    return deepspeed
