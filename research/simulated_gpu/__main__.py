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
from equishard.research.simulated_gpu.report import summarise


def main() -> int:
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="h100", help="the GPU (default h100)")
    add("--gpus", type=int, metavar="N", help="default: as many as the command's --mesh or the launcher names")
    add("--no-values", action="store_true", help="skip the arithmetic on large tensors, to count a real model's bytes")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="also write each process's report there")
    add("command", help="an equishard command, such as train, or a .py file")
    add("arguments", nargs=argparse.REMAINDER, metavar="...")
    args = parser.parse_args()
    if args.gpus is not None and args.gpus < 1:
        parser.error("--gpus must be at least 1")
    if args.command.endswith(".py") and not os.path.isfile(args.command):
        parser.error(f"there is no file {args.command}")

    with tempfile.TemporaryDirectory(prefix="equishard-") as folder:
        gpus = args.gpus or _gpus_needed(args.arguments)
        gpu = install(args.profile, gpus=gpus, values=not args.no_values, folder=Path(folder))
        status = _run(args.command, args.arguments)
        gpu.on_finding()
        reports = read_reports(Path(folder))
    print(f"\n{gpu.profile.name}\n{summarise(reports)}", file=sys.stderr)
    if args.json:
        with args.json as file:
            json.dump([vars(report) for report in reports], file, indent=1)
    return 1 if any(report.findings for report in reports) else status


def _gpus_needed(arguments: list[str]) -> int:
    sizes = re.findall(r"\b(?:replica|data|sequence|tensor)\s*=\s*(\d+)", " ".join(arguments))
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
