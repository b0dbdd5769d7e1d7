"""Each family's transformer block on one device, as the parts before and after its attention.

`before` maps a chunk [rows, own tokens, hidden] to q, k and v, sharded by head. `after` maps the chunk and the
attention's output to the block's output.
"""

from collections.abc import Mapping

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.decoder.config import ACTIVATIONS, Config
from equishard.backends.jax.decoder.experts import mixture
from equishard.backends.jax.decoder.rope import rotate
from equishard.backends.jax.parallel import tensor
from equishard.backends.jax.parallel.collectives import copy_to
from equishard.backends.jax.parallel.ulysses import UlyssesExchange
from equishard.mesh import Mesh

Weights = Mapping[str, Array]
QKV = tuple[Array, Array, Array]

LAYER_NUMBER = "layer_number"
"""The key, beside a block's weights, of the number that GPT-2 can divide its scores by."""
COMPUTE_DTYPE = "compute_dtype"
"""The key of a zero in the dtype of the hidden states, which travel in a wider one beside the routing's sums."""


def norm(config: Config, weights: Weights, name: str, x: Array) -> Array:
    """The norm `name`: GPT-2's LayerNorm, Gemma's RMSNorm with 1 added to its weight, or Llama's RMSNorm."""
    y, weight = x.astype(accumulation_dtype(x.dtype)), weights[f"{name}.weight"]
    if config.gpt2:
        y -= y.mean(-1, keepdims=True)
    y *= lax.rsqrt((y * y).mean(-1, keepdims=True) + config.epsilon)
    if config.gpt2:
        return (y * weight + weights[f"{name}.bias"]).astype(x.dtype)
    if config.gemma:
        return (y * (1 + weight.astype(y.dtype))).astype(x.dtype)
    return (y.astype(x.dtype) * weight).astype(x.dtype)


def _linear(weights: Weights, name: str) -> tuple[Array, Array | None]:
    return weights[f"{name}.weight"], weights.get(f"{name}.bias")


def _conv1d(weights: Weights, name: str) -> tuple[Array, Array]:
    """GPT-2 stores its weights as [inputs, outputs]."""
    return weights[f"{name}.weight"].T, weights[f"{name}.bias"]


def _to_features(exchange: UlyssesExchange, out: Array) -> Array:
    return rearrange(exchange.to_tokens(out), "b t h d -> b t (h d)")


def llama_before(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, rotation: Array) -> QKV:
    x = copy_to(norm(config, weights, "input_layernorm", x), exchange.tensor)
    q, k, v = (
        rearrange(
            tensor.linear(x, *_linear(weights, f"self_attn.{name}_proj")), "b t (h d) -> b t h d", d=config.head_dim
        )
        for name in "qkv"
    )
    if config.head_norms:
        q, k = norm(config, weights, "self_attn.q_norm", q), norm(config, weights, "self_attn.k_norm", k)
    return exchange.to_heads(rotate(q, rotation), rotate(k, rotation), v)


def llama_after(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, out: Array) -> Array:
    def feed_forward(norm_name: str, x: Array) -> Array:
        y = copy_to(norm(config, weights, norm_name, x), exchange.tensor)
        gate, up = (tensor.linear(y, *_linear(weights, f"mlp.{name}_proj")) for name in ("gate", "up"))
        y = ACTIVATIONS[config.activation](gate) * up
        return tensor.row_linear(y, *_linear(weights, "mlp.down_proj"), axis=exchange.tensor)

    out = tensor.row_linear(_to_features(exchange, out), *_linear(weights, "self_attn.o_proj"), axis=exchange.tensor)
    if config.gemma:  # it also normalises each branch's output
        x += norm(config, weights, "post_attention_layernorm", out)
        return x + norm(config, weights, "post_feedforward_layernorm", feed_forward("pre_feedforward_layernorm", x))
    x += out
    return x + feed_forward("post_attention_layernorm", x)


def mixture_before(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, rotation: Array) -> QKV:
    return llama_before(config, exchange, weights, _hidden(config, weights, x), rotation)


def mixture_after(
    mesh: Mesh, config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, out: Array
) -> Array:
    """For a balancing loss, `x` has each token's picks and probabilities so far as features after the hidden ones."""
    hidden, routing = _hidden(config, weights, x), x[..., config.hidden :]
    hidden += tensor.row_linear(
        _to_features(exchange, out), *_linear(weights, "self_attn.o_proj"), axis=exchange.tensor
    )
    y, own = mixture(config, mesh, exchange.tensor, weights, norm(config, weights, "post_attention_layernorm", hidden))
    return jnp.concatenate([hidden + y, routing + own], -1) if routing.size else hidden + y


def _hidden(config: Config, weights: Weights, x: Array) -> Array:
    return x[..., : config.hidden].astype(weights[COMPUTE_DTYPE].dtype)


def gpt2_before(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, rotation: Array) -> QKV:
    x = norm(config, weights, "ln_1", x)
    fused = tensor.column_linear(x, *_conv1d(weights, "attn.c_attn"), axis=exchange.tensor)
    q, k, v = rearrange(fused, "b t (part h d) -> part b t h d", part=3, d=config.head_dim)
    if config.scale_by_layer:
        q = jnp.divide(q, weights[LAYER_NUMBER]).astype(q.dtype)
    return exchange.to_heads(q, k, v)


def gpt2_after(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, out: Array) -> Array:
    x += tensor.row_linear(_to_features(exchange, out), *_conv1d(weights, "attn.c_proj"), axis=exchange.tensor)
    y = tensor.column_linear(norm(config, weights, "ln_2", x), *_conv1d(weights, "mlp.c_fc"), axis=exchange.tensor)
    y = ACTIVATIONS[config.activation](y)
    return x + tensor.row_linear(y, *_conv1d(weights, "mlp.c_proj"), axis=exchange.tensor)
