"""Tensor ranks split an attention of the user's own, however its code lays out its heads."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import slow
from tests.torch.sequence.own_models import GPT, WIDTH, Block, SelfAttention, gpt_batch, gpt_loss
from tests.torch.sequence.test_own_blocks import equal
from tests.torch.support import assert_same, held_elements, plain_gradients, randomise


class HeadsFirst(SelfAttention):
    """Its fused projection has each head's q, k and v together, and it keeps a term of all heads."""

    def __init__(self):
        super().__init__()
        self.q_norm = nn.LayerNorm(3)

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(-1, (4, 3, 3)).permute(3, 0, 2, 1, 4)
        y = F.scaled_dot_product_attention(self.q_norm(q), k, v, is_causal=True)
        self.term = y.square().mean()
        return self.c_proj(y.transpose(1, 2).flatten(2))


def with_guessed_heads():
    def loss(model, batch):
        return gpt_loss(model, batch) + sum(block.attn.term for block in model.h)

    equal(randomise(GPT(lambda: Block(HeadsFirst())).double()), Plan(mesh=Mesh(tensor=2)), loss)


def test_tensor_ranks_join_the_heads_of_an_attention_that_does_not_fit_their_guess(ranks):
    ranks.run(2, with_guessed_heads)


class Textbook(nn.Module):
    """Four query heads on two KV heads. It takes its width from its input, and its head counts from attributes."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.num_heads, self.num_key_value_heads, self.head_dim = kind, 4, 2, 3
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, n) for n in (WIDTH, 6, 6, WIDTH))
        self.q_norm = nn.LayerNorm(3)

    def forward(self, x):
        rows, tokens, width = x.shape
        q = self.q_norm(self.q_proj(x).view(rows, tokens, self.num_heads, 3)).transpose(1, 2)
        k, v = (
            f(x).view(rows, tokens, self.num_key_value_heads, 3).transpose(1, 2) for f in (self.k_proj, self.v_proj)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        y = y + y.mean(1, keepdim=True) if self.kind == "mixing" else y
        return self.o_proj(y.transpose(1, 2).reshape(rows, tokens, -1 if self.kind == "any width" else width))


def with_textbook_attention(kind, plan, split):
    plain = randomise(GPT(lambda: Block(Textbook(kind))).double())
    equal(copy.deepcopy(plain), plan, gpt_loss)
    model = backend.shard(copy.deepcopy(plain), plan)
    gpt_loss(model, backend.local_batch(model, gpt_batch(2, 9, 0)))
    assert (held_elements(model.h[0].attn) < held_elements(plain.h[0].attn)) == split
    with backend.gathered(model):
        assert model.h[0].attn.num_heads == 4


@pytest.mark.parametrize(
    ("kind", "tensor", "settings"),
    [
        ("full width", 2, {}),
        slow("full width", 3, {"zero": 3, "checkpointing": True}),
        slow("full width", 2, {"fpdt": FPDT(chunk=4)}),
        slow("any width", 3, {}),
        slow("mixing", 3, {}),
        slow("mixing", 2, {"tensor_rules": {"attn": "replicate", "mlp.0": "column", "mlp.2": "row"}}),
    ],
)
def test_tensor_ranks_take_an_attention_with_separate_projections(ranks, kind, tensor, settings):
    plan = Plan(mesh=Mesh(tensor=tensor), **settings)
    ranks.run(tensor, with_textbook_attention, kind, plan, "tensor_rules" not in settings)


def on_a_gpu(kind):
    plain, batch = randomise(GPT(lambda: Block(Textbook(kind))).double()), gpt_batch(2, 9, 0)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(tensor=2), zero=3, kernels=False))
    loss = gpt_loss(model, backend.local_batch(model, batch))
    loss.backward()
    gpt_loss(plain, batch).backward()
    assert loss.is_cuda
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full width", "mixing"])
def test_the_layout_changes_at_the_first_call_on_a_gpu(gpu_ranks, kind):
    gpu_ranks.run(2, on_a_gpu, kind)


def after_inference_mode(kind):
    plain, batch = randomise(GPT(lambda: Block(Textbook(kind))).double()), gpt_batch(2, 9, 0)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(tensor=2)))
    model.h[0].attn.q_norm.register_forward_hook(lambda *_: None)
    with torch.inference_mode():
        gpt_loss(model, backend.local_batch(model, batch))
    gpt_loss(model, backend.local_batch(model, batch)).backward()
    gpt_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize("kind", ["full width", slow("any width")])
def test_the_first_call_may_be_in_inference_mode(ranks, kind):
    ranks.run(2, after_inference_mode, kind)
