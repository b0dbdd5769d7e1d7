"""Tensor-parallel rules as data: a module's *style* says how it is split (Megatron, arXiv 1909.08053).

Styles come from, in order: the plan's `tensor_rules`, the layer names in `STRUCTURES`, and the model's own `tp_plan`.
None of them is trusted: before training, a backend compares the sharded model's output with the unsharded one's.
"""

import fnmatch
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from equishard.errors import EquishardError, suggest
from equishard.layout import Heads, split

COLUMN_STYLES = ("column", "gate_up", "query", "key_value", "qkv")
"""Linear layers that split their outputs: evenly, in two halves that are each split evenly, or by heads."""
ROW_STYLES = ("row", "attention_output")
"""Linear layers that split their inputs, evenly or by heads, and sum their outputs."""
HEAD_STYLES = ("query", "key_value", "qkv", "attention_output", "head_table")
STYLES = (
    *COLUMN_STYLES,
    *ROW_STYLES,
    "head_table",  # an embedding with a column for each head, such as T5's relative bias
    "experts",  # stacked gate_up_proj or up_proj, and down_proj, with the experts first; each expert's width is split
    "mixer",  # a linear-attention, Mamba-2 or short-convolution module of a layout in MIXERS, split by heads
    "across",  # a norm over all features of a split layer: they are joined for it, and its gradients are summed
    "vocabulary",  # an embedding or output head, split by token id
    "partial",  # whole on every rank but used on split activations, so its gradients are summed
    "replicate",  # whole on every rank
)

_QKV = {"q_proj": "query", "k_proj": "key_value", "v_proj": "key_value"}
_LATENT = {
    "kv_a_proj_with_mqa": "partial",
    "kv_a_layernorm": "partial",
    "kv_b_proj": "query",
    "o_proj": "attention_output",
}
STRUCTURES: tuple[dict[str, str], ...] = (
    _QKV | {"o_proj": "attention_output"},  # Llama and similar models
    _QKV | {"out_proj": "attention_output"},  # OPT
    {"qkv_proj": "qkv", "o_proj": "attention_output"},  # Phi-3
    {"c_attn": "qkv", "c_proj": "attention_output"},  # GPT-2
    {"q": "query", "k": "key_value", "v": "key_value", "o": "attention_output"},  # T5
    {"self.query": "query", "self.key": "key_value", "self.value": "key_value", "output.dense": "attention_output"},
    {"q_proj": "query", "k_proj": "key_value", "o_proj": "attention_output"},  # Gemma 4, where values are the keys
    {"q_b_proj": "query", "q_a_proj": "partial", "q_a_layernorm": "partial"} | _LATENT,  # DeepSeek's MLA
    {"q_proj": "query"} | _LATENT,
    {"q_proj": "query", "o_proj": "attention_output"},  # Gemma 4, where they come from an earlier layer
    {"gate_proj": "column", "up_proj": "column", "down_proj": "row"},
    {"gate_up_proj": "gate_up", "down_proj": "row"},
    {"up_proj": "column", "down_proj": "row"},
    {"input_linear": "gate_up", "output_linear": "row"},  # Granite
    {"w1": "column", "w3": "column", "w2": "row"},
    {"c_fc": "column", "c_proj": "row"},
    {"fc1": "column", "fc2": "row"},
    {"wi": "column", "wo": "row"},
    {"wi_0": "column", "wi_1": "column", "wo": "row"},
    {"intermediate.dense": "column", "output.dense": "row"},  # BERT
)
"""A module that has all the layers of one entry gets that entry's styles."""

OTHER_STRUCTURES: tuple[dict[str, str], ...] = (
    {"qkv": "qkv", "proj": "attention_output"},  # timm
    {"wq": "query", "wk": "key_value", "wv": "key_value", "wo": "attention_output"},  # torchtitan
    {"to_q": "query", "to_k": "key_value", "to_v": "key_value", "to_out.0": "attention_output"},  # diffusers
    {"net.0.proj": "column", "net.2": "row"},
)
"""The same, for modules that are not transformers'. Its vision towers have such names, and no probe runs those."""

ATTENTION_EXTRAS = {
    "q_norm": "partial",
    "k_norm": "partial",
    "q_layernorm": "partial",
    "k_layernorm": "partial",
    "attn_sub_norm": "across",
    "gate_proj": "query",
    "g_proj": "query",
    "relative_attention_bias": "head_table",
    **dict.fromkeys(("norm_q", "norm_k", "norm_added_q", "norm_added_k"), "partial"),
    "add_q_proj": "query",
    "add_k_proj": "key_value",
    "add_v_proj": "key_value",
    "to_add_out": "attention_output",
}
"""Styles for the optional submodules of an attention module. A norm as wide as its layer becomes "across"."""

FEED_FORWARD_EXTRAS = {"act_fn": "partial", "ffn_sub_norm": "across"}

Segment = tuple[str, ...]
"""A run of features, as the module's attributes whose product is its length. The first counts its heads."""


class Mixer(NamedTuple):
    """The layout of a module that mixes tokens head by head, outside attention. Its `out_proj` is a row layer.

    Attributes:
        parts: the segments of each child's or parameter's outputs. One with a single head is whole on every rank. No
            segments means that the part is already grouped by head.
        attributes: those that hold lengths, and so must be updated.
        norm: the style of its `norm`, if it has one.
        unless: a package whose fused kernel would bypass the split layers.
    """

    parts: dict[str, tuple[Segment, ...]]
    attributes: dict[str, tuple[Segment, ...]]
    norm: str | None = None
    unless: str | None = None


_KEY, _VALUE, _GATE = ("num_k_heads", "head_k_dim"), ("num_v_heads", "head_v_dim"), ("num_v_heads",)
_DELTA = {"conv1d": (_KEY, _KEY, _VALUE), "dt_bias": (_GATE,), "A_log": (_GATE,), "out_proj": (_VALUE,)}
_DELTA_LENGTHS = {
    "num_k_heads": (_KEY[:1],),
    "num_v_heads": (_GATE,),
    "key_dim": (_KEY,),
    "value_dim": (_VALUE,),
    "conv_dim": _DELTA["conv1d"],
}
_X, _BC, _DT = ("num_heads", "head_dim"), ("n_groups", "ssm_state_size"), ("num_heads",)
_CHANNELS = ("conv.groups",)
MIXERS = (
    Mixer(  # Qwen3.5's gated delta rule
        _DELTA
        | {"in_proj_qkv": _DELTA["conv1d"], "in_proj_z": (_VALUE,), "in_proj_b": (_GATE,), "in_proj_a": (_GATE,)},
        _DELTA_LENGTHS,
        "partial",
    ),
    Mixer(_DELTA | {"in_proj_qkvz": (), "in_proj_ba": ()}, _DELTA_LENGTHS, "partial"),  # Qwen3-Next's
    Mixer(  # Mamba-2
        {"in_proj": (_X, _X, _BC, _BC, _DT), "conv1d": (_X, _BC, _BC), "out_proj": (_X,)}
        | dict.fromkeys(("dt_bias", "A_log", "D"), (_DT,)),
        {"num_heads": (_DT,), "n_groups": (_BC[:1],), "intermediate_size": (_X,), "conv_dim": (_X, _BC, _BC)},
        "across",
        unless="mamba_ssm",
    ),
    Mixer({"in_proj": (_CHANNELS,) * 3, "conv": (_CHANNELS,), "out_proj": (_CHANNELS,)}, {}),  # LFM2's convolution
)

ATTENTION_ATTRIBUTES = {
    "heads": ("num_heads", "n_heads", "num_attention_heads", "n_head", "heads"),
    "key_value_heads": ("num_key_value_heads", "num_kv_heads"),
    "groups": ("num_key_value_groups",),
    "width": ("split_size", "inner_dim", "all_head_size"),
}
"""Attributes in which attention modules store head counts and widths. Sharding must update them."""
HEAD_SIZE_ATTRIBUTES = ("v_head_dim", "head_dim", "attention_head_size", "key_value_proj_dim", "head_size")

_TP_PLAN = {"colwise": "column", "rowwise": "row", "replicated_with_grad_allreduce": "partial"}


def check_rules(rules: object) -> dict[str, str]:
    if not isinstance(rules, Mapping) or not all(isinstance(pattern, str) for pattern in rules):
        raise EquishardError(f'tensor_rules must map name patterns to styles, as {{"*.up": "column"}}, not {rules!r}.')
    for pattern, style in rules.items():
        if style not in STYLES:
            raise EquishardError(f"tensor_rules gives {pattern!r} the style {style!r}. {suggest(style, STYLES)}")
    return dict(rules)


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")


def find_groups(
    modules: Iterable[str], linears: Iterable[str], tp_plan: Mapping[str, str], others: Container[str] = ()
) -> dict[str, dict[str, str]]:
    """The styles of the layers that are split together, under the name of the module that holds them.

    `others` are the modules to which `OTHER_STRUCTURES` apply too.
    """
    names, linear, groups, styled = dict.fromkeys(modules), set(linears), dict[str, dict[str, str]](), set[str]()
    for parent in names:
        prefix = f"{parent}." if parent else ""
        for structure in (*STRUCTURES, *OTHER_STRUCTURES * (parent in others)):
            found = {prefix + child: style for child, style in structure.items()}
            if all(
                name in (names if style == "partial" else linear) and name not in styled
                for name, style in found.items()
            ):
                extras = ATTENTION_EXTRAS if "attention_output" in found.values() else FEED_FORWARD_EXTRAS
                found |= {prefix + child: style for child, style in extras.items() if prefix + child in names}
                groups.setdefault(parent, {}).update(found)
                styled |= found.keys()
    for pattern, theirs in tp_plan.items():
        style = _TP_PLAN.get(theirs)
        for name in names:
            if style and name not in styled and (name in linear or style == "partial") and matches(name, pattern):
                groups.setdefault(name.rpartition(".")[0], {})[name] = style
                styled.add(name)
    return groups


def find_styles(
    modules: Iterable[str], linears: Iterable[str], tp_plan: Mapping[str, str], rules: Mapping[str, str]
) -> dict[str, str]:
    """The style of each module that has one. A pattern matches a whole name, or its end from a dot on."""
    names = list(modules)
    styles = {name: style for group in find_groups(names, linears, tp_plan).values() for name, style in group.items()}
    for pattern, style in rules.items():
        matched = [name for name in names if matches(name, pattern)]
        if not matched:
            raise EquishardError(f"tensor_rules: {pattern!r} matches no module. Use names from model.named_modules().")
        styles |= dict.fromkeys(matched, style)
    return styles


def even_ranges(features: int, ranks: int, halves: int = 1, multiple: int = 1) -> tuple[tuple[range, ...], ...]:
    """Each rank's output features, for a layer of `halves` fused parts that are each split evenly by `multiple`."""
    width = features // halves
    return tuple(
        tuple(range(half * width + run.start * multiple, half * width + run.stop * multiple) for half in range(halves))
        for run in split(width // multiple, ranks)
    )


def head_ranges(style: str, heads: list[Heads], size: int) -> tuple[tuple[range, ...], ...]:
    """Each rank's features of a layer that is split by `heads` of `size` features."""
    query, key_value = heads[-1].query.stop, heads[-1].key_value.stop

    def ranges(own: Heads) -> tuple[range, ...]:
        runs = {
            "key_value": [(0, own.key_value)],
            "qkv": [(0, own.query), (query, own.key_value), (query + key_value, own.key_value)],
        }.get(style, [(0, own.query)])
        return tuple(range((base + run.start) * size, (base + run.stop) * size) for base, run in runs)

    return tuple(map(ranges, heads))
