"""A model's weights and sizes, and how they follow from `config.json` for the common decoders."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equishard.cost.blocks import Block, Measurement, Weight, elements
from equishard.errors import EquishardError, suggest
from equishard.quantization import FROM_BITSANDBYTES, bitsandbytes_packing, format_of
from equishard.records import check_integer
from equishard.settings_file import read_settings

MAX_SIZE = 2**24  # for any one size in a config
MAX_COUNT = 4096  # of layers
_MAX_HEADS = 1024
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "num_key_value_heads": 4}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "granite": {},
    "smollm3": {"num_key_value_heads": 4, "tie_word_embeddings": True},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096},
    "qwen3": {"num_key_value_heads": 32, "use_sliding_window": False, "sliding_window": 4096, "head_dim": 128},
    "gemma": _GEMMA | {"num_key_value_heads": 16},
    "gemma2": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window": 4096, "sliding_window_pattern": 6},
    "phi3": {},
    "gpt2": {"tie_word_embeddings": True, "activation_function": "gelu_new"},
    "opt": {"tie_word_embeddings": True, "activation_function": "relu"},
}
"""The model types, with transformers' defaults for the keys that a config leaves out."""

_ALIASES = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "ffn_dim": "intermediate_size",
    "n_positions": "max_position_embeddings",
}
_SWITCHES = (
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window", "add_cross_attention", "enable_bias"),
    *("layer_norm_elementwise_affine", "do_layer_norm_before", "_remove_final_layer_norm"),
)
_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", None: "fp32"}


def read_config(name_or_path: str | os.PathLike[str]) -> Mapping[str, Any]:
    """The contents of the config of a hub name, a model's folder or a config file."""
    path = Path(name_or_path).expanduser()
    if not os.path.exists(path):
        from equishard.checkpoint.hub import locate  # slow to import

        path = locate(name_or_path, ["config.json"])
    if not os.path.isfile(path) and not os.path.isfile(path := path / "config.json"):
        raise EquishardError(f"{name_or_path} has no config.json. Give a Hugging Face model.")
    if not (config := read_settings(path)).get("model_type"):
        raise EquishardError(f'{path} has no model_type, such as "llama". Give the config of a Hugging Face model.')
    return config


def has_formulas(config: Mapping[str, Any]) -> bool:
    """Whether `Architecture.from_config` knows this config's model type."""
    return isinstance(family := config.get("model_type"), str) and family in FAMILIES


def stored_precision(config: Mapping[str, Any]) -> str:
    """The precision of a config's weights, apart from any that are quantised."""
    if (
        not isinstance(dtype := config.get("dtype") or config.get("torch_dtype"), str | None)
        or dtype not in _PRECISIONS
    ):
        raise EquishardError(f"The config's dtype must be float32, bfloat16 or float16, not {dtype!r}.")
    return _PRECISIONS[dtype]


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """The sizes and weights of a model, as the cost model needs them.

    Create one with `read` or `from_config`, or with `equishard.research.measuring.measure_architecture`.

    Args:
        family: the config's `model_type`.
        layers: the number of transformer blocks.
        hidden: the hidden size.
        embedding: the width of the token embedding and of the output head.
        vocabulary: the vocabulary size.
        heads: the number of query heads.
        key_value_heads: the number of KV heads.
        head_size: the width of one head.
        width: the intermediate size of the feed-forward layer, or of one expert.
        experts: experts per layer, or 0 for a dense model.
        chosen: experts per token.
        activation: the name of the activation function, or "gated".
        tied: True if the output head shares the embedding's weight.
        window: the size of the sliding window, or 0 for none.
        windowed: how many layers use the sliding window.
        positions: the number of learned position embeddings, which limits the context. None with RoPE.
        precision: the precision of the stored weights.
        root: the weights outside the blocks, in the model's order.
        block: the weights of one block, in the model's order. Of the largest, if they differ.
        blocks: each block, in the order in which they run. By default, `layers` times `block`.
        divisible_experts: False if expert parallelism does not take its experts.
        measured: None if formulas give the activations.
    """

    family: str
    layers: int
    hidden: int
    embedding: int
    vocabulary: int
    heads: int
    key_value_heads: int
    head_size: int
    width: int
    experts: int
    chosen: int
    activation: str
    tied: bool
    window: int
    windowed: int
    positions: int | None
    precision: str
    root: tuple[Weight, ...]
    block: tuple[Weight, ...]
    blocks: tuple[Block, ...] = ()
    measured: Measurement | None = None
    divisible_experts: bool = True

    def __post_init__(self) -> None:
        if not self.blocks:
            object.__setattr__(self, "blocks", (Block(self.block),) * self.layers)

    @functools.cached_property
    def runs(self) -> tuple[tuple[int, Block], ...]:
        """`blocks`, with each run of equal ones as (how many, the block)."""
        return tuple((len(list(run)), block) for block, run in itertools.groupby(self.blocks))

    @property
    def parameters(self) -> int:
        return elements(self.root) + sum(count * elements(block.weights) for count, block in self.runs)

    @property
    def trained_parameters(self) -> int:
        groups = [(1, self.root), *((count, block.weights) for count, block in self.runs)]
        return sum(count * elements([weight for weight in weights if weight.trained]) for count, weights in groups)

    @property
    def quantized_parameters(self) -> int:
        return sum(count * elements([w for w in block.weights if w.packing]) for count, block in self.runs)

    @property
    def expert_parameters(self) -> int:
        return sum(count * elements(block.experts) for count, block in self.runs)

    @property
    def splits_tokens(self) -> bool:
        """Whether Ulysses and FPDT take this model."""
        return not (self.measured and self.measured.unsplit)

    @property
    def is_chain(self) -> bool:
        """Whether pipelines are predicted: it is a plain causal language model that runs each block once."""
        return not self.measured or (self.measured.tiled_loss and all(block.calls == 1 for _, block in self.runs))

    @property
    def head_norms(self) -> bool:
        return self.family in ("qwen3", "gemma3_text")

    @property
    def output_norms(self) -> bool:
        """Whether attention and the feed-forward layer each have a norm after them too."""
        return self.family in ("gemma2", "gemma3_text")

    @property
    def capped(self) -> bool:
        """Whether attention scores have a soft cap, which torch's fused attention cannot apply."""
        return self.family == "gemma2"

    @classmethod
    def read(cls, name_or_path: str | os.PathLike[str]) -> "Architecture":
        """Read a model's config. No weights are read or fetched.

        Args:
            name_or_path: a hub name, a model's folder or a config file.
        """
        return cls.from_config(read_config(name_or_path))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """Describe the decoder that `config`, the contents of a config.json, defines."""
        family = config.get("model_type")
        if not isinstance(family, str) or family not in FAMILIES:
            raise EquishardError(
                f"The cost model has no formulas for the model type {family!r}. {suggest(family, FAMILIES)} "
                "`equishard plan` and equishard.research.measuring.measure_architecture measure any other."
            )
        precision = stored_precision(config)
        given = {_ALIASES.get(key, key): value for key, value in config.items() if value is not None}
        settings = _Settings(FAMILIES[family] | dict.fromkeys(config) | given)
        for key in _SWITCHES:
            if settings.get(key) not in (None, True, False):
                raise EquishardError(f"The config's {key} must be true or false, not {settings[key]!r}.")
        if settings.get("add_cross_attention"):
            raise EquishardError("The cost model does not know cross-attention.")
        hidden, heads = settings.size("hidden_size"), settings.size("num_attention_heads", maximum=_MAX_HEADS)
        layers, learned_positions = settings.size("num_hidden_layers", maximum=MAX_COUNT), family in ("gpt2", "opt")
        window = settings.size("sliding_window", 0) if settings.get("use_sliding_window", True) else 0
        sizes: dict[str, Any] = {
            "hidden": hidden,
            "embedding": settings.size("word_embed_proj_dim", hidden),
            "vocabulary": settings.size("vocab_size"),
            "heads": heads,
            "key_value_heads": settings.size("num_key_value_heads", heads),
            "head_size": settings.size("head_dim", hidden // heads or None),
            "width": settings.size("intermediate_size", 4 * hidden if family == "gpt2" else None),
            "experts": settings.size("num_local_experts") if family == "mixtral" else 0,
            "tied": bool(settings.get("tie_word_embeddings")),
            "positions": settings.size("max_position_embeddings") if learned_positions else None,
        }
        if heads % sizes["key_value_heads"]:
            raise EquishardError(f"The config's {heads} heads do not divide by its num_key_value_heads. Fix it.")
        root, block = {"gpt2": _gpt2, "opt": _opt}.get(family, _llama)(settings, **sizes)
        if quantization := config.get("quantization_config"):
            block = [_quantized(weight, format_of(quantization), family == "gpt2") for weight in block]
        table = sizes["vocabulary"], sizes["embedding"]
        head = [] if sizes["tied"] else [Weight(table, "vocabulary", table="head")]
        embedding = Weight(table, "vocabulary", end="first", table="embedding")
        return cls(
            family=family,
            layers=layers,
            chosen=settings.size("num_experts_per_tok") if sizes["experts"] else 1,
            activation=str(settings["activation_function"]) if learned_positions else "gated",
            window=window,
            windowed=_windowed(settings, layers) if window else 0,
            precision=precision,
            root=(Weight(table, "vocabulary", end="both") if sizes["tied"] else embedding, *root, *head),
            block=tuple(block),
            **sizes,
        )


class _Settings(dict[str, Any]):
    def size(self, key: str, default: int | None = None, maximum: int = MAX_SIZE) -> int:
        if self.get(key) is None and default is not None:
            return default
        check_integer(f"The config's {key}", self.get(key), 1)
        if self[key] > maximum:
            raise EquishardError(f"The config's {key} is {self[key]:,}, above the limit of {maximum:,}.")
        return self[key]


def _quantized(weight: Weight, format: str, transposed: bool) -> Weight:
    """bitsandbytes quantises a block's linear layers."""
    if format not in FROM_BITSANDBYTES:
        raise EquishardError(f"The cost model has no formulas for {format}. `equishard plan --lora` measures it.")
    if len(weight.shape) != 2 or weight.style is None:
        return weight
    packing = bitsandbytes_packing(format, weight.shape[::-1] if transposed else weight.shape, double=False)
    return dataclasses.replace(weight, trained=False, packing=packing)


def _windowed(settings: _Settings, layers: int) -> int:
    if isinstance(kinds := settings.get("layer_types"), list):
        return kinds.count("sliding_attention")
    if settings["model_type"] in ("qwen2", "qwen3"):
        return max(layers - settings.size("max_window_layers", 28), 0)
    return layers - layers // settings.size("sliding_window_pattern", layers + 1)


Weights = tuple[list[Weight], list[Weight]]
"""Those between the embedding and the head but outside the blocks, and those of a block."""


def _linear(outputs: int, inputs: int, style: str, bias: object, transposed: bool = False) -> list[Weight]:
    row = style in ("row", "attention_output")
    weight = Weight((inputs, outputs) if transposed else (outputs, inputs), style, int(row != transposed))
    return [weight, Weight((outputs,), None if row else style)] if bias else [weight]


def _llama(
    settings: _Settings,
    *,
    hidden: int,
    heads: int,
    key_value_heads: int,
    head_size: int,
    width: int,
    experts: int,
    **_: Any,
) -> Weights:
    family, query, key_value = settings["model_type"], heads * head_size, key_value_heads * head_size
    bias = settings.get("attention_bias") and family not in ("mistral", "mixtral", "qwen2", "phi3")
    mlp_bias = settings.get("mlp_bias") and family in ("llama", "granite", "smollm3")
    output, norm = _linear(hidden, query, "attention_output", bias), Weight((hidden,))
    if family == "phi3":
        block = output + _linear(query + 2 * key_value, hidden, "qkv", False)
        block += _linear(2 * width, hidden, "gate_up", False) + _linear(hidden, width, "row", False)
        return [norm], [*block, norm, norm]
    block = _linear(query, hidden, "query", bias or family == "qwen2")
    block += 2 * _linear(key_value, hidden, "key_value", bias or family == "qwen2") + output
    block += 2 * [Weight((head_size,), "partial")] if family in ("qwen3", "gemma3_text") else []
    if experts:
        block += [Weight((experts, hidden)), Weight((experts, 2 * width, hidden), "experts", 1, expert=True)]
        block += [Weight((experts, hidden, width), "experts", 2, expert=True)]
    else:
        block += 2 * _linear(width, hidden, "column", mlp_bias) + _linear(hidden, width, "row", mlp_bias)
    return [norm], block + [norm] * (4 if family in ("gemma2", "gemma3_text") else 2)


def _gpt2(settings: _Settings, *, hidden: int, width: int, positions: int, **_: Any) -> Weights:
    norm = 2 * [Weight((hidden,))]
    block = norm + _linear(3 * hidden, hidden, "qkv", True, True)
    block += _linear(hidden, hidden, "attention_output", True, True) + norm
    block += _linear(width, hidden, "column", True, True) + _linear(hidden, width, "row", True, True)
    return [Weight((positions, hidden), end="first"), *norm], block


def _opt(settings: _Settings, *, hidden: int, embedding: int, width: int, positions: int, **_: Any) -> Weights:
    bias = settings.get("enable_bias", True)
    norm = 2 * [Weight((hidden,))] if settings.get("layer_norm_elementwise_affine", True) else []
    root = [Weight((positions + 2, hidden), end="first")]
    root += [Weight((embedding, hidden)), Weight((hidden, embedding), end="first")] if embedding != hidden else []
    root += norm if settings.get("do_layer_norm_before", True) and not settings.get("_remove_final_layer_norm") else []
    block = 2 * _linear(hidden, hidden, "key_value", bias) + _linear(hidden, hidden, "query", bias)
    block += _linear(hidden, hidden, "attention_output", bias) + norm
    return root, block + _linear(width, hidden, "column", bias) + _linear(hidden, width, "row", bias) + norm
