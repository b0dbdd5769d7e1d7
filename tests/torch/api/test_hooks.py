"""What users attach to a model, or switch between forward and backward: the plain result, or a refusal."""

import copy

import peft
import pytest
import torch

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import (
    assert_same,
    build,
    make_batch,
    piecewise,
    plain_gradients,
    plain_loss,
    randomise,
    with_lora,
)

CHUNKS = Plan(zero=3, fpdt=FPDT(chunk=5))
RERUNS = [CHUNKS, Plan(zero=3, checkpointing=True), Plan(checkpointing=True)]


def both(plain, plan):
    """(model, its loss on one batch) for the plain model and the sharded one."""
    model, batch = backend.shard(copy.deepcopy(plain), plan), make_batch()
    return (plain, lambda: plain_loss(plain, batch)), (model, lambda: model(**backend.local_batch(model, batch)).loss)


def assert_same_gradients(pair):
    assert_same(backend.full_gradients(pair[1][0]), plain_gradients(pair[0][0]), 1e-10)


def hooks_on_parts(plan):
    pair = both(build("gpt2"), plan)
    model, loss = pair[1]
    handle = model.transformer.h[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.raises(EquishardError, match=r"h\.0\.mlp has a forward hook"):
        loss()
    handle.remove()
    handle = model.transformer.h[0].ln_1.weight.register_hook(lambda grad: grad.clamp(-1e-3, 1e-3))
    with pytest.raises(EquishardError, match=r"ln_1\.weight has a gradient hook"):
        loss()
    handle.remove()
    for model, loss in pair:
        model.transformer.h[0].mlp.register_forward_hook(piecewise(lambda _, given, made: made.tanh()))
        model.transformer.h[0].ln_1.weight.register_hook(piecewise(lambda grad: grad * (torch.arange(20) % 2)))
        loss().backward()
    assert_same_gradients(pair)


@pytest.mark.parametrize("plan", [CHUNKS, Plan(mesh=Mesh(sequence=2)), Plan(mesh=Mesh(tensor=2), sequence_split=True)])
def test_hooks_that_would_see_parts_are_refused_unless_piecewise(ranks, plan):
    ranks.run(2, hooks_on_parts, plan)


@pytest.mark.parametrize("plan", RERUNS)
def test_a_rerun_has_the_hooks_and_modes_of_its_forward(plan):
    pair = both(build("gpt2", resid_pdrop=0.3).eval(), plan)
    for model, loss in pair:
        with model.transformer.h[0].mlp.register_forward_hook(piecewise(lambda _, given, made: made.tanh())):
            total = loss()
        model.train()
        total.backward()
    assert_same_gradients(pair)


@pytest.mark.parametrize("plan", RERUNS)
def test_a_rerun_has_the_adapter_of_its_forward(plan):
    plain = with_lora(build("opt"))
    plain.add_adapter("other", peft.LoraConfig(r=2, target_modules="all-linear"))
    plain.base_model.set_adapter(["default", "other"])
    pair = both(randomise(plain.double()), plan)
    for model, loss in pair:
        model.set_adapter("default")
        first = loss()
        model.set_adapter("other")
        second = loss()
        model.base_model.set_adapter(["default", "other"])
        (first * second).backward()
    assert_same_gradients(pair)


def test_a_hook_on_the_head_sees_logits_and_a_late_loss_function_is_refused():
    pair = both(build("gpt2"), Plan())
    for model, loss in pair:
        with model.lm_head.register_forward_hook(lambda _, given, made: made / 2):
            loss().backward()
    assert_same_gradients(pair)
    model.loss_function = lambda logits, *_, **__: logits.sum()
    with pytest.raises(EquishardError, match="loss_function was changed"):
        loss()


def test_optimizer_state_is_refused_and_a_new_optimizer_resets_it():
    pair = both(build("gpt2"), Plan(zero=1))
    for _ in range(2):
        plain = torch.optim.SGD(pair[0][0].parameters(), lr=0.1, momentum=0.9)
        ours = backend.optimizer(pair[1][0], torch.optim.SGD, lr=0.1, momentum=0.9)
        for (_, loss), optimizer in zip(pair, (plain, ours), strict=True):
            loss().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(backend.full_state_dict(pair[1][0]), pair[0][0].state_dict(), 1e-10)
    for change in (lambda: ours.state.clear(), lambda: setattr(ours, "state", {})):
        with pytest.raises(EquishardError, match="make a new optimizer"):
            change()


@pytest.mark.parametrize("batch", [torch.ones(2, 3), {"input_ids": [[1, 2]]}, {}])
def test_log_probs_name_the_batch_they_take(batch):
    with pytest.raises(EquishardError, match="dict of tensors"):
        backend.token_log_probs(backend.shard(build("gpt2"), Plan()), batch)
