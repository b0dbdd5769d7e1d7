"""One run that moves from torch to JAX and back."""

import pytest
import torch

import equishard as es
from equishard.backends import torch as backend
from tests.checkpoint.runs import assert_same, tiny
from tests.sampling import slow_except

IDS = torch.randint(37, (3, 2, 8), generator=torch.Generator().manual_seed(0))
SETTINGS = {"AdamW": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}, "SGD": {"lr": 0.1, "momentum": 0.9}}


def step_in_torch(folder, plan, kind, step):
    model = backend.from_pretrained(folder / "model", plan)
    optimizer = backend.optimizer(model, getattr(torch.optim, kind), **SETTINGS[kind])
    if step:
        assert backend.load(folder / "checkpoint", model, optimizer) == {"by": "jax"}
    model(**backend.local_batch(model, {"input_ids": IDS[step], "labels": IDS[step]})).loss.backward()
    optimizer.step()
    backend.save(folder / "checkpoint", model, optimizer, {"by": "torch"})
    return backend.full_state_dict(model)


@pytest.mark.parametrize("kind", slow_except(SETTINGS, "AdamW"))
@pytest.mark.slow
def test_from_torch_to_jax_and_back(ranks, tmp_path, kind):
    optax = pytest.importorskip("optax")
    from equishard.backends import jax as other

    plain = tiny("qwen2", tie_word_embeddings=True)
    plain.save_pretrained(tmp_path / "model")
    ranks.run(4, step_in_torch, tmp_path, es.Plan(mesh=es.Mesh(tensor=2), zero=3), kind, 0)

    model = other.from_pretrained(
        tmp_path / "model", es.Plan(mesh=es.Mesh(data=1)), devices=[pytest.importorskip("jax").devices()[0]]
    )
    settings = dict(SETTINGS[kind])
    optimizer = other.optimizer(model, getattr(optax, kind.lower())(settings.pop("lr"), **settings))
    assert other.load(tmp_path / "checkpoint", model, optimizer) == {"by": "torch"}
    other.train_step()(model, optimizer, {"input_ids": IDS[1].numpy(), "labels": IDS[1].numpy()})
    other.save(tmp_path / "checkpoint", model, optimizer, {"by": "jax"})

    state = ranks.run(
        2, step_in_torch, tmp_path, es.Plan(mesh=es.Mesh(sequence=2), zero=1, fpdt=es.FPDT(chunk=4)), kind, 2
    )[0]
    reference = getattr(torch.optim, kind)(plain.parameters(), **SETTINGS[kind])
    for ids in IDS:
        reference.zero_grad()
        plain(input_ids=ids, labels=ids).loss.backward()
        reference.step()
    assert_same(state, plain.state_dict(), 1e-5)
