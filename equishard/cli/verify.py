"""Check that a plan gives a model's plain result; exits 0 if it does, 1 if it differs."""

import argparse
import sys

from equishard.cli.plan_flags import add_plan_flags, plan_from_args
from equishard.errors import EquishardError
from equishard.quantization import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="NAME|DIR", help="a hub name or a folder; only its config is read (default: a tiny Llama)")
    add("--head", metavar="KIND", help="such as masked-lm or token-classification (default: the config's own)")
    add("--quantize", choices=FORMATS, help="check it with weights in this format (default: the config's own)")
    add("--full", action="store_true", help="keep the model's width and depth, which are scaled down by default")
    add("--jax", action=argparse.BooleanOptionalAction, default=True, help="also run JAX where it can (default on)")
    add_plan_flags(parser)


def run(args: argparse.Namespace) -> int:
    plan = plan_from_args(args)
    if args.model is not None and not args.model.strip():
        raise EquishardError("--model is empty. Give a Hugging Face model's folder, or its name on the hub.")

    print("Training the plain model and the sharded one for three steps. This takes about a minute.", file=sys.stderr)
    from equishard.research.equivalence import Decoder, verify
    from equishard.research.ranks import RankFailure

    if args.quantize and not args.model:
        raise EquishardError("--quantize needs --model.")
    model = args.model or Decoder(heads=8, key_value_heads=4, hidden=32, tied=True).build()
    try:
        report = verify(model, plan, full=args.full, jax=args.jax, head=args.head, quantize=args.quantize)
    except RankFailure as failure:
        print(f"The plain model trains, but the sharded one fails. {failure}", file=sys.stderr)
        return 1
    print(report)
    return 0 if report.equal else 1
