"""`backward(inputs=...)` and `torch.autograd.grad` give the plain model's gradients, or raise."""

import copy

import pytest
import torch

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.utils import torch_compat
from tests.torch.support import assert_same, build, make_batch, net, net_batches, plain_gradients, plain_loss

CHUNKS = FPDT(chunk=5)


def penalised(model, loss):
    """One weight is used in its block and again outside the model."""
    return loss + model.transformer.h[0].ln_1.weight.square().sum()


def sharded_loss(model):
    return model(**backend.local_batch(model, make_batch())).loss


def backward_for_some(plan):
    plain = build("gpt2")
    model = backend.shard(copy.deepcopy(plain), plan)
    for one, loss in ((plain, plain_loss(plain, make_batch())), (model, sharded_loss(model))):
        penalised(one, loss).backward(inputs=list(one.transformer.h[0].parameters()))
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("mesh", [Mesh(data=2), Mesh(sequence=2), Mesh(tensor=2)])
@pytest.mark.parametrize("zero", [1, 3])
@pytest.mark.sample(3)
def test_backward_for_some_parameters_gives_their_gradients_alone(ranks, mesh, zero):
    ranks.run(2, backward_for_some, Plan(mesh=mesh, zero=zero))


def refused(plan, differentiate):
    plain = build("llama")
    model = backend.shard(copy.deepcopy(plain), plan)
    with pytest.raises(EquishardError, match=r"torch\.autograd\.grad"):
        differentiate(sharded_loss(model), [model.model.layers[0].self_attn.k_proj.weight])
    assert not backend.full_gradients(model)
    sharded_loss(model).backward()
    plain_loss(plain, make_batch()).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


def backward(loss, parameters):
    loss.backward(inputs=parameters)


def grad(loss, parameters):
    return torch.autograd.grad(loss, parameters, allow_unused=True)


@pytest.mark.parametrize(
    ("plan", "differentiate"),
    [
        (Plan(mesh=Mesh(data=2), fpdt=CHUNKS), backward),
        (Plan(mesh=Mesh(data=2), zero=3, fpdt=CHUNKS), backward),
        (Plan(mesh=Mesh(tensor=4), fpdt=CHUNKS), backward),
        (Plan(mesh=Mesh(data=2), fpdt=CHUNKS), grad),
        (Plan(mesh=Mesh(data=2)), grad),
        (Plan(mesh=Mesh(sequence=2), zero=2), grad),
        (Plan(mesh=Mesh(data=2), zero=3), grad),
        (Plan(mesh=Mesh(tensor=2)), grad),
    ],
)
@pytest.mark.sample(3)
def test_a_gradient_that_would_be_missing_or_partial_is_refused(ranks, plan, differentiate):
    ranks.run(plan.mesh.size(), refused, plan, differentiate)


def joined_logits():
    model = backend.shard(build("gpt2"), Plan(mesh=Mesh(sequence=2)))
    with pytest.raises(EquishardError, match=r"whole gradient of transformer\.wpe\.weight"):
        grad(backend.token_log_probs(model, make_batch()).sum(), [model.transformer.wpe.weight])


def test_grad_through_tokens_from_several_ranks_is_refused(ranks):
    ranks.run(2, joined_logits)


def own_loss():
    plain, batch = build("gpt2"), make_batch(seed=torch.distributed.get_rank())
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(data=2), zero=2))
    got, expected = (
        grad(one(batch["input_ids"]).logits.square().mean(), list(one.parameters())) for one in (model, plain)
    )
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


def test_grad_of_a_ranks_own_loss_works_below_stage_3(ranks):
    ranks.run(2, own_loss)


def test_fpdt_refuses_a_backward_for_the_inputs_alone():
    model, batch = backend.shard(build("gpt2"), Plan(zero=3, fpdt=CHUNKS)), make_batch()
    embeds = torch.randn(2, 17, 20, dtype=torch.float64, requires_grad=True)
    with pytest.raises(EquishardError, match=r"torch\.autograd\.grad"):
        torch.autograd.grad(model(inputs_embeds=embeds, labels=batch["labels"]).loss, embeds)
    assert not backend.full_gradients(model)


def masked_penalty():
    plain, batch = net(), net_batches()[0]
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))

    def mask(grad):
        return grad.tril()

    mask.piecewise = True
    for one, rows in ((plain, batch), (model, backend.local_batch(model, batch))):
        weight = one.blocks[1][0].weight
        weight.register_hook(mask)
        (one(**rows).square().mean() + weight.square().sum()).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_a_gradient_hook_sees_the_term_from_outside_the_model(ranks):
    ranks.run(2, masked_penalty)


def masked_under_fpdt(zero):
    plain = build("gpt2")
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(data=2), zero=zero, fpdt=CHUNKS))

    def halve(grad):
        return grad / 2

    halve.piecewise = True
    weight = model.transformer.h[0].ln_1.weight
    with weight.register_hook(halve), plain.transformer.h[0].ln_1.weight.register_hook(halve):
        with pytest.raises(EquishardError, match=r"backward\(inputs=\.\.\.\)"):
            sharded_loss(model).backward(inputs=[weight])
        assert not backend.full_gradients(model)
        penalised(model, sharded_loss(model)).backward()
        penalised(plain, plain_loss(plain, make_batch())).backward()

    # Two forwards share a backward, and a hook arrives between them and it.
    for one, loss in ((plain, 2 * plain_loss(plain, make_batch())), (model, sharded_loss(model) + sharded_loss(model))):
        bias = one.transformer.h[1].ln_1.bias
        handle = bias.register_hook(halve)
        loss.backward()
        assert torch_compat.gradient_hooks(bias)[handle.id] is halve
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("zero", [0, 2, 3])
@pytest.mark.sample(1)
def test_fpdt_honours_a_gradient_hook_and_refuses_a_backward_for_its_parameter_alone(ranks, zero):
    ranks.run(2, masked_under_fpdt, zero)
