"""Whatever a block of the user's own does with its tokens, the result is the plain model's."""

import copy
import ctypes
import os
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.utils.blocks import find_blocks
from tests.sampling import slow
from tests.torch.sequence.own_models import GPT, VOCABULARY, WIDTH, Block, SelfAttention, gpt_batch, gpt_loss
from tests.torch.support import compare, randomise


class Convolved(Block):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x) + self.conv(x.transpose(1, 2)).transpose(1, 2)


class Pooled(Block):
    def forward(self, x):
        return super().forward(x) * x.mean(1, keepdim=True).sigmoid()


class Shifted(Block):
    def forward(self, x):
        return super().forward(x + torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1))


class Striding(Block):
    """Reads pairs of neighbours through the strides of a transposed tensor, as Longformer does."""

    def forward(self, x):
        y = x.transpose(0, 1).contiguous().transpose(0, 1)
        rows, tokens, width = y.stride()
        pairs = y.as_strided((len(x), x.shape[1] - 1, 2, WIDTH), (rows, tokens, tokens, width))
        return super().forward(x + F.pad(pairs.prod(2), (0, 0, 1, 0)))


class AcrossRows(Block):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Keeping(Block):
    def forward(self, x):
        self.kept = self.ln_1(x)
        return super().forward(x)


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("steps", torch.ones(()))

    def forward(self, x):
        self.calls += 1
        self.steps += 1
        return super().forward(x) * (self.calls + self.steps.item()) ** 0.1


class Noisy(Block):
    def forward(self, x):
        keep = x.new_empty(len(x), 1, 1).bernoulli_(0.7)
        return super().forward(x + 0.1 * torch.randn_like(x)) * (0.5 + keep)


class Positioned(Block):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(64, WIDTH))

    def forward(self, x):
        tokens = x.shape[1]
        return super().forward(x + self.table[:tokens] * torch.arange(tokens)[:, None] / tokens)


class Twice(Block):
    def forward(self, x):
        return super().forward(super().forward(x))


class Flattening(Block):
    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(x.reshape(-1, WIDTH)).view(x.shape)


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        flat = super().forward(x).reshape(-1, WIDTH)
        weights, picks = self.gate(flat).softmax(-1).topk(2)
        out = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(picks == index)
            out.index_add_(0, tokens, expert(flat[tokens]) * weights[tokens, slots, None])
        return out.view(x.shape)


class Checkpointing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class CheckpointingItsMLP(Block):
    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + checkpoint(self.mlp, x, use_reentrant=False)


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return -grad * weight, (grad * x).sum((0, 1))


class OwnFunction(Block):
    def forward(self, x):
        return super().forward(_Reverse.apply(x, self.ln_1.bias))


class OwnKernel(Block):
    def forward(self, x):
        source, copied = x.detach().contiguous(), torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(copied.data_ptr(), source.data_ptr(), source.nbytes)
        return super().forward(x + copied.sin())


class EditingItsInput(Block):
    def forward(self, x):
        x *= 0.5
        return super().forward(x)


class Clamping(Block):
    def forward(self, x):
        self.ln_1.weight.data.mul_(0.9)
        return super().forward(x)


class HookingATensor(Block):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda grad: grad / grad.norm())
        return y


class Windowed(SelfAttention):
    """A mask that is no padding, a learned bias, and grouped heads."""

    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(torch.ones(3, 1, 1))

    def forward(self, x):
        q, k, v = self.c_attn(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        bias = (-self.slopes * distance).masked_fill((distance < 0) | (distance > 6), -torch.inf)
        y = F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], bias, scale=0.3, enable_gqa=True)
        return self.c_proj(y.transpose(1, 2).flatten(2))


class WindowedBlock(Block):
    def __init__(self):
        super().__init__(Windowed())


class TorchAttention(Block):
    def __init__(self):
        super().__init__(nn.MultiheadAttention(WIDTH, 2, batch_first=True))

    def forward(self, x):
        return x + self.mlp(self.attn(x, x, x)[0])


IN_CHUNKS = [Counting, Noisy, Positioned, Twice, Flattening, CheckpointingItsMLP, OwnFunction, WindowedBlock]
IN_CHUNKS += [TorchAttention]
AT_ONCE = [Convolved, Pooled, Shifted, Keeping, Routed, Checkpointing, OwnKernel, EditingItsInput, Clamping]
AT_ONCE += [HookingATensor, Striding]
PLANS = {
    "sequence": Plan(mesh=Mesh(sequence=2), zero=1),
    "chunks": Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=4)),
    "chunks_of_rows": Plan(zero=2, fpdt=FPDT(chunk=4)),
    "rows": Plan(zero=3),
}
QUICK = (Convolved, Keeping, Counting, Flattening)


def loss_with_kept(model, batch):
    torch.manual_seed(0)
    loss = gpt_loss(model, batch)
    return loss + sum(block.kept.square().mean() for block in model.h if hasattr(block, "kept"))


def equal(plain, plan, loss=loss_with_kept):
    batches = [gpt_batch(3, 19, 0), gpt_batch(2, 13, 1), gpt_batch(3, 19, 2)]
    with warnings.catch_warnings(action="ignore"):
        return backend.describe(compare(plain, plan, batches, 1e-9, loss_of=loss, sharded_loss=loss))


def with_block(block, plan):
    return equal(randomise(GPT(block).double()), plan)


@pytest.mark.parametrize(
    ("block", "plan"),
    [
        (block, plan) if plan == "chunks" and block in QUICK else slow(block, plan)
        for plan in PLANS
        for block in (*IN_CHUNKS, *AT_ONCE, AcrossRows)
    ],
)
def test_a_block(ranks, block, plan):
    description, _ = ranks.run(2, with_block, block, PLANS[plan])
    if plan == "chunks":
        assert (f"not split: {block.__name__} runs on all" in description) == (block in AT_ONCE), description


def test_a_gather_is_named_with_its_cost(ranks):
    description, _ = ranks.run(2, with_block, Convolved, PLANS["sequence"])
    assert "gathered: 5,472 bytes for convolution, at test_own_blocks.py" in description


class Hooked(GPT):
    """Its hooks are registered in each call, so that a copy has its own."""

    def forward(self, input_ids, targets):
        seen = []
        hook = lambda module, args, result: seen.append(result)  # noqa: E731
        with self.h[0].mlp.register_forward_hook(hook), self.h[1].register_forward_hook(hook):
            logits, loss = super().forward(input_ids, targets)
        assert len(seen) == 2
        return logits, loss + sum(tensor[:, -1].square().mean() + tensor.std() for tensor in seen)


class AttributeWithGradient(GPT):
    class Scaled(Block):
        def forward(self, x):
            return super().forward(x) * self.scale

    def __init__(self):
        super().__init__(self.Scaled)

    def forward(self, input_ids, targets):
        for block in self.h:
            block.scale = self.wpe.weight[-1].exp()
        return super().forward(input_ids, targets)


class KernelAfterBlocks(GPT):
    def __init__(self):
        super().__init__()
        self.ln_f = OwnKernel()


class CheckpointedFromOutside(GPT):
    def forward(self, input_ids, targets):
        x = self.wte(input_ids)
        for block, reentrant in zip(self.h, (False, True), strict=True):
            x = checkpoint(block, x, use_reentrant=reentrant)
        logits = x @ self.wte.weight.T
        return logits, F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1)


class SharingAContext(GPT):
    """The loop and the blocks write into a dict and an object that they share. Each block has a generator."""

    class Reading(Block):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(0)

        def forward(self, x, table, context, total):
            table["calls"] += 1
            context.offset += 1
            scale = table["layer"] + table["calls"] + context.offset + torch.rand((), generator=self.generator) + total
            return super().forward(x) * scale**0.1

    def __init__(self):
        super().__init__(self.Reading)

    def forward(self, input_ids, targets):
        x, table, total = self.wte(input_ids), {"calls": 0}, torch.ones(())
        context = types.SimpleNamespace(offset=torch.ones(()))
        for layer, block in enumerate(self.h):
            table["layer"] = layer
            x = block(x, table, context, total)
            total += 1
        return x, F.cross_entropy(self.lm_head(x).transpose(1, 2), targets, ignore_index=-1)


class Collecting(GPT):
    """Its blocks leave their inputs, and a term of their weights, in a list."""

    class Appending(Block):
        def forward(self, x, terms):
            terms.append(self.ln_1.weight.square().sum() if self.only_weights else x.square().mean(-1))
            return super().forward(x)

    def __init__(self):
        super().__init__(self.Appending)
        self.h[0].only_weights, self.h[1].only_weights = True, False

    def forward(self, input_ids, targets):
        x, terms = self.wte(input_ids), []
        for block in self.h:
            x = block(x, terms)
        assert len(terms) == 2
        return x, x.square().mean() + sum(term.mean() for term in terms)


class FreezingForOneCall(GPT):
    def forward(self, input_ids, targets):
        self.h[0].mlp.requires_grad_(False)
        frozen = super().forward(input_ids.flip(1), targets)[1]
        self.h[0].mlp.requires_grad_(True)
        logits, loss = super().forward(input_ids, targets)
        return logits, loss + frozen


def with_model(kind, plan):
    equal(randomise(kind().double()), plan)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "kind", [Hooked, AttributeWithGradient, KernelAfterBlocks, CheckpointedFromOutside, Collecting]
)
def test_code_around_the_blocks(ranks, kind, plan):
    ranks.run(2, with_model, kind, PLANS[plan])


@pytest.mark.parametrize("kind", [SharingAContext, FreezingForOneCall])
@pytest.mark.parametrize("plan", [Plan(fpdt=FPDT(chunk=4)), Plan(checkpointing=True)], ids=["chunks", "checkpointing"])
def test_a_rerun_finds_what_the_first_run_found(kind, plan):
    assert "not split" not in equal(randomise(kind().double()), plan)


def test_a_rerun_that_gives_another_result_raises():
    class Elsewhere(Block):
        def forward(self, x):
            return super().forward(x) * float(os.environ["SCALE"])

    with mock.patch.dict(os.environ, SCALE="1"):
        loss = gpt_loss(backend.shard(GPT(Elsewhere), Plan(fpdt=FPDT(chunk=4))), gpt_batch(2, 9, 0))
    with mock.patch.dict(os.environ, SCALE="2"), pytest.raises(EquishardError, match="another result"):
        loss.backward()


class Normalised(Block):
    def __init__(self):
        super().__init__()
        self.extra = nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return super().forward(self.extra(x))


class Listing(Block):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 4) for _ in range(3))

    def forward(self, x):
        return super().forward(torch.cat([head(x) for head in self.heads], -1))


def in_a_sequence(blocks, plan):
    def loss(model, batch):
        return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["targets"].flatten(), ignore_index=-1)

    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *(block() for block in blocks), nn.Linear(WIDTH, VOCABULARY))
    assert [name for name, _ in find_blocks(model)] == ["0", "1", "2", "3"]
    equal(randomise(model.double()), plan, loss)


@pytest.mark.parametrize("mesh", [Mesh(sequence=2), slow(Mesh(pipeline=2))])
@pytest.mark.parametrize("blocks", [(Normalised, Block), slow((Listing, Listing))])
def test_blocks_in_a_sequence_may_hold_lists(ranks, blocks, mesh):
    ranks.run(2, in_a_sequence, blocks, Plan(mesh=mesh, zero=3))


class Dropping(Block):
    def forward(self, x):
        q = self.ln_1(x).unflatten(-1, (3, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, F.dropout(q, 0.2), q, dropout_p=0.3)
        return x + F.dropout(self.mlp(y.transpose(1, 2).flatten(2)), 0.3)


def dropout_in_backward(plan):
    """The gradient is that of the forward's own masks."""
    plain, batch = randomise(GPT(Dropping).double()), gpt_batch(2, 19, 0)

    def loss_at(shift):
        moved = copy.deepcopy(plain)
        with torch.no_grad():
            moved.wpe.weight += shift * plain.wpe.weight
        model = backend.shard(moved, plan)
        torch.manual_seed(0)
        return model, gpt_loss(model, batch)

    model, loss = loss_at(0)
    assert gpt_loss(model, batch) != loss
    loss.backward()
    slope = (backend.full_gradients(model)["wpe.weight"] * plain.wpe.weight).sum()
    torch.testing.assert_close(slope, (loss_at(1e-6)[1] - loss_at(-1e-6)[1]) / 2e-6, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("plan", [slow("sequence"), "chunks"])
def test_backward_has_the_masks_of_forward(ranks, plan):
    ranks.run(2, dropout_in_backward, PLANS[plan])


class Flexible(SelfAttention):
    """Its scores and its mask both depend on the head."""

    def forward(self, x):
        tokens = x.shape[1]
        q, k, v = self.c_attn(x).unflatten(-1, (3, 3, 4)).permute(2, 0, 3, 1, 4)
        mask = flex.create_block_mask(lambda b, h, i, j: (i >= j) & (i - j < 4 + h), None, 3, tokens, tokens, "cpu")
        y = flex.flex_attention(q, k, v, lambda score, b, h, i, j: score - 0.1 * (h + 1) * (i - j), mask)
        return self.c_proj(y.transpose(1, 2).flatten(2))


def with_flex_attention(plan):
    """torch refuses a gradient on the CPU before it gets to its plain implementation, which has one."""
    plain, batch = randomise(GPT(lambda: Block(Flexible())).double()), gpt_batch(2, 19, 0)
    with mock.patch.object(flex, "_validate_device"), warnings.catch_warnings(action="ignore"):
        model = compare(plain, plan, [batch] * 2, 1e-6, loss_of=gpt_loss, sharded_loss=gpt_loss)
    return backend.describe(model)


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
def test_flex_attention_is_divided_by_heads(ranks, plan):
    description, _ = ranks.run(2, with_flex_attention, PLANS[plan])
    assert "gathered" not in description and "every sequence rank" not in description, description
