import fnmatch

import optax
import pytest
import torch

import equishard as es
from equishard.backends import jax as backend
from tests.jax.reference import Reference, assert_close, batch, config, plan, sharded, weights

BIASED = config(attention_bias=True, mlp_bias=True, pad_token_id=3)
WINDOWED = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CASES = {
    "stage 0, cut KV groups": (BIASED, plan(data=2, tensor=3), "plain", ()),
    "stage 1, Ulysses, 3 KV heads on 2 ranks": (
        config("qwen2", num_key_value_heads=3, tie_word_embeddings=True, **WINDOWED),
        plan(data=2, sequence=2, zero=1),
        "packed",
        ("model.layers.0.mlp.*", "*.v_proj.bias"),
    ),
    "stage 2, MiCS, FPDT": (
        config("mistral", sliding_window=6, num_key_value_heads=1),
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
        config(num_attention_heads=3, num_key_value_heads=1, hidden_act="gelu"),
        plan(sequence=2, tensor=4, zero=3, fpdt=es.FPDT(chunk=7, offload=False, recompute=True)),
        "padded",
        (),
    ),
}


@pytest.mark.parametrize(("source", "layout", "kind", "frozen"), CASES.values(), ids=CASES)
def test_accumulated_clipped_steps_equal_transformers(source, layout, kind, frozen):
    model, plain = sharded(source, layout, frozen=frozen), Reference(source, weights(source))
    for name, parameter in plain.model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, pattern) for pattern in frozen)
    optimizer = backend.optimizer(model, optax.adamw(0.01, eps=1e-4, weight_decay=0.1), max_grad_norm=0.3)
    theirs = torch.optim.AdamW(plain.model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    step = backend.train_step()
    for seed in range(3):
        whole = batch(kind, rows=8, seed=seed)
        count = (whole["labels"][:, 1:] != -100).sum()
        halves = [{key: value[rows] for key, value in whole.items()} for rows in (slice(4), slice(4, 8))]
        loss = sum(float(step.backward(model, half | {"num_items_in_batch": count})) for half in halves)
        assert_close(loss, plain.backward(whole))
        assert_close(backend.full_gradients(model), plain.gradients())
        norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.3).item()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
        assert norm > 0.3
        assert_close(optimizer.grad_norm, norm)
        assert_close(backend.full_state_dict(model), plain.weights())
