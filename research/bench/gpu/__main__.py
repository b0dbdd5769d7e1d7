"""Run the GPU tests and then the benchmark, in parts, going on from the last call. `make gpu` starts this."""

import argparse
import fcntl
import importlib.util
import math
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from equishard.errors import EquishardError

_REQUIRED = ("torch", "transformers", "einops", "ml_dtypes", "psutil", "pytest", "tabulate")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a part failed or one of our results is wrong, 2 for a mistake in the call, and otherwise 0."""
    parser = argparse.ArgumentParser("python -m equishard.research.bench.gpu", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="run only the parts whose names start with this")
    add(
        "--folder",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="for the state and results (default runs/gpu)",
    )
    add("--budget", type=int, default=math.inf, metavar="SECONDS", help="stop this call after so long")
    add("--rerun", choices=("failed", "all"), help="first forget the parts that did not pass, or all")
    add("--tiny", action="store_true", help="the size that only checks the code; the default without a GPU")
    try:
        return _run(parser.parse_args(argv))
    except EquishardError as error:
        print(f"make gpu: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("make gpu: interrupted. The same command goes on from the part that was running.", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.budget
    if missing := [name for name in _REQUIRED if importlib.util.find_spec(name) is None]:
        raise EquishardError(
            f"{sys.executable} lacks {', '.join(missing)}. "
            "Install what is missing, or name another interpreter with PYTHON=."
        )
    import torch

    from equishard.research.bench.gpu import runner
    from equishard.research.bench.gpu.benchmarks import Benchmark
    from equishard.research.bench.gpu.main_job import main_job
    from equishard.research.bench.gpu.state import State
    from equishard.research.bench.gpu.summary import report
    from equishard.research.bench.gpu.tests import CENTRAL_TESTS, gpu_tests
    from equishard.research.bench.workloads import WORKLOADS

    if not Path(CENTRAL_TESTS).exists():
        raise EquishardError(f"There is no {CENTRAL_TESTS} here. Run this in the root of a clone.")
    cuda = torch.cuda.is_available()
    tiny = args.tiny or not cuda
    setting = f"the {'tiny' if tiny else 'full'} size on {torch.cuda.get_device_name() if cuda else 'the CPU'}"
    notice = f"This is {setting}{'' if cuda else ', as there is no GPU'}.{' Its times mean nothing.' if tiny else ''}"
    folder = args.folder or Path("runs", "gpu-tiny" if tiny else "gpu")
    log = folder.resolve() / "log.txt"
    with _lock(log):
        state = State.load(folder / "state.json", setting)
        print(notice, flush=True)
        benchmarks = [Benchmark(name, w, tiny, cuda and w.gpu, log) for name, w in WORKLOADS.items()]
        first = main_job(WORKLOADS["long-step"], tiny, cuda, log)

        def parts() -> list[runner.Part]:
            return [
                first,
                *gpu_tests(state, log, cuda),
                *(part for benchmark in benchmarks for part in benchmark.parts()),
            ]

        runner.check_prefixes(parts(), args.parts)
        if args.rerun:
            runner.forget(runner.select(parts(), args.parts), state, keep_passed=args.rerun == "failed")
        runner.run_parts(lambda: runner.select(parts(), args.parts), state, deadline)
        passed = report(folder, parts(), benchmarks, state)
    print(notice)
    return int(not passed)


def _lock(log: Path) -> TextIO:
    """Open the log, and hold its folder against other calls until the file is closed."""
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        file = log.open("a")
    except OSError as error:
        raise EquishardError(f"Cannot write to {log.parent}: {error.strerror}. Name another folder.") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise EquishardError(f"Another call is using {log.parent}. Wait for it, or name another folder.") from None
    return file


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part's processes are ended too
    sys.exit(main())
