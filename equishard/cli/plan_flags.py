"""The flags that describe a `Plan`, shared by the commands."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from equishard.errors import EquishardError
from equishard.flags import FPDT_FLAGS, PLAN_FLAGS
from equishard.pipeline import SCHEDULES
from equishard.plan import PRECISIONS, Plan

_UNITS = {"": 1} | {
    prefix + kind: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for kind, base in (("", 1000), ("i", 1024))
}


def byte_count(text: str) -> int:
    """Parse a size into bytes, as an argparse type.

    Args:
        text: a size such as 80GiB, 1.5GB or 4096.
    """
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?((?:[kmgt]i?)?)b?", text.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB or 512MB")
    return round(float(found[1]) * _UNITS[found[2]])


def _pairs(example: str, convert: Callable[[str], Any] = str) -> Callable[[str], dict[str, Any]]:
    def parse(text: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for item in text.split(","):
            key, _, value = (part.strip() for part in item.partition("="))
            if key in found:
                raise argparse.ArgumentTypeError(f"{text!r} gives {key} twice")
            try:
                if not key or not value:
                    raise ValueError
                found[key] = None if value.lower() == "none" else convert(value)
            except ValueError:
                raise argparse.ArgumentTypeError(f"{text!r} is not of the form {example}") from None
        return found

    return parse


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    """Add the plan flags. Each defaults to None, so that a flag that was not given can be told apart.

    Args:
        parser: a command's parser.
    """
    add = parser.add_argument_group("plan", "How the model is split. Flags override the --plan file.").add_argument
    switch = argparse.BooleanOptionalAction
    add("--plan", metavar="FILE", help="a plan in TOML or JSON, or a DeepSpeed config; for train also auto")
    add(
        "--mesh",
        type=_pairs("data=2,sequence=2", int),
        metavar="AXIS=N,...",
        help="ranks along replica, pipeline, data, sequence, tensor and expert; data defaults to the remaining ranks",
    )
    add("--zero", type=int, choices=range(4), help="the ZeRO stage (default 0)")
    add("--precision", choices=PRECISIONS[1:], help="default: the model's own dtypes")
    add("--reduce-dtype", choices=PRECISIONS[1:], help="the precision in which gradients are reduced (default fp32)")
    add(
        "--offload",
        type=_pairs("optimizer=cpu,parameters=disk,path=DIR"),
        metavar="WHAT=WHERE,...",
        help="optimizer or parameters to cpu or disk; path is the folder for disk",
    )
    add("--chunk", type=int, metavar="N", help="turn FPDT on, with N tokens per chunk, over all sequence ranks")
    add("--chunk-offload", action=switch, help="offload FPDT's chunks to host memory (default on)")
    add(
        "--device-budget",
        type=byte_count,
        metavar="SIZE",
        help="how much of the chunks stays on the device, e.g. 20GiB (default: what is free)",
    )
    add("--host-budget", type=byte_count, metavar="SIZE", help="how much waits in host memory; the rest goes to disk")
    add("--recompute", action=switch, help="FPDT stores only block inputs and runs attention again in backward")
    add(
        "--checkpointing",
        nargs="?",
        const=True,
        choices=("auto",),
        help="recompute each block in backward, or with auto only those that free memory cannot hold",
    )
    add("--no-checkpointing", dest="checkpointing", action="store_const", const=False, help="recompute no block")
    add("--sequence-split", action=switch, help="split norms and residuals by token over the tensor ranks")
    add(
        "--tensor-rules",
        type=_pairs("up=column,down=row"),
        metavar="PATTERN=STYLE,...",
        help="how to split modules that the built-in rules do not know",
    )
    add("--hierarchical-gather", action=switch, help="gather across nodes first, then within each")
    add("--kernels", action=switch, help="use Triton kernels on a GPU (default on)")
    add("--compile", nargs="?", const=True, metavar="BACKEND", help="compile each block, by default with inductor")
    add("--timeout", type=float, metavar="SECONDS", help="how long a rank waits for the others (default 1800)")
    add("--microbatches", type=int, metavar="N", help="cut each batch's rows into N parts that run in turn")
    add("--schedule", choices=SCHEDULES, help="the order in which a pipeline runs its micro-batches (default 1f1b)")


def _given(args: argparse.Namespace, flags: Mapping[str, str]) -> dict[str, Any]:
    values = {field: getattr(args, flag.replace("-", "_")) for field, flag in flags.items()}
    return {field: value for field, value in values.items() if value is not None}


def plan_given(args: argparse.Namespace) -> bool:
    """Return True if any plan flag was given.

    Args:
        args: the parsed arguments.
    """
    return args.plan is not None or bool(_given(args, PLAN_FLAGS) or _given(args, FPDT_FLAGS))


def plan_from_args(args: argparse.Namespace, base: Plan | None = None) -> Plan:
    """Build the plan that the flags describe.

    Args:
        args: the parsed arguments.
        base: the plan that the flags override. Defaults to the plan in the --plan file, or to `Plan()`.
    """
    if base is None and args.plan is not None:
        from equishard.plan_file import read_plan_file

        base = read_plan_file(args.plan).plan
    values = (base or Plan()).to_dict()
    for field, value in _given(args, PLAN_FLAGS).items():
        values[field] = values.get(field, {}) | value if isinstance(value, dict) else value
    if fpdt := _given(args, FPDT_FLAGS):
        if "fpdt" not in values and "chunk" not in fpdt:
            raise EquishardError(f"--{FPDT_FLAGS[next(iter(fpdt))]} is a setting of FPDT. Turn it on with --chunk N.")
        values["fpdt"] = values.get("fpdt", {}) | fpdt
    return Plan.from_dict(values)


def take_microbatches(args: argparse.Namespace, plan: Plan) -> tuple[Plan, int | None]:
    """For a command that cuts the batch itself: the plan without `microbatches`, and the number of parts, if given.

    Args:
        args: the parsed arguments, with --accumulate, which overrides a plan file.
        plan: the plan from `plan_from_args`.
    """
    if args.accumulate and args.microbatches and args.accumulate != args.microbatches:
        raise EquishardError(
            f"--accumulate {args.accumulate} and --microbatches {args.microbatches} set the same thing. Give only one."
        )
    return dataclasses.replace(plan, microbatches=None), args.accumulate or plan.microbatches
