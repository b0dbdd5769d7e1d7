"""`verify` on a researcher's own modules and losses."""

import numpy as np
import pytest

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.research.equivalence import Harness, verify
from tests.sampling import slow
from tests.torch.sequence.own_models import GPT, gpt_batch
from tests.torch.support import build


@pytest.fixture
def harness(ranks):
    with Harness(ranks) as running:
        yield running


@pytest.mark.parametrize(
    "plan", [Plan(mesh=Mesh(data=2), zero=3), slow(Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=8)))]
)
def test_a_module_that_returns_logits_and_a_loss(harness, plan):
    report = verify(GPT(), plan, batch=gpt_batch(3, 17, 0), harness=harness)
    assert report.equal, report


def mean_square(output, batch):
    return output.logits.square().mean()


def test_a_loss_fn_under_microbatches(harness):
    report = verify(build("qwen3"), Plan(mesh=Mesh(data=2), microbatches=2), loss_fn=mean_square, harness=harness)
    assert report.equal, report


def forget_the_window(model, plan):
    model.config.sliding_window = None
    return backend.shard(model, plan)


@pytest.mark.slow
def test_the_rows_are_longer_than_a_window(harness):
    model, plan = build("mistral", sliding_window=64), Plan(mesh=Mesh(data=2))
    assert verify(model, plan, jax=False, harness=harness).equal
    assert not verify(model, plan, jax=False, shard=forget_the_window, harness=harness).equal


def flax_loss(model, batch):
    return (model(batch["x"]) ** 2).mean()


@pytest.mark.slow
def test_a_flax_module(harness):
    from flax import nnx

    model, batch = nnx.Linear(3, 5, rngs=nnx.Rngs(0)), {"x": np.sin(np.arange(12.0)).reshape(4, 3)}
    report = verify(model, Plan(mesh=Mesh(data=2), zero=3), batch=batch, loss=flax_loss, harness=harness)
    assert report.equal and "jax" in report.errors, report
