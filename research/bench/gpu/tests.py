"""The parts that test: one lists the GPU tests, and each of the others runs a few from one file."""

import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from equishard.research.bench.gpu.commands import Finished, run_pytest
from equishard.research.bench.gpu.runner import Part, outcome_of
from equishard.research.bench.gpu.state import FAILED, PASSED, SKIPPED, Outcome, State

CENTRAL_TESTS = "tests/torch/test_gpu.py"
TESTS_IN_A_PART = 24

_SELECTION = ("-m", "gpu and not hub")
_NO_TESTS = 5  # pytest's exit status


def gpu_tests(state: State, log: Path, on_gpu: bool = True) -> list[Part]:
    """The listing and, once that has run, the tests that it found. `CENTRAL_TESTS` comes first."""
    parts = [Part("tests/list", functools.partial(_list_tests, on_gpu, log), 60)]
    listed = outcome_of(parts[0], state)
    files: dict[str, list[str]] = {}
    for test in listed.tests if listed else ():
        files.setdefault(test.partition("::")[0], []).append(test)
    for file in sorted(files, key=lambda file: (file != CENTRAL_TESTS, file)):
        count = math.ceil(len(files[file]) / TESTS_IN_A_PART)
        length = math.ceil(len(files[file]) / count)
        for index in range(count):
            tests = files[file][index * length : (index + 1) * length]
            run = functools.partial(_run_tests, tests, log)
            parts.append(Part(f"{file}/{index + 1}", run, 60 + 4 * len(tests), signature=" ".join(tests)))
    return parts


def _list_tests(on_gpu: bool, log: Path, limit: float) -> Outcome:
    """A file that cannot be imported is listed too, as it may hold GPU tests."""
    # The benchmark's own GPU test is left out: the later parts run the same workloads.
    # Without a GPU, so are those that would run on the simulated one: they take too long for a part.
    markers = _SELECTION[1] + ("" if on_gpu else " and not simulated")
    found = run_pytest(["-m", markers, "--collect-only", "-q", "-k", "not test_tiny_workload_on_a_gpu"], limit, log)
    tests = re.findall(r"^\S+\.py::.+$", found.output, re.MULTILINE)
    broken = re.findall(r"^ERROR (\S+)", found.output, re.MULTILINE)
    if found.status is None or not (tests or broken):
        return _failure(found)
    return Outcome(PASSED, found.last_line, tests=tests + broken)


def _run_tests(tests: Sequence[str], log: Path, limit: float) -> Outcome:
    finished = run_pytest([*_SELECTION, "-v", *tests], limit, log)
    if finished.status in (0, _NO_TESTS):
        return Outcome(PASSED if "passed" in finished.last_line else SKIPPED, finished.last_line)
    missing = re.search(r"ModuleNotFoundError: No module named '(?!(?:equishard|tests)\b)(\w+)", finished.output)
    if missing and "::" not in tests[0]:  # a file that could not be imported
        return Outcome(SKIPPED, f"not run: {missing[1]} is not installed")
    return _failure(finished)


def _failure(finished: Finished) -> Outcome:
    """Also prints the end of the output, which names the failed tests or the error."""
    print(*finished.output.splitlines()[-20:], sep="\n", flush=True)
    return Outcome(FAILED, f"stopped at: {finished.last_line}" if finished.status is None else finished.last_line)
