import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import equishard as es
from equishard.backends import jax as in_jax
from equishard.backends import torch as in_torch
from equishard.interop import copy_weights, to_jax, to_torch
from tests.jax.reference import assert_close, config, gpt2, plan
from tests.sampling import slow


def build(source, seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**source), dtype=dtype)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return model


def numbers(state):
    return {name: np.asarray(x.double() if isinstance(x, torch.Tensor) else x, np.float64) for name, x in state.items()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, slow(torch.float16), slow(torch.float64)])
@pytest.mark.parametrize("layout", [slow(None), plan(data=2, tensor=3, zero=3)], ids=["whole", "sharded"])
def test_a_plain_models_weights_go_there_and_back(layout, dtype):
    source, stored = gpt2(n_layer=1), {torch.bfloat16: jnp.bfloat16, torch.float64: np.float64}.get(dtype, np.float32)
    first, second, model = build(source, 0, dtype), build(source, 1, dtype), in_jax.Decoder(source)
    model = in_jax.Decoder(source, {name: np.asarray(x[...]).astype(stored) for name, x in model.weights.items()})
    model = in_jax.shard(model, layout) if layout else model
    copy_weights(first, model)
    whole = in_jax.full_state_dict(model if layout else in_jax.shard(model, plan()))
    assert_close(numbers(whole), numbers(first.state_dict()), 0)
    copy_weights(model, second)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_bf16_state_dict_loads():
    plain, model = build(config(), 0, torch.bfloat16), in_jax.shard(in_jax.Decoder(config()), plan(data=2, zero=3))
    model.load_state_dict(to_jax(plain.state_dict()))
    assert_close(numbers(in_jax.full_state_dict(model)), numbers(plain.state_dict()), 0)


def networks():
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Conv2d(2, 3, (2, 4)), torch.nn.BatchNorm2d(3), torch.nn.Dropout())
    ours = torch.nn.ModuleDict({"body": ours, "head": torch.nn.Linear(3, 3)})
    ours.body(torch.randn(4, 2, 5, 5))
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Conv(2, 3, (2, 4), padding="VALID", rngs=rngs),
        nnx.BatchNorm(3, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    return ours.eval(), nnx.Dict(body=nnx.Sequential(*layers), head=nnx.Linear(3, 3, rngs=rngs))


@pytest.mark.slow
def test_flax_layers_compute_what_torchs_do_with_their_weights():
    (ours, theirs), x = networks(), torch.randn(2, 5, 5, 2)
    copy_weights(ours, theirs)
    theirs.eval()
    expected = ours.head(ours.body(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    torch.testing.assert_close(to_torch(theirs["head"](theirs["body"](to_jax(x)))), expected)


def through_ranks(source, torch_plan, folder):
    """The masters have more bits than bf16 weights, and all of them must cross."""
    ours, first = in_torch.shard(build(source, 0), torch_plan), torch.distributed.get_rank() == 0
    theirs = in_jax.shard(in_jax.Decoder(source), plan(precision=torch_plan.precision)) if first else None
    copy_weights(ours, theirs, folder=folder)
    if first:
        assert_close(numbers(in_jax.full_state_dict(theirs)), numbers(build(source, 0).state_dict()), 0)
        copy_weights(build(source, 1), theirs)
    copy_weights(theirs, ours, folder=folder)
    assert_close(numbers(in_torch.full_state_dict(ours)), numbers(build(source, 1).state_dict()), 0)
    for changes, message in (({"vocab_size": 24}, "24"), ({"n_layer": 3, "num_hidden_layers": 3}, r"\.2\.")):
        other = in_jax.Decoder(source | changes) if first else None
        for pair in ((ours, other), (other, ours)):
            with pytest.raises(es.EquishardError, match=message):
                copy_weights(*pair, folder=folder)
    assert_close(numbers(in_torch.full_state_dict(ours)), numbers(build(source, 1).state_dict()), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "torch_plan"),
    [
        (gpt2(), es.Plan(mesh=es.Mesh(tensor=2), zero=1)),
        (config("qwen3"), es.Plan(zero=3, precision="bf16", offload=es.Offload(optimizer="cpu", parameters="cpu"))),
    ],
)
def test_a_sharded_torch_model_gives_and_takes_master_weights(ranks, tmp_path, source, torch_plan):
    ranks.run(2, through_ranks, source, torch_plan, tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_buffers_cross_between_two_sharded_models():
    (ours, theirs), (blank, _) = networks(), networks()
    for tensor in blank.state_dict().values():
        tensor.zero_()
    expected = {name: x.clone() for name, x in ours.state_dict().items()} | {
        "body.1.num_batches_tracked": torch.tensor(0)
    }
    theirs = in_jax.shard(theirs, plan(data=2, zero=3))
    copy_weights(in_torch.shard(ours, es.Plan(zero=3)), theirs)
    copy_weights(theirs, in_torch.shard(blank, es.Plan(zero=1)))
    torch.testing.assert_close(in_torch.full_state_dict(blank), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_a_mismatch_is_named_and_changes_nothing():
    source, tied = config(), config(tie_word_embeddings=True)
    ours, theirs = build(source, 0), in_jax.Decoder(source)
    for message, pair in {
        r"\[23, 12\] in torch, but \[24, 12\]": (in_jax.Decoder(config(vocab_size=24)), ours),
        r"is \[24, 12\], not \[23, 12\]": (build(config(vocab_size=24), 0), theirs),
        "nothing for the torch model's lm_head": (ours, in_jax.Decoder(tied)),
        "ties model.embed_tokens": (theirs, build(tied, 0)),
        "has no 'model.layers.1": (theirs, build(config(num_hidden_layers=1), 0)),
        "meta device": (theirs, build(source, 0).to("meta")),
        "one torch.nn.Module": (ours, ours),
        "got a dict": (ours, {}),
    }.items():
        with pytest.raises(es.EquishardError, match=message):
            copy_weights(*pair)
    torch.testing.assert_close(ours.state_dict(), build(source, 0).state_dict(), rtol=0, atol=0)
    assert all((x[...] == in_jax.Decoder(source).weights[name][...]).all() for name, x in theirs.weights.items())


def loss_on_ranks(name, ids):
    layout = es.Plan(mesh=es.Mesh(sequence=2, tensor=2), zero=3, fpdt=es.FPDT(chunk=32))
    return in_torch.evaluate(in_torch.from_pretrained(name, layout).eval(), {"input_ids": ids, "labels": ids}).item()


@pytest.mark.hub
@pytest.mark.slow
def test_distilgpt2_has_one_loss_in_transformers_and_both_backends(ranks):
    from pydoc_data.topics import topics

    name = "distilbert/distilgpt2"
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(topics["assignment"][:3000]).input_ids[:202])
    ids = ids.view(2, -1)
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss.item()
    with jax.enable_x64(False):
        model = in_jax.from_pretrained(name, plan(data=2, sequence=2, tensor=2, zero=3, chunk=32))
        losses = [*ranks.run(4, loss_on_ranks, name, ids), float(model(ids.numpy(), labels=ids.numpy()).loss)]
    print(f"transformers {expected:.6f}, torch {losses[0]:.6f}, JAX {losses[-1]:.6f}")
    assert losses == pytest.approx([expected] * 5, abs=1e-4)


class Square(nnx.Module):
    def __init__(self):
        self.proj = nnx.Linear(3, 3, rngs=nnx.Rngs(0))


def test_a_square_conv1d_computes_the_same_after_the_copy():
    source, target = torch.nn.ModuleDict({"proj": transformers.Conv1D(3, 3)}), Square()
    copy_weights(source, target)
    np.testing.assert_allclose(target.proj(np.eye(3, dtype=np.float32)), source.proj(torch.eye(3)).detach(), atol=1e-7)
