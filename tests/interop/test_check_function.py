"""The one-call check, and our kernels' plain versions against formulas in JAX."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import equishard as es
from equishard.backends import jax as in_jax
from equishard.backends import torch as in_torch
from equishard.kernels import adamw, attention, glu, loss, merge, norm, rope
from equishard.kernels.mask import BlockMask
from equishard.research.equivalence import check_function
from tests.sampling import slow


def rms(x):
    return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 0.01)


def rotated(x, cos, sin):
    turned, kept = jnp.split(x, [cos.shape[-1]], -1)
    left, right = jnp.split(turned, 2, -1)
    return jnp.concatenate([turned * cos[:, None] + jnp.concatenate([-right, left], -1) * sin[:, None], kept], -1)


class Attention(torch.autograd.Function):
    """Causal, with a window of 3 and a soft cap."""

    @staticmethod
    def forward(ctx, q, k, v):
        stop = torch.arange(1, q.shape[1] + 1, dtype=torch.int32)[None]
        ctx.mask = BlockMask(stop - 3, stop, softcap=1.5)
        out, lse = attention.attention_forward(q, k, v, ctx.mask, 0.7, fused=False)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, dout):
        return attention.attention_backward(dout, *ctx.saved_tensors, ctx.mask, 0.7, fused=False)


def attended(q, k, v):
    k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    scores = 1.5 * jnp.tanh(0.7 * jnp.einsum("bqhd,bkhd->bhqk", q, k) / 1.5)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=(distance >= 0) & (distance < 3)), v)


@torch.no_grad()
def head_loss(hidden, weight, bias, labels, token_weights):
    """The kernel computes its own gradients, so they are compared as results. Label −1 is ignored."""
    sums = {"grad_weight": torch.zeros_like(weight), "grad_bias": torch.zeros_like(bias)}
    settings = {"scale": 0.5, "softcap": 2.0, "token_weights": token_weights, "fused": False}
    return *loss.linear_cross_entropy(hidden, weight, bias, labels - 1, **settings, **sums), *sums.values()


def head_loss_in_jax(hidden, weight, bias, labels, token_weights):
    def losses(hidden, weight, bias):
        logits = 2 * jnp.tanh((hidden @ weight.T + bias) * 0.5 / 2)
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels - 1, len(weight))).sum(1)

    values, pull = jax.vjp(losses, hidden, weight, bias)
    return jax.lax.stop_gradient((values, *pull(token_weights)))


@torch.no_grad()
def merged(out, lse, other, other_lse):
    out, lse = out.detach(), lse.detach()
    merge.merge_(out, lse, other, other_lse, fused=False)
    return out, lse


def merged_in_jax(out, lse, other, other_lse):
    total = jnp.logaddexp(lse, other_lse)
    first, second = (jnp.exp(x - total).swapaxes(1, 2)[..., None] for x in (lse, other_lse))
    return jax.lax.stop_gradient((first * out + second * other, total))


@torch.no_grad()
def stepped(master, grad, mean, root, step):
    master, mean = master.detach(), mean.detach()
    square, scalar = root.square(), functools.partial(torch.tensor, dtype=torch.float64)
    settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 1e-3, "weight_decay": 0.2, "fused": False}
    flags = {"grad_scale": scalar(0.5), "skip": torch.tensor(False)}
    adamw.adamw_step_(master, grad, mean, square, step.double() + 1, None, **settings, **flags)
    return master, mean, square


def stepped_in_jax(master, grad, mean, root, step):
    transform = optax.adamw(0.1, 0.8, 0.9, 1e-3, weight_decay=0.2)
    state = optax.tree_utils.tree_set(transform.init(master), count=step, mu=mean, nu=root * root)
    update, (adam, *_) = transform.update(grad * 0.5, state, master)
    return jax.lax.stop_gradient((master + update, adam.mu, adam.nu))


QKV = "b t h*g d", "b t h d", "b t h d"
FPDT = {"chunk": 3, "window": 4, "softcap": 1.5}
KERNELS = {
    "norm": (lambda x, w: norm.rms_norm(x, w, 0.01, fused=False), lambda x, w: rms(x) * w, "b t d", "d"),
    "Gemma's norm": (
        lambda x, w: norm.rms_norm(x, w, 0.01, offset=1.0, round_first=False, fused=False),
        lambda x, w: rms(x) * (1 + w),
        *("b d", "d"),
    ),
    "SwiGLU": (functools.partial(glu.glu, fused=False), lambda gate, up: jax.nn.silu(gate) * up, "b d", "b d"),
    "fused GeGLU": (
        functools.partial(glu.glu, activation="gelu_tanh", fused=False),
        lambda x: jax.nn.gelu(jnp.split(x, 2, -1)[0]) * jnp.split(x, 2, -1)[1],
        "b 2*d",
    ),
    "rope": (functools.partial(rope.rope, fused=False), rotated, "b h t 2*d*parts", "b t 2*d", "b t 2*d"),
    "attention": (Attention.apply, attended, *QKV),
    "loss": (head_loss, head_loss_in_jax, "t d", "v d", "v", "t < v", "t"),
    "merge": (merged, merged_in_jax, "b t h d", "b h t", "b t h d", "b h t"),
    "adamw": (stepped, stepped_in_jax, "n", "n", "n", "n", "< 50"),
    "FPDT": (
        functools.partial(in_torch.fpdt_attention, **FPDT),
        functools.partial(in_jax.fpdt_attention, **FPDT),
        *QKV,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernels_plain_version_equals_the_formula_in_jax(name):
    assert check_function(*KERNELS[name], examples=12) < 1e-12


def test_equal_functions_pass_with_integers_and_dicts():
    def ours(x, labels):
        return {"loss": torch.nn.functional.cross_entropy(x, labels), "best": x.argmax(1)}

    def theirs(x, labels):
        return {"best": x.argmax(1), "loss": optax.softmax_cross_entropy_with_integer_labels(x, labels).mean()}

    assert check_function(ours, theirs, "rows classes", "rows < classes", sizes={"rows": 3}, examples=2) < 1e-14


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        slow("Result 0 differs.* by .*, at n=4", lambda x: x * x + 1e-8 * (len(x) > 3)),
        ("gradient of input 0 differs.*, at n=1", lambda x: x * jax.lax.stop_gradient(x)),
        slow("Result 0 differs.* in shape", lambda x: (x * x)[None]),
        slow("not finite", lambda x: x * jnp.nan),
        ("1 tensors, and JAX 2", lambda x: (x, x)),
    ],
)
def test_a_difference_is_found_and_shrunk(message, wrong):
    with pytest.raises(AssertionError, match=message):
        check_function(torch.square, wrong, "n")


def test_mistakes_are_named():
    for message, mistake in {
        "not 'a, b'": lambda: check_function(torch.sin, jnp.sin, "a, b"),
        "Did you mean 'rows'": lambda: check_function(torch.sin, jnp.sin, "rows", sizes={"row": 2}),
        "a pattern for each": lambda: check_function(torch.sin, jnp.sin),
        "nothing to compare": lambda: check_function(lambda x: None, jnp.sin, "n"),
    }.items():
        with pytest.raises(es.EquishardError, match=message):
            mistake()
