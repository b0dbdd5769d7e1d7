"""diffusers' transformers, shrunk, with inputs of three rows and an odd number of tokens."""

from typing import Any

import torch
from torch import nn

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
_IMAGES = _HEADS | {"sample_size": 5, "patch_size": 1, "in_channels": 4, "out_channels": 4, "num_layers": 2}
_PACKED = _HEADS | {"patch_size": 1, "in_channels": 4, "num_layers": 2, "joint_attention_dim": 6}
_VIDEOS = _HEADS | {"in_channels": 4, "out_channels": 4, "num_layers": 2}
_IMAGE, _VIDEO, _TOKENS, _TEXT = (4, 5, 5), (4, 3, 3, 3), (27, 4), (3, 6)

MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "DiTTransformer2DModel": (_IMAGES, {"hidden_states": _IMAGE, "class_labels": "numbers"}),
    "PixArtTransformer2DModel": (
        _IMAGES | {"cross_attention_dim": 16, "caption_channels": 6, "use_additional_conditions": False},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT, "encoder_attention_mask": "mask"},
    ),
    "SD3Transformer2DModel": (
        _IMAGES | {"joint_attention_dim": 6, "caption_projection_dim": 16, "pooled_projection_dim": 5},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT, "pooled_projections": (5,)},
    ),
    "SanaTransformer2DModel": (
        _IMAGES
        | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8, "cross_attention_dim": 16}
        | {"caption_channels": 6},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT},
    ),
    "AuraFlowTransformer2DModel": (
        {key: value for key, value in _IMAGES.items() if key != "num_layers"}
        | {"num_mmdit_layers": 2, "num_single_dit_layers": 2, "joint_attention_dim": 6, "caption_projection_dim": 16}
        | {"pos_embed_max_size": 25},
        {"hidden_states": _IMAGE, "encoder_hidden_states": _TEXT},
    ),
    "FluxTransformer2DModel": (
        _PACKED | {"num_single_layers": 2, "pooled_projection_dim": 5, "axes_dims_rope": (2, 2, 4)},
        {"hidden_states": _TOKENS, "encoder_hidden_states": _TEXT, "pooled_projections": (5,)},
    ),
    "QwenImageTransformer2DModel": (
        _PACKED | {"out_channels": 4, "axes_dims_rope": (2, 2, 4)},
        {"hidden_states": _TOKENS, "encoder_hidden_states": _TEXT, "encoder_hidden_states_mask": "mask"},
    ),
    "WanTransformer3DModel": (
        _VIDEOS | {"patch_size": (1, 1, 1), "attention_head_dim": 12, "text_dim": 6, "freq_dim": 8, "ffn_dim": 20},
        {"hidden_states": _VIDEO, "encoder_hidden_states": _TEXT},
    ),
    "CogVideoXTransformer3DModel": (
        _VIDEOS
        | {"time_embed_dim": 4, "text_embed_dim": 6, "patch_size": 1, "max_text_seq_length": 3}
        | {"sample_width": 3, "sample_height": 3, "sample_frames": 9},
        {"hidden_states": (3, 4, 3, 3), "encoder_hidden_states": _TEXT},
    ),
    "HunyuanVideoTransformer3DModel": (
        _VIDEOS
        | {"num_single_layers": 2, "num_refiner_layers": 1, "patch_size": 1, "guidance_embeds": False}
        | {"text_embed_dim": 6, "pooled_projection_dim": 5, "rope_axes_dim": (2, 2, 4)},
        {"hidden_states": _VIDEO, "encoder_hidden_states": _TEXT, "encoder_attention_mask": "mask"}
        | {"pooled_projections": (5,)},
    ),
    "LTXVideoTransformer3DModel": (
        _VIDEOS | {"cross_attention_dim": 16, "caption_channels": 6},
        {"hidden_states": _TOKENS, "encoder_hidden_states": _TEXT, "encoder_attention_mask": "mask"},
    ),
    "LatteTransformer3DModel": (
        _IMAGES
        | {"cross_attention_dim": 16, "caption_channels": 6, "video_length": 3, "norm_type": "ada_norm_single"}
        | {"num_embeds_ada_norm": 1000},
        {"hidden_states": (4, 3, 5, 5), "encoder_hidden_states": _TEXT},
    ),
}
"""By class: its settings, and the shape or the kind of one row of each input besides the time step."""

_ROWS = 3


def tiny_transformer(name: str) -> nn.Module:
    import diffusers

    torch.manual_seed(0)
    model = getattr(diffusers, name)(**MODELS[name][0])
    for module in model.modules():
        if hasattr(module, "dropout_prob"):  # of the class labels
            module.dropout_prob = 0
    with torch.no_grad():
        for parameter in model.parameters():  # many start as zeros, which would hide faults
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def batch_of(name: str) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(1)
    kinds = {"numbers": torch.arange(1, _ROWS + 1), "mask": torch.ones(_ROWS, _TEXT[0], dtype=torch.long).tril(1)}
    return {
        key: kinds[form] if isinstance(form, str) else torch.randn(_ROWS, *form, generator=generator)
        for key, form in (MODELS[name][1] | {"timestep": "numbers"}).items()
    }


def settings_of(name: str) -> dict[str, Any]:
    """The arguments that have no rows."""
    places = torch.arange(3.0 * _TOKENS[0]).view(-1, 3) % 5
    settings: dict[str, dict[str, Any]] = {
        "FluxTransformer2DModel": {"img_ids": places, "txt_ids": torch.zeros(_TEXT[0], 3)},
        "QwenImageTransformer2DModel": {"img_shapes": [(3, 3, 3)]},
        "LTXVideoTransformer3DModel": {"num_frames": 3, "height": 3, "width": 3},
    }
    return settings.get(name, {})
