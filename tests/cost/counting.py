"""Small models of the families that have no formulas, and real training steps to hold their predictions to."""

from unittest import mock

import transformers

from equishard.backends import torch as backend
from equishard.papers.measure import measure

_DECODER = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 4, "pad_token_id": 0}
_DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
_SETTINGS = {
    "llama": _DECODER,
    "gemma2": _DECODER | {"head_dim": 16},
    "olmo2": _DECODER,
    "cohere2": _DECODER | {"head_dim": 16, "sliding_window": 128},
    "gpt_neox": _DECODER,
    "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 8, "head_dim": 16},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 16},
    "deepseek_v3": _DECODER
    | _EXPERTS
    | _LATENT
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "lfm2": _DECODER | {"full_attn_idxs": [1, 3]},
    "bamba": _DECODER | _MAMBA | {"attn_layer_indices": [2]},
    "qwen3_next": _DECODER
    | _EXPERTS
    | _LINEAR
    | {"num_experts": 4, "shared_expert_intermediate_size": 32, "head_dim": 16, "linear_num_value_heads": 4},
    "mamba": {"vocab_size": 256, "hidden_size": 32, "state_size": 8, "num_hidden_layers": 2},
    "gemma3": {
        "text_config": _DECODER | {"head_dim": 16, "sliding_window": 128},
        "vision_config": _TOWER | {"image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
    },
}


def small(family, **changes):
    return {"model_type": family} | _SETTINGS[family] | changes


def count(config, plan, workload, lora=None):
    """On a rank: `measure`, for a model that may have an adapter, or its sizes in a config within its config."""

    def shard(model, plan, extensions, real=backend.shard):
        text = model.config.get_text_config()
        model.config.hidden_size, model.config.vocab_size = text.hidden_size, text.vocab_size
        if lora:
            import peft

            peft.get_peft_model(model, peft.LoraConfig(r=lora, target_modules="all-linear"))  # in place
        return real(model, plan, extensions)

    transformers.logging.set_verbosity_error()
    with mock.patch.object(backend, "shard", shard):
        return measure(config, plan, workload, steps=2, track=True)
