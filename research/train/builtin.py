"""The model and the text that need no download."""

import json
from pathlib import Path

import numpy as np

from equishard.research.data.tokens import BYTE_VOCABULARY, byte_tokenizer

HIDDEN, WIDTH, LAYERS, HEADS, KEY_VALUE_HEADS = 128, 256, 2, 8, 4


def write_model(folder: Path, seed: int) -> Path:
    """A small Llama over bytes. numpy draws its weights, so that both backends start from the same ones."""
    from safetensors.numpy import save_file

    key_value = HIDDEN // HEADS * KEY_VALUE_HEADS
    block = {
        "input_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HIDDEN, HIDDEN),
        "self_attn.k_proj": (key_value, HIDDEN),
        "self_attn.v_proj": (key_value, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (WIDTH, HIDDEN),
        "mlp.up_proj": (WIDTH, HIDDEN),
        "mlp.down_proj": (HIDDEN, WIDTH),
    }
    shapes = {"embed_tokens": (BYTE_VOCABULARY, HIDDEN), "norm": (HIDDEN,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in block.items()}
    rng = np.random.default_rng(seed)
    weights = {
        f"model.{name}.weight": (rng.normal(0, 0.02, shape) if len(shape) == 2 else np.ones(shape)).astype(np.float32)
        for name, shape in shapes.items()
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": BYTE_VOCABULARY,
        "bos_token_id": None,
        "eos_token_id": BYTE_VOCABULARY - 1,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_VALUE_HEADS,
        "max_position_embeddings": 2**20,
        "tie_word_embeddings": True,
    }
    byte_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_text(path: Path) -> Path:
    """The topics of Python's own `help()`."""
    from pydoc_data.topics import topics

    path.write_text("\n".join(text for _, text in sorted(topics.items())), encoding="utf-8")
    return path
