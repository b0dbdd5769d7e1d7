"""Tiny models of any causal family, made by shrinking the sizes in its default config."""

from typing import Any

import torch
from torch import nn

VOCABULARY, LAYERS, _MOST_PARAMETERS = 101, 4, 8_000_000

_SIZES = {
    "vocabulary": (VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    "hidden": (64, "hidden_size n_embd d_model dim word_embed_proj_dim embedding_size embed_dim"),
    "recurrent width": (64, "lru_width attention_hidden_size"),
    "feed-forward": (48, "intermediate_size ffn_dim n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_ff dff"),
    "dense feed-forward": (48, "intermediate_size_mlp shared_intermediate_size dense_intermediate_size"),
    "expert": (32, "moe_intermediate_size expert_ffn_hidden_size"),
    "shared expert": (32, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    "head": (16, "head_dim global_head_dim kv_channels v_head_dim index_head_dim"),
    "recurrent head": (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim"),
    "latent": (16, "kv_lora_rank q_lora_rank hidden_size_per_layer_input"),
    "rotary": (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    "state": (8, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads"),
    "window": (6, "sliding_window attention_chunk_size floor_scale"),
    "layers": (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    "heads": (4, "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads"),
    "recurrent heads": (4, "linear_num_value_heads linear_num_heads"),
    "experts": (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    "pairs": (
        2,
        "num_key_value_heads linear_num_key_heads num_experts_per_tok num_experts_per_token moe_k eos_token_id",
    ),
    "groups": (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers bos_token_id"),
    "none": (0, "pad_token_id num_kv_shared_layers"),
}
_SET_EVEN_IF_NONE = ("num_key_value_heads", "pad_token_id", "num_experts_per_tok")
_HYBRID = ["linear_attention", "full_attention"] * 2
_OWN: dict[str, dict[str, Any]] = {
    "falcon_h1": {"mamba_d_ssm": 128},
    "mamba2": {"num_heads": 8},
    "kimi_linear": {"layer_types": _HYBRID},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma4_text": {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2},
    "llama4_text": {"no_rope_layer_interval": 2, "layer_types": ["chunked_attention", "full_attention"] * 2},
}
"""What the general shrinking gets wrong, or would leave out of a model of four layers."""


def causal_families() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def encoder_families() -> list[str]:
    """Those that have a masked language model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_MASKED_LM_MAPPING_NAMES)


def tiny_config(family: str, **changes: Any) -> Any:
    """Without dropout. Raises `LookupError` for a family whose text model has a config of its own."""
    import transformers

    default = transformers.AutoConfig.for_model(family)
    if default.get_text_config(decoder=True) is not default:
        raise LookupError("its config is made of several")
    given, settings = default.to_dict(), dict[str, Any]()
    for size, names in _SIZES.values():
        settings |= {
            n: size for n in names.split() if given.get(n) is not None or (n in given and n in _SET_EVEN_IF_NONE)
        }
    if "kv_lora_rank" in given:  # latent attention has a key for each head, and derives the head size
        settings = {name: size for name, size in settings.items() if name != "head_dim"} | {"num_key_value_heads": 4}
    for name, value in given.items():
        if "type" in name and isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
            settings[name] = (list(dict.fromkeys(value)) * LAYERS)[:LAYERS]
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            settings[name] = 0.0
    settings |= {"is_decoder": True} if "is_decoder" in given else {}
    config = transformers.AutoConfig.for_model(family, **settings | _OWN.get(family, {}) | changes)
    config.use_cache = False
    return config


def tiny_model(family: str, dtype: torch.dtype = torch.float32, masked: bool = False, **changes: Any) -> nn.Module:
    """In training mode, with noise on every weight, since zeros and ones hide faults."""
    import transformers

    auto: Any = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    config = tiny_config(family, **changes)
    if masked and getattr(config, "is_decoder", False):
        config.is_decoder = False
    options = {"experts_implementation": "eager"} if dtype == torch.float64 else {}  # grouped products take no float64
    options |= {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise LookupError("it has sizes that are not shrunk")
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(config, **options).to(dtype).train()
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model
