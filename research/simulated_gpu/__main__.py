"""Run an equishard command or a Python script on simulated GPUs. The exit status is 1 if they find a fault."""

import argparse
import json
import math
import os
import re
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

from equishard.research.simulated_gpu.process import install, read_reports
from equishard.research.simulated_gpu.profiles import PROFILES
from equishard.research.simulated_gpu.report import summarise, write_trace


def main() -> int:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="h100", help="the GPU (default h100)")
    add("--gpus", type=int, metavar="N", help="default: as many as the command's --mesh or the launcher names")
    add("--no-values", action="store_true", help="skip the arithmetic on large tensors, to count a real model's bytes")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="also write each process's report there")
    add("--trace", type=argparse.FileType("w"), metavar="FILE", help="write the streams' timeline there, for Perfetto")
    add("--stands-for", type=int, default=1, metavar="N", help="run a script as the first of N ranks, without the rest")
    add("command", help="an equishard command, such as train, or a .py file")
    add("arguments", nargs=argparse.REMAINDER, metavar="...")
    args = parser.parse_args()
    if args.gpus is not None and args.gpus < 1:
        parser.error("--gpus must be at least 1")
    if args.stands_for < 1 or (args.stands_for > 1 and not args.command.endswith(".py")):
        parser.error("--stands-for must be at least 1, and is for scripts: a command starts its own ranks")
    if args.command.endswith(".py") and not os.path.isfile(args.command):
        parser.error(f"there is no file {args.command}")

    with tempfile.TemporaryDirectory(prefix="equishard-") as folder:
        gpus = args.gpus or _gpus_needed(args.arguments)
        settings = {"values": not args.no_values, "trace": args.trace is not None, "stands_for": args.stands_for}
        gpu = install(args.profile, gpus=gpus, folder=Path(folder), **settings)
        status = _run(args.command, args.arguments)
        gpu.on_finding()
        reports = read_reports(Path(folder))
    print(f"\n{gpu.profile.name}\n{summarise(reports)}", file=sys.stderr)
    if args.json:
        with args.json as file:
            json.dump([vars(report) | {"spans": []} for report in reports], file, indent=1)
    if args.trace:
        with args.trace as file:
            write_trace(reports, file)
    return 1 if any(report.findings for report in reports) else status


def _gpus_needed(arguments: list[str]) -> int:
    sizes = re.findall(r"\b(?:replica|data|sequence|tensor|pipeline)\s*=\s*(\d+)", " ".join(arguments))
    return int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or max(math.prod(map(int, sizes)), 1)


def _run(command: str, arguments: list[str]) -> int:
    try:
        if command.endswith(".py"):
            sys.argv = [command, *arguments]
            sys.path.insert(0, os.path.dirname(os.path.abspath(command)))
            runpy.run_path(command, run_name="__main__")
        else:
            sys.argv = ["equishard", command, *arguments]
            runpy.run_module("equishard", run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except Exception:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
