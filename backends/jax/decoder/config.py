"""Reads the architecture of a decoder from a Hugging Face config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax

from equishard.backends.jax.decoder.rope import NO_ROPE, Rope, read_gemma3_ropes, read_rope
from equishard.errors import EquishardError
from equishard.layout import Shape
from equishard.records import check_choice, check_integer

HEAD, POSITIONS = "lm_head.weight", "transformer.wpe.weight"
ROUTER, GATE_UP, DOWN = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
}

_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mixtral": {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3_moe": _QWEN
    | {"num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8},
    "gemma2": _GEMMA | {"max_position_embeddings": 8192, "final_logit_softcapping": 30, "attn_logit_softcapping": 50},
    "gemma3_text": _GEMMA | {"max_position_embeddings": 131072},
    "gpt2": {
        "n_positions": 1024,
        "tie_word_embeddings": True,
        "attn_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "resid_pdrop": 0.1,
    },
}
"""Each known `model_type`, and what transformers assumes for the keys that its config leaves out."""


_GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
"""GPT-2's own names for the usual keys. transformers takes either."""
_UNSUPPORTED = (
    "quantization_config",
    "per_layer_config",
    "use_bidirectional_attention",
    "add_cross_attention",
    "mlp_only_layers",
)
_DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "router_jitter_noise")


@dataclass(frozen=True)
class Experts:
    """A token goes to `chosen` of `count` experts, whose weights add up to 1 with `normalise`.

    `balancing` is the coefficient of the balancing loss, or None if the loss has no such term.
    """

    count: int
    chosen: int
    normalise: bool
    balancing: float | None


@dataclass(frozen=True)
class Config:
    """A decoder's architecture.

    Attributes:
        windows, ropes: an entry for each layer.
        biased: the linears that have a bias.
        positions: the rows of a table of learned positions, or None with RoPE.
        scale: multiplies the attention scores. With `scale_by_layer`, layer i also divides them by i + 1.
        dropout: the keys under which the config asks for dropout, which this decoder does not have.
    """

    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    key_value_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    ropes: tuple[Rope, ...]
    tied: bool
    epsilon: float
    activation: str
    scale: float
    dropout: tuple[str, ...]
    source: Mapping[str, Any] = field(compare=False, repr=False)
    biased: frozenset[str] = frozenset()
    head_norms: bool = False
    padding_idx: int | None = None
    positions: int | None = None
    scale_by_layer: bool = False
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    experts: Experts | None = None

    @property
    def gpt2(self) -> bool:
        return self.family == "gpt2"

    @property
    def gemma(self) -> bool:
        return self.family.startswith("gemma")

    @property
    def prefix(self) -> str:
        """What every name but the head's starts with."""
        return "transformer." if self.gpt2 else "model."

    @property
    def embedding(self) -> str:
        return "transformer.wte.weight" if self.gpt2 else "model.embed_tokens.weight"

    @property
    def final_norm(self) -> str:
        return "transformer.ln_f" if self.gpt2 else "model.norm"

    def layer_name(self, layer: int, name: str) -> str:
        return f"{self.prefix}{'h' if self.gpt2 else 'layers'}.{layer}.{name}"

    @property
    def aliases(self) -> dict[str, str]:
        """Maps the second name of each tied weight to its first name."""
        return {HEAD: self.embedding} if self.tied else {}

    def block_shapes(self) -> dict[str, Shape]:
        if self.gpt2:
            return _with_biases(
                {
                    "ln_1": (self.hidden,),
                    "attn.c_attn": (self.hidden, 3 * self.hidden),
                    "attn.c_proj": (self.hidden, self.hidden),
                    "ln_2": (self.hidden,),
                    "mlp.c_fc": (self.hidden, self.intermediate),
                    "mlp.c_proj": (self.intermediate, self.hidden),
                }
            )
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
        if self.gemma:
            modules |= {"pre_feedforward_layernorm": (self.hidden,), "post_feedforward_layernorm": (self.hidden,)}
        if self.head_norms:
            modules |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        biases = {f"{name}.bias": shape[:1] for name, shape in modules.items() if name.split(".")[-1] in self.biased}
        shapes = {f"{name}.weight": shape for name, shape in modules.items()} | biases
        if self.experts is None:
            return shapes
        count = self.experts.count
        return {name: shape for name, shape in shapes.items() if not name.startswith("mlp.")} | {
            ROUTER: (count, self.hidden),
            GATE_UP: (count, 2 * self.intermediate, self.hidden),
            DOWN: (count, self.hidden, self.intermediate),
        }

    def outer_shapes(self) -> dict[str, Shape]:
        """The parameters outside the blocks; a tied one appears once."""
        table = (self.vocabulary, self.hidden)
        if self.positions:
            others = {POSITIONS: (self.positions, self.hidden)} | _with_biases({self.final_norm: (self.hidden,)})
        else:
            others = {f"{self.final_norm}.weight": (self.hidden,)}
        return {self.embedding: table, **others} | ({} if self.tied else {HEAD: table})

    def shapes(self) -> dict[str, Shape]:
        """Every parameter under its Hugging Face name; a tied one appears once."""
        outer, block = self.outer_shapes(), self.block_shapes()
        blocks = {self.layer_name(i, name): shape for i in range(len(self.windows)) for name, shape in block.items()}
        return {self.embedding: outer[self.embedding]} | blocks | outer


def _with_biases(modules: Mapping[str, Shape]) -> dict[str, Shape]:
    weights = {f"{name}.weight": shape for name, shape in modules.items()}
    return weights | {f"{name}.bias": shape[-1:] for name, shape in modules.items()}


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
    unsupported = [key for key in _UNSUPPORTED if source.get(key)]
    if unsupported := unsupported + ["is_causal=false"] * (source.get("is_causal") is False):
        raise EquishardError(f"The JAX backend does not support the config's {unsupported[0]}. Use the torch backend.")
    try:
        config = FAMILIES[family] | dict(source)
        common: dict[str, Any] = {
            "family": family,
            "vocabulary": _count(config, "vocab_size"),
            "tied": bool(config.get("tie_word_embeddings")),
            "dropout": tuple(key for key in _DROPOUTS if config.get(key)),
            "source": dict(source),
        }
        return Config(**common, **(_read_gpt2(config) if family == "gpt2" else _read_llama(family, config)))
    except KeyError as error:
        raise EquishardError(f"The model's config lacks {error}. Add it.") from None
    except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise EquishardError(f"The model's config holds a value of the wrong kind: {error}.") from None


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key) or default
    check_integer(f"The config's {key}", value, 1)
    return value


def _positive(config: Mapping[str, Any], key: str, default: float | None = None) -> float:
    if not (value := float(config.get(key, default))) > 0:
        raise EquishardError(f"The config's {key} must be positive, not {value}.")
    return value


def _softcap(config: Mapping[str, Any], key: str) -> float | None:
    return None if config.get(key) is None else _positive(config, key)


def _activation(config: Mapping[str, Any], key: str, default: str) -> str:
    check_choice(f"In the JAX backend, {key}", config.get(key, default), tuple(ACTIVATIONS))
    return config.get(key, default)


def _read_gpt2(config: dict[str, Any]) -> dict[str, Any]:
    config = config | {own: config[usual] for usual, own in _GPT2_KEYS.items() if usual in config}
    hidden, heads, layers, positions = (_count(config, key) for key in _GPT2_KEYS.values())
    if hidden % heads:
        raise EquishardError(f"n_head ({heads}) must divide n_embd ({hidden}).")
    return {
        "hidden": hidden,
        "intermediate": _count(config, "n_inner", 4 * hidden),
        "heads": heads,
        "key_value_heads": heads,
        "head_dim": hidden // heads,
        "windows": (None,) * layers,
        "ropes": (NO_ROPE,) * layers,
        "positions": positions,
        "epsilon": _positive(config, "layer_norm_epsilon", 1e-5),
        "activation": _activation(config, "activation_function", "gelu_new"),
        "scale": (hidden // heads) ** -0.5 if config.get("scale_attn_weights", True) else 1.0,
        "scale_by_layer": bool(config.get("scale_attn_by_inverse_layer_idx")),
    }


def _read_llama(family: str, config: dict[str, Any]) -> dict[str, Any]:
    """Llama and the families that vary it."""
    vocabulary, hidden, heads = (_count(config, key) for key in ("vocab_size", "hidden_size", "num_attention_heads"))
    key_value_heads = _count(config, "num_key_value_heads", heads)
    head_dim, gemma = _count(config, "head_dim", hidden // heads), family.startswith("gemma")
    if heads % key_value_heads:
        raise EquishardError(f"num_key_value_heads ({key_value_heads}) must divide num_attention_heads ({heads}).")
    padding = config.get("pad_token_id")
    if padding is not None and not -vocabulary <= padding < vocabulary:
        raise EquishardError(f"The config's pad_token_id ({padding}) must be below its vocab_size ({vocabulary}).")
    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family not in ("mistral", "mixtral", "qwen2") and config.get("attention_bias"):
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family == "llama" and config.get("mlp_bias"):
        biased |= {"gate_proj", "up_proj", "down_proj"}
    windows = _windows(family, config, _count(config, "num_hidden_layers"))
    full, sliding = (
        read_gemma3_ropes(config, head_dim) if family == "gemma3_text" else [read_rope(config, head_dim)] * 2
    )
    return {
        "hidden": hidden,
        "intermediate": _count(config, "moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"),
        "experts": _read_experts(family, config) if family in ("mixtral", "qwen3_moe") else None,
        "heads": heads,
        "key_value_heads": key_value_heads,
        "head_dim": head_dim,
        "windows": windows,
        "ropes": tuple(sliding if window else full for window in windows),
        "biased": frozenset(biased),
        "head_norms": family in ("qwen3", "qwen3_moe", "gemma3_text"),
        "padding_idx": None if padding is None else padding % vocabulary,
        "epsilon": _positive(config, "rms_norm_eps", 1e-6),
        "activation": _activation(config, "hidden_activation" if gemma else "hidden_act", "silu"),
        "scale": (_positive(config, "query_pre_attn_scalar") if gemma else head_dim) ** -0.5,
        # Gemma 3's config has this key too, but transformers does not apply it.
        "attention_softcap": _softcap(config, "attn_logit_softcapping") if family == "gemma2" else None,
        "logit_softcap": _softcap(config, "final_logit_softcapping") if gemma else None,
    }


def _read_experts(family: str, config: Mapping[str, Any]) -> Experts:
    count, chosen = _count(config, "num_local_experts", config["num_experts"]), _count(config, "num_experts_per_tok")
    if chosen > count:
        raise EquishardError(f"The config's num_experts_per_tok ({chosen}) exceeds its {count} experts.")
    if config.get("decoder_sparse_step", 1) != 1:
        raise EquishardError("The JAX backend needs experts in every layer of a mixture. Use the torch backend.")
    balancing = float(config.get("router_aux_loss_coef", 0.001)) if config.get("output_router_logits") else None
    return Experts(count, chosen, family == "mixtral" or bool(config.get("norm_topk_prob")), balancing)


def _windows(family: str, config: Mapping[str, Any], layers: int) -> tuple[int | None, ...]:
    if family == "llama":
        return (None,) * layers
    qwen = family.startswith("qwen")
    window = config["sliding_window"] if not qwen or config.get("use_sliding_window") else None
    if window is not None:
        check_integer("The config's sliding_window", window, 1)
    kinds = config.get("layer_types")
    if kinds is None and family.startswith("gemma"):
        period = 2 if family == "gemma2" else _count(config, "sliding_window_pattern", 6)
        kinds = ["sliding_attention" if (i + 1) % period else "full_attention" for i in range(layers)]
    if kinds is None:
        return tuple(
            window if family not in ("qwen2", "qwen3") or i >= config["max_window_layers"] else None
            for i in range(layers)
        )
    known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if len(kinds) != layers or not set(kinds) <= set(known):
        raise EquishardError(f"layer_types must give each of the {layers} layers one of {list(known)}, not {kinds}.")
    return tuple(known[kind] for kind in kinds)
