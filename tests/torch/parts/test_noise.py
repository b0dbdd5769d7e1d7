"""Noise other than dropout's masks is the plain model's, and so are sampled tokens and the generator afterwards."""

import copy
import warnings

import pytest
import torch

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.runtime.global_batches import GlobalBatches
from equishard.backends.torch.runtime.state import sharded
from tests.sampling import diagonal, slow
from tests.torch.sequence.own_models import GPT, gpt_batch
from tests.torch.sequence.test_own_blocks import Noisy
from tests.torch.support import assert_same, build, make_batch, plain_gradients, randomise

PLANS = {
    "rows": Plan(zero=3),
    "microbatches": Plan(microbatches=2),
    "stages": Plan(mesh=Mesh(pipeline=2), microbatches=1),
    "stages in turns": Plan(mesh=Mesh(pipeline=2), microbatches=3),
    "tokens": Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=5)),
    "tokens of rows": Plan(fpdt=FPDT(chunk=5)),
}


def with_noise_on_embeddings():
    model = build("gpt2")
    model.get_input_embeddings().register_forward_hook(add_noise)
    return model


def add_noise(module, args, result):
    return result + 0.1 * torch.zeros_like(result).uniform_(-1, 1)


MODELS = {
    "own": lambda: (randomise(GPT(Noisy).double()), gpt_batch(5, 13, 0)),
    "jitter": lambda: (build("mixtral", router_jitter_noise=0.3), make_batch(5, 13)),
    "neftune": lambda: (with_noise_on_embeddings(), make_batch(5, 13)),
}


def same_noise(name, plan):
    plain, batch = MODELS[name]()
    warnings.simplefilter("ignore")
    model, states = backend.shard(copy.deepcopy(plain), plan), []
    for run in (
        lambda: plain(**batch)[1 if name == "own" else 0].backward(),
        lambda: backend.forward_backward(model, batch),
    ):
        torch.manual_seed(0)
        run(), run()
        states.append(torch.get_rng_state())
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    assert torch.equal(*states)


@pytest.mark.parametrize(("name", "plan"), diagonal(MODELS, PLANS))
def test_noise_is_the_plain_models(ranks, name, plan):
    ranks.run(2, same_noise, name, PLANS[plan])


def same_samples(plan, in_trainer):
    plain, ids = build("llama").eval(), make_batch(3, 7)["input_ids"]
    model = backend.shard(copy.deepcopy(plain), plan)
    settings = {"do_sample": True, "top_k": 20, "temperature": 0.7, "max_new_tokens": 6, "num_return_sequences": 2}
    settings |= {"eos_token_id": list(range(1, 40))}  # so that the ranks finish at different steps
    torch.manual_seed(0)
    expected, state = plain.generate(ids, **settings), torch.get_rng_state()
    torch.manual_seed(0)
    if in_trainer:
        with GlobalBatches.of(sharded(model), [model]).step(0):
            got = model.generate(ids, **settings)
    else:
        got = model.generate(backend.local_batch(model, ids), **settings)
    assert got.tolist() == expected.tolist() and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("plan", "in_trainer"), [("rows", False), ("rows", True), slow("stages", False), slow("tokens", True)]
)
def test_sampled_tokens_are_the_plain_models(ranks, plan, in_trainer):
    ranks.run(2, same_samples, PLANS[plan], in_trainer)
