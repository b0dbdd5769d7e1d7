"""The host's time on rank 0 as the ranks grow, with one CPU process standing for all of them.

Nothing arrives from the other ranks, so the network's time is left out. Rank 0 does merge all their records in a save.
"""

import functools
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.utils.patches import temporarily
from equishard.checkpoint import Contents, Lazy, OptimizerState, Shard, Share
from equishard.layout import Shape, flat_boxes, pack
from equishard.plan import Plan
from equishard.research.bench.scaling import LLAMA_8B
from equishard.research.ranks import Ranks

NARROW_8B = LLAMA_8B | {"hidden_size": 512, "intermediate_size": 1792}
"""Llama-3-8B's depth and vocabulary at an eighth of its width, so that arithmetic and data hide little."""

_FP32 = np.dtype(np.float32)


def record_of(rank: int, ranks: int, buckets: Sequence[Mapping[str, Shape]]) -> dict[str, Any]:
    """What a rank sends to rank 0 in a save with AdamW at stage 3. Each bucket has its parameters' shapes."""
    shares = {}
    for shapes in buckets:
        offsets, size = pack(list(map(math.prod, shapes.values())), ranks)
        for (name, shape), offset in zip(shapes.items(), offsets, strict=True):
            start, stop = (min(max(edge * (size // ranks) - offset, 0), math.prod(shape)) for edge in (rank, rank + 1))
            if boxes := [(box, Lazy(box.shape, _FP32, _zeros)) for box in flat_boxes(shape, start, stop)]:
                shares[name] = Share(shape, _FP32, boxes)
    moments = {name: {"exp_avg": share, "exp_avg_sq": share} for name, share in shares.items()}
    steps = {name: {"step": 1.0} for name, share in shares.items() if not any(share.boxes[0][0].offset)}
    optimizer = OptimizerState("AdamW", [], moments, steps)
    return Shard(rank, Contents(shares, optimizers=[optimizer], rng={rank: None})).record()


def _zeros(_: object, out: np.ndarray) -> None:
    out[...] = 0


def host_seconds(ranks: int, config: dict[str, Any] = NARROW_8B) -> dict[str, float]:
    """Of `shard`, a step, a save and a load at stage 3, in a process of its own."""
    with Ranks(simulate=functools.partial(_stand_for, ranks), timeout=3600) as pool:
        return pool.run(1, _measure, config)[0]


def _stand_for(ranks: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def _timed(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def _measure(config: dict[str, Any]) -> dict[str, float]:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False)).train()
    seconds = {"shard": _timed(lambda: backend.shard(model, Plan(zero=3)))}
    optimizer = backend.optimizer(model, torch.optim.AdamW)
    ids = torch.zeros(1, 8, dtype=torch.long)

    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        for bucket in sharded(model).engine.buckets:  # what did not arrive may be any bytes
            bucket.gradients.ready().zero_()
        optimizer.step()
        optimizer.zero_grad()

    seconds["step"] = min(_timed(step) for _ in range(3))
    with tempfile.TemporaryDirectory(prefix="equishard-") as folder:
        others = list(_other_records(model, Path(folder)))
        with temporarily([(sharded(model).world.all, "collect", lambda own: [own, *others])]):
            seconds["save"] = _timed(lambda: backend.save(folder, model, optimizer))
        seconds["load"] = _timed(lambda: backend.load(folder, model, optimizer))
    return seconds


def _other_records(model: torch.nn.Module, folder: Path) -> Iterator[dict[str, Any]]:
    """Their files are empty, since rank 0 reads and verifies only its own."""
    engine = sharded(model).engine
    buckets = [{param.name: param.shape for param in bucket.params} for bucket in engine.buckets]
    own_bytes = 3 * sum(bucket.master.nbytes for bucket in engine.buckets)
    for rank in range(1, engine.world.all.size):
        record = record_of(rank, engine.world.all.size, buckets)
        record["file"][1] = own_bytes
        (folder / record["file"][0]).touch()
        yield record
