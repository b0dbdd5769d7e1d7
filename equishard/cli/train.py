"""Train a causal language model under a plan; with no arguments, a small built-in one."""

import argparse
import dataclasses
from typing import Any

from equishard.cli.plan_flags import add_plan_flags, plan_from_args, take_microbatches
from equishard.cli.values import expanded_path, name_or_path, number, whole_number
from equishard.errors import EquishardError
from equishard.plan_file import read_plan_file
from equishard.research.train.job import BUILTIN_LR, DECAYS, Job, Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
    on: dict[str, Any] = {"action": "store_true", "default": None}

    add = parser.add_argument_group("model and data").add_argument
    add(
        "--model",
        type=name_or_path,
        metavar="NAME|DIR",
        help="a hub name or a folder; a config alone gets random weights",
    )
    add("--tokenizer", type=name_or_path, metavar="NAME|DIR", help="default: the model's, or bytes if it has none")
    add(
        "--data",
        type=name_or_path,
        metavar="PATH",
        help="text or JSON Lines, with or without gzip, or a folder of these",
    )
    add("--shuffle", **on, help="shuffle files and records again in each epoch")
    add("--eval-data", type=expanded_path, metavar="PATH", help="held-out data, evaluated after the last step")
    add("--eval-every", **count, help="also evaluate every N steps")
    add("--lora", **count, nargs="?", const=8, help="train only LoRA adapters, of rank N (8 if N is left out)")
    add("--dropout", **on, help="keep the model's dropout, whose masks depend on the plan")

    add = parser.add_argument_group("optimisation", "Flags override a DeepSpeed config.").add_argument
    add("--steps", **count, help=f"total optimizer steps (default {Recipe.steps})")
    add("--seq-len", type=whole_number(2), metavar="N", help=f"tokens per sequence (default {Recipe.seq_len})")
    add("--batch", **count, help=f"sequences per step, over all ranks (default {Recipe.batch})")
    add("--accumulate", **count, help="split each step's batch into N micro-batches")
    add("--lr", type=number, metavar="X", help=f"default {Recipe.lr:g}, and {BUILTIN_LR:g} for the built-in model")
    add("--warmup", type=whole_number(0), metavar="N", help="learning-rate warm-up steps (default 0)")
    add("--decay", choices=DECAYS, help=f"learning-rate decay after warm-up (default {Recipe.decay})")
    add("--weight-decay", type=number, metavar="X", help=f"default {Recipe.weight_decay:g}")
    add("--max-grad-norm", type=number, metavar="X", help=f"0 turns clipping off (default {Recipe.max_grad_norm:g})")
    add(
        "--seed", type=whole_number(0, 2**32), metavar="N", help="for random weights, shuffling and dropout (default 0)"
    )

    add = parser.add_argument_group("run").add_argument
    add("--out", type=expanded_path, metavar="DIR", help="the run's folder (default: a new one in runs/)")
    add("--save-every", **count, help="save a checkpoint every N steps, and after the last")
    add("--keep", **count, default=3, help="checkpoints to keep (default 3)")
    add("--resume", action="store_true", help="continue from the last checkpoint in --out, under any plan")
    add("--export", action=argparse.BooleanOptionalAction, default=True, help="write the final model to OUT/model")
    add("--backend", choices=("torch", "jax"), default="torch", help="default torch")
    add_plan_flags(parser)


def run(args: argparse.Namespace) -> int:
    from equishard.research.train.start import run_job

    if args.eval_every and not args.eval_data:
        raise EquishardError("--eval-every needs --eval-data.")
    base, deepspeed = (None, None) if args.plan is None else read_plan_file(args.plan)
    given = {f.name: value for f in dataclasses.fields(Recipe) if (value := getattr(args, f.name, None)) is not None}
    plan, accumulate = take_microbatches(args, plan_from_args(args, base))
    values: dict[str, Any] = {
        **vars(args),
        "plan": plan,
        "accumulate": accumulate,
        "given": given,
        "deepspeed": deepspeed,
    }
    return run_job(Job(**{f.name: values[f.name] for f in dataclasses.fields(Job)}))
