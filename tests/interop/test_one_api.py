"""One script runs on both backends."""

import inspect
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

import equishard as es
from equishard.backend import Backend
from equishard.backends import jax as in_jax
from equishard.backends import torch as in_torch
from equishard.backends.jax import collectives as jax_collectives
from tests.jax.reference import assert_close
from tests.torch.support import build

EXAMPLE = Path(__file__).parents[2] / "examples" / "both_backends.py"
CALLS = [name for name in vars(Backend) if not name.startswith("_")]
PRIMITIVES = ["column_parallel_linear", "row_parallel_linear", "vocab_parallel_embedding", "linear_cross_entropy"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    build("llama").float().save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [one.name for one in parameters if one.kind is one.POSITIONAL_OR_KEYWORD and one.name != "sizes"]


@pytest.mark.parametrize("backend", [in_torch, in_jax], ids=["torch", "jax"])
@pytest.mark.parametrize("name", CALLS)
def test_a_backend_takes_the_protocols_arguments(backend, name):
    wanted = list(inspect.signature(getattr(Backend, name)).parameters.values())[1:]
    by_place = [None for one in wanted if one.kind is one.POSITIONAL_ONLY]
    by_name = {one.name: None for one in wanted if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
    inspect.signature(getattr(backend, name)).bind(*by_place, **by_name)
    assert isinstance(backend, Backend)


def test_the_primitives_have_one_order_of_arguments():
    pairs = [(getattr(jax_collectives, name), getattr(in_torch.collectives, name)) for name in jax_collectives.__all__]
    for ours, theirs in pairs + [(getattr(in_jax, name), getattr(in_torch, name)) for name in PRIMITIVES]:
        assert positional(ours) == positional(theirs)[: len(positional(ours))]


def example(backend, folder, out):
    return runpy.run_path(str(EXAMPLE))["main"](backend or in_torch, str(folder), str(out))


def test_the_example_gives_the_same_losses(ranks, folder, tmp_path):
    first, second = ranks.run(2, example, None, folder, tmp_path / "torch")
    with jax.enable_x64(False):
        losses = example(in_jax, folder, tmp_path / "jax")
    assert first == second and first[-1] < first[0]
    np.testing.assert_allclose(losses, first, rtol=0, atol=1e-5)


def mean_square(output, batch):
    return (output.logits**2).mean()


def own_loss(backend, folder, kind):
    backend, ids = backend or in_torch, np.random.default_rng(0).integers(0, 20, (4, 9))
    model = backend.from_pretrained(folder, es.Plan(mesh=es.Mesh(data=2), zero=3, precision="fp32"))
    optimizer = backend.optimizer(model, kind, lr=0.1)
    loss = float(backend.forward_backward(model, {"input_ids": ids}, mean_square))
    state, sent = backend.memory(model, optimizer), backend.traffic(model).bytes.total()
    gradients = {name: np.asarray(one) for name, one in backend.full_gradients(model).items()}
    return gradients | {"loss": np.array(loss), "norm": np.array(backend.step(optimizer))}, state, sent


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sgd", "adam"])
def test_a_loss_of_ones_own_and_the_reports_agree(ranks, folder, kind):
    expected, state, sent = ranks.run(2, own_loss, None, folder, kind)[0]
    with jax.enable_x64(False):
        got, jax_state, jax_sent = own_loss(in_jax, folder, kind)
    assert_close(got, expected, 1e-4)
    assert jax_state.parameters == pytest.approx(state.parameters, rel=0.05)
    assert jax_sent == pytest.approx(sent, rel=0.35)  # each keeps other weights between forward and backward
