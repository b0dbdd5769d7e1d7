"""Describes a model to the cost model in plain numbers."""

import contextlib
import dataclasses
import functools
import math
import re
import warnings
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from equishard.backends.torch.expert.layers import find_experts
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.quantized import choose_packings
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.blocks import find_blocks, largest_block_list
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.cost.architecture import Architecture, has_formulas, stored_precision
from equishard.cost.blocks import Block, Measurement, Usages, Weight, elements
from equishard.errors import EquishardError
from equishard.layout import split_heads
from equishard.plan import Plan
from equishard.quantization import Packing
from equishard.records import check_choice
from equishard.research.measuring import curves, models
from equishard.research.measuring.passes import Part, Pass
from equishard.research.measuring.shapes import LoneGroup, imitate_kernels

_STEP = 64  # tokens; linear attention works in chunks of this length
_MAX_MULTIPLE = 512


def measure_architecture(
    config: Mapping[str, Any],
    plan: Plan | None = None,
    *,
    lora: Any = None,
    device: str = "cuda",
    tensor: Iterable[int] = (),
) -> Architecture:
    """Describe any transformers model that predicts tokens, by running it on the meta device. No weights are needed.

    Args:
        config: the contents of its config.json.
        plan: the result holds for all plans with this one's `precision` and `kernels`.
        lora: a `peft.LoraConfig`, or the rank of an adapter on every linear layer. None trains all weights.
        device: "cuda" or "cpu", as `Hardware.kind`. No GPU is needed for either.
        tensor: the numbers of tensor ranks to measure it for, besides 1 and the plan's own.
    """
    plan = plan or Plan()
    check_choice("device", device, ("cuda", "cpu"))
    if isinstance(lora, int):
        lora = models.lora_config(lora)
    try:
        with _quiet():
            subject = _Subject(config, plan, lora, device)
            return subject.measure({ranks: subject.split(ranks) for ranks in sorted({plan.mesh.tensor, *tensor} - {1})})
    except EquishardError:
        raise
    except Exception as error:  # configs and models check themselves, each with errors of its own
        raise EquishardError(
            f"This {config.get('model_type')} model does not run without its weights ({_reason(error)}). "
            "Check config.json, or train a few steps and read peak_memory."
        ) from error


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Models warn of slow paths and of arguments that concern only this run."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            yield
    finally:
        transformers.logging.set_verbosity(level)


class _Subject:
    """The model on the meta device, as training would have it. `whole` is `model` with its adapter."""

    def __init__(self, settings: Mapping[str, Any], plan: Plan, lora: Any, device: str) -> None:
        self.plan, self.device, self.fused = plan, device, plan.kernels and device == "cuda"
        self.precision, self.config = stored_precision(settings), models.read(settings)
        self.model, text = models.build(self.config, self.precision), self.config.get_text_config(decoder=True)
        self.text, self.experts = text, _stacked_experts(self.model)
        layers = find_experts(self.model)
        self.divisible_experts = {p for layer in layers for p in layer.stacked().values()} == self.experts
        self.table = self.model.get_input_embeddings().weight
        self.head = getattr(self.model.get_output_embeddings(), "weight", self.table)
        if has_formulas(settings) and not self.experts:  # the backend's own tests show what the probe would
            self.tiled_loss, takes_masks, self.unsplit = True, True, None
        else:
            self.tiled_loss, takes_masks, self.unsplit = models.probe(self.config, lora, bool(self.experts))
        eager = hf_compat.attention_name(self.model.config.get_text_config()) == "eager"
        self.our_attention = "none" if not takes_masks else "all" if eager else "masked"
        quantization = settings.get("quantization_config")
        packings = choose_packings(self.model, quantization) if quantization else {}
        self.packings: dict[Tensor, Packing] = {
            self.model.get_parameter(name).requires_grad_(False): one for name, one in packings.items()
        }
        self.whole = (self.model if lora is None else models.adapt(self.model, lora)).train()
        for parameter in self.whole.parameters():
            if plan.precision and parameter.is_floating_point():
                parameter.data = parameter.data.to(DTYPES[plan.precision])
        if self.fused:
            imitate_kernels(self.whole, Patches())
        self.kinds = {block: _kind(block) for _, block in find_blocks(self.whole)}

        self.positions = _learned_positions(text)
        slides = getattr(text, "use_sliding_window", True)
        self.window = _first(text, "sliding_window", "attention_chunk_size") if slides else 0
        self.windowed = _windowed(text, list(largest_block_list(self.model))) if self.window else set()
        multiple = _first(text, "mamba_chunk_size", "chunk_size", default=1)
        self.multiple = multiple if multiple <= _MAX_MULTIPLE else 1
        self.step = _step(self.multiple, self.window, self.positions)

    def split(self, ranks: int) -> Architecture | str:
        """The model as the first of `ranks` tensor ranks has it, or why it cannot be measured so."""
        if not self.tiled_loss:
            return "Tensor parallelism is predicted only for plain causal language models. Use tensor=1."
        try:
            with models.first_tensor_rank(self.whole, ranks) as (group, fallbacks):
                return self.measure({}, group, fallbacks)
        except EquishardError as error:
            return str(error)
        except Exception as error:  # the model's own code, given a slice that it does not expect
            return f"{ranks} tensor ranks would each hold a module whole, which is not predicted ({_reason(error)})."

    def measure(
        self, tensor: Mapping[int, Architecture | str], group: LoneGroup | None = None, whole: Sequence[str] = ()
    ) -> Architecture:
        passes = self._passes(group, self.tiled_loss)
        own_loss = None
        if self.tiled_loss and hf_compat.is_multimodal_lm(self.model):
            own_loss = self._usages(*(each.after for each in self._passes(group, tiled_loss=False)))
        if not (parts := passes[0].parts):
            raise EquishardError(f"{type(self.model).__name__} has no list of blocks, so there is nothing to plan.")
        root, blocks = self._blocks(passes)
        text, hidden = self.text, _first(self.text, "hidden_size", default=self.table.shape[-1])
        seen = [part.heads for part in parts.values() if part.heads]
        heads, key_value_heads, head_size = max(
            seen, default=_configured_heads(text, hidden, group.size if group else 1)
        )
        return Architecture(
            family=self.config.model_type,
            layers=len(parts),
            hidden=hidden,
            embedding=self.head.shape[-1],
            vocabulary=len(self.head),
            heads=heads,
            key_value_heads=key_value_heads,
            head_size=head_size,
            width=_first(text, "moe_intermediate_size", "intermediate_size", default=4 * hidden),
            experts=max(map(len, self.experts), default=0),
            divisible_experts=self.divisible_experts,
            chosen=_first(text, "num_experts_per_tok", "moe_k", "top_k_experts", default=1) if self.experts else 1,
            activation=str(getattr(text, "hidden_act", "")),
            tied=self.head is self.table,
            window=self.window,
            windowed=sum(block.windowed for block in blocks),
            positions=self.positions,
            precision=self.precision,
            root=root,
            block=max((block.weights for block in blocks), key=elements),
            blocks=blocks,
            measured=Measurement(
                precision=self.plan.precision,
                fused=self.fused,
                device=self.device,
                before=self._usages(*(each.before for each in passes)),
                after=self._usages(*(each.after for each in passes)),
                tiled_loss=self.tiled_loss,
                multiple=self.multiple,
                unsplit=self.unsplit,
                causal=models.is_causal(self.config),
                tensor=tensor,
                whole=tuple(whole),
                own_loss=own_loss,
                our_attention=self.our_attention,
            ),
        )

    def _passes(self, group: LoneGroup | None, tiled_loss: bool) -> list[Pass]:
        batches = [(masked, *size) for masked in (False, True) for size in curves.batches(self.step)]
        forwards = (functools.partial(self._forward, tiled_loss, *batch) for batch in batches)
        return [Pass(self.whole, self.kinds, forward, self.device, group) for forward in forwards]

    def _forward(self, tiled_loss: bool, masked: bool, rows: int, length: int) -> Tensor:
        ids = torch.arange(rows * length).view(rows, length) % 7 + 3  # the lowest ids are often special
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if masked:
            inputs["attention_mask"] = (torch.arange(length) > 0).long().repeat(rows, 1)
        return Decoder(self.model).up_to_head(inputs)[1] if tiled_loss else self.model(**inputs, labels=ids).loss

    def _blocks(self, passes: Sequence[Pass]) -> tuple[tuple[Weight, ...], tuple[Block, ...]]:
        """The weights outside the blocks, and the blocks: first those that did not run, then the others as they ran."""
        # As in the backend, a parameter that two blocks share, or a block and the rest, lives outside the blocks.
        holders = Counter(p for block in self.kinds for p in block.parameters())
        inside = {p for p, count in holders.items() if count == 1} - _outside(self.whole, self.kinds)
        first, usages, shared = passes[0], functools.cache(self._usages), functools.cache(Block)

        def describe(block: nn.Module) -> Block:
            weights = self._weights(p for p in block.parameters() if p in inside)
            if block not in first.parts:
                return shared(weights, calls=0, attends=False)
            usage = usages(*(each.parts[block] for each in passes))
            attends = any(hasattr(module, "is_causal") for module in block.modules()) or bool(first.parts[block].heads)
            return shared(weights, usage, max(first.calls[block], 1), attends, attends and block in self.windowed)

        order = [*(block for block in self.kinds if block not in first.parts), *first.parts]
        return self._root(inside), tuple(map(describe, order))

    def _root(self, inside: Container[Tensor]) -> tuple[Weight, ...]:
        """The tables belong to a pipeline's first stage, and the rest to its last."""
        root = [p for p in self.whole.parameters() if p not in inside]
        tables = {module.weight for module in self.whole.modules() if isinstance(module, nn.Embedding)} | {self.table}
        head = self.model.get_output_embeddings()
        names: dict[Tensor, Any] = {}
        if self.tiled_loss and type(head) is nn.Linear and self.head is not self.table:
            names = {self.table: "embedding"} | dict.fromkeys(head.parameters(), "head")
        if hf_compat.is_multimodal_lm(self.model):
            names = {}

        def placed(p: Tensor, weight: Weight) -> Weight:
            end: Any = ("both" if p is self.head else "first") if p in tables else "last"
            return dataclasses.replace(weight, end=end, table=names.get(p))

        return tuple(map(placed, root, self._weights(root)))

    def _weights(self, parameters: Iterable[Tensor]) -> tuple[Weight, ...]:
        return tuple(
            Weight(
                tuple(p.shape),
                expert=p in self.experts,
                trained=p.requires_grad,
                itemsize=p.element_size(),
                packing=self.packings.get(p),
            )
            for p in parameters
        )

    def _usages(self, *parts: Part) -> Usages:
        """From one part's counts in the passes without a mask, and then in those with one."""
        half = len(parts) // 2
        return Usages(curves.usage_of(parts[:half], self.step), curves.usage_of(parts[half:], self.step))


def _step(multiple: int, window: int, positions: int | None) -> int:
    """The shortest of the three lengths. All are whole chunks, and on one side of the window."""
    step = multiple * math.ceil(_STEP / multiple)
    if step < window <= 3 * step:
        below = (window - 1) // (3 * multiple) * multiple  # there, as under our attention, no mask is built
        step = below if 2 * below >= step else multiple * math.ceil(window / multiple)
    return min(step, max(positions // 4, 1)) if positions else step


def _kind(block: nn.Module) -> Hashable:
    """Equal for blocks that differ only in their weights' values and their place."""
    settings = [
        (name, type(module), key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, str | int | None) and not re.search("layer_(idx|id|num|number|index)$", key)
    ]
    return hash((*settings, *((name, p.shape, p.dtype, p.requires_grad) for name, p in block.named_parameters())))


def _outside(module: nn.Module, blocks: Mapping[nn.Module, Hashable]) -> set[Tensor]:
    inner = (_outside(child, blocks) for child in module.children() if child not in blocks)
    return set[Tensor](module.parameters(recurse=False)).union(*inner)


def _stacked_experts(model: nn.Module) -> set[Tensor]:
    """The parameters of modules of experts that have an entry for each expert."""
    found = set[Tensor]()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if "Experts" in type(module).__name__ and (stacks := [len(p) for p in own if p.ndim == 3]):
            found.update(p for p in own if p.ndim > 1 and len(p) == stacks[0])
    return found


def _first(config: Any, *keys: str, default: int = 0) -> int:
    """The first of these settings that is a positive whole number."""
    for key in keys:
        with contextlib.suppress(Exception):  # it is missing, or differs by layer, which has an error of its own
            if isinstance(value := getattr(config, key), int) and value > 0:
                return value
    return default


def _configured_heads(config: Any, hidden: int, ranks: int) -> tuple[int, int, int]:
    """For a model that does not call fused attention: the first tensor rank's heads, KV heads and their size."""
    heads = _first(config, "num_attention_heads", default=1)
    key_value = _first(config, "num_key_value_heads", default=heads)
    size = _first(config, "qk_head_dim", "head_dim", default=max(hidden // heads, 1))
    own = split_heads(heads, heads if heads % key_value else key_value, min(ranks, heads))[0]
    return len(own.query), len(own.expand), size


def _learned_positions(config: Any) -> int | None:
    rotary = any(re.search("rope|rotary", key) for key in config.to_dict())
    return None if rotary else _first(config, "max_position_embeddings") or None


def _windowed(config: Any, layers: Sequence[nn.Module]) -> set[nn.Module]:
    kinds = getattr(config, "layer_types", None) or ["sliding"] * len(layers)
    return {layer for layer, kind in zip(layers, kinds, strict=False) if re.search("sliding|chunked", kind)}
