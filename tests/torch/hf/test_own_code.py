"""A user's code inside a stock model sees the batch's own shape and mask, whenever it was put there."""

import copy
import functools
import types

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from transformers.models.opt import modeling_opt

from equishard import EquishardError, Plan
from equishard.backends import torch as backend
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss


def mix(x):
    return x + x.mean(0, keepdim=True)


class Mixing(nn.Module):
    def forward(self, x):
        return mix(x) if self.training else x


def patched_forward(model):
    @functools.wraps(nn.Linear.forward)
    def forward(layer, x):
        return nn.Linear.forward(layer, mix(x) if layer.training else x)

    layer = model.model.decoder.layers[0].fc1
    layer.forward = types.MethodType(forward, layer)


def swapped_module(model):
    model.model.decoder.layers[0].activation_fn = Mixing()


def hook_that_edits_the_mask(model):
    def hide_first_key(_, args, kwargs):
        if torch.is_tensor(mask := kwargs["attention_mask"]):
            kwargs["attention_mask"] = mask.index_fill(-1, torch.tensor([1]), False)

    model.model.decoder.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)


@pytest.mark.parametrize("after_shard", [False, True])
@pytest.mark.parametrize("change", [patched_forward, swapped_module, hook_that_edits_the_mask])
def test_own_code_gets_the_plain_models_tensors(change, after_shard):
    plain, twin, batch = build("opt"), build("opt"), make_batch(3, 17, "right")
    twin.load_state_dict(plain.state_dict())
    change(plain)
    if not after_shard:
        change(twin)
    model = backend.shard(twin, Plan())
    if after_shard:
        change(model)
    model(**batch).loss.backward()
    plain_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_a_hook_may_give_the_positions():
    plain, batch = build("gpt2"), make_batch(2, 17, "packed")
    model, expected = backend.shard(copy.deepcopy(plain), Plan()), plain_loss(plain, batch)
    positions = {"position_ids": batch.pop("position_ids")}
    model.transformer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | positions), with_kwargs=True)
    torch.testing.assert_close(model(**batch).loss, expected, rtol=0, atol=1e-10)


def test_a_patched_eager_attention_is_called(monkeypatch):
    plain, calls, stock = build("opt"), [], modeling_opt.eager_attention_forward
    plain.config._attn_implementation = "eager"
    model = backend.shard(plain, Plan())
    monkeypatch.setattr(modeling_opt, "eager_attention_forward", lambda *a, **k: calls.append(1) or stock(*a, **k))
    model(**make_batch(2, 17, "right"))
    assert len(calls) == plain.config.num_hidden_layers


def test_forward_mode_differentiation():
    plain, mask = build("gpt2"), make_batch(2, 17, "right")["attention_mask"]
    plain.config._attn_implementation = "eager"
    x, tangent = torch.randn(2, 2, 17, plain.config.hidden_size, dtype=torch.float64)

    def derivative(model):
        with forward_ad.dual_level(), torch.no_grad():
            logits = model(inputs_embeds=forward_ad.make_dual(x, tangent), attention_mask=mask, use_cache=False).logits
            return forward_ad.unpack_dual(logits).tangent

    torch.testing.assert_close(derivative(backend.shard(copy.deepcopy(plain), Plan())), derivative(plain))


def test_a_gradient_penalty_is_refused_through_the_fused_loss_and_right_with_the_remedy():
    plain, batch = build("gpt2"), make_batch()
    plain.config._attn_implementation = "eager"
    model = backend.shard(copy.deepcopy(plain), Plan())
    x = torch.randn(2, 17, plain.config.hidden_size, dtype=torch.float64, requires_grad=True)

    def second_derivative(model, **more):
        loss = model(inputs_embeds=x, labels=batch["labels"], **more).loss
        return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum(), x)[0]

    with pytest.raises(EquishardError, match="return_logits=True"):
        second_derivative(model)
    torch.testing.assert_close(
        second_derivative(model, return_logits=True), second_derivative(plain), rtol=0, atol=1e-6
    )
