"""Users' gradient hooks, and hooks at a stage's edge or in a tower."""

import copy
import warnings

import pytest

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.heads import build_head, head_batch
from tests.torch.parts.chains import PLANS, chain, run_both
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss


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
