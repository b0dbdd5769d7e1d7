"""One row through a pipeline: the stages pass its chunks on one by one."""

import dataclasses
from unittest import mock

import pytest
import torch.distributed as dist

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.sequence.stack import Stack
from tests.sampling import slow_except
from tests.torch.support import assert_same, build, compare, make_batch, plain_gradients, plain_loss, with_lora

PLAN = Plan(mesh=Mesh(pipeline=2), fpdt=FPDT(chunk=5), timeout=60)


def frozen_below():
    model = build("qwen3", num_hidden_layers=4)
    for module in (model.model.embed_tokens, *model.model.layers[:3]):
        module.requires_grad_(False)
    return model


CASES = {
    "plain": (2, lambda: build("qwen3"), {}),
    "three stages, tied": (3, lambda: build("gpt2", n_layer=4), {"mesh": Mesh(pipeline=3)}),
    "input alone": (2, lambda: build("qwen3"), {"fpdt": FPDT(chunk=5, recompute=True)}),
    "LoRA": (2, lambda: with_lora(build("gemma3_text")), {}),
    "frozen first stage": (2, frozen_below, {}),
    "balancing loss": (2, lambda: build("mixtral", output_router_logits=True), {}),
    "sequence ranks": (4, lambda: build("qwen3"), {"mesh": Mesh(pipeline=2, sequence=2), "zero": 1}),
    "ZeRO-3": (4, lambda: build("qwen3"), {"mesh": Mesh(pipeline=2, sequence=2), "zero": 3}),
}


def one_row(name):
    _, make, changes = CASES[name]
    batches = [make_batch(1, 17), make_batch(1, 23, "packed"), make_batch(1, 5)]
    loss_of = (
        (lambda model, batch: model(**batch, use_cache=False).loss.double()) if name == "balancing loss" else plain_loss
    )
    model = compare(make(), dataclasses.replace(PLAN, **changes), batches, 1e-5, loss_of=loss_of)
    assert backend.evaluate(model, batches[0]) == pytest.approx(backend.forward_backward(model, batches[0]).item())


@pytest.mark.parametrize("name", slow_except(list(CASES), "plain"))
def test_the_plain_gradients(ranks, name):
    ranks.run(CASES[name][0], one_row, name)


def fails_in_the_middle(rank, method):
    plain, batch = build("qwen3"), make_batch(1, 17)
    model, real = backend.shard(build("qwen3"), PLAN), getattr(Stack, method)

    def failing(stack, layer, chunks, *args):
        if dist.get_rank() == rank and 2 in chunks:
            raise EquishardError("planted")
        real(stack, layer, chunks, *args)

    with mock.patch.object(Stack, method, failing), pytest.raises(EquishardError, match="planted"):
        backend.forward_backward(model, batch)
    model.zero_grad()
    backend.forward_backward(model, batch)
    plain_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("method", ["_layer_forward", "_layer_backward"])
def test_an_error_between_two_chunks_reaches_every_stage(ranks, rank, method):
    ranks.run(2, fails_in_the_middle, rank, method)
