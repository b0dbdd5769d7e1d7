"""What a script does around the model stays as it is: its generator, wrappers, dicts and inputs."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.parts.chains import PLANS, WIDTH, Chain, Layer, batches, chain, run_both
from tests.torch.support import assert_same, build, make_batch, plain_gradients, randomise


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
