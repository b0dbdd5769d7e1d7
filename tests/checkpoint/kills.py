"""Kills two ranks at random moments while they save over one checkpoint, and starts them again from it."""

import itertools
import multiprocessing
import os
import random
import sys
import time
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from equishard.checkpoint import is_checkpoint, read_checkpoint
from equishard.research.ranks import share_cores
from tests.checkpoint.runs import Run, layout


def work(rank, folder, life, saving):
    torch.set_num_threads(1)
    share_cores()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / f"store-{life}"), 2), rank=rank, world_size=2)
    run, path = Run(layout(data=2, zero=life % 4)), folder / "checkpoint"
    if is_checkpoint(path):
        run.load(path)
    run.train(1).save(path)
    run.train(1)
    saving.send(rank)
    while True:
        run.save(path, background=bool(life % 2))


def kill_during_saves(folder):
    """After each kill, yield the checkpoint's step, and whether a save was left half done."""
    context, moments = multiprocessing.get_context("forkserver"), random.Random(0)
    for life in itertools.count():
        heard, saving = context.Pipe(duplex=False)
        ranks = [context.Process(target=work, args=(rank, folder, life, saving), daemon=True) for rank in range(2)]
        for process in ranks:
            process.start()
        try:
            assert heard in wait([heard, *(process.sentinel for process in ranks)], 60), "the ranks did not resume"
            time.sleep(moments.uniform(0, 0.08))
        finally:
            for process in moments.sample(ranks, 2):
                process.kill()
            for process in ranks:
                process.join()
        yield read_checkpoint(folder / "checkpoint").extra["step"], len(list((folder / "checkpoint").iterdir())) > 3
