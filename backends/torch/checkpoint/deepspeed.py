"""The weights in a DeepSpeed ZeRO checkpoint, as lazy tensors.

Stages 1 and 2 lay each parameter group end to end and give every rank one run of it. Stage 3 gives every rank one
run of each parameter, padded to equal length, and lays those runs end to end.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from equishard.backends.torch.checkpoint.pickles import StandIn, read_pickle
from equishard.checkpoint import Contents, Lazy
from equishard.checkpoint.lazy import concatenate, unflatten
from equishard.errors import EquishardError
from equishard.layout import Box, Shape
from equishard.text import read_text

_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_?)?mp_rank_00_(model|optim)_states\.pt")


def read_deepspeed(path: str | os.PathLike[str]) -> Contents[Lazy]:
    """Master weights, frozen weights, buffers and ties. `path` holds the .pt files, or a `latest` that names them."""
    folder = _step_folder(Path(path))
    files: dict[str, dict[int, Path]] = {"model": {}, "optim": {}}
    for file in sorted(folder.glob("*_states.pt")):
        if not (match := _FILE.fullmatch(file.name)):
            raise _unknown(folder, f"{file.name} comes from tensor, pipeline or expert parallelism")
        if files[match[2]].setdefault(int(match[1] or 0), file) != file:
            raise EquishardError(f"{folder} mixes the files of two runs, such as {file.name}. Remove the older ones.")
    if not files["optim"]:
        raise _unknown(folder, "it has no *_optim_states.pt files, in which ZeRO keeps the master weights")
    try:
        return _consolidate(folder, files["model"], files["optim"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _unknown(folder, f"{type(error).__name__}: {error}") from error


def _unknown(folder: Path, cause: str) -> EquishardError:
    return EquishardError(
        f"{folder} has a DeepSpeed layout that is not known here: {cause}. "
        "Only data-parallel ZeRO 1, 2 and 3 are read; convert others with DeepSpeed's own scripts."
    )


def _step_folder(folder: Path) -> Path:
    if any(folder.glob("*_states.pt")):
        return folder
    steps = sorted({file.parent.name for file in folder.glob("*/*_states.pt")})
    if (folder / "latest").is_file():
        tag = read_text(folder / "latest", limit_mib=1).strip()[:256]
        if tag not in steps:
            raise EquishardError(f"{folder / 'latest'} names {tag!r}, which is not there. Name one of: {steps}.")
        return folder / tag
    if len(steps) != 1:
        raise EquishardError(f"{folder} has no file 'latest'. Name one of its folders: {steps}.")
    return folder / steps[0]


def _of_all_ranks(folder: Path, files: dict[int, Path], ranks: int, kind: str) -> list[dict[str, Any]]:
    if absent := next((f"rank {rank}" for rank in range(ranks) if rank not in files), None):
        raise EquishardError(f"{folder} lacks the {kind}_states file of {absent} of {ranks}. Copy the whole folder.")
    if len(files) > ranks:
        raise _unknown(folder, f"it has {len(files)} {kind}_states files for {ranks} ranks (MiCS, or an older save)")
    return [read_pickle(files[rank]) for rank in range(ranks)]


def _consolidate(folder: Path, model_files: dict[int, Path], optim_files: dict[int, Path]) -> Contents[Lazy]:
    first = read_pickle(optim_files[min(optim_files)])["optimizer_state_dict"]
    stage, counts = first["zero_stage"], first["partition_count"]
    stage = stage.arguments[0] if isinstance(stage, StandIn) else stage
    if stage not in (1, 2, 3):
        raise _unknown(folder, f"its ZeRO stage is {stage}")
    (ranks,) = set(counts) if isinstance(counts, list) else {counts}
    optimizers = [state["optimizer_state_dict"] for state in _of_all_ranks(folder, optim_files, ranks, "optim")]
    models = _of_all_ranks(folder, model_files, ranks if stage == 3 else 1, "model")
    model = models[0]
    if model.get("mp_world_size", 1) != 1 or any("autoep" in key and model[key] for key in model):
        raise _unknown(folder, "it was saved with tensor or expert parallelism")
    if len({state.get("global_steps") for state in models}) > 1:
        raise EquishardError(f"{folder} mixes the files of different steps. Copy the whole folder again.")
    groups = model["param_shapes"] if isinstance(model["param_shapes"], list) else [model["param_shapes"]]
    module = {name: tensor for name, tensor in model["module"].items() if isinstance(tensor, Lazy)}
    buffers = {name: module[name] for name in model["buffer_names"] if name in module}
    if stage == 3:
        weights = dict(_stage_3(groups, [state["fp32_flat_groups"] for state in optimizers]))
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            weights[name] = _from_runs([state["frozen_param_fragments"][name] for state in models], tuple(shape))
    else:
        flat = [state["single_partition_of_fp32_groups"] for state in optimizers]
        weights = dict(_stage_1_or_2(groups, flat, first.get("param_alignment_paddings")))
    aliases = {alias: name for alias, name in dict(model.get("shared_params") or {}).items() if alias not in weights}
    for name in (name for name in module if name not in weights and name not in buffers and name not in aliases):
        if stage == 3 and not module[name].nbytes:
            raise _unknown(folder, f"it holds no values for {name}, which was frozen or not given to the optimizer")
        weights[name] = module[name]
    return Contents(weights, buffers, {alias: name for alias, name in aliases.items() if name in weights})


def _run(flat: Lazy, start: int, length: int) -> Lazy:
    return flat.view(Box((start,), (length,)))


def _from_runs(runs: Sequence[Lazy], shape: Shape) -> Lazy:
    """The tensor whose elements, in row-major order, begin the joined `runs`."""
    flat = concatenate(runs, 0)
    if flat.shape[0] < math.prod(shape):
        raise ValueError(f"{flat.shape[0]} elements are stored for the shape {shape}")
    return unflatten(flat, shape)


def _stage_1_or_2(
    groups: list[dict[str, Shape]], flats: list[list[Lazy]], paddings: list[list[int]] | None
) -> Iterator[tuple[str, Lazy]]:
    for index, (shapes, *runs) in enumerate(zip(groups, *flats, strict=True)):
        flat, start = concatenate(runs, 0), 0
        for (name, shape), padding in zip(
            shapes.items(), paddings[index] if paddings else [0] * len(shapes), strict=True
        ):
            if start + math.prod(shape) > flat.shape[0]:
                raise ValueError(f"the partitions end inside {name}")
            yield name, unflatten(_run(flat, start, math.prod(shape)), tuple(shape))
            start += math.prod(shape) + padding
        grain = 2 * len(runs)  # DeepSpeed pads a group to a multiple of this
        if -(-start // grain) != -(-flat.shape[0] // grain):
            raise ValueError(f"group {index} has {start} elements, but its partitions hold {flat.shape[0]}")


def _stage_3(groups: list[dict[str, Shape]], flats: list[list[Lazy]]) -> Iterator[tuple[str, Lazy]]:
    joined, start = [concatenate(runs, 0) for runs in flats], 0
    for shapes in groups:
        for name, shape in shapes.items():
            length = -(-math.prod(shape) // len(joined))
            yield name, _from_runs([_run(flat, start, length) for flat in joined], tuple(shape))
            start += length
    if (held := {flat.shape[0] for flat in joined}) != {start}:
        raise ValueError(f"each rank should hold {start} elements, but they hold {sorted(held)}")
