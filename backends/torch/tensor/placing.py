"""From a model and its styles to a placement for each parameter. Nothing is changed here."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor, nn

from equishard import rules
from equishard.backends.torch.quantized.modules import own_weights, place, stored_in
from equishard.backends.torch.quantized.weight import QuantizedWeight, Slice
from equishard.backends.torch.tensor.stacked import Experts, MixerSplit, Ranges
from equishard.backends.torch.utils import hf_compat
from equishard.errors import EquishardError
from equishard.layout import Heads, Placement, split_heads
from equishard.plan import Plan

VOCABULARY = "the embedding and the head"


@dataclass
class Linear:
    """`nn.Linear`, transformers' transposed `Conv1D`, or peft's LoRA layer around either."""

    base: Any
    transposed: bool
    adapters: list[tuple[Any, Any]]  # LoRA's A and B

    @staticmethod
    def of(module: Any) -> "Linear | None":
        base = module.base_layer if hf_compat.is_lora_layer(module) else module
        transposed = hf_compat.is_conv1d(base)
        if not (transposed or isinstance(base, nn.Linear)):
            return None
        return Linear(
            base, transposed, [] if base is module else [(a, module.lora_B[k]) for k, a in module.lora_A.items()]
        )

    @property
    def outputs(self) -> int:
        return self.base.weight.shape[self.transposed]

    @property
    def inputs(self) -> int:
        return self.base.weight.shape[not self.transposed]


@dataclass
class Attention:
    module: nn.Module  # the parent of the query projection
    size: int  # of a head's output
    heads: list[Heads]
    keeps_all_heads: bool = False  # see `own_heads.py`
    may_keep_all_heads: bool = False  # if its first call shows that its code needs them

    def count(self, style: str) -> int:
        """The heads that a layer of this style has."""
        query, key_value = self.heads[-1].query.stop, self.heads[-1].key_value.stop
        return {"key_value": key_value, "qkv": query + 2 * key_value}.get(style, query)


class _Unsplittable(Exception):
    """The module's name, and why."""


class Placing:
    """Modules of the kinds in `replicated` stay whole. With `tolerant`, a kind that cannot be split is added to those.

    Attributes:
        placements: by the parameter's id.
        attention: by the name of a layer that is split by heads.
        ranges: each rank's features of a split linear layer, by its name.
        slices: each rank's part of a quantised weight, by the id of its codes.
        kinds: for the name of each module that a built-in rule has styled, the kind of module that it belongs to.
    """

    def __init__(
        self, model: nn.Module, plan: Plan, ranks: int, replicated: Mapping[str, str] = {}, tolerant: bool = False
    ) -> None:
        self.model, self.ranks, self.replicated = model, ranks, dict(replicated)
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        given = rules.find_styles(self.modules, (), {}, plan.tensor_rules or {})
        whole = tuple(f"{name}." for name, style in given.items() if style == "replicate")
        given = {name: "replicate" for name in self.modules if name.startswith(whole)} | given
        groups, self.mixers = self._groups(), dict[str, MixerSplit]()
        self.kinds = {name: kind for kind, styles in groups for name in styles if name not in given}
        while True:
            found = {
                name: style for kind, styles in groups if kind not in self.replicated for name, style in styles.items()
            }
            try:
                self._place_all({name: style for name, style in (found | given).items() if style != "replicate"})
                break
            except _Unsplittable as error:
                name, why = error.args
                kind = self.kinds.get(name) or self.kinds.get(name.rpartition(".")[0])
                if not tolerant or kind is None or kind in self.replicated:
                    raise EquishardError(
                        f"{name} cannot be split over {ranks} tensor ranks: {why}. "
                        "Lower Mesh.tensor, or change its style with Plan.tensor_rules."
                    ) from None
                self.replicated[kind] = f"{name} cannot be split over {ranks} tensor ranks: {why}"
        if not self.styles and not self.replicated:
            raise EquishardError(
                f"No tensor-parallel rule fits {type(model).__name__}. Say how to split it, as in "
                'Plan(tensor_rules={"up": "column", "down": "row"}), or use tensor=1.'
            )

    def features(self, name: str, rank: int) -> list[int]:
        """The features of a split linear layer that `rank` computes with, in their order."""
        held = [feature for run in self.ranges[name][rank] for feature in run]
        order = self.expansion(name, rank)
        return held if order is None else [held[index] for index in order]

    def expansion(self, name: str, rank: int) -> list[int] | None:
        """Where a rank's queries cut a KV group: the layer's outputs with KV heads repeated into even groups."""
        attention, style = self.attention.get(name), self.styles[name]
        if attention is None or attention.keeps_all_heads or style not in ("key_value", "qkv"):
            return None
        own, size = attention.heads[rank], self.ranges[name][-1][-1].stop // attention.count(style)
        queries, held, heads = len(own.query), len(own.key_value), list(own.expand)
        if len(heads) == held:
            return None
        if style == "qkv":
            heads = [*range(queries), *(queries + h for h in heads), *(queries + held + h for h in heads)]
        return [head * size + index for head in heads for index in range(size)]

    def layer_of_norm(self, name: str) -> str:
        """The linear layer whose features a norm inside attention, a mixer or a feed-forward acts on."""
        own = name.rpartition(".")[2]
        letter = own[-1] if own.startswith("norm_") else own[0]
        styles = {"q": ("query",), "k": ("key_value",)}.get(letter, rules.ROW_STYLES)
        return self._nearest(name, styles)

    def whole_but_partial(self, name: str, parameter: Tensor) -> None:
        if not parameter.ndim:
            self._refuse(name, "it has a scalar parameter, which may act on split activations")
        self._put(name, parameter, 0, ((range(len(parameter)),),) * self.ranks)

    def _vocabulary(self) -> dict[str, str]:
        """The embedding and the head, where every module that holds their weight is of a kind that can be split."""
        found: dict[str, str] = {}
        models = dict.fromkeys([self.model, *hf_compat.outermost_models(self.model)])
        for model, getter in itertools.product(models, ("get_input_embeddings", "get_output_embeddings")):
            try:
                table = getattr(model, getter)()
            except (AttributeError, NotImplementedError):
                continue
            if isinstance(table, nn.Embedding | nn.Linear) and len(table.weight) >= self.ranks:
                holders = {n: m for n, m in self.modules.items() if any(p is table.weight for p in m.parameters(False))}
                plain = all(isinstance(m, nn.Embedding) or type(m) is nn.Linear for m in holders.values())
                if plain and not any(name.endswith(("base_layer", "original_module")) for name in holders):
                    found |= dict.fromkeys(holders, "vocabulary")
        return found

    def _groups(self) -> list[tuple[str, dict[str, str]]]:
        """Each kind of module, such as "LlamaAttention", with the styles that the built-in rules give to its layers."""
        whole = {name: "experts" for name, module in self.modules.items() if Experts.of(module)}
        whole |= {name: "mixer" for name, module in self.modules.items() if MixerSplit.of(module, self.ranks)}
        free = [name for name in self.modules if name.rpartition(".")[0] not in whole]
        linears = [name for name in free if Linear.of(self.modules[name])]
        models = filter(hf_compat.is_pretrained_model, self.modules.values())
        tp_plan = {k: v for m in models for k, v in (getattr(m.config, "base_model_tp_plan", None) or {}).items()}
        groups = rules.find_groups(
            free, linears, tp_plan, [name for name in free if _home(self.modules[name]) != "transformers"]
        )
        groups |= {name: {name: style} for name, style in whole.items()}
        for styles in groups.values():
            styles |= {name: "gate_up" for name in styles if type(self._parent(name)).__name__ in ("GEGLU", "SwiGLU")}
        return [
            (VOCABULARY, self._vocabulary()),
            *((type(self.modules[name]).__name__, s) for name, s in groups.items()),
        ]

    def _parent(self, name: str) -> Any:
        return self.modules[name.rpartition(".")[0]]

    def _place_all(self, styles: dict[str, str]) -> None:
        self.styles, self.mixers = styles, {}
        self.placements: dict[int, Placement] = {}
        self.attention: dict[str, Attention] = {}
        self.ranges: dict[str, Ranges] = {}
        self.slices: dict[int, list[Slice]] = {}
        for name, style in list(styles.items()):
            self._place(name, self.modules[name], style)
        for name in [name for name, style in styles.items() if style == "partial" and self._spans_heads(name)]:
            styles[name] = "across"
        for attention in {id(one.module): (name, one) for name, one in self.attention.items()}.values():
            self._place_own_parameters(*attention)

    def _place(self, name: str, module: Any, style: str) -> None:
        if style in ("partial", "across"):
            for parameter in module.parameters():
                self.whole_but_partial(name, parameter)
        elif style == "experts":
            experts = Experts.of(module) or self._refuse(name, "it does not hold stacked experts of a known layout")
            for parameter, dim, ranges in experts.placements(self.ranks):
                self._put(name, parameter, dim, ranges)
            if experts.down_bias is not None:
                self.whole_but_partial(name, experts.down_bias)
        elif style == "mixer":
            self._place_mixer(name, module)
        elif style == "vocabulary":
            if not isinstance(module, nn.Embedding | nn.Linear):
                self._refuse(name, "the style 'vocabulary' is for an nn.Embedding or an nn.Linear")
            for parameter in own_weights(module).values():
                self._put(name, parameter, 0, rules.even_ranges(len(parameter), self.ranks))
        elif style == "head_table":
            self._put(name, module.weight, 1, rules.head_ranges(style, self._heads(name).heads, 1))
        else:
            layer = self._linear(name)
            features = layer.outputs if style in rules.COLUMN_STYLES else layer.inputs
            if style in rules.HEAD_STYLES:
                attention = self._heads(name)
                ranges = rules.head_ranges(style, attention.heads, features // attention.count(style))
            else:
                ranges = rules.even_ranges(features, self.ranks, 2 if style == "gate_up" else 1)
            self._place_linear(name, ranges)

    def _place_linear(self, name: str, ranges: Ranges) -> None:
        layer, style = self._linear(name), self.styles[name]
        column = style in rules.COLUMN_STYLES
        if ranges[-1][-1].stop != (features := layer.outputs if column else layer.inputs):
            self._refuse(name, f"its {features} features do not fit the style {style!r}")
        adapters = [module.weight for pair in layer.adapters for module in pair]
        known = set(map(id, [*stored_in(layer.base.weight), layer.base.bias, *adapters]))
        if others := [key for key, p in self.modules[name].named_parameters() if id(p) not in known]:
            self._refuse(name, f"it also has {others[0]}; only plain linear layers and plain LoRA can be split")
        self.ranges[name] = ranges
        self._put(name, layer.base.weight, int(column == layer.transposed), ranges)
        if column and layer.base.bias is not None:
            self._put(name, layer.base.bias, 0, ranges)
        for a, b in layer.adapters:
            self._put(name, (b if column else a).weight, int(not column), ranges)
            self.whole_but_partial(name, (a if column else b).weight)

    def _place_mixer(self, name: str, module: Any) -> None:
        mixer = self.mixers[name] = MixerSplit.of(module, self.ranks) or self._refuse(name, "its layout is unknown")
        if mixer.obstacle:
            self._refuse(name, mixer.obstacle)
        for child, segments in mixer.layout.parts.items():
            part, path = getattr(module, child), f"{name}.{child}"
            if layer := isinstance(part, nn.Module) and Linear.of(part):
                self.styles[path] = "row" if child == "out_proj" else "column"
                self._place_linear(path, mixer.ranges(segments, layer.outputs))
            elif isinstance(part, Tensor | nn.Conv1d):
                for parameter in part.parameters() if isinstance(part, nn.Module) else [part]:
                    self._put(name, parameter, 0, mixer.ranges(segments))
            else:
                self._refuse(name, f"its {child} is a {type(part).__name__}")
        if mixer.layout.norm and isinstance(getattr(module, "norm", None), nn.Module):
            self.styles[f"{name}.norm"] = mixer.layout.norm
            self._place(f"{name}.norm", module.norm, mixer.layout.norm)

    def _place_own_parameters(self, name: str, attention: Attention) -> None:
        """An attention module's own, such as sinks: by head if there is one for each, else whole."""
        for parameter in attention.module.parameters(recurse=False):
            if parameter.shape[:1] == (attention.count("query"),) and not attention.keeps_all_heads:
                self._put(name, parameter, 0, rules.head_ranges("query", attention.heads, 1))
            else:
                self.whole_but_partial(name, parameter)

    def _spans_heads(self, name: str) -> bool:
        """Whether this is a norm of queries or keys that is as wide as their layer, as in OLMo 2."""
        weight = getattr(self.modules[name], "weight", None)
        if name.rpartition(".")[2] not in rules.ATTENTION_EXTRAS or not isinstance(weight, Tensor):
            return False
        home, _, own = name.rpartition(".")
        layer = f"{home}.to_{own[-1]}" if own.startswith("norm_") else f"{home}.{own[0]}_proj"
        if layer not in self.attention:
            return False
        return weight.shape == (self._linear(layer).outputs,) and self.attention[layer].count(self.styles[layer]) > 1

    def _heads(self, name: str) -> Attention:
        """The heads of the nearest query projection."""
        if name in self.attention:
            return self.attention[name]
        query = self._nearest(name, ("query", "qkv"))
        home = query.rpartition(".")[0]
        parent, width = self.modules[home], self._linear(self._nearest(query, ("attention_output",))).inputs
        sizes = [getattr(parent, key, None) for key in rules.HEAD_SIZE_ATTRIBUTES]
        sizes += [width // getattr(parent, key) for key in rules.ATTENTION_ATTRIBUTES["heads"] if hasattr(parent, key)]
        size = next((size for size in sizes if isinstance(size, int)), None)
        if size is None:
            self._refuse(query, "its module has neither a head_dim nor a num_heads attribute")
        heads = width // size
        keys = [
            other for other, style in self.styles.items() if style == "key_value" and other.rpartition(".")[0] == home
        ]
        if self.styles[query] == "qkv":
            key_value = (self._linear(query).outputs - width) // 2 // size
        elif keys:
            key_value = self._linear(keys[0]).outputs // (getattr(parent, "head_dim", None) or size)
        else:
            key_value = heads // getattr(parent, "num_key_value_groups", 1)
        if heads < self.ranks:
            self._refuse(query, f"it has only {heads} heads")
        if key_value < 1 or heads % key_value:
            self._refuse(query, f"its {heads} query heads do not form groups over {key_value} KV heads")
        is_fused = self.styles[query] == "qkv" and query in self.kinds
        is_own = _home(parent) != "transformers"
        keeps_all = is_own and (is_fused or query.endswith((".to_q", ".add_q_proj")))
        # Its own parameters may be cut by head, which could not be undone.
        may_keep_all = keeps_all or (is_own and next(parent.parameters(recurse=False), None) is None)
        self.attention[name] = Attention(
            parent, size, split_heads(heads, key_value, self.ranks), keeps_all, may_keep_all
        )
        return self.attention[name]

    def _nearest(self, name: str, styles: tuple[str, ...]) -> str:
        path = name.split(".")
        for depth in range(len(path) - 1, -1, -1):
            prefix = "".join(f"{part}." for part in path[:depth])
            for other, style in self.styles.items():
                if style in styles and other.startswith(prefix):
                    return other
        self._refuse(name, f"it is split by heads, but no layer near it has the style {styles[0]!r}")

    def _linear(self, name: str) -> Linear:
        return Linear.of(self.modules[name]) or self._refuse(
            name, f"the style {self.styles[name]!r} is for linear layers"
        )

    def _put(self, name: str, parameter: Tensor, dim: int, ranges: Ranges) -> None:
        placements = [Placement(dim, ranges)]
        if not all(ranges[-1]):
            self._refuse(name, f"it has only {parameter.shape[dim]} features")
        if isinstance(parameter, QuantizedWeight):
            *placements, self.slices[id(parameter.source.codes)] = place(parameter, dim, ranges)
        for stored, placement in zip(stored_in(parameter), placements, strict=True):
            if self.placements.setdefault(id(stored), placement) != placement:
                self._refuse(name, "its weight is tied to one that is split another way")

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise _Unsplittable(name, why)


def _home(module: nn.Module) -> str:
    """transformers, also for a subclass of one of its modules, or else the package of its class."""
    homes = [kind.__module__.partition(".")[0] for kind in type(module).__mro__]
    return "transformers" if "transformers" in homes else homes[0]
