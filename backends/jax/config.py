"""Reads the architecture of a Llama-family decoder from a Hugging Face config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from equishard.backends.jax.rope import Rope, read_rope
from equishard.errors import EquishardError
from equishard.layout import Shape
from equishard.records import check_choice, check_integer

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
"""Each known `model_type`, and what transformers assumes for the keys that its config leaves out."""


def layer_name(layer: int, name: str) -> str:
    return f"model.layers.{layer}.{name}"


@dataclass(frozen=True)
class Config:
    """A decoder's architecture. `windows` has an entry for each layer; `biased` names the linears with a bias."""

    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    key_value_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    biased: frozenset[str]
    head_norms: bool
    tied: bool
    padding_idx: int | None
    epsilon: float
    activation: str
    rope: Rope
    source: Mapping[str, Any] = field(compare=False, repr=False)

    @property
    def aliases(self) -> dict[str, str]:
        """Maps the second name of each tied weight to its first name."""
        return {HEAD: EMBEDDING} if self.tied else {}

    def block_shapes(self) -> dict[str, Shape]:
        queries, keys = self.heads * self.head_dim, self.key_value_heads * self.head_dim
        modules: dict[str, Shape] = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
            "input_layernorm": (self.hidden,),
            "post_attention_layernorm": (self.hidden,),
        }
        if self.head_norms:
            modules |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.split(".")[-1] in self.biased}
        return {f"{name}.weight": shape for name, shape in modules.items()} | biases

    def shapes(self) -> dict[str, Shape]:
        """Every parameter under its Hugging Face name; a tied one appears once."""
        table, block = (self.vocabulary, self.hidden), self.block_shapes()
        blocks = {layer_name(i, name): shape for i in range(len(self.windows)) for name, shape in block.items()}
        return {EMBEDDING: table, **blocks, NORM: (self.hidden,)} | ({} if self.tied else {HEAD: table})


def read_config(source: Any) -> Config:
    """The architecture in a config.json's content, or in a transformers config object."""
    source = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(source, Mapping):
        raise EquishardError(f"A decoder's config must be a dict as in config.json, not {type(source).__name__}.")
    family = source.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        raise EquishardError(
            f"The JAX backend knows the model types {', '.join(FAMILIES)}, not {family!r}. Use the torch backend."
        )
    unsupported = [key for key in ("attention_dropout", "quantization_config", "per_layer_config") if source.get(key)]
    if unsupported := unsupported + ["is_causal=false"] * (source.get("is_causal") is False):
        raise EquishardError(f"The JAX backend does not support the config's {unsupported[0]}. Use the torch backend.")
    try:
        return _read(family, FAMILIES[family] | dict(source), source)
    except KeyError as error:
        raise EquishardError(f"The model's config lacks {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise EquishardError(f"The model's config holds a value of the wrong kind: {error}.") from None


def _read(family: str, config: Mapping[str, Any], source: Mapping[str, Any]) -> Config:
    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        check_integer(f"The config's {key}", value, 1)
        return value

    vocabulary, hidden, heads = count("vocab_size"), count("hidden_size"), count("num_attention_heads")
    key_value_heads, head_dim = count("num_key_value_heads", heads), count("head_dim", hidden // heads)
    if heads % key_value_heads:
        raise EquishardError(f"num_key_value_heads ({key_value_heads}) must divide num_attention_heads ({heads}).")
    activation, epsilon = config.get("hidden_act", "silu"), float(config.get("rms_norm_eps", 1e-6))
    check_choice("In the JAX backend, hidden_act", activation, tuple(ACTIVATIONS))
    if not epsilon > 0:
        raise EquishardError(f"The config's rms_norm_eps must be positive, not {epsilon}.")
    padding = config.get("pad_token_id")
    if padding is not None and not -vocabulary <= padding < vocabulary:
        raise EquishardError(f"The config's pad_token_id ({padding}) must be below its vocab_size ({vocabulary}).")
    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.get("attention_bias"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family == "llama" and config.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return Config(
        vocabulary=vocabulary,
        hidden=hidden,
        intermediate=count("intermediate_size"),
        heads=heads,
        key_value_heads=key_value_heads,
        head_dim=head_dim,
        windows=_windows(family, config, count("num_hidden_layers")),
        biased=frozenset(biased),
        head_norms=family == "qwen3",
        tied=bool(config.get("tie_word_embeddings")),
        padding_idx=None if padding is None else padding % vocabulary,
        epsilon=epsilon,
        activation=activation,
        rope=read_rope(config, head_dim),
        source=dict(source),
    )


def _windows(family: str, config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    if family == "llama":
        return (None,) * layers
    window = config["sliding_window"] if family == "mistral" or config.get("use_sliding_window") else None
    if window is not None:
        check_integer("The config's sliding_window", window, 1)
    kinds = config.get("layer_types")
    if kinds is None:
        return tuple(window if family == "mistral" or i >= config["max_window_layers"] else None for i in range(layers))
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(kinds) != layers or not set(kinds) <= set(known):
        raise EquishardError(f"layer_types must give each of the {layers} layers one of {list(known)}, not {kinds}.")
    return tuple(known[kind] for kind in kinds)
