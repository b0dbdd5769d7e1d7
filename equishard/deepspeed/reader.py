"""Reads the sharding and training settings of a DeepSpeed config."""

import contextlib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from equishard.deepspeed.keys import TOP_LEVEL, Section, is_off
from equishard.deepspeed.schedules import read_schedule
from equishard.errors import EquishardError
from equishard.settings_file import read_settings

_DTYPES = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16", "bfp16": "bf16"}
_DEVICES = {"none": None, "cpu": "cpu", "nvme": "disk"}
_OPTIMIZERS = {
    "Adam": ("eps",),
    "AdamW": ("eps",),
    "SGD": ("momentum", "dampening"),
    "Adagrad": ("eps", "lr_decay", "initial_accumulator_value"),
    "RMSprop": ("eps", "alpha", "momentum"),
}
"""The numeric settings of each optimizer, besides lr and weight_decay."""


class Settings(NamedTuple):
    """`plan` is the input of `Plan.from_dict`, and `training` holds the other fields of `DeepSpeedConfig`."""

    plan: dict[str, Any]
    training: dict[str, Any]

    def beyond_the_plan(self) -> list[str]:
        """The config's keys that change what is trained."""
        training = self.training
        given = {
            "gradient_accumulation_steps": (training["accumulation"] or 1) > 1 and not self.plan["microbatches"],
            "gradient_clipping": training["max_grad_norm"],
            "optimizer": "lr" in training["optimizer_settings"],
            "scheduler": training["schedule"],
        }
        return [key for key, value in given.items() if value]


@contextlib.contextmanager
def open_config(path_or_dict: str | os.PathLike[str] | Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yield a config's contents. If they come from a file, errors raised inside the block start with its path."""
    if isinstance(path_or_dict, Mapping):
        yield path_or_dict
        return
    if not isinstance(path_or_dict, str | os.PathLike):
        raise EquishardError(f"A DeepSpeed config is a path or a dict, not a {type(path_or_dict).__name__}.")
    table = read_settings(path_or_dict)
    try:
        yield table
    except EquishardError as error:
        raise EquishardError(f"{path_or_dict}: {error}") from None


def translate(table: Mapping[str, Any], plan_fields: Collection[str], ranks: int | None = None) -> Settings:
    """Check every key of a config, and return the settings under our names.

    Args:
        table: the config's contents.
        plan_fields: the names of `Plan`'s fields. They are refused here, because they would have no effect.
        ranks: the number of ranks, for MiCS and a pipeline's micro-batches. Defaults to the launcher's WORLD_SIZE.
    """
    if ranks is None and os.environ.get("WORLD_SIZE", "").isdecimal():
        ranks = int(os.environ["WORLD_SIZE"])
    top = Section(table, plan_fields=plan_fields)
    top.choice("gradient_allreduce_op", {"mean": "mean"})
    optimizer, optimizer_settings = _optimizer(top.section("optimizer"))
    plan = _plan(top, ranks)
    training = {
        "global_batch": top.integer("train_batch_size", 1),
        "micro_batch": top.integer("train_micro_batch_size_per_gpu", 1),
        "accumulation": top.integer("gradient_accumulation_steps", 1),
        "max_grad_norm": top.number("gradient_clipping"),
        "optimizer": optimizer,
        "optimizer_settings": optimizer_settings,
        "schedule": read_schedule(top.section("scheduler")),
        "ignored": tuple(top.check_unread_keys()),  # must come last, after every other key has been read
    }
    if top.table and top.table.keys().isdisjoint(TOP_LEVEL):
        raise EquishardError('This is not a DeepSpeed config: it has none of its keys, such as "zero_optimization".')
    return Settings(plan, training)


def _plan(top: Section, ranks: int | None) -> dict[str, Any]:
    if isinstance(switch := top.get("zero_optimization"), bool):  # the oldest configs
        zero = Section({"stage": int(switch)})
    else:
        zero = top.section("zero_optimization")
    stage = zero.integer("stage") or 0
    if stage > 3:
        raise zero.wrong("stage", "0, 1, 2 or 3")
    accumulate = top.section("data_types").choice("grad_accum_dtype", _DTYPES)
    stages, checkpointing = _pipeline(top)
    mesh = _mesh(top, zero, ranks, stages)
    return {
        "mesh": mesh | {"pipeline": stages, "expert": _expert_degree(top.section("expert_parallel"))},
        "microbatches": _microbatches(top, mesh, ranks, stages) if stages > 1 else None,
        "checkpointing": checkpointing,
        "zero": stage,
        "precision": _precision(top),
        "reduce_dtype": top.choice("communication_data_type", _DTYPES) or accumulate,
        "offload": _offload(zero, stage),
        "hierarchical_gather": bool(zero.flag("mics_hierarchical_params_gather")),
    }


def _pipeline(top: Section) -> tuple[int, bool]:
    """The number of stages, and whether blocks are recomputed. Any interval recomputes each block on its own."""
    if is_off(top.get("pipeline")):
        top.skip("pipeline")
        return 1, False
    section = top.section("pipeline")
    section.flag("enabled")
    return section.integer("stages", 1) or 1, bool(section.integer("activation_checkpoint_interval"))


def _microbatches(top: Section, mesh: Mapping[str, Any], ranks: int | None, stages: int) -> int | None:
    """A DeepSpeed pipeline's micro-batches are its accumulation steps, which may follow from the two batch sizes."""
    if steps := top.integer("gradient_accumulation_steps", 1):
        return steps
    total, micro = top.integer("train_batch_size", 1), top.integer("train_micro_batch_size_per_gpu", 1)
    data = mesh["data"] or (ranks or 0) // (stages * mesh["sequence"] * mesh["tensor"])
    return -(-total // (micro * data * mesh.get("replica", 1))) if total and micro and data else None


def _precision(top: Section) -> str | None:
    flags = []
    for key, name in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        section = top.section(key)
        flag = section.flag("enabled")
        flags += [(name, flag)] if "enabled" in section.table else []
    enabled = {name for name, flag in flags if flag}
    if len(enabled) > 1:
        raise EquishardError("fp16 and bf16 are both enabled. Choose one.")
    if enabled:
        return enabled.pop()
    return "fp32" if flags and all(flag is False for _, flag in flags) else None


def _offload(zero: Section, stage: int) -> dict[str, str | None]:
    places: dict[str, str | None] = {}
    paths: list[str] = []
    for ours, key, old in (
        ("optimizer", "offload_optimizer", "cpu_offload"),
        ("parameters", "offload_param", "cpu_offload_param"),
    ):
        if ours == "parameters" and stage < 3:  # as in DeepSpeed
            zero.skip(key)
            zero.skip(old)
            continue
        section, legacy = zero.section(key), zero.flag(old)
        places[ours] = section.choice("device", _DEVICES) or ("cpu" if legacy else None)
        if places[ours] == "disk" and not paths and (path := section.get("nvme_path")):
            paths.append(path)
        else:
            section.skip("nvme_path")
    return places | {"path": paths[0] if paths else None}


def _mesh(top: Section, zero: Section, ranks: int | None, stages: int) -> dict[str, int | None]:
    tensor_parallel = top.section("tensor_parallel")
    manual = tensor_parallel.section("tp").integer("tp_size")
    tensor = tensor_parallel.integer("autotp_size") or manual or 1
    sequence, data = top.integer("sequence_parallel_size", 1) or 1, top.integer("data_parallel_size", 1)
    shards = zero.integer("mics_shard_size", -1) or -1
    if shards < 1:
        return {"data": data, "sequence": sequence, "tensor": tensor}
    if shards % sequence:
        raise zero.wrong("mics_shard_size", f"a multiple of sequence_parallel_size ({sequence})")
    replica = stages * shards * tensor  # its ranks
    ranks = stages * data * sequence * tensor if data else ranks or replica
    if ranks % replica:
        raise EquishardError(
            f"mics_shard_size = {shards} needs a multiple of {replica} ranks, but this run has {ranks}. "
            "Change it, or remove it to shard over all ranks."
        )
    return {"replica": ranks // replica, "data": shards // sequence, "sequence": sequence, "tensor": tensor}


def _expert_degree(section: Section) -> int:
    """Its routing settings are taken only at their defaults, which leave the model's routing as it is."""
    for key in ("score_func", "score_apply", "top_k", "routed_scaling_factor"):
        if section.get(key) is not None:
            raise section.wrong(key, '"auto" (the model\'s own router decides the routing)')
    if section.get("route_scale") not in (None, 1):
        raise section.wrong("route_scale", "1 (the model's own router decides the routing)")
    enabled, degree = section.flag("enabled"), section.integer("autoep_size", 1)
    return (degree or 1) if enabled else 1


def _optimizer(section: Section) -> tuple[str | None, dict[str, Any]]:
    kind, params = section.choice("type", {name: name for name in _OPTIMIZERS}), section.section("params")
    if kind is None:
        if params.table:
            raise EquishardError(f"optimizer has params but no type. Choose from: {', '.join(_OPTIMIZERS)}.")
        return None, {}
    settings: dict[str, Any] = {key: params.number(key) for key in ("lr", "weight_decay", *_OPTIMIZERS[kind])}
    if kind == "SGD":
        settings["nesterov"] = params.flag("nesterov")
    if kind in ("Adam", "AdamW"):
        if (betas := params.get("betas")) is not None:
            listed = betas if isinstance(betas, list | tuple) else ()
            numbers = Section({str(index): beta for index, beta in enumerate(listed)}, params.name("betas"))
            settings["betas"] = numbers.number("0"), numbers.number("1")
            if len(numbers.table) != 2 or any(beta is None or beta >= 1 for beta in settings["betas"]):
                raise params.wrong("betas", "two numbers below 1, as [0.9, 0.999]")
        for key in ("bias_correction", "fp32_optimizer_states"):
            if params.flag(key) is False:
                raise params.wrong(key, "true (false would change the result and is not supported)")
        settings["amsgrad"] = params.flag("amsgrad")
        # DeepSpeed's "Adam" decouples weight decay unless told otherwise, and its own kernels default to none.
        kind = "Adam" if params.flag("adam_w_mode") is False and kind == "Adam" else "AdamW"
        from_torch = params.flag("torch_adam") and kind == "AdamW"
        if "weight_decay" not in params.table:
            settings["weight_decay"] = 0.01 if from_torch else 0.0
    return kind, {key: value for key, value in settings.items() if value is not None}
