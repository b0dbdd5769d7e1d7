"""A test that takes `target` runs the Triton kernels: in the interpreter, and on a GPU if there is one.

Triton reads TRITON_INTERPRET on import, and its interpreter patches the language, so it gets a process of its own.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.kernels.support import Target


def start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy

    from equishard.kernels import runtime

    numpy.seterr(all="ignore")
    torch.set_num_threads(1)
    runtime.supported = lambda device: True


@pytest.fixture(scope="session")
def interpreter():
    pytest.importorskip("triton")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as pool:
        yield pool


@pytest.fixture(
    params=[
        Target("cpu", torch.float32),
        Target("cpu", torch.float16),  # The interpreter has no bf16 arithmetic.
        *(pytest.param(Target("cuda", dtype), marks=pytest.mark.gpu) for dtype in Target.TOLERANCES),
    ],
    ids=lambda target: f"{target.device}-{str(target.dtype).removeprefix('torch.')}",
)
def target(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    target = pyfuncitem.funcargs.get("target")
    if target is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if target.device == "cpu":
        pyfuncitem._request.getfixturevalue("interpreter").submit(target.run, pyfuncitem.obj, arguments).result()
    else:
        target.run(pyfuncitem.obj, arguments)
    return True
