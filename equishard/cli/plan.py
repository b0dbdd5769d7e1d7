"""Predict a plan's memory, traffic and time from a model's config, and find the plans that fit."""

import argparse
import dataclasses
import json
import shlex
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from equishard.cli.plan_flags import (
    add_plan_flags,
    byte_count,
    plan_from_args,
    plan_given,
    take_microbatches,
)
from equishard.cli.values import name_or_path, non_empty, whole_number
from equishard.cost import Architecture, Hardware, Prediction, Workload, longest_context, predict, rank_plans
from equishard.cost.architecture import read_config
from equishard.cost.inputs import SPEEDS, USABLE, USABLE_HOST
from equishard.cost.prediction import MARGIN
from equishard.cost.search import frugal_plans, tensor_sizes
from equishard.cost.words import duration, need
from equishard.errors import EquishardError
from equishard.flags import plan_flags
from equishard.plan import Plan
from equishard.quantization import FROM_BITSANDBYTES
from equishard.research.planning import architecture_of
from equishard.tables import format_table, size

_HOST_MEMORY = 128 << 30
_MAX_DEVICES = 2**20
_MAX_LORA_RANK = 2**14
_WORTH_ROUNDING = 0.9  # gradients in bf16 are suggested if a step then takes at most this share of the time


def _speed(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form matmul=165e12") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
    add = parser.add_argument_group("workload").add_argument
    add("--model", type=name_or_path, required=True, metavar="NAME|DIR", help="a hub name, a folder or a config file")
    add("--seq-len", **count, required=True, help="tokens per sequence")
    add("--batch", **count, help="rows in a step, over all ranks (default: one for each data rank and pass)")
    add("--accumulate", **count, help="split each step's batch into N micro-batches")
    add(
        "--lora",
        type=whole_number(1, _MAX_LORA_RANK + 1),
        metavar="N",
        nargs="?",
        const=8,
        help="train only LoRA adapters, of rank N (8 if N is left out)",
    )
    add(
        "--lora-targets", type=non_empty, nargs="+", metavar="NAME,...", help="default: every linear layer but the head"
    )
    add("--quantize", choices=FROM_BITSANDBYTES, help="keep the linear layers under --lora in 4 bits (QLoRA)")
    add("--packed", action="store_true", help="rows are padded or hold several documents")
    add = parser.add_argument_group("hardware").add_argument
    add("--devices", type=whole_number(1, _MAX_DEVICES + 1), metavar="N", help="default: as many as the mesh names")
    add("--memory", type=byte_count, metavar="SIZE", help="of one device, as 80GiB; ranks the plans that fit")
    add("--host-memory", type=byte_count, default=_HOST_MEMORY, metavar="SIZE", help="for each device (default 128GiB)")
    add(
        "--disk", type=byte_count, metavar="SIZE", help="for each device, for chunks and optimizer state (default none)"
    )
    add("--node", **count, default=Hardware.node, help=f"devices in one machine (default {Hardware.node})")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="default cuda")
    add(
        "--speed",
        type=_speed,
        action="append",
        metavar="NAME=X",
        help=f"replace an assumed figure, as in matmul=165e12; may be repeated. The names: {', '.join(SPEEDS)}",
    )
    add = parser.add_argument_group("output").add_argument
    add("--top", **count, default=5, help="plans to list (default 5)")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")
    add_plan_flags(parser)


@dataclasses.dataclass
class _Answer:
    """What the command prints.

    Attributes:
        shown: the prediction for the given plan, or for the best plan if none was given.
        ranked: the plans that fit, fastest first.
        rounded: the best plan with gradients in bf16, if that is clearly faster than any in `ranked`.
        own_longest: the longest context of the shown plan.
        longest: the longest context of any plan.
    """

    model: Architecture
    hardware: Hardware
    shown: Prediction | None = None
    ranked: Sequence[Prediction] = ()
    rounded: Prediction | None = None
    own_longest: Prediction | None = None
    longest: Prediction | None = None


def run(args: argparse.Namespace) -> int:
    plan, accumulate = take_microbatches(args, plan_from_args(args))
    if accumulate == 1 and plan.mesh.pipeline > 1:  # a workload's 1 would leave the number to the pipeline's default
        plan = dataclasses.replace(plan, microbatches=1)
    for flag, count in (("--memory", args.memory), ("--host-memory", args.host_memory)):
        if count is not None and count < 1 << 20:
            raise EquishardError(f"{flag} is only {count:,} bytes. Give it a unit, as in 80GiB.")
    if args.lora_targets and not args.lora:
        raise EquishardError("--lora-targets needs --lora.")
    workload = Workload(seq_len=args.seq_len, batch=args.batch, accumulate=accumulate or 1, masked=args.packed)
    devices = args.devices or plan.mesh.size()
    if devices % plan.mesh.size() or (plan.mesh.data and devices != plan.mesh.size()) or devices > _MAX_DEVICES:
        raise EquishardError(
            f"The mesh needs {'' if plan.mesh.data else 'a multiple of '}{plan.mesh.size():,} devices, and --devices "
            f"is {min(devices, _MAX_DEVICES):,} (at most {_MAX_DEVICES:,}). Change --mesh or --devices."
        )
    hardware = Hardware(
        devices=devices,
        memory=args.memory,
        host_memory=args.host_memory,
        disk=args.disk or None,
        node=args.node,
        kind=args.device,
        speeds=dict(args.speed or ()),
    )
    tensor, config = tensor_sizes(hardware) if args.memory else (), read_config(args.model)
    model = architecture_of(config, plan, hardware, args.lora, _lora_targets(args), args.quantize, tensor)
    # The search keeps the precision, so flags that set only the precision do not name a plan.
    only_precision = plan == Plan(precision=plan.precision, reduce_dtype=plan.reduce_dtype, kernels=plan.kernels)
    given = not args.memory or (plan_given(args) and not (only_precision and args.zero is None))
    answer = _Answer(model, hardware, predict(model, plan, workload, hardware, rank=None) if given else None)
    if args.memory:
        answer.ranked = rank_plans(model, workload, hardware, plan)[: args.top]
        answer.rounded = _with_rounded_gradients(answer, workload, plan)
        answer.shown = answer.shown or next(iter(answer.ranked), None)
        own = [answer.shown.plan] if answer.shown else []
        answer.own_longest = longest_context(model, own, answer.shown.workload, hardware) if answer.shown else None
        one_row = Workload(seq_len=1, masked=args.packed)
        answer.longest = longest_context(model, [*own, *frugal_plans(model, hardware, plan)], one_row, hardware)
    print(json.dumps(_data(answer), indent=2) if args.json else "\n".join(_lines(answer, args)))
    return 0


def _lora_targets(args: argparse.Namespace) -> list[str]:
    """Empty for every linear layer."""
    names = [name.strip() for word in args.lora_targets or () for name in word.split(",") if name.strip()]
    return [] if names == ["all-linear"] else names


def _with_rounded_gradients(answer: _Answer, workload: Workload, plan: Plan) -> Prediction | None:
    """The search never changes a precision, but fp32 gradients may be all that forces a slow plan."""
    if plan.reduce_dtype or (plan.precision or answer.model.precision) != "bf16":
        return None
    found = rank_plans(answer.model, workload, answer.hardware, dataclasses.replace(plan, reduce_dtype="bf16"))
    faster = found and (not answer.ranked or found[0].effort <= _WORTH_ROUNDING * answer.ranked[0].effort)
    return found[0] if faster else None


def _data(answer: _Answer) -> dict[str, Any]:
    def entry(cost: Prediction | None) -> dict[str, Any] | None:
        if cost is None:
            return None
        sent = [
            {"collective": key[0], "group": key[1], "calls": calls, "bytes": cost.traffic.bytes[key]}
            for key, calls in sorted(cost.traffic.calls.items())
        ]
        return {
            "plan": cost.plan.to_dict(),
            "flags": plan_flags(cost.plan),
            "seq_len": cost.workload.seq_len,
            "batch": cost.batch,
            "accumulate": cost.passes,
            "stages": [[stage.start, stage.stop] for stage in cost.stages],
            "pipeline_rank": cost.pipeline_rank,
            "kept": cost.kept._asdict(),
            "held": cost.held,
            "bubble": cost.bubble,
            "fits": cost.fits if answer.hardware.memory else None,
            "peak": cost.peak,
            "device": cost.device,
            "host": cost.host,
            "disk": cost.disk,
            "state": dataclasses.asdict(cost.state),
            "traffic": sent,
            "host_link": cost.host_link,
            "seconds": cost.seconds,
            "time": cost.time,
        }

    return {
        "parameters": answer.model.parameters,
        "trained_parameters": answer.model.trained_parameters,
        "expert_parameters": answer.model.expert_parameters,
        "measured": answer.model.measured is not None,
        "hardware": dataclasses.asdict(answer.hardware),
        "assumed": {name: answer.hardware.speed(name) for name in SPEEDS if name not in answer.hardware.speeds},
        "prediction": entry(answer.shown),
        "longest_context": answer.own_longest and answer.own_longest.workload.seq_len,
        "ranked": [entry(cost) for cost in answer.ranked],
        "with_bf16_gradients": entry(answer.rounded),
        "longest": entry(answer.longest),
    }


def _table(headers: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int]) -> str:
    return textwrap.indent(format_table(rows, headers, right=right), "  ")


def _pipeline(cost: Prediction) -> list[str]:
    if (ranks := cost.plan.mesh.pipeline) == 1:
        return []
    rows = [
        [str(index), str(index % ranks), f"{stage[0]}-{stage[-1]}" if stage[1:] else str(stage[0]), str(len(stage))]
        for index, stage in enumerate(cost.stages)
    ]
    return [
        f"Bubble: {cost.bubble:.1%} of the {cost.plan.schedule} schedule is idle, on average over the ranks",
        "",
        _table(["stage", "pipeline rank", "blocks", "count"], rows, right=range(4)),
        "",
        f"Memory and traffic are those of pipeline rank {cost.pipeline_rank}, the fullest. "
        f"It holds the activations of {round(cost.held, 1):,g} of the {cost.passes:,} micro-batches at once.",
    ]


def _details(cost: Prediction) -> list[str]:
    state = {kind: count for kind, count in dataclasses.asdict(cost.state).items() if kind != "offloaded"}
    places = {"model state": state, "device at peak": cost.device, "host": cost.host, "disk": cost.disk}
    places = {name: kinds for name, kinds in places.items() if kinds}
    rows = [
        [kind, *(size(kinds[kind]) if kinds.get(kind) else "-" for kinds in places.values())]
        for kind in dict.fromkeys([*state, *cost.device, *cost.host, *cost.disk])
    ]
    totals = ["total", *(size(sum(kinds.values())) for kinds in places.values())]
    sent = [[*key, f"{n:,}", size(cost.traffic.bytes[key])] for key, n in sorted(cost.traffic.calls.items())]
    sent += [["copies", "host link", "", size(cost.host_link)]] if cost.host_link else []
    times = ", ".join(f"{kind} {duration(seconds)}" for kind, seconds in cost.time.items() if seconds)
    return [
        f"Plan: {shlex.join(plan_flags(cost.plan))}",
        f"Step: {cost.batch:,} × {cost.workload.seq_len:,} tokens; each data rank runs {cost.passes:,} × {cost.rows:,} "
        "of the rows",
        *([f"Kept for backward: {cost.kept}"] if cost.plan.fpdt or cost.plan.checkpointing == "auto" else []),
        f"Predicted time: {duration(cost.seconds)} a step ({times})",
        *_pipeline(cost),
        "",
        _table(["memory of a rank", *places], [*rows, totals], right=range(1, len(totals))),
        *(["", _table(["traffic of a rank", "group", "calls", "sent in a step"], sent, right=(2, 3))] if sent else []),
    ]


def _command(cost: Prediction, model: Architecture, args: argparse.Namespace) -> str:
    step = ["--seq-len", str(cost.workload.seq_len), "--batch", str(cost.batch)]
    step += ["--accumulate", str(cost.passes)] if cost.passes > 1 else []
    step += ["--lora", str(args.lora)] if args.lora else []
    step += ["--lora-targets", ",".join(_lora_targets(args))] if _lora_targets(args) else []
    step += ["--quantize", args.quantize] if args.quantize else []
    if model.measured and not model.measured.causal:  # `equishard train` does not take it
        return f"  {shlex.join([*step, *plan_flags(cost.plan)])}  (in Python, with backend.shard)"
    return "  " + shlex.join(["equishard", "train", "--model", args.model, *step, *plan_flags(cost.plan)])


def _heading(answer: _Answer, args: argparse.Namespace, precision: str) -> list[str]:
    model, hardware = answer.model, answer.hardware
    devices = f"{hardware.devices:,} {'GPU' if hardware.kind == 'cuda' else 'CPU rank'}{'s' * (hardware.devices > 1)}"
    parts = [f"{model.expert_parameters:,} in experts"] if model.expert_parameters else []
    parts += [f"{model.trained_parameters:,} in the adapter"] if args.lora else []
    parts += [f"{model.quantized_parameters:,} quantised"] if model.quantized_parameters else []
    parameters = f"{model.parameters:,} parameters" + f" ({', '.join(parts)})" * bool(parts)
    lines = [f"{args.model}: {parameters} in {precision}, with AdamW, on {devices}"]
    if model.measured:
        lines.append("Its activations were counted on the meta device.")
        if not all(block.calls for block in model.blocks):
            lines.append("Blocks that text does not reach, such as a vision tower's, count without activations.")
        if model.measured.unsplit:
            lines.append(model.measured.unsplit.partition(" Use a plan")[0])
        sliced = model.measured.tensor.get(answer.shown.plan.mesh.tensor) if answer.shown else None
        if isinstance(sliced, Architecture) and sliced.measured:
            lines += sliced.measured.whole
    return lines


def _ranking(answer: _Answer, args: argparse.Namespace) -> list[str]:
    rows = [
        [
            duration(cost.seconds),
            f"{cost.tokens_per_second:,.0f}",
            size(cost.peak),
            size(sum(cost.host.values())) if cost.host else "-",
            f"{cost.batch:,}",
            f"{cost.passes:,}",
            shlex.join(plan_flags(cost.plan)),
        ]
        for cost in answer.ranked
    ]
    table = _table(["step", "tokens/s", "device", "host", "batch", "passes", "flags"], rows, right=range(6))
    best = _command(answer.ranked[0], answer.model, args)
    title = f"Plans that fit, by predicted speed. Each offload, axis, FPDT and interleaving must gain {MARGIN:.0%}:"
    return ["", title, table, "", "The best:", best]


def _fit(answer: _Answer, args: argparse.Namespace, precision: str) -> list[str]:
    model, shown, lines = answer.model, answer.shown, []
    margin = f"up to {USABLE:.0%} of a device and {USABLE_HOST:.0%} of the host count as free"
    if shown:
        lines += ["", f"{'It fits' if shown.fits else 'It does not fit'}: a rank needs {need(shown)} ({margin})."]
    if answer.own_longest:
        lines.append(f"Its longest context is {answer.own_longest.workload.seq_len:,} tokens.")
    if answer.ranked:
        lines += _ranking(answer, args)
    else:
        smaller = "--precision bf16, " * (precision == "fp32" and args.device == "cuda") + "--lora, " * (not args.lora)
        lines += [
            "",
            f"No plan fits {args.seq_len:,} tokens in {size(args.memory)}, with {size(args.host_memory)} of host "
            f"memory for each device. Try {smaller}more --devices, more --host-memory, or a --disk.",
        ]
    if cost := answer.rounded:
        speed = f"{duration(cost.seconds)} a step, {cost.tokens_per_second:,.0f} tokens/s"
        lines += ["", f"If you accept the rounding of gradients that are summed in bf16 ({speed}):"]
        lines.append(_command(cost, model, args))
    if answer.longest:
        tokens = answer.longest.workload.seq_len
        bound = ", all the positions that the model has" * (tokens == model.positions)
        lines += ["", f"The longest context of any plan is {tokens:,} tokens{bound}:"]
        lines.append(_command(answer.longest, model, args))
    return lines


def _speeds(hardware: Hardware) -> list[str]:
    rows = [
        [name, f"{hardware.speed(name):g}", "given" if name in hardware.speeds else "assumed", speed.meaning]
        for name, speed in SPEEDS.items()
    ]
    machine = "H200s with NVLink and InfiniBand" if hardware.kind == "cuda" else "one core for each rank"
    intro = f"Times are estimates. The assumed speeds are those of {machine}; set yours with --speed NAME=X."
    return ["", intro, _table(["speed", "value", "source", "meaning"], rows, right=(1,))]


def _lines(answer: _Answer, args: argparse.Namespace) -> list[str]:
    precision = (answer.shown.plan.precision if answer.shown else args.precision) or answer.model.precision
    lines = _heading(answer, args, precision) + (_details(answer.shown) if answer.shown else [])
    lines += (
        _fit(answer, args, precision) if args.memory else ["", "Add --memory, as in --memory 80GiB, to see what fits."]
    )
    return lines + (_speeds(answer.hardware) if answer.shown or answer.rounded else [])
