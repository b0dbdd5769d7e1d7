"""Tensor-parallel rules as data: a module's *style* says how it is split (Megatron, arXiv 1909.08053).

Styles come from, in order: the plan's `tensor_rules`, the layer names in `STRUCTURES`, and the model's own `tp_plan`.
None of them is trusted: before training, a backend compares the sharded model's output with the unsharded one's.
"""

import fnmatch
from collections.abc import Iterable, Mapping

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
    "experts",  # stacked gate_up_proj [experts, 2 × width, hidden] and down_proj [experts, hidden, width]
    "vocabulary",  # an embedding or output head, split by token id
    "partial",  # whole on every rank but used on split activations, so its gradients are summed
    "replicate",  # whole on every rank
)

_QKV = {"q_proj": "query", "k_proj": "key_value", "v_proj": "key_value"}
STRUCTURES: tuple[dict[str, str], ...] = (
    _QKV | {"o_proj": "attention_output"},  # Llama and similar models
    _QKV | {"out_proj": "attention_output"},  # OPT
    {"qkv_proj": "qkv", "o_proj": "attention_output"},  # Phi-3
    {"c_attn": "qkv", "c_proj": "attention_output"},  # GPT-2
    {"q": "query", "k": "key_value", "v": "key_value", "o": "attention_output"},  # T5
    {"self.query": "query", "self.key": "key_value", "self.value": "key_value", "output.dense": "attention_output"},
    {"gate_proj": "column", "up_proj": "column", "down_proj": "row"},
    {"gate_up_proj": "gate_up", "down_proj": "row"},
    {"c_fc": "column", "c_proj": "row"},
    {"fc1": "column", "fc2": "row"},
    {"wi": "column", "wo": "row"},
    {"wi_0": "column", "wi_1": "column", "wo": "row"},
    {"intermediate.dense": "column", "output.dense": "row"},  # BERT
)
"""A module that has all the layers of one entry gets that entry's styles."""

ATTENTION_EXTRAS = {
    "q_norm": "partial",
    "k_norm": "partial",
    "q_layernorm": "partial",
    "k_layernorm": "partial",
    "relative_attention_bias": "head_table",
}
"""Styles for the optional submodules of an attention module."""

ATTENTION_ATTRIBUTES = {
    "heads": ("num_heads", "n_heads", "num_attention_heads"),
    "key_value_heads": ("num_key_value_heads", "num_kv_heads"),
    "groups": ("num_key_value_groups",),
    "width": ("split_size", "inner_dim", "all_head_size"),
}
"""Attributes in which attention modules store head counts and widths. Sharding must update them."""
HEAD_SIZE_ATTRIBUTES = ("head_dim", "attention_head_size", "key_value_proj_dim", "head_size")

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


def find_styles(
    modules: Iterable[str], linears: Iterable[str], tp_plan: Mapping[str, str], rules: Mapping[str, str]
) -> dict[str, str]:
    """The style of each module that has one. A pattern matches a whole name, or its end from a dot on."""
    names, linear, styles = dict.fromkeys(modules), set(linears), dict[str, str]()
    for parent in names:
        prefix = f"{parent}." if parent else ""
        for structure in STRUCTURES:
            if all(prefix + child in linear and prefix + child not in styles for child in structure):
                styles |= {prefix + child: style for child, style in structure.items()}
                if "attention_output" in structure.values():
                    styles |= {prefix + k: style for k, style in ATTENTION_EXTRAS.items() if prefix + k in names}
    for pattern, theirs in tp_plan.items():
        style = _TP_PLAN.get(theirs)
        for name in names:
            if style and name not in styles and (name in linear or style == "partial") and matches(name, pattern):
                styles[name] = style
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
