"""Train a causal language model under a plan; with no arguments, a small built-in one."""

import argparse
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from equishard.cli.plan_flags import add_plan_flags, plan_from_args, take_microbatches
from equishard.cli.values import (
    expanded_path,
    fraction,
    name_or_path,
    name_pairs,
    names,
    non_empty,
    number,
    positive_number,
    whole_number,
)
from equishard.errors import EquishardError
from equishard.flags import plan_flags
from equishard.plan import Plan
from equishard.plan_file import read_plan_file
from equishard.quantization import FROM_BITSANDBYTES
from equishard.research.train.job import BUILTIN_LR, DECAYS, OPTIMIZER_FLAGS, OPTIMIZERS, Job, Options, Recipe

_COUNT: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
_ON: dict[str, Any] = {"action": "store_true", "default": None}
_MAX_EPOCHS, _MAX_LORA_RANK = 10_000, 2**14


def _optimizer(text: str) -> str:
    return next((name for name in OPTIMIZERS if name.lower() == text.lower()), text)


def _fractions(text: str) -> list[float]:
    return [fraction(part) for part in text.split(",") if part]


def _step_or_folder(text: str) -> int | Path:
    return int(text) if text.isdecimal() else expanded_path(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Flags default to None, so that a resume can tell which were given."""
    _add_model_flags(parser.add_argument_group("model").add_argument)
    _add_data_flags(parser.add_argument_group("data").add_argument)
    _add_optimisation_flags(parser.add_argument_group("optimisation", "Flags override a DeepSpeed config."))
    _add_run_flags(
        parser.add_argument_group("run", "A resume inherits every setting that it is not given.").add_argument
    )
    add_plan_flags(parser)


def _add_model_flags(add: Any) -> None:
    named: dict[str, Any] = {"type": name_or_path, "metavar": "NAME|DIR"}
    add("--model", **named, help="a hub name or a folder; a config alone gets random weights")
    add("--tokenizer", **named, help="default: the model's, or bytes if it has none")
    add(
        "--lora",
        type=whole_number(1, _MAX_LORA_RANK + 1),
        metavar="N",
        nargs="?",
        const=8,
        help="train only LoRA adapters, of rank N (8 if N is left out)",
    )
    add("--lora-alpha", type=positive_number, metavar="X", help="adapters are scaled by X / rank (default: 2 × rank)")
    add("--lora-targets", type=names, nargs="+", metavar="NAME,...", help="default: every linear layer but the head")
    add("--quantize", choices=FROM_BITSANDBYTES, help="keep the linear layers under --lora in 4 bits (QLoRA)")
    add("--dropout", **_ON, help="keep the model's dropout, whose masks depend on the plan")


def _add_data_flags(add: Any) -> None:
    named: dict[str, Any] = {"type": name_or_path, "metavar": "PATH|NAME"}
    add("--data", **named, help="text, JSON, CSV, Parquet or Arrow; a folder of these; or a data set on the hub")
    add("--columns", type=name_pairs, metavar="FIELD=COLUMN,...", help="e.g. instruction=question,output=answer")
    add("--split", type=non_empty, metavar="NAME", help="the data set's split (default train)")
    add("--subset", type=non_empty, metavar="NAME", help="the configuration of a data set on the hub")
    add("--shuffle", **_ON, help="shuffle files and records again in each epoch")
    add("--skip-broken", action=argparse.BooleanOptionalAction, help="pass over records that cannot be used")
    add("--eval-data", **named, help="held-out data, evaluated after the last step")
    add("--eval-split", type=non_empty, metavar="NAME", help="the split of --eval-data, or else of --data, to evaluate")
    add("--eval-every", **_COUNT, help="also evaluate every N steps")


def _add_optimisation_flags(group: Any) -> None:
    add, length = group.add_argument, group.add_mutually_exclusive_group().add_argument
    length("--steps", **_COUNT, help=f"total optimizer steps (default {Recipe.steps})")
    length("--epochs", type=whole_number(1, _MAX_EPOCHS + 1), metavar="N", help="total passes over the data")
    add("--seq-len", type=whole_number(2), metavar="N", help=f"tokens per sequence (default {Recipe.seq_len})")
    add("--batch", **_COUNT, help=f"sequences per step, over all ranks (default {Recipe.batch})")
    add("--accumulate", **_COUNT, help="split each step's batch into N micro-batches")
    add("--optimizer", type=_optimizer, choices=OPTIMIZERS, help=f"default {Recipe.optimizer}")
    add("--lr", type=number, metavar="X", help=f"default {Recipe.lr:g}, and {BUILTIN_LR:g} for the built-in model")
    add("--betas", type=_fractions, nargs="+", metavar="X,Y", help="of Adam and AdamW (default 0.9,0.999)")
    add("--eps", type=positive_number, metavar="X", help="the optimizer's epsilon (default: torch's)")
    add("--momentum", type=fraction, metavar="X", help="of SGD and RMSprop (default 0)")
    add("--warmup", type=whole_number(0), metavar="N", help="learning-rate warm-up steps (default 0)")
    add("--decay", choices=DECAYS, help=f"learning-rate decay after warm-up (default {Recipe.decay})")
    add("--weight-decay", type=number, metavar="X", help=f"default {Recipe.weight_decay:g}")
    add("--max-grad-norm", type=number, metavar="X", help=f"0 turns clipping off (default {Recipe.max_grad_norm:g})")
    add(
        "--seed", type=whole_number(0, 2**32), metavar="N", help="for random weights, shuffling and dropout (default 0)"
    )


def _add_run_flags(add: Any) -> None:
    add("--out", type=expanded_path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--save-every", **_COUNT, help="save a checkpoint every N steps, and after the last")
    add("--keep", **_COUNT, help=f"checkpoints to keep (default {Options.keep})")
    add("--export", action=argparse.BooleanOptionalAction, help="write the final model to OUT/model (default on)")
    add("--report-to", type=names, nargs="+", metavar="NAME,...", help="tensorboard, wandb, both, or none")
    add("--backend", choices=("torch", "jax"), help="default torch")
    add("--resume", action="store_true", help="continue from the last checkpoint in --out, under any plan")
    add(
        "--resume-from",
        type=_step_or_folder,
        metavar="STEP|DIR",
        help="continue from this checkpoint instead, and set later ones aside; --lr may then change",
    )
    add("--reset-plan", action="store_true", help="do not inherit the plan or --accumulate, except the precision")
    add("--no-eval", action="store_true", help="do not inherit the evaluation")
    add("--allow-changed-data", action="store_true", help="if used records have changed, read the data from its start")


def _given(args: argparse.Namespace, fields: Iterable[str]) -> dict[str, Any]:
    """The flags that were given. A list may be written with commas or with spaces."""
    given = {name: value for name in fields if (value := getattr(args, name, None)) is not None}
    for name in given.keys() & {"betas", "lora_targets", "report_to"}:
        given[name] = [item for word in given[name] for item in word]
    return given


def _recipe_flags(args: argparse.Namespace) -> dict[str, Any]:
    given = _given(args, (*Recipe.field_names(), *OPTIMIZER_FLAGS))
    if len(given.get("betas", "XY")) != 2:
        raise EquishardError("--betas takes two numbers, as in --betas 0.9,0.95.")
    if given.get("lora_targets") == ["all-linear"]:
        given["lora_targets"] = None
    return given


def _option_flags(args: argparse.Namespace) -> dict[str, Any]:
    given = _given(args, Options.field_names())
    if "report_to" in given:
        given["report_to"] = [name for name in dict.fromkeys(given["report_to"]) if name != "none"]
    if args.no_eval:
        given |= dict.fromkeys(("eval_data", "eval_split", "eval_every"))
    return given


def _check_auto(plan: Plan, accumulate: int | None, backend: str) -> None:
    if backend != "torch":
        raise EquishardError("--plan auto needs --backend torch, which the cost model describes.")
    chosen = {"zero", "fpdt", "checkpointing", "sequence_split", "tensor_rules", "hierarchical_gather", "schedule"}
    flags = plan_flags(Plan(**{name: getattr(plan, name) for name in chosen}))
    offloads = plan.offload.optimizer or plan.offload.parameters
    flags += ["--accumulate"] * bool(accumulate) + ["--offload"] * bool(offloads)
    if flags or plan.mesh.size() > plan.mesh.size("data"):
        raise EquishardError(
            f"--plan auto chooses {flags[0] if flags else '--mesh'} itself. Leave it out. --mesh data=N says how many "
            "ranks to use."
        )


def run(args: argparse.Namespace) -> int:
    from equishard.research.train import inherit
    from equishard.research.train.folder import latest_folder
    from equishard.research.train.start import run_job

    chooses_plan = args.plan == "auto"
    base, deepspeed = (
        (Plan() if chooses_plan else None, None) if args.plan in (None, "auto") else read_plan_file(args.plan)
    )
    out, backend, saved, inherits_plan = args.out, args.backend or "torch", None, False
    if args.resume or args.resume_from is not None:
        out = out or Path(latest_folder())
        saved = inherit.read_run(out)
        backend = args.backend or inherit.inherit_backend(saved)
        if inherits_plan := base is None and not args.reset_plan:
            base = inherit.inherit_plan(saved, backend, args.zero, args.precision, new_mesh=args.mesh is not None)
    plan, accumulate = take_microbatches(args, plan_from_args(args, base))
    if chooses_plan:
        _check_auto(plan, accumulate, backend)
    options = _option_flags(args)
    if accumulate or args.reset_plan or (deepspeed and (deepspeed.micro_batch or deepspeed.accumulation)):
        options["accumulate"] = accumulate
    job = Job(
        plan=dataclasses.replace(plan, precision=plan.precision or saved.plan.precision) if saved else plan,
        given=_recipe_flags(args),
        deepspeed=deepspeed,
        backend=backend,
        options=inherit.inherit_options(saved, options) if saved else Options(**options),
        out=out,
        saved=saved,
        inherits_mesh=inherits_plan and args.mesh is None,
        resume_from=args.resume_from,
        allow_changed_data=args.allow_changed_data,
        chooses_plan=chooses_plan,
    )
    return run_job(job)
