"""Scales down a user's config and plan. It keeps what determines sharding: modules, head counts and tied weights."""

import copy
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from equishard.plan import Plan

TOKENS, CHUNK = 37, 16
MOST_TOKENS = 1100
_PAST = 13  # tokens beyond a size, so that its edge falls inside a row
_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "n_ctx")
_NO_LENGTH = re.compile(
    r"vocab|hidden|intermediate|embd|embed_|dim|^d_|inner|ffn|rank|theta|_id$|_index$|layers|experts"
)
_WINDOW = re.compile("window|chunk|original_max")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "encoder_attention_heads")
_WIDTHS = ("hidden_size", "n_embd", "n_embed", "d_model", "dim")
_HEAD_DIMS = ("head_dim", "d_kv", "d_head")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers", "depth")
_LAYER_NUMBERS = ("moe_layers", "mlp_only_layers")  # other lists about layers have a value for each
_AT_MOST = {
    **dict.fromkeys(
        ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner", "d_ff", "ffn_hidden_size"), 67
    ),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "d_inner", "hidden_dim"), 67),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 19),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), 11),
    "vocab_size": 131,
    "max_source_positions": 19,
    "mm_tokens_per_image": 4,
}


def row_length(config: Mapping[str, Any]) -> tuple[int, dict[str, int]]:
    """The tokens of a row that is longer than each size in a config, and the windows that are too long for that."""
    sizes = dict(_sizes(config))
    positions = min((value for key, value in sizes.items() if key in _POSITIONS), default=MOST_TOKENS)
    limit = min(max(positions, TOKENS), MOST_TOKENS)
    lengths = {key: value for key, value in sizes.items() if key not in _POSITIONS and not _NO_LENGTH.search(key)}
    tokens = max(TOKENS, *(min(value + _PAST, limit) for value in [0, *lengths.values()] if value < limit))
    return tokens, {key: value for key, value in lengths.items() if value >= tokens and _WINDOW.search(key)}


def _sizes(config: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and key not in ("vision_config", "audio_config", "label2id"):
            yield from _sizes(value)
        elif type(value) is int:
            yield str(key), value


def small_config(config: dict[str, Any], layers: int = 2) -> dict[str, Any]:
    """A transformers config's settings with narrow heads and about `layers` layers. Sizes under unknown names stay."""
    given = config
    config = {
        key: small_config(value, layers)
        if key.endswith("_config") and isinstance(value, dict)
        else copy.deepcopy(value)
        for key, value in config.items()
    }

    def sizes(*keys: str) -> list[str]:
        return [key for key in keys if type(config.get(key)) is int]

    for key in sizes(*_AT_MOST):
        config[key] = min(config[key], _AT_MOST[key])
    for key in sizes("encoder_layers", "decoder_layers"):
        config[key] = min(config[key], layers)
    for key, value in config.items():
        if key.endswith("_token_id") and value is not None and sizes("vocab_size"):
            last = config["vocab_size"] - 1
            config[key] = [min(one, last) for one in value] if isinstance(value, list) else min(value, last)
    for key in sizes(*_DEPTHS):
        _shorten(config, key, layers)
    if (heads := sizes(*_HEADS)) and (widths := sizes(*_WIDTHS)):
        count, width = config[heads[0]], config[widths[0]]
        head_dim = _narrow_rope(config, min([config[key] for key in sizes(*_HEAD_DIMS)] or [width // count]))
        config |= dict.fromkeys(sizes(*_HEAD_DIMS), head_dim) | dict.fromkeys(widths, min(width, count * head_dim))
        for key in sizes("word_embed_proj_dim"):  # OPT projects its embeddings only if the two differ
            config[key] = max(config[widths[0]] * config[key] // width, 1)
    if isinstance(config.get("vision_config"), dict) and isinstance(config.get("text_config"), dict):
        _fit_images(config, given)
    return config


def _fit_images(config: dict[str, Any], given: dict[str, Any]) -> None:
    """Make images small, and fit the settings that join them to the text model that was scaled down."""
    vision, text = config["vision_config"], config["text_config"]
    if type(vision.get("image_size")) is type(vision.get("patch_size")) is int:
        vision["image_size"] = min(vision["image_size"], 4 * vision["patch_size"])
    if "embed_dim" in vision and "num_heads" in vision:  # there, hidden_size is the width of the result
        vision |= {"embed_dim": min(vision["embed_dim"], 8 * vision["num_heads"]), "hidden_size": text["hidden_size"]}
    if "out_hidden_size" in vision:
        vision["out_hidden_size"] = text["hidden_size"]
    for key in vision.keys() & {"fullatt_block_indexes", "deepstack_visual_indexes"}:
        vision[key] = [vision["depth"] - 1]
    marks = [key for key, value in given.items() if key.endswith(("_token_id", "_token_index")) and type(value) is int]
    if "vocab_size" in text:  # they must stay distinct
        config |= {key: text["vocab_size"] - 2 - i for i, key in enumerate(marks) if given[key] >= text["vocab_size"]}
    if "spatial_merge_size" in vision and (rope := text.get("rope_parameters")):  # positions along three axes
        head_dim = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        pairs = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]


def _shorten(config: dict[str, Any], key: str, least: int) -> None:
    """Keep the first layer of each kind, and at least `least`."""
    depth = config[key]
    numbered = [name for name in _LAYER_NUMBERS if isinstance(config.get(name), list)]
    config |= {name: [layer in config[name] for layer in range(depth)] for name in numbered}
    lists = [
        name for name, value in config.items() if "layer" in name and isinstance(value, list) and len(value) == depth
    ]
    kinds = [repr([config[name][layer] for name in lists]) for layer in range(depth)]
    kept = sorted({*map(kinds.index, kinds), *range(min(depth, least))})
    config |= {key: len(kept)} | {name: [config[name][layer] for layer in kept] for name in lists}
    config |= {name: [layer for layer, listed in enumerate(config[name]) if listed] for name in numbered}


def _narrow_rope(config: dict[str, Any], head_dim: int) -> int:
    """The least head size from 8 on of which an even number of features rotate. RoPE's settings are cut to it."""
    rope = config.get("rope_parameters") or {}
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    if "qk_rope_head_dim" in config:  # latent attention has sizes of its own
        return head_dim
    narrow = next((n for n in range(8, head_dim, 2) if int(n * share) and int(n * share) % 2 == 0), head_dim)
    for key in ("short_factor", "long_factor"):
        if key in rope:
            rope[key] = rope[key][: int(narrow * share) // 2]
    if config.get("rotary_dim"):
        config["rotary_dim"] = min(config["rotary_dim"], narrow)
    return narrow


def local_plan(plan: Plan, tokens: int | None) -> Plan:
    """`plan` in float64 on at most 16 ranks, with several chunks in a row of `tokens`.

    Every axis stays in use, so a plan with all five has 32 ranks.
    """
    mesh = dataclasses.replace(
        plan.mesh,
        expert=1,
        pipeline=min(plan.mesh.pipeline, 4),
        data=plan.mesh.data or max(plan.mesh.size("data"), 2 if plan.mesh.size() <= 4 else 1),
    )
    if mesh.size() > 8:
        mesh = dataclasses.replace(mesh, replica=min(mesh.replica, 2), data=min(mesh.size("data"), 2))
    while mesh.size() > 16 and mesh.size(axis := max(("sequence", "tensor", "pipeline"), key=mesh.size)) > 2:
        mesh = dataclasses.replace(mesh, **{axis: max(mesh.size(axis) // 2, 2)})
    mesh, fpdt = mesh.with_experts_up_to(plan.mesh.expert), plan.fpdt
    if fpdt and tokens and fpdt.chunk >= tokens:
        fpdt = dataclasses.replace(
            fpdt,
            chunk=max(tokens * CHUNK // TOKENS, 1),
            device_budget=fpdt.device_budget and min(fpdt.device_budget, 2**16),
        )
    offload = dataclasses.replace(plan.offload, path=None)
    return dataclasses.replace(plan, mesh=mesh, fpdt=fpdt, offload=offload, precision=None, reduce_dtype=None)
