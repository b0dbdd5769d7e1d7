"""From a model and its styles to a placement for each parameter. Nothing is changed here."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from equishard import rules
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.errors import EquishardError
from equishard.layout import Heads, Placement, split_heads
from equishard.plan import Plan

Ranges = tuple[tuple[range, ...], ...]


@dataclass
class Linear:
    """`nn.Linear`, transformers' transposed `Conv1D`, or peft's LoRA layer around either."""

    base: Any
    transposed: bool
    adapters: list[tuple[Any, Any]]  # LoRA's A and B

    @staticmethod
    def of(module: Any) -> "Linear | None":
        base = module.base_layer if hf_compat.is_lora_layer(module) else module
        transposed = type(base).__name__ == "Conv1D" and hasattr(base, "nf")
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
    size: int
    heads: list[Heads]


@dataclass
class Placing:
    """`placements` is keyed by the parameter's id; `attention` by the name of a module that is split by heads."""

    model: nn.Module
    plan: Plan
    ranks: int
    styles: dict[str, str] = field(default_factory=dict)
    placements: dict[int, Placement] = field(default_factory=dict)
    attention: dict[str, Attention] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.modules: dict[str, Any] = dict(self.model.named_modules(remove_duplicate=False))
        linears = [name for name, module in self.modules.items() if Linear.of(module)]
        tp_plan = getattr(getattr(self.model, "config", None), "base_model_tp_plan", None) or {}
        found = self._vocabulary() | rules.find_styles(self.modules, linears, tp_plan, {}) | self._experts()
        found |= rules.find_styles(self.modules, (), {}, self.plan.tensor_rules or {})
        self.styles = {name: style for name, style in found.items() if style != "replicate"}
        if not self.styles:
            raise EquishardError(
                f"No tensor-parallel rule fits {type(self.model).__name__}. Say how to split it, as in "
                'Plan(tensor_rules={"up": "column", "down": "row"}), or use tensor=1.'
            )
        for name, style in self.styles.items():
            self._place(name, self.modules[name], style)

    def whole_but_partial(self, name: str, parameter: Tensor) -> None:
        if not parameter.ndim:
            self._refuse(name, "it has a scalar parameter that acts on split activations")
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

    def _experts(self) -> dict[str, str]:
        def stacked(module: nn.Module) -> bool:
            held = module.named_parameters() if torch_compat.own_parameters(module) else ()
            shapes = {name: tuple(p.shape) for name, p in held}
            if set(shapes) != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
                return False
            experts, hidden, width = shapes["down_proj"]
            return shapes["gate_up_proj"] == (experts, 2 * width, hidden) and not getattr(
                module, "is_transposed", False
            )

        return {name: "experts" for name, module in self.modules.items() if stacked(module)}

    def _place(self, name: str, module: Any, style: str) -> None:
        if style == "partial":
            for parameter in module.parameters():
                self.whole_but_partial(name, parameter)
        elif style == "experts":
            width = module.down_proj.shape[2]
            grain = 8 if width % 8 == 0 and width >= 8 * self.ranks else 1  # grouped matmuls need aligned rows
            self._put(name, module.gate_up_proj, 1, rules.even_ranges(2 * width, self.ranks, 2, grain))
            self._put(name, module.down_proj, 2, rules.even_ranges(width, self.ranks, 1, grain))
        elif style == "vocabulary":
            if not isinstance(module, nn.Embedding | nn.Linear):
                self._refuse(name, "the style 'vocabulary' is for an nn.Embedding or an nn.Linear")
            for parameter in module.parameters():
                self._put(name, parameter, 0, rules.even_ranges(len(parameter), self.ranks))
        elif style == "head_table":
            self._put(name, module.weight, 1, rules.head_ranges(style, self._heads(name).heads, 1))
        else:
            self._place_linear(name, module, style)

    def _place_linear(self, name: str, module: Any, style: str) -> None:
        layer, column = self._linear(name), style in rules.COLUMN_STYLES
        features = layer.outputs if column else layer.inputs
        if style in rules.HEAD_STYLES:
            attention = self._heads(name)
            ranges = rules.head_ranges(style, attention.heads, attention.size)
        else:
            ranges = rules.even_ranges(features, self.ranks, 2 if style == "gate_up" else 1)
        if ranges[-1][-1].stop != features:
            self._refuse(name, f"its {features} features do not fit the style {style!r}")
        known = {id(layer.base.weight), id(layer.base.bias), *(id(m.weight) for pair in layer.adapters for m in pair)}
        if others := [key for key, p in module.named_parameters() if id(p) not in known]:
            self._refuse(name, f"it also has {others[0]}; only plain linear layers and plain LoRA can be split")
        self._put(name, layer.base.weight, int(column == layer.transposed), ranges)
        if column and layer.base.bias is not None:
            self._put(name, layer.base.bias, 0, ranges)
        for a, b in layer.adapters:
            self._put(name, (b if column else a).weight, int(not column), ranges)
            self.whole_but_partial(name, (a if column else b).weight)

    def _heads(self, name: str) -> Attention:
        """The heads of the nearest query projection."""
        if name in self.attention:
            return self.attention[name]
        query = self._nearest(name, ("query", "qkv"))
        parent = self.modules[query.rpartition(".")[0]]
        width = self._linear(self._nearest(query, ("attention_output",))).inputs
        sizes = [getattr(parent, key, None) for key in rules.HEAD_SIZE_ATTRIBUTES]
        sizes += [width // getattr(parent, key) for key in rules.ATTENTION_ATTRIBUTES["heads"] if hasattr(parent, key)]
        size = next((size for size in sizes if isinstance(size, int)), None)
        if size is None:
            self._refuse(query, "its module has neither a head_dim nor a num_heads attribute")
        if self.styles[query] == "qkv":
            key_value = (self._linear(query).outputs - width) // 2 // size
        else:
            key_value = self._linear(self._nearest(query, ("key_value",))).outputs // size
        if width // size < self.ranks:
            self._refuse(query, f"it has only {width // size} heads")
        if key_value < 1 or width // size % key_value:
            self._refuse(query, f"its {width // size} query heads do not form groups over {key_value} KV heads")
        self.attention[name] = Attention(parent, size, split_heads(width // size, key_value, self.ranks))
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
        placement = Placement(dim, ranges)
        if not all(ranges[-1]):
            self._refuse(name, f"it has only {parameter.shape[dim]} features")
        if self.placements.setdefault(id(parameter), placement) != placement:
            self._refuse(name, "its weight is tied to one that is split another way")

    def _refuse(self, name: str, why: str) -> NoReturn:
        raise EquishardError(
            f"{name} cannot be split over {self.ranks} tensor ranks: {why}. "
            "Lower Mesh.tensor, or change its style with Plan.tensor_rules."
        )
