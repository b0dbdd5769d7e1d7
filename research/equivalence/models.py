"""Tiny models, described by dataclasses so that Hypothesis can print, compare and shrink them."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from equishard.research.equivalence.exact import Float64
from equishard.research.equivalence.trial import Batch

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "opt", "mixtral", "gemma2", "phi3", "qwen3_moe")
JAX_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gemma2", "gemma3_text", "mixtral", "qwen3_moe")
MIXTURES = ("mixtral", "qwen3_moe")
ROPES: dict[str, dict[str, float]] = {
    "default": {},
    "linear": {"factor": 2.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "dynamic": {"factor": 2.0},
}


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """A tiny transformers causal language model. A family ignores the fields that it has no setting for.

    Args:
        family: a `model_type` in `FAMILIES` or `JAX_FAMILIES`.
        layers: the number of transformer blocks.
        heads: the number of query heads.
        key_value_heads: the number of KV heads.
        head_dim: the width of one head.
        hidden: the hidden size, rounded up to a multiple of `heads` if the family needs that.
        intermediate: the width of the feed-forward layer.
        vocabulary: the vocabulary size.
        tied: tie the output head to the embedding.
        bias: give the linear layers biases.
        window: the size of a sliding window. Families that can mix layer types use it on every other layer.
        rope: the RoPE scaling, a key of `ROPES`.
        lora: the rank of peft adapters on every linear layer, or 0 for none.
        experts: the experts in each layer, of which a token goes to two.
        balancing: the coefficient of the balancing loss, or 0 for none.
    """

    family: str = "llama"
    layers: int = 2
    heads: int = 6
    key_value_heads: int = 2
    head_dim: int = 4
    hidden: int = 18
    intermediate: int = 23
    vocabulary: int = 29
    tied: bool = False
    bias: bool = True
    window: int | None = None
    rope: str = "default"
    lora: int = 0
    experts: int = 3
    balancing: float = 0.0

    def config(self) -> dict[str, Any]:
        family, divisible = self.family, self.hidden + -self.hidden % self.heads
        config = {"model_type": family, "vocab_size": self.vocabulary, "tie_word_embeddings": self.tied}
        config |= {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
        if family == "gpt2":
            config |= {"n_layer": self.layers, "n_head": self.heads, "n_embd": divisible, "n_inner": self.intermediate}
            return config | {"n_positions": 64, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
        config |= {"num_hidden_layers": self.layers, "num_attention_heads": self.heads, "hidden_size": divisible}
        config |= {"max_position_embeddings": 8 if self.rope == "dynamic" else 64}
        if family == "opt":
            config |= {"ffn_dim": self.intermediate, "word_embed_proj_dim": self.hidden, "enable_bias": self.bias}
            return config | {"dropout": 0.0, "max_position_embeddings": 64}
        config |= {"num_key_value_heads": self.key_value_heads, "head_dim": self.head_dim}
        config |= {"intermediate_size": self.intermediate}
        rope = {"rope_parameters": {"rope_type": self.rope, "rope_theta": 100.0, **ROPES[self.rope]}}
        kinds = [
            "full_attention" if index % 2 or not self.window else "sliding_attention" for index in range(self.layers)
        ]
        mixed = {"sliding_window": self.window, "layer_types": kinds}
        mistral = rope | {"hidden_size": self.hidden, "sliding_window": self.window}
        qwen = mistral | mixed | {"use_sliding_window": bool(self.window)}
        caps = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 3}
        gemma = mixed | caps | {"attention_bias": self.bias, "sliding_window": self.window or 64}
        ropes = {
            "full_attention": rope["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        }
        routing = {"num_experts_per_tok": 2, "router_aux_loss_coef": self.balancing}
        routing |= {"num_local_experts": self.experts, "output_router_logits": bool(self.balancing)}
        own: dict[str, dict[str, Any]] = {
            "llama": rope | {"attention_bias": self.bias, "mlp_bias": self.bias},
            "mistral": mistral,
            "qwen2": qwen,
            "qwen3": qwen | {"attention_bias": self.bias},
            "mixtral": mistral | routing,
            "qwen3_moe": mistral
            | routing
            | {"use_sliding_window": bool(self.window), "moe_intermediate_size": self.intermediate},
            "gemma2": gemma,
            "gemma3_text": gemma | {"attn_logit_softcapping": None, "rope_parameters": ropes},
            "phi3": {"sliding_window": self.window},
        }
        return config | own[family]

    def build(self) -> nn.Module:
        import transformers

        model = from_config(transformers.AutoConfig.for_model(**self.config()), transformers.AutoModelForCausalLM)
        if self.lora:
            import peft

            targets = ["q_proj", "v_proj", "o_proj"] if self.family in MIXTURES else "all-linear"
            settings = peft.LoraConfig(r=self.lora, target_modules=targets, fan_in_fan_out=self.family == "gpt2")
            model = peft.get_peft_model(model, settings).double()
        return model


@dataclass(frozen=True, kw_only=True)
class Network:
    """A plain `nn.Module` on which ranks take different paths. The `tensor_rules` for it are `Network.RULES`.

    Each row picks one expert, so some experts run on some ranks, or on none. One parameter is a scalar, one is never
    used, one is tied across blocks, and one block runs twice.

    Args:
        hidden: the hidden size.
        intermediate: the width of each block's feed-forward layer.
        vocabulary: the vocabulary size.
        experts: the number of experts that rows choose from.
        sparse: give the embedding sparse gradients.
        batch_norm: add a BatchNorm after the embedding.
        stateful: each block changes its state in forward, whatever its inputs: a count of calls, and the vector of a
            spectral norm. Its result depends on both.
    """

    RULES = {"up": "column", "down": "row"}  # noqa: RUF012

    hidden: int = 5
    intermediate: int = 9
    vocabulary: int = 11
    experts: int = 3
    sparse: bool = False
    batch_norm: bool = False
    stateful: bool = False

    def build(self) -> nn.Module:
        return _Network(self).double()


class _Stateful(nn.Module):
    """One buffer changes in place, one is replaced, and one attribute is a plain number."""

    calls: Tensor
    vector: Tensor

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight, self.sign = nn.Parameter(torch.eye(hidden)), 1
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))
        self.register_buffer("vector", torch.ones(hidden))

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            self.calls += 1
            self.vector = nn.functional.normalize(self.weight.T @ self.weight @ self.vector, dim=0)
        self.sign = -self.sign
        return x @ self.weight / (self.weight @ self.vector).norm() + self.sign / int(self.calls)


class _Block(nn.Module):
    def __init__(self, hidden: int, intermediate: int, stateful: bool) -> None:
        super().__init__()
        self.state = _Stateful(hidden) if stateful else nn.Identity()
        self.norm = nn.LayerNorm(hidden)
        self.up, self.down = nn.Linear(hidden, intermediate), nn.Linear(intermediate, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.state(self.norm(x))).tanh())


class _Network(nn.Module):
    def __init__(self, sizes: Network) -> None:
        super().__init__()
        self.embed = nn.Embedding(sizes.vocabulary, sizes.hidden, sparse=sizes.sparse)
        self.norm = nn.BatchNorm1d(sizes.hidden) if sizes.batch_norm else nn.Identity()
        first, second = (_Block(sizes.hidden, sizes.intermediate, sizes.stateful) for _ in range(2))
        second.norm.weight = first.norm.weight
        self.blocks = nn.ModuleList([first, second])
        self.experts = nn.ModuleList(nn.Linear(sizes.hidden, sizes.hidden) for _ in range(sizes.experts))
        self.gain, self.unused = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2, 3))
        self.head = nn.Linear(sizes.hidden, 2)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.blocks[0](self.norm(self.embed(input_ids).mT).mT)
        chosen = (input_ids[:, 0] % len(self.experts)).tolist()
        x = torch.stack([self.experts[expert](row) for expert, row in zip(chosen, x, strict=True)])
        return self.head(self.blocks[0](self.blocks[1](x))) * self.gain


def squared_error(model: nn.Module, output: Tensor, batch: Batch) -> Tensor:
    return (output - batch["input_ids"][..., None] % 2).square().mean()


def from_config(config: Any, auto: Any) -> nn.Module:
    """A float64 model in training mode, with RoPE's frequencies worked out in float64 too."""
    # Grouped experts take no float64, and transformers' SDPA path leaves out a soft cap.
    options = {"experts_implementation": "eager", "dtype": torch.float64}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    with Float64():
        return auto.from_config(copy.deepcopy(config), **options).double().train()


@torch.no_grad()
def randomise(model: nn.Module, seed: int) -> None:
    """Draw random weights, biases and norms included, because zero biases, unit norms and zero adapters hide bugs."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float64)
            if parameter.ndim > 1:
                parameter.copy_(noise / math.sqrt(max(*parameter.shape[-2:], 1)))
            else:
                parameter.copy_(0.2 * noise + (not name.endswith("bias")))
