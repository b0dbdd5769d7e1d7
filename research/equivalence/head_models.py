"""Tiny transformers models with heads other than a causal language model's."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from equishard.records import check_choice
from equishard.research.equivalence.heads import auto_class
from equishard.research.equivalence.models import from_config
from equishard.research.equivalence.own_model import without_dropout

HEAD_FAMILIES = {
    "masked-lm": ("bert",),
    "seq2seq": ("t5", "bart"),
    "token-classification": ("bert", "llama"),
    "sequence-classification": ("bert", "llama", "bart"),
    "question-answering": ("bert", "llama"),
    "multiple-choice": ("bert",),
    "speech": ("whisper",),
    "vision-language": ("llava", "qwen2_vl"),
}
_HEAD_DIM = 8


@dataclass(frozen=True, kw_only=True)
class Head:
    """A tiny transformers model that is trained on its own `.loss`.

    Args:
        kind: the head, a key of `HEAD_FAMILIES`.
        family: one of that head's `model_type`s there.
        layers: the number of blocks in each stack.
        heads: the number of attention heads.
        intermediate: the width of the feed-forward layer.
        vocabulary: the vocabulary size, at least 8.
        labels: the number of classes. With 1, sequence classification is regression.
    """

    kind: str = "seq2seq"
    family: str = "t5"
    layers: int = 1
    heads: int = 2
    intermediate: int = 11
    vocabulary: int = 19
    labels: int = 3

    def __post_init__(self) -> None:
        check_choice("Head.kind", self.kind, tuple(HEAD_FAMILIES))
        check_choice("Head.family", self.family, HEAD_FAMILIES[self.kind])

    def config(self) -> dict[str, Any]:
        hidden = self.heads * _HEAD_DIM
        tokens = {"vocab_size": self.vocabulary, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
        blocks = {"num_hidden_layers": self.layers, "num_attention_heads": self.heads, "hidden_size": hidden}
        blocks |= {"intermediate_size": self.intermediate}
        text = tokens | blocks | {"max_position_embeddings": 64}
        pair = tokens | {"d_model": hidden, "decoder_start_token_id": 1}
        sizes = {"layers": self.layers, "attention_heads": self.heads, "ffn_dim": self.intermediate}
        sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        patches = {"depth": self.layers, "num_heads": self.heads, "embed_dim": hidden, "mlp_ratio": 1, "patch_size": 2}
        own: dict[str, dict[str, Any]] = {
            "bert": text,
            "llama": text,
            "t5": pair | {"num_layers": self.layers, "num_heads": self.heads, "d_kv": 4, "d_ff": self.intermediate},
            "bart": pair | sides | {"max_position_embeddings": 64},
            "whisper": pair | sides | {"num_mel_bins": 5, "max_source_positions": 6, "max_target_positions": 64},
            "llava": {
                "text_config": text | {"model_type": "llama"},
                "vision_config": blocks | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 2},
                "image_token_index": 4,
                "vision_feature_layer": -1,
            },
            "qwen2_vl": {
                "text_config": text | {"num_key_value_heads": self.heads, "rope_parameters": rope},
                "vision_config": patches | {"hidden_size": hidden},
                **{
                    f"{name}_token_id": 4 + i for i, name in enumerate(("image", "video", "vision_start", "vision_end"))
                },
            },
        }
        classes = {"num_labels": self.labels} if self.kind.endswith("classification") else {}
        return {"model_type": self.family} | own[self.family] | classes

    def build(self) -> nn.Module:
        import transformers

        return without_dropout(from_config(transformers.AutoConfig.for_model(**self.config()), auto_class(self.kind)))
