"""Time equishard beside each installed peer, and check that their results agree."""

import argparse
import time
from pathlib import Path

from equishard.cli.values import expanded_path, whole_number
from equishard.errors import EquishardError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, whole_number(1)
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all; those that need a missing GPU say so")
    add("--list", action="store_true", help="show the workloads and their contenders, and run nothing")
    add("--tiny", action="store_true", help="a size that checks the code on any machine; its times mean nothing")
    add("--modelled", action="store_true", help="model our GPU workloads on the simulated GPU's clock; needs no GPU")
    add("--profile", default="h200", metavar="GPU", help="for --modelled: h200 (the default), h100, a100 or rocm")
    add("--only", action="append", default=[], metavar="CONTENDER", help="run just this one; may be repeated")
    add("--warmup", type=count, metavar="N", help="untimed steps in each round")
    add("--steps", type=count, metavar="N", help="timed steps in each round")
    add("--rounds", type=count, metavar="N", help="turns of each contender, each in fresh processes")
    add("--timeout", type=whole_number(1, 10**6), default=900, metavar="SECONDS", help="for one turn (default 900)")
    add("--out", type=expanded_path, metavar="DIR", help="for tables, JSON and plots (default: a new folder in runs/)")


def run(args: argparse.Namespace) -> int:
    from equishard.research.bench.run import run_workloads
    from equishard.research.bench.workloads import WORKLOADS

    if args.list:
        for name, workload in WORKLOADS.items():
            contenders = ", ".join(dict.fromkeys(contender.name for contender in workload.contenders))
            print(f"{name:17} {workload.summary}\n{'':17} {'GPU' if workload.gpu else 'CPU'}: {contenders}")
        return 0
    counts = {key: value for key in ("warmup", "steps", "rounds") if (value := getattr(args, key))}
    out = args.out or Path("runs", time.strftime("bench-%Y%m%d-%H%M%S"))
    if args.modelled:
        from equishard.research.bench.modelled import run_modelled

        if counts or args.only:
            raise EquishardError("--modelled runs one step of each of our contenders. Leave out --only and the counts.")
        return run_modelled(args.workloads, args.profile, out, args.tiny)
    return run_workloads(args.workloads, out, args.tiny, args.only, args.timeout, **counts)
