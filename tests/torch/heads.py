"""Shrunk transformers models of every kind of head, and batches in which the rows have unequal label counts."""

import torch
import transformers as hf

from tests.torch.support import randomise

VOCABULARY, TOKENS, IMAGE = 61, 10, 60
_SIZES = {
    VOCABULARY: "vocab_size decoder_vocab_size",
    32: "hidden_size d_model dim embedding_size pooler_hidden_size output_hidden_size projection_dim",
    24: "intermediate_size d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim",
    8: "head_dim d_kv num_mel_bins input_feat_per_channel",
    4: "num_attention_heads num_heads n_heads encoder_attention_heads decoder_attention_heads num_key_value_heads",
    2: "num_hidden_layers num_layers num_decoder_layers n_layers encoder_layers decoder_layers eos_token_id",
    1: "bos_token_id decoder_start_token_id",
    0: "pad_token_id",
}
_WAVES = {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "num_conv_pos_embeddings": 4}
_WAVES |= {"num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
_SPECIAL = {
    "llama": {"classifier_dropout": 0.0},
    "t5": {"decoder_start_token_id": 0},
    "whisper": {"max_source_positions": 10, "begin_suppress_tokens": None},
    "speech_to_text": {"conv_channels": 16},
    "wav2vec2": _WAVES,
    "hubert": _WAVES | {"ctc_loss_reduction": "mean"},
    "wavlm": _WAVES,
    "data2vec-audio": _WAVES | {"ctc_loss_reduction": "mean"},
    "vit": {"image_size": 8, "patch_size": 4},
    "vit_mae": {"image_size": 8, "patch_size": 2, "decoder_hidden_size": 16, "decoder_num_hidden_layers": 1},
}
ENCODERS = ["bert", "roberta", "distilbert", "electra", "albert"]
FAMILIES = {
    "Seq2SeqLM": ["t5", "bart", "mt5", "mbart", "pegasus", "marian"],
    "MaskedLM": ENCODERS,
    "TokenClassification": [*ENCODERS, "llama"],
    "SequenceClassification": [*ENCODERS, "llama"],
    "QuestionAnswering": [*ENCODERS, "llama"],
    "SpeechSeq2Seq": ["whisper", "speech_to_text"],
    "CTC": ["wav2vec2", "hubert", "wavlm", "data2vec-audio"],
    "ImageTextToText": ["llava", "qwen2_vl", "qwen2_5_vl", "vipllava", "gemma3"],
}


def shrunk(family, **changes):
    defaults = hf.AutoConfig.for_model(family).to_dict()
    settings = {name: size for size, names in _SIZES.items() for name in names.split() if name in defaults}
    settings |= {name: 0.0 for name, value in defaults.items() if "drop" in name and isinstance(value, float)}
    return hf.AutoConfig.for_model(family, **(settings | _SPECIAL.get(family, {}) | changes))


def _vision_language(family):
    if family.startswith("qwen"):
        vision = {"depth": 1, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "hidden_size": 32}
        vision |= {"embed_dim": 16} if family == "qwen2_vl" else {"out_hidden_size": 32, "intermediate_size": 8}
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        text = shrunk(f"{family}_text", rope_parameters=rope).to_dict()
        tokens = {"image_token_id": IMAGE, "video_token_id": 59, "vision_start_token_id": 58}
        return hf.AutoConfig.for_model(family, vision_config=vision, text_config=text, **tokens)
    tower = shrunk("siglip_vision_model" if family == "gemma3" else "clip_vision_model", image_size=4, patch_size=2)
    text = shrunk("gemma3_text" if family == "gemma3" else "llama")
    extra = {"gemma3": {"mm_tokens_per_image": 4}, "vipllava": {"vision_feature_layers": [-1, -2]}}.get(family, {})
    return hf.AutoConfig.for_model(family, vision_config=tower, text_config=text, image_token_index=IMAGE, **extra)


def build_head(kind, family, **changes):
    config = _vision_language(family) if kind == "ImageTextToText" else shrunk(family, **changes)
    return randomise(getattr(hf, f"AutoModelFor{kind}").from_config(config).double()).train()


def head_batch(kind, family, rows=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(3, 57, (2, rows, TOKENS), generator=generator)
    unlabelled = torch.arange(TOKENS) >= 2 + 2 * (torch.arange(rows)[:, None] % 5)

    def randn(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    if kind == "SequenceClassification":
        return {"input_ids": ids, "labels": (labels[:, 0] % 2).masked_fill(torch.arange(rows) == 1, -100)}
    if kind == "QuestionAnswering":  # a position past the end is ignored, so the two losses count other rows
        starts, ends = labels[:, 0] % TOKENS, labels[:, 1] % TOKENS
        starts[0], ends[-1] = 99, 99
        return {"input_ids": ids, "start_positions": starts, "end_positions": ends}
    labels = (labels % 2 if kind == "TokenClassification" else labels).masked_fill(unlabelled, -100)
    if kind == "SpeechSeq2Seq":
        return {"input_features": randn(rows, 8, 20) if family == "whisper" else randn(rows, 20, 8), "labels": labels}
    if kind == "CTC":
        return {"input_values": randn(rows, 100), "labels": labels}
    if kind != "ImageTextToText":
        return {"input_ids": ids, "labels": labels}
    # Row 0 has two images and row 1 has one. Qwen's are of two sizes.
    places = [(0, 1, 4), (0, 6, 2), (1, 2, 4)] if family.startswith("qwen") else [(0, 1, 4), (0, 5, 4), (1, 2, 4)]
    for row, start, length in places:
        ids[row, start : start + length], labels[row, start : start + length] = IMAGE, -100
    labels[:2, -1] = 7
    batch = {"input_ids": ids, "labels": labels}
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 2, 2 * length] for _, _, length in places])
        images = {"pixel_values": randn(int(grid.prod(1).sum()), 12), "image_grid_thw": grid}
        return batch | images | {"mm_token_type_ids": (ids == IMAGE).int()}
    return (
        batch
        | {"pixel_values": randn(3, 3, 4, 4)}
        | ({"token_type_ids": (ids == IMAGE).long()} if family == "gemma3" else {})
    )
