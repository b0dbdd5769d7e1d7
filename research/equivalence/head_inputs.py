"""Turns a batch of random text into a batch for another head. The rows hold unequal numbers of labels."""

import copy
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.research.equivalence.heads import base_of
from equishard.research.equivalence.trial import Batch

_CHOICES = 3
_WAVE = 1500  # samples of raw sound


def batch_for(head: str, model: Any, text: Batch, generator: torch.Generator) -> Batch:
    """`text` has `input_ids`, `labels`, and perhaps an `attention_mask`.

    The last row always has a label, since the mean of none is NaN. If `text` ignores any label, the first of several
    rows has none.
    """
    model, ids = base_of(model), text["input_ids"]
    config, (rows, tokens) = model.config, ids.shape
    kept = text["labels"] != -100
    kept[0] &= rows == 1 or bool(kept.all())
    kept[-1, -1] = True
    ids = _without_special_ids(ids, config, len(model.get_input_embeddings().weight) if head != "speech" else 0)
    inputs = {"input_ids": ids} | {key: text[key] for key in ("attention_mask",) if key in text}
    labels = ids.masked_fill(~kept, -100)

    def numbers(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=generator)

    if head == "seq2seq":  # the two sides differ in length
        return inputs | {"labels": labels.roll(1, 1)[:, : max(tokens - 2, 1)].contiguous()}
    if head == "speech":
        return _sound(model, rows, generator) | {"labels": labels}
    if head == "vision-language":
        return _with_images(model, inputs | {"labels": labels}, generator)
    if head == "token-classification":
        return inputs | {"labels": numbers(config.num_labels, rows, tokens).masked_fill(~kept, -100)}
    if head == "question-answering":  # a position past the row's end is ignored
        start, end = (numbers(tokens, rows).masked_fill(~mask, tokens) for mask in (kept.any(1), kept[:, -1]))
        return inputs | {"start_positions": start, "end_positions": end}
    if head == "multiple-choice":
        choices = {
            key: torch.stack([value.roll(shift * (key == "input_ids"), 1) for shift in range(_CHOICES)], 1)
            for key, value in inputs.items()
        }
        return choices | {"labels": numbers(_CHOICES, rows).masked_fill(~kept.any(1), -100)}
    if head == "sequence-classification":
        if config.is_encoder_decoder:  # these read the state at the end token
            ids[:, -1] = config.eos_token_id
        if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
            return inputs | {"labels": numbers(2, rows, config.num_labels).double()}
        return inputs | {"labels": numbers(config.num_labels, rows).masked_fill(~kept.any(1), -100)}
    return inputs | {"labels": labels}


def _without_special_ids(ids: Tensor, config: Any, vocabulary: int) -> Tensor:
    special = {
        value
        for key, value in config.to_dict().items()
        if key.endswith(("_token_id", "_token_index")) and type(value) is int
    }
    ordinary = next((token for token in range(vocabulary) if token not in special), None)
    return ids if ordinary is None else ids.masked_fill(torch.isin(ids, ids.new_tensor(list(special))), ordinary)


def _sound(model: Any, rows: int, generator: torch.Generator) -> Batch:
    config, shape = model.config, [_WAVE]
    if model.main_input_name == "input_features":
        frames = 2 * config.max_source_positions
        mel = hasattr(config, "num_mel_bins")
        shape = (
            [config.num_mel_bins, frames] if mel else [frames, config.input_feat_per_channel * config.input_channels]
        )
    return {model.main_input_name: torch.randn(rows, *shape, generator=generator, dtype=torch.float64)}


def _with_images(model: Any, text: Batch, generator: torch.Generator) -> Batch:
    """Every other row, counted from the last, begins with an image."""
    config, vision = model.config, model.config.vision_config
    names, rows = inspect.signature(model.forward).parameters, len(text["input_ids"])
    shown = range(rows - 1, -1, -2)[::-1]

    def pixels(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    if "image_grid_thw" in names:  # the patches of all images in one list, and images of different sizes
        merge = vision.spatial_merge_size
        sizes = [2 + index % 2 for index in range(len(shown))]
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        grid = torch.tensor([[1, merge, merge * size] for size in sizes])
        images = {"pixel_values": pixels(sum(sizes) * merge**2, width), "image_grid_thw": grid}
    else:
        images = {"pixel_values": pixels(len(shown), vision.num_channels, vision.image_size, vision.image_size)}
        with torch.no_grad():
            features = copy.deepcopy(model).get_image_features(**images).pooler_output
        sizes = [feature.shape[:-1].numel() for feature in features]
    front = max(sizes) + 1
    filler = {"input_ids": int(text["input_ids"][0, 0]), "attention_mask": 1, "labels": -100}
    batch = {key: F.pad(value, (front, 0), value=filler[key]) for key, value in text.items()}
    for row, size in zip(shown, sizes, strict=True):
        batch["input_ids"][row, 1 : 1 + size] = config.image_token_id
    kinds = {
        key: (batch["input_ids"] == config.image_token_id).long()
        for key in ("mm_token_type_ids", "token_type_ids")
        if key in names
    }
    return batch | kinds | images
