import fnmatch
import itertools
import math
import random

import jax
import numpy as np
import optax
import pytest
import torch

import equishard as es
from equishard.backends import jax as backend
from tests.jax.reference import Reference, assert_close, batch, config, gpt2, plan, sharded, weights

pytestmark = pytest.mark.slow  # in `make test`, tests/equivalence/test_training.py trains a decoder in JAX

BIASED = config(attention_bias=True, mlp_bias=True, pad_token_id=3)
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
SCALED = {"query_pre_attn_scalar": 3, "attention_bias": True}
CASES = {
    "stage 0, cut KV groups": (BIASED, plan(data=2, tensor=3), "plain", ()),
    "stage 1, Ulysses, 3 KV heads on 2 ranks": (
        config("qwen2", num_key_value_heads=3, tie_word_embeddings=True, **WINDOWED),
        plan(data=2, sequence=2, zero=1),
        "packed",
        ("model.layers.0.mlp.*", "*.v_proj.bias"),
    ),
    "stage 2, MiCS, FPDT": (
        config("mistral", sliding_window=6, num_key_value_heads=1, num_hidden_layers=1),
        plan(replica=2, sequence=3, zero=2, chunk=4),
        "both",
        ("model.embed_tokens.weight",),
    ),
    "stage 3, everything": (
        config("qwen3", attention_bias=True, tie_word_embeddings=True, num_key_value_heads=3, **WINDOWED),
        plan(data=2, sequence=2, tensor=2, zero=3, chunk=5),
        "packed",
        (),
    ),
    "more ranks than heads": (
        config(num_attention_heads=3, num_key_value_heads=1, hidden_act="gelu", num_hidden_layers=1),
        plan(sequence=2, tensor=4, zero=3, fpdt=es.FPDT(chunk=7, offload=False, recompute=True)),
        "padded",
        (),
    ),
    "Gemma 2, soft caps in chunks": (
        config("gemma2", sliding_window=5, attn_logit_softcapping=0.7, final_logit_softcapping=2.0, **SCALED),
        plan(data=2, sequence=2, tensor=2, zero=3, chunk=5),
        "packed",
        (),
    ),
    "Gemma 2, defaults": (config("gemma2"), plan(tensor=3), "plain", ()),
    "Gemma 3, an old config with two RoPEs": (
        config(
            "gemma3_text",
            num_hidden_layers=3,
            sliding_window=4,
            sliding_window_pattern=2,
            rope_local_base_freq=7.0,
            rope_scaling={"rope_type": "linear", "factor": 3.0},
            attn_logit_softcapping=0.7,
            **SCALED,
        ),
        plan(sequence=2, tensor=4, zero=2, chunk=6),
        "both",
        (),
    ),
    "GPT-2, 5 fused heads on 2 ranks": (
        gpt2(scale_attn_by_inverse_layer_idx=True, pad_token_id=3),
        plan(data=2, sequence=2, tensor=2, zero=3, chunk=5),
        "packed",
        (),
    ),
    "GPT-2, more ranks than heads": (
        gpt2(n_head=2, n_inner=None, scale_attn_weights=False, tie_word_embeddings=False),
        plan(data=2, tensor=3, zero=1),
        "padded",
        ("*.wpe.weight",),
    ),
}


def drawn(seed):
    rng = random.Random(seed)
    family, key_value = rng.choice(["llama", "mistral", "qwen2", "qwen3"]), rng.randint(1, 4)
    heads = key_value * rng.randint(1, 4)
    source = config(
        family,
        num_attention_heads=heads,
        num_key_value_heads=key_value,
        hidden_size=heads * rng.randint(2, 3),
        intermediate_size=rng.randint(1, 9),
        num_hidden_layers=rng.randint(1, 3),
        tie_word_embeddings=rng.random() < 0.5,
        pad_token_id=rng.choice([None, 0, 22]),
        **{"llama": {"attention_bias": True, "mlp_bias": True}, "mistral": {"sliding_window": 3}}.get(family, WINDOWED),
    )
    meshes = [m for m in itertools.product((1, 2), (1, 2), range(1, 9), range(1, 9)) if math.prod(m) <= 8]
    fpdt = es.FPDT(chunk=rng.randint(1, 19), offload=rng.random() < 0.5, recompute=rng.choice([None, True]))
    settings = {"zero": rng.randrange(4), "fpdt": rng.choice([None, fpdt]), "checkpointing": rng.random() < 0.3}
    frozen = rng.sample(["model.embed_tokens.weight", "model.layers.0.*", "*k_proj.weight"], rng.randint(0, 2))
    kind = rng.choice(["plain", "packed", "padded", "both"])
    return pytest.param(source, plan(*rng.choice(meshes), **settings), kind, frozen, id=str(seed))


@pytest.mark.parametrize(
    ("source", "layout", "kind", "frozen"),
    [*(pytest.param(*case, id=name) for name, case in CASES.items()), *map(drawn, range(40))],
)
def test_accumulated_clipped_steps_equal_transformers(source, layout, kind, frozen):
    model, plain = sharded(source, layout, frozen=frozen), Reference(source, weights(source))
    for name, parameter in plain.model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, pattern) for pattern in frozen)
    optimizer = backend.optimizer(model, optax.adamw(0.01, eps=1e-4, weight_decay=0.1), max_grad_norm=0.1)
    theirs = torch.optim.AdamW(plain.model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    step = backend.train_step()
    for seed in range(3):
        whole = batch(kind, rows=8, seed=seed)
        count = (whole["labels"][:, 1:] != -100).sum()
        halves = [{key: value[rows] for key, value in whole.items()} for rows in (slice(4), slice(4, 8))]
        loss = sum(float(step.backward(model, half | {"num_items_in_batch": count})) for half in halves)
        assert_close(loss, plain.backward(whole))
        assert_close(backend.full_gradients(model), plain.gradients())
        norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1).item()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
        assert norm > 0.1
        assert_close(optimizer.grad_norm, norm)
        assert_close(backend.full_state_dict(model), plain.weights())


@pytest.mark.parametrize(
    "layout", [plan(data=2, sequence=2, tensor=2, zero=2), plan(replica=2, pipeline=2, zero=1, microbatches=2)], ids=str
)
def test_a_loss_of_the_logits_is_that_of_the_global_batch(layout):
    """A sum, a mean over unequal numbers of labels, and a product of all rows with each other."""

    def loss_of(logits, labelled, sin):
        rows = logits.mean(1)
        return sin(logits).sum() / 64 + (logits[..., 0] * labelled).sum() / labelled.sum() + sin(rows @ rows.T).mean()

    def loss_fn(model, inputs):
        return loss_of(model(inputs["input_ids"]).logits, inputs["labels"] != -100, jax.numpy.sin)

    source, inputs = config(num_hidden_layers=2), batch()
    model, plain = sharded(source, layout), Reference(source, weights(source))
    expected = loss_of(plain(input_ids=inputs["input_ids"]).logits, torch.tensor(inputs["labels"] != -100), torch.sin)
    expected.backward()
    assert_close(backend.train_step(loss_fn).backward(model, inputs), expected.item())
    assert_close(backend.full_gradients(model), plain.gradients())
    with pytest.raises(es.EquishardError, match="Remove the collective"):
        backend.train_step(lambda *given: jax.lax.pmean(loss_fn(*given), "data")).backward(model, inputs)


@pytest.mark.parametrize("reduce_dtype", [None, "bf16"])
def test_bf16_gradients_are_near_the_exact_ones(reduce_dtype):
    """bf16 has 8 bits, so each rounding errs by up to 0.4%."""
    source, layout = (
        config(num_hidden_layers=1),
        plan(1, 1, 2, 2, 2, zero=3, precision="bf16", reduce_dtype=reduce_dtype),
    )
    with jax.enable_x64(False):
        model = sharded(source, layout, dtype=np.float32)
        loss = float(backend.train_step().backward(model, batch()))
        gradients = backend.full_gradients(model)
    plain = Reference(source, weights(source))
    assert loss == pytest.approx(plain.backward(batch()), rel=0.01)
    for name, expected in plain.gradients().items():
        assert gradients[name].dtype.name == ("bfloat16" if reduce_dtype else "float32")
        assert np.linalg.norm(gradients[name] - expected) < 0.05 * np.linalg.norm(expected), name
