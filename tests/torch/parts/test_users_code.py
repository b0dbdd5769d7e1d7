"""Losses, hooks and blocks of the user's own give the plain script's result, through every entry point."""

import copy
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import diagonal, slow
from tests.torch.heads import build_head, head_batch
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss, randomise

WIDTH = 6
PLANS = {
    "data": Plan(),
    "rerun": Plan(zero=3, checkpointing=True),
    "micro": Plan(zero=1, microbatches=2),
    "pipeline": Plan(mesh=Mesh(pipeline=2), microbatches=3),
}


def batches(rows=(5, 4, 5, 1, 5)):
    generator = torch.Generator().manual_seed(0)
    for count in rows:
        x = torch.randn(count, 3, WIDTH, generator=generator, dtype=torch.float64)
        labels = torch.randint(WIDTH, (count, 3), generator=generator)
        labels[0, :2] = -100
        yield {"x": x * torch.linspace(0.5, 2, count)[:, None, None], "labels": labels}


class Chain(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


def chain(make=lambda: nn.Linear(WIDTH, WIDTH)):
    return randomise(Chain(make).double())


def per_token(output, batch):
    return F.cross_entropy(output.transpose(1, 2), batch["labels"], reduction="none"), batch["labels"] != -100


def labelled_mean(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())


def run_both(plain, plan, loss_fn=labelled_mean, data=None, prepare=lambda model: None):
    """Compares a few steps. With micro-batches the sharded model runs through `forward_backward`."""
    model = backend.shard(copy.deepcopy(plain), plan)
    sides = [
        (plain, torch.optim.SGD(plain.parameters(), 0.1)),
        (model, backend.optimizer(model, torch.optim.SGD, lr=0.1)),
    ]
    prepare(plain), prepare(model)
    for step, batch in enumerate(data or batches()):
        losses = []
        for side, _ in sides:
            torch.manual_seed(step), random.seed(step)
            if side is model and plan.microbatches:
                losses.append(backend.forward_backward(model, batch, loss_fn))
                continue
            given = backend.local_batch(model, batch) if side is model else batch
            losses.append(loss_fn(side(given["x"]), given))
            losses[-1].backward()
        torch.testing.assert_close(*losses)
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)
        for _, optimizer in sides:
            optimizer.step(), optimizer.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-9)
    return model


def masked(output, batch):
    losses, mask = per_token(output, batch)
    return losses[mask].mean() + losses.sum() / int(mask.sum()) + losses.masked_fill(~mask, torch.nan).nanmean()


def normalised_weights(output, batch):
    losses, mask = per_token(output, batch)
    weights = mask * output.detach().abs().sum(-1)
    return (losses * (weights / weights.sum())).sum()


def contrastive(output, batch):
    return F.cross_entropy(F.normalize(output[:, 0]) @ F.normalize(output[:, 2]).T * 5, torch.arange(len(output)))


def hardest(output, batch):
    losses = per_token(output, batch)[0].flatten()
    by_row = output.flatten(1).mean(1)
    return losses.topk(3).values.mean() + output.max() + output.std() + by_row.quantile(0.3)


def over_rows(output, batch):
    return sum(row.square().mean() * place for place, row in enumerate(output)) + output.sum().square() / len(output)


LOSSES = [labelled_mean, masked, normalised_weights, contrastive, hardest, over_rows]


def with_loss(loss_fn, plan):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This batch runs at once")
        run_both(chain(), PLANS[plan], loss_fn)


@pytest.mark.parametrize(("loss_fn", "plan"), diagonal(LOSSES, PLANS))
def test_any_loss(ranks, loss_fn, plan):
    ranks.run(2, with_loss, loss_fn, plan)


@pytest.mark.parametrize(("loss_fn", "size"), diagonal(LOSSES, (1, 4)))
def test_any_loss_in_micro_batches_on_a_lone_rank_or_in_two_pipelines(ranks, loss_fn, size):
    ranks.run(size, with_loss, loss_fn, "micro" if size == 1 else "pipeline")


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return self.after(super().forward(x))


class CentredInTraining(Layer):
    def after(self, y):
        return y - y.mean(0) if self.training else y


class ActNorm(Layer):
    ready = False

    def after(self, y):
        if not self.ready:
            with torch.no_grad():
                self.bias.copy_(-y.mean((0, 1)) / y.std((0, 1)))
            self.ready = True
        return y + self.bias


class RunningMean(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def after(self, y):
        self.mean.data.lerp_(y.detach().mean((0, 1)), 0.5)
        return y - self.mean.clone()


class _Positions(nn.Module):
    def forward(self, x):
        return torch.arange(WIDTH).cos().expand(x.shape[0], 1, -1)


class _Count(nn.Module):
    def forward(self, x):
        return x * 2, x.shape[0]


class TakesRowsFromAChild(Layer):
    """It runs on parts, and so needs from its children what they give for the whole batch."""

    def __init__(self):
        super().__init__()
        self.positions, self.count = _Positions(), _Count()

    def after(self, y):
        doubled, rows = self.count(y)
        return doubled + self.positions(y) - y.sum(0) / rows


class CouplesLater(Layer):
    calls = 0

    def after(self, y):
        self.calls += 1
        return y - y.mean(0) if self.calls > 2 else y


class MixesAtRandom(Layer):
    def after(self, y):
        return y + y.roll(1, 0) if random.random() < 0.3 else y


class ReadsItsLength(Layer):
    def after(self, y):
        return y + self.bias / y.shape[0]


class DividesAFloatByItsLength(Layer):
    def after(self, y):
        return y * (1.0 / y.size(0)) + y / y.shape[:2].numel()


class Alternates(Layer):
    def after(self, y):
        return y * self.weight[torch.arange(y.size(0)) % 2][:, None]


class IteratesUntilAllAgree(Layer):
    def after(self, y):
        while not torch.allclose(y, y / 2, atol=0.2):
            y = y / 2
        return y


class SkipsAtRandom(Layer):
    def after(self, y):
        return y.sin() * y if random.random() < 0.5 else y


class ReadsItsPlace(Layer):
    def after(self, y):
        return y + torch.arange(len(y))[:, None, None]


class _Inject(torch.autograd.Function):
    """Gives `term` the gradient 1, and clamps that of x."""

    @staticmethod
    def forward(ctx, x, term):
        ctx.like = term.detach()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01), torch.ones_like(ctx.like)


class InjectsAMean(Layer):
    def after(self, y):
        return _Inject.apply(y, 0.1 * y.square().mean())


class InjectsEachTokens(Layer):
    def after(self, y):
        return _Inject.apply(y, 0.01 * y.square().sum(-1))


class Capacity(Layer):
    """The first three tokens that want it get a second layer."""

    def after(self, y):
        tokens = y.flatten(0, 1)
        picked = torch.where(tokens[:, 0] > 0)[0][:3]
        return tokens.index_add(0, picked, tokens[picked] @ self.weight).view_as(y)


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def after(self, y):
        return self.norm(y)


class Noisy(Layer):
    def after(self, y):
        return y + torch.randn_like(y)


BLOCKS = [
    CentredInTraining,
    ActNorm,
    RunningMean,
    CouplesLater,
    TakesRowsFromAChild,
    MixesAtRandom,
    ReadsItsLength,
    DividesAFloatByItsLength,
    ReadsItsPlace,
    Alternates,
    IteratesUntilAllAgree,
    InjectsAMean,
    InjectsEachTokens,
    Capacity,
    Normed,
    Noisy,
]


def with_block(block, plan):
    run_both(chain(block), PLANS[plan])


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("plan", ["data", "micro"])
def test_any_block(ranks, block, plan):
    ranks.run(2, with_block, block, plan)


@pytest.mark.parametrize("block", [CentredInTraining, RunningMean, InjectsAMean, Capacity, Alternates])
@pytest.mark.parametrize("plan", ["rerun", "pipeline"])
@pytest.mark.sample(2)
def test_a_block_that_couples_rows_in_a_rerun_or_a_stage(ranks, block, plan):
    ranks.run(2, with_block, block, plan)


OPTIONS = {"couples": False}


def late_changes(outside):
    """A module that has run bare goes back to parts when it is given a hook, or another setting."""

    class Switched(Layer):
        couples = all_couple = False

        def after(self, y):
            means = self.couples + self.all_couple + self.options.couples + phase + OPTIONS["couples"]
            return y - means * y.mean(0) if means else y

    phase = 0
    plain = chain(lambda: nn.Sequential(Switched()))
    for block in plain.blocks:
        block[0].options = types.SimpleNamespace(couples=False)
    model = backend.shard(copy.deepcopy(plain), Plan())
    kept = {}

    def change_outside(side):
        nonlocal phase
        phase = outside == "closure"
        OPTIONS["couples"] = outside == "global"
        Switched.all_couple = outside == "class"
        side.blocks[2][0].options.couples = outside == "config"

    OPTIONS["couples"] = False
    changes = [
        lambda _: None,
        lambda _: None,
        change_outside,
        lambda side: setattr(side.blocks[1][0], "couples", True),
        lambda side: side.blocks[0][0].register_forward_hook(lambda _, __, y: kept.update({side: y.abs().max()})),
        lambda side: side.blocks[2][0].register_full_backward_hook(lambda _, x, __: (x[0].clamp(-0.01, 0.01),)),
    ]
    for change, batch in zip(changes, batches([5] * 6), strict=True):
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            change(side)
            (labelled_mean(side(given["x"]), given) + kept.get(side, 0)).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize("outside", [None, "closure", "global", "class", "config"])
def test_a_verdict_lasts_only_while_the_module_stays_as_it_was(ranks, outside):
    ranks.run(2, late_changes, outside)


class Mixes(Layer):
    def forward(self, x, rate):
        rate = getattr(rate, "rate", rate)
        y = F.linear(x, self.weight, self.bias)
        return y if rate == 1 else rate * y + (1 - rate) * y.roll(1, 0)


def late_arguments(kind):
    plain = randomise(Mixes().double())
    model = backend.shard(copy.deepcopy(plain), Plan())
    for rate, batch in zip((1.0, 1.0, 0.7, 0.6, 1.0), batches([5] * 5), strict=True):
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            labelled_mean(side(given["x"], kind(rate)), given).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


def options(rate):
    return types.SimpleNamespace(rate=rate)


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, options])
def test_an_argument_may_choose_a_path_that_couples_rows(ranks, kind):
    ranks.run(2, late_arguments, kind)


def test_a_rerun_draws_the_same_python_numbers():
    run_both(chain(SkipsAtRandom), PLANS["rerun"])


def masked_at_random(plan):
    def loss_fn(output, batch):
        kept = torch.rand(output.shape) < 0.5
        return (output * kept).sum() / kept.sum()

    model = backend.shard(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).double(), plan)
    for batch in batches([5, 4]):
        backend.forward_backward(model, {"input": batch["x"]}, loss_fn)
        assert backend.full_gradients(model)["2.bias"].sum() == pytest.approx(1)
        model.zero_grad()


@pytest.mark.parametrize("plan", ["micro", "pipeline"])
def test_all_micro_batches_see_the_same_noise_in_the_loss(ranks, plan):
    ranks.run(2, masked_at_random, PLANS[plan])


def shrink(grad):
    return grad / (1 + grad.square().sum())


def halve(grad):
    return grad / 2


halve.piecewise = True
GRADIENT_HOOKS = {
    "if it needs one": lambda block: block.register_forward_hook(
        lambda _, __, y: y.register_hook(shrink) and None if y.requires_grad else None
    ),
    "always": lambda block: block.register_forward_hook(lambda _, __, y: y.register_hook(shrink) and None),
    "piecewise": lambda block: block.register_forward_hook(lambda _, __, y: y.register_hook(halve) and None),
    "of the module": lambda block: block.register_full_backward_hook(lambda _, x, __: (shrink(x[0]),)),
}


def with_gradient_hook(name, plan):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_both(chain(), PLANS[plan], prepare=lambda side: GRADIENT_HOOKS[name](side.blocks[2]))
    return any("runs at once" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", GRADIENT_HOOKS)
@pytest.mark.parametrize("plan", ["micro", "pipeline"])
def test_a_gradient_hook_sees_all_rows_under_micro_batches(ranks, name, plan):
    """In a pipeline, the forward hook is reason enough to run at once: `loss_fn` might read what it keeps."""
    assert ranks.run(2, with_gradient_hook, name, plan)[0] == ((name, plan) != ("piecewise", "micro"))


def hooked_encoder():
    model = backend.shard(build_head("Seq2SeqLM", "t5"), Plan(mesh=Mesh(pipeline=2)))
    model.encoder.final_layer_norm.register_forward_hook(lambda _, __, y: y.register_hook(shrink) and None)
    with pytest.raises(EquishardError, match=r"one stage's term.*piecewise"):
        model(**head_batch("Seq2SeqLM", "t5", 2)).loss.backward()


def test_a_hook_on_a_gradient_that_several_stages_add_to_is_refused(ranks):
    ranks.run(2, hooked_encoder)


def hooked_tower():
    plain, batch = build_head("ImageTextToText", "llava"), head_batch("ImageTextToText", "llava", 2)
    model = backend.shard(copy.deepcopy(plain), Plan())
    for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
        side.model.multi_modal_projector.register_forward_hook(lambda _, __, y: y.tanh())
        side(**given).loss.backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)
    model.model.multi_modal_projector.register_forward_hook(lambda _, __, y: y - y.mean(0))
    with pytest.raises(EquishardError, match=r"tower.*backend\.local"):
        model(**backend.local_batch(model, batch))


def test_a_hook_in_a_tower_may_not_use_other_ranks_images(ranks):
    ranks.run(2, hooked_tower)


def keeping_outside():
    kept = []

    class Appends(Layer):
        def after(self, y):
            kept.append(y)
            return y * 2

    def loss_fn(output, batch):
        return labelled_mean(output, batch) + sum(kept.pop().var() for _ in range(3))

    assert "keeps a tensor" in backend.describe(run_both(chain(Appends), Plan(), loss_fn))


def test_a_tensor_that_leaves_by_a_list_stays_a_part(ranks):
    ranks.run(2, keeping_outside)


def own_kernel():
    class Addressed(Layer):
        def after(self, y):
            assert y.data_ptr()
            return y.sin()

    class AddressedAndCentred(Addressed):
        def after(self, y):
            return super().after(y) - y.mean(0)

    assert "on parts" not in backend.describe(run_both(chain(Addressed), Plan(zero=3, checkpointing=True)))
    assert "a kernel of its own" in backend.describe(run_both(chain(AddressedAndCentred), Plan()))


def test_a_module_that_needs_an_address_runs_bare_or_whole(ranks):
    ranks.run(2, own_kernel)


def other_models_in_the_loss(plan):
    plain, teacher, batch = chain(), randomise(chain(), 1).requires_grad_(False), next(batches())
    model, sharded_teacher = (backend.shard(copy.deepcopy(one), plan) for one in (plain, teacher))

    def distilling(student, teacher):
        def loss_fn(output, batch):
            penalty = sum(block.weight.square().sum() for block in student.blocks)
            return F.mse_loss(output, teacher(batch["x"])) + 0.1 * penalty

        return loss_fn

    expected = distilling(plain, teacher)(plain(batch["x"]), batch)
    expected.backward()
    for call in (backend.evaluate, backend.forward_backward):
        torch.testing.assert_close(call(model, batch, distilling(model, sharded_teacher)), expected)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize("plan", [Plan(zero=3, microbatches=2), PLANS["pipeline"]])
def test_a_loss_that_reads_weights_and_calls_a_sharded_teacher(ranks, plan):
    ranks.run(2, other_models_in_the_loss, plan)


def returned_gradients():
    plain, batch = chain(), next(batches())
    model = backend.shard(copy.deepcopy(plain), Plan(zero=1))
    for _ in range(2):  # on parts, and then bare
        found = []
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            x = given["x"].clone().requires_grad_()
            found.append(torch.autograd.grad(labelled_mean(side(x), given), [x, *side.parameters()]))
        torch.testing.assert_close([backend.collectives.all_gather(found[1][0], 0), *found[1][1:]], list(found[0]))


def test_autograd_grad_gives_the_whole_batchs(ranks):
    ranks.run(2, returned_gradients)


def own_rows():
    plain, batch = chain(CentredInTraining), next(batches())
    model = backend.shard(copy.deepcopy(plain), Plan(zero=2))
    rows = slice(0, 1) if dist.get_rank() == 0 else slice(1, 5)
    parts = backend.global_batch(model, {key: value[rows] for key, value in batch.items()})
    assert parts["x"].shape == batch["x"].shape and torch.equal(backend.local(parts)["x"], batch["x"][rows])
    for side, given in ((plain, batch), (model, parts)):
        contrastive(side(given["x"]), given).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)
    with pytest.raises(EquishardError, match=r"differ in x.*Pad"):
        backend.global_batch(model, {"x": torch.ones(2, 3 + dist.get_rank())})


def test_global_batch_joins_each_ranks_own_rows(ranks):
    ranks.run(2, own_rows)


def in_a_decoder(plan, rows):
    """Hooks on split and on whole layers, and logits beside the loss."""
    plain = build("llama")
    model = backend.shard(copy.deepcopy(plain), plan)
    kept = {}

    def keep(side, name):
        return lambda _, __, result: kept.setdefault(side, []).append(result.flatten(1).var(1).max() + len(name))

    for side in (plain, model):
        for name in ("0.mlp.act_fn", "1.self_attn.k_proj", "1"):
            side.model.layers.get_submodule(name).register_forward_hook(keep(side, name))
        side.model.layers[1].mlp.register_full_backward_hook(lambda _, x, __: (x[0].clamp(-1e-3, 1e-3),))
    batch = make_batch(rows, kind="right")
    for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
        result = side(**given)
        assert len(kept[side]) == 3
        (result.loss + result.logits.logsumexp(-1).square().mean() + sum(kept[side])).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    ("size", "plan", "rows"),
    [(2, Plan(zero=3), 3), (2, Plan(), 1), (2, Plan(mesh=Mesh(tensor=2)), 2), (4, Plan(mesh=Mesh(tensor=2)), 3)],
)
def test_hooks_in_a_stock_decoder_see_whole_tensors(ranks, size, plan, rows):
    ranks.run(size, in_a_decoder, plan, rows)


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * x.sigmoid()


def two_forwards(plan):
    """Backward reruns the first call's blocks after a call with other rows."""
    plain = build("llama")
    for layer in plain.model.layers:
        layer.mlp = Gated(layer.mlp)
    model = backend.shard(copy.deepcopy(plain), plan)
    for step in range(2):
        pair = [make_batch(rows, seed=step) for rows in (3, 4)]
        sum(plain_loss(plain, batch) for batch in pair).backward()
        sum(model(**backend.local_batch(model, batch)).loss for batch in pair).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(mesh=Mesh(data=2), checkpointing=True),
        Plan(mesh=Mesh(data=2), fpdt=FPDT(chunk=6)),
        slow(Plan(mesh=Mesh(data=2, tensor=2), sequence_split=True, checkpointing=True)),
    ],
)
def test_a_module_of_the_users_in_a_decoder_that_runs_again(ranks, plan):
    ranks.run(plan.mesh.size(), two_forwards, plan)


def reading_the_routers(plan):
    plain, batch = build("mixtral", output_router_logits=True), make_batch(5, kind="right")
    model = backend.shard(copy.deepcopy(plain), plan)

    def loss_fn(output, batch):
        return (output.logits * batch["attention_mask"][..., None]).square().mean() + output.aux_loss**2

    expected = loss_fn(plain(batch["input_ids"], batch["attention_mask"]), batch)
    expected.backward()
    torch.testing.assert_close(backend.forward_backward(model, batch, loss_fn), expected, rtol=1e-5, atol=0)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("plan", ["micro", "pipeline"])
def test_a_loss_fn_that_reads_the_balancing_loss(ranks, plan):
    ranks.run(2, reading_the_routers, PLANS[plan])


def late_logits(plan):
    plain, batch = build("llama"), make_batch(3, kind="right")
    model = backend.shard(copy.deepcopy(plain), plan)
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    unread = model(**backend.local_batch(model, batch))
    for _ in range(2):  # made when they are read, and then at once
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            result = side(**given)
            assert isinstance(result, type(plain(**batch)))
            (result[0] + (result["logits"] * given["attention_mask"][..., None]).square().mean()).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    optimizer.step()
    with pytest.raises(EquishardError, match=r"weights have been updated.*return_logits=True"):
        _ = unread.logits


@pytest.mark.parametrize("plan", [Plan(zero=3), Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6)), PLANS["pipeline"]])
def test_logits_beside_labels_are_made_when_they_are_read(ranks, plan):
    ranks.run(2, late_logits, plan)


def at_the_edge():
    plain, batch, seen = build("llama", num_hidden_layers=4, tie_word_embeddings=False), make_batch(), []
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=2)))

    def halve_gradient(_, __, result):
        seen.append(bool(result.isnan().any()))
        result.register_hook(lambda grad: grad / 2)

    for side in (plain, model):
        for module in (side.model.embed_tokens, *side.model.layers):
            module.register_forward_hook(halve_gradient)
        for block in side.model.layers:
            block.register_full_backward_hook(lambda _, given, __: (-given[0],))
    plain_loss(plain, batch).backward()
    seen.clear()
    model(**batch).loss.backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    return seen


def test_hooks_in_a_pipeline_act_once_and_see_no_nan(ranks):
    first, second = ranks.run(2, at_the_edge)
    assert first + second == [False] * 5


def leaves_the_generator(plan):
    model, batch = backend.shard(build("llama"), plan), make_batch()
    torch.manual_seed(dist.get_rank())
    before = torch.get_rng_state()
    model(**backend.local_batch(model, batch)).loss.backward()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(zero=3),
        Plan(mesh=Mesh(tensor=2)),
        Plan(mesh=Mesh(tensor=2), sequence_split=True),
        Plan(mesh=Mesh(sequence=2)),
        Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6)),
        Plan(mesh=Mesh(pipeline=2)),
    ],
)
def test_a_forward_without_dropout_leaves_the_generator_alone(ranks, plan):
    ranks.run(2, leaves_the_generator, plan)


def dropout_masks():
    torch.manual_seed(0)
    model = backend.shard(nn.Sequential(nn.Linear(1, 1, bias=False), nn.Dropout()), Plan())
    masks = [model(backend.local_batch(model, torch.ones(3, 200, 1))) != 0 for _ in range(3)]
    rows = [tuple(row) for mask in masks for row in mask.squeeze(-1).tolist()]
    assert len(set(rows)) == 9
    return torch.get_rng_state()


def test_dropout_differs_between_rows_and_steps_and_keeps_the_ranks_generators_alike(ranks):
    assert torch.equal(*ranks.run(2, dropout_masks))


def wrapped_forward():
    model, x = backend.shard(chain(), Plan(zero=3)), next(batches())["x"]
    expected = chain()(x)
    inner = model.forward
    model.forward = lambda x: 2 * inner(x)
    with backend.gathered(model):
        torch.testing.assert_close(model(x), 2 * expected)
        last = model.blocks[2].forward
        model.blocks[2].forward = lambda x: -last(x)
    for _ in range(2):
        torch.testing.assert_close(
            backend.collectives.all_gather(model(backend.local_batch(model, x)), 0), -2 * expected
        )


def test_a_wrapper_on_forward_is_never_removed(ranks):
    ranks.run(2, wrapped_forward)


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))

    def forward(self, features):
        features["x"] = self.net(features["x"])
        return features


def writing(plan):
    plain = randomise(nn.Sequential(Writes(), Writes()).double())
    model = backend.shard(copy.deepcopy(plain), plan)
    for batch in batches([5] * 3):
        for side, features in ((plain, dict(batch)), (model, backend.local_batch(model, batch))):
            side(features)
            features["x"].square().mean().backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize(("size", "plan"), [(2, Plan(zero=3)), (2, PLANS["rerun"]), (1, Plan(zero=3))])
def test_a_block_may_write_into_its_dict(ranks, size, plan):
    ranks.run(size, writing, plan)


def different_noise():
    model = backend.shard(build("gpt2"), Plan(mesh=Mesh(tensor=2)))
    same = torch.ones(2, 3, 20, dtype=torch.float64)
    model(inputs_embeds=same)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(EquishardError, match="inputs_embeds differs"):
        model(inputs_embeds=same + 0.01 * torch.randn_like(same))


def test_tensor_ranks_with_different_inputs_are_told_which(ranks):
    ranks.run(2, different_noise)


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("zero", [0, 3])
def test_spectral_norm_in_bf16(normed, zero):
    plain, x = chain(lambda: normed(nn.Linear(WIDTH, WIDTH))).float(), next(batches())["x"].float()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=zero, precision="bf16"))
    for side in (plain, model):
        side(x).float().square().mean().backward()
    for name, grad in backend.full_gradients(model).items():
        expected = plain.get_parameter(name).grad
        assert (grad - expected).norm() < 2**-4 * expected.norm(), name


def test_a_config_and_init_weights_make_no_transformers_model():
    class Configured(Chain):
        config = object()

        def _init_weights(self, module):
            raise AssertionError

    with torch.device("meta"):
        model = Configured(lambda: nn.Linear(WIDTH, WIDTH))
    assert backend.shard(model, Plan(zero=3))(torch.ones(2, WIDTH)).isfinite().all()


def test_an_explicit_cache_keeps_packed_documents_together_as_in_transformers():
    plain, batch = build("llama"), make_batch(kind="packed") | {"use_cache": True}
    model = backend.shard(copy.deepcopy(plain), Plan())
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss, check_dtype=False)


def test_an_edit_of_the_weights_that_micro_batches_would_repeat_is_refused():
    class Clamps(Layer):
        def forward(self, x):
            with torch.no_grad():
                self.weight.clamp_(-0.2, 0.2)
            return F.linear(x, self.weight.clone(), self.bias)

    class Decays(Layer):
        def forward(self, x):
            with torch.no_grad():
                self.bias.mul_(0.9)
            return F.linear(x, self.weight, self.bias)

    run_both(chain(Clamps), PLANS["micro"])
    with pytest.raises(EquishardError, match=r"changes the model's weights.*microbatches=1"):
        run_both(chain(Decays), PLANS["micro"])
