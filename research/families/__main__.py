"""Sweep the families of transformers and diffusers on two CPU ranks, and print the table of `docs/families.md`."""

import argparse
import sys
from pathlib import Path

from equishard.research.families.sweep import all_families, markdown, sweep


def main() -> int:
    parser = argparse.ArgumentParser("python -m equishard.research.families", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="replace the table that ends this Markdown page")
    args, outcomes = parser.parse_args(), {}
    for family, found in sweep(args.families or all_families()):
        print(family, *(outcome.verdict for outcome in found.values()), sep="\t", file=sys.stderr, flush=True)
        outcomes[family] = found
    if not outcomes:
        parser.error("none of these is a family that runs when it is shrunk")
    if args.write:
        text = args.write.read_text("utf-8").partition("| `model_type`")[0]
        args.write.write_text(f"{text}{markdown(outcomes)}\n", "utf-8")
    else:
        print(markdown(outcomes))
    return int(any(one.verdict in ("wrong", "crashed") for found in outcomes.values() for one in found.values()))


if __name__ == "__main__":
    sys.exit(main())
