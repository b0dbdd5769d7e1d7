"""Decoders in a pipeline, against transformers in float64."""

import collections
import fnmatch
import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax import passes
from equishard.checkpoint import read_checkpoint
from equishard.pipeline import SCHEDULES, make_schedule
from tests.jax.reference import Reference, assert_close, batch, config, gpt2, plan, sharded, weights


SLOW = pytest.mark.slow
TIED = config(num_hidden_layers=3, tie_word_embeddings=True)
SMALL = plan(data=2, pipeline=2, zero=1, microbatches=2)
STEP = backend.train_step()
ADAMW = optax.adamw(0.01, eps=1e-4, weight_decay=0.1)


def mixture(family="mixtral", **changes):
    experts = {"num_local_experts": 3} if family == "mixtral" else {"num_experts": 3, "moe_intermediate_size": 5}
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return config(family, num_experts_per_tok=2, **experts | balancing | changes)


def reference(source, frozen=()):
    plain = Reference(source, weights(source))
    for name, parameter in plain.model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, pattern) for pattern in frozen)
    return plain


def train_both(model, optimizer, plain, theirs, batches):
    for inputs in batches:
        assert_close(STEP.backward(model, inputs), plain.backward(inputs))
        assert_close(backend.full_gradients(model), plain.gradients())
        norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1).item()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
        assert norm > 0.1
        assert_close(optimizer.grad_norm, norm)
        assert_close(backend.full_state_dict(model), plain.weights())


def start(source, layout, frozen=()):
    model, plain = sharded(source, layout, frozen=frozen), reference(source, frozen)
    theirs = torch.optim.AdamW(plain.model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    return model, backend.optimizer(model, ADAMW, max_grad_norm=0.1), plain, theirs


CASES = {
    "4 stages, 2 micro-batches, frozen first and middle": (
        config("qwen2", num_hidden_layers=5, use_sliding_window=True, sliding_window=5, max_window_layers=2),
        plan(pipeline=4, tensor=2, schedule="gpipe", microbatches=2),
        "packed",
        ("model.embed_tokens.weight", "model.layers.[013].*"),
    ),
    "interleaved, stage 3, FPDT, uneven micro-batches": (
        gpt2(n_layer=5, scale_attn_by_inverse_layer_idx=True),
        plan(pipeline=2, sequence=2, tensor=2, zero=3, chunk=5, schedule="interleaved", microbatches=3),
        "both",
        (),
    ),
    "MiCS, stage 2, two RoPEs, checkpointing": (
        config("gemma3_text", num_hidden_layers=3, sliding_window=4, sliding_window_pattern=2),
        plan(replica=2, pipeline=2, data=2, zero=2, checkpointing=True),
        "padded",
        (),
    ),
    "copied KV heads, frozen last stage": (
        config("qwen3", num_key_value_heads=1, attention_bias=True),
        plan(pipeline=2, data=2, tensor=2, zero=1, schedule="interleaved"),
        "plain",
        ("model.layers.1.*", "model.norm.weight", "lm_head.weight"),
    ),
    "experts and a balancing loss": (
        mixture(num_hidden_layers=3),
        plan(pipeline=2, data=2, sequence=2, expert=2, zero=1),
        "padded",
        (),
    ),
    "experts at stage 0, without a balancing loss": (
        mixture("qwen3_moe", output_router_logits=False),
        plan(pipeline=2, data=2, tensor=2, expert=2),
        "plain",
        (),
    ),
}


def drawn(seed):
    rng = random.Random(seed)
    shapes = itertools.product((1, 2), (1, 2), (1, 2, 3), (1, 2, 3), (2, 3, 4))
    *sizes, ranks = rng.choice([shape for shape in shapes if math.prod(shape) <= 8])
    make = rng.choice([config, mixture])
    source = make(num_hidden_layers=rng.randint(ranks, 2 * ranks + 1), tie_word_embeddings=rng.random() < 0.5)
    layout = plan(
        *sizes,
        pipeline=ranks,
        expert=sizes[1] if make is mixture else 1,
        schedule=SCHEDULES[seed % 3],
        zero=seed % 4,
        microbatches=rng.choice([None, 1, 2, 3]),
        fpdt=rng.choice([None, es.FPDT(chunk=rng.randint(3, 19), offload=rng.random() < 0.5)]),
    )
    frozen = rng.sample(["model.embed_tokens.weight", "model.layers.0.*", "*k_proj.weight"], rng.randint(0, 2))
    return pytest.param(
        source, layout, rng.choice(["plain", "packed", "padded", "both"]), frozen, id=str(seed), marks=SLOW
    )


@pytest.mark.parametrize(
    ("source", "layout", "kind", "frozen"),
    [
        pytest.param(TIED, SMALL, "packed", (), id="tied, 3 layers on 2 stages"),
        *(pytest.param(*case, id=name, marks=SLOW) for name, case in CASES.items()),
        *map(drawn, range(12)),
    ],
)
def test_clipped_steps_equal_transformers(source, layout, kind, frozen):
    train_both(*start(source, layout, frozen), [batch(kind, rows=8, seed=seed) for seed in range(3)])
