"""Describes a model to the cost model in plain numbers."""

import contextlib
import functools
import math
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.utils.blocks import find_blocks, largest_block_list
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.cost.architecture import Architecture, has_formulas, stored_precision
from equishard.cost.blocks import Block, Measurement, Usages, Weight, elements
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.records import check_choice, check_integer
from equishard.research.measuring import curves, models
from equishard.research.measuring.passes import Part, Pass
from equishard.research.measuring.shapes import imitate_kernels

_STEP = 64  # tokens; linear attention works in chunks of this length
_MAX_MULTIPLE = 512


def measure_architecture(
    config: Mapping[str, Any], plan: Plan | None = None, *, lora: Any = None, device: str = "cuda"
) -> Architecture:
    """Describe any transformers model that predicts tokens, by running it on the meta device. No weights are needed.

    Args:
        config: the contents of its config.json.
        plan: the result holds for all plans with this one's `precision` and `kernels`.
        lora: a `peft.LoraConfig`, or the rank of an adapter on every linear layer. None trains all weights.
        device: "cuda" or "cpu", as `Hardware.kind`. No GPU is needed for either.
    """
    check_choice("device", device, ("cuda", "cpu"))
    if isinstance(lora, int):
        check_integer("The rank of LoRA", lora, 1)
    try:
        with _quiet():
            return _measure(config, plan or Plan(), lora, device)
    except EquishardError:
        raise
    except Exception as error:  # configs and models check themselves, each with errors of its own
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise EquishardError(
            f"This {config.get('model_type')} model does not run without its weights ({type(error).__name__}: "
            f"{reason}). Check config.json, or train a few steps and read peak_memory."
        ) from error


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


def _measure(settings: Mapping[str, Any], plan: Plan, lora: Any, device: str) -> Architecture:
    config, precision = models.read(settings), stored_precision(settings)
    model, text = models.build(config, precision), config.get_text_config(decoder=True)
    layers, table = list(largest_block_list(model)), model.get_input_embeddings().weight
    head, experts = getattr(model.get_output_embeddings(), "weight", table), _stacked_experts(model)
    # The tests of the backend show that it splits the tokens of every type that has formulas.
    traits, unsplit = models.probe(config, bool(experts), split=not has_formulas(settings))
    whole = model if lora is None else models.adapt(model, lora)
    for parameter in whole.parameters() if plan.precision else ():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(DTYPES[plan.precision])
    if fused := plan.kernels and device == "cuda":
        imitate_kernels(whole, Patches())

    positions = _learned_positions(text)
    window = _first(text, "sliding_window", "attention_chunk_size") if getattr(text, "use_sliding_window", True) else 0
    multiple = _first(text, "mamba_chunk_size", "chunk_size", default=1)
    multiple = multiple if multiple <= _MAX_MULTIPLE else 1
    step = _step(multiple, window, positions)
    kinds = {block: _kind(block) for _, block in find_blocks(whole)}

    def count(masked: bool) -> list[Pass]:
        calls = (functools.partial(_forward, model, traits.known_head, masked, *size) for size in curves.batches(step))
        return [Pass(whole.train(), kinds, call, device) for call in calls]

    plain, masked = count(False), count(True)
    ran = plain[0]

    @functools.cache
    def usages(*parts: Part) -> Usages:
        return Usages(curves.usage_of(parts[: len(plain)], step), curves.usage_of(parts[len(plain) :], step))

    def weights(parameters: Sequence[Tensor]) -> tuple[Weight, ...]:
        return tuple(
            Weight(tuple(p.shape), expert=p in experts, trained=p.requires_grad, itemsize=p.element_size())
            for p in parameters
        )

    # As in the backend, a parameter that two blocks share, or a block and the rest, lives outside the blocks.
    holders = Counter(p for block in kinds for p in block.parameters())
    holders.update(_outside(whole, kinds))
    windowed, shared = _windowed(text, layers) if window else set(), functools.cache(Block)

    def describe(block: nn.Module) -> Block:
        own = weights([p for p in block.parameters() if holders[p] == 1])
        if block not in ran.parts:
            return shared(own, calls=0, attends=False)
        usage = usages(*(each.parts[block] for each in (*plain, *masked)))
        attends = any(hasattr(module, "is_causal") for module in block.modules()) or bool(ran.parts[block].heads)
        return shared(own, usage, ran.calls[block], attends, attends and block in windowed)

    blocks = [describe(block) for block in (*(block for block in kinds if block not in ran.parts), *ran.parts)]
    if not ran.parts:
        raise EquishardError(f"{type(model).__name__} has no list of blocks, so there is nothing to plan.")
    inside = {p for block in kinds for p in block.parameters() if holders[p] == 1}
    hidden = _first(text, "hidden_size", default=table.shape[-1])
    heads, key_value_heads, head_size = max(
        (part.heads for part in ran.parts.values() if part.heads), default=_configured_heads(text, hidden)
    )
    return Architecture(
        family=config.model_type,
        layers=len(ran.parts),
        hidden=hidden,
        embedding=head.shape[-1],
        vocabulary=len(head),
        heads=heads,
        key_value_heads=key_value_heads,
        head_size=head_size,
        width=_first(text, "moe_intermediate_size", "intermediate_size", default=4 * hidden),
        experts=max((len(p) for p in experts), default=0),
        chosen=_first(text, "num_experts_per_tok", "moe_k", "top_k_experts", default=1) if experts else 1,
        activation=str(getattr(text, "hidden_act", "")),
        tied=head is table,
        window=window,
        windowed=sum(block.windowed for block in blocks),
        positions=positions,
        precision=precision,
        root=weights([p for p in whole.parameters() if p not in inside]),
        block=max((block.weights for block in blocks), key=elements),
        blocks=tuple(blocks),
        measured=Measurement(
            precision=plan.precision,
            fused=fused,
            device=device,
            before=usages(*(each.before for each in (*plain, *masked))),
            after=usages(*(each.after for each in (*plain, *masked))),
            tiled_loss=traits.known_head,
            multiple=multiple,
            unsplit=unsplit,
            causal=models.is_causal(config),
        ),
    )


def _forward(model: Any, up_to_head: bool, masked: bool, rows: int, length: int) -> Tensor:
    ids = torch.arange(rows * length).view(rows, length) % 7 + 3  # the lowest ids are often special
    inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
    if masked:
        inputs["attention_mask"] = (torch.arange(length) > 0).long().repeat(rows, 1)
    return Decoder(model).up_to_head(inputs)[1] if up_to_head else model(**inputs, labels=ids).loss


def _step(multiple: int, window: int, positions: int | None) -> int:
    """The shortest of the three lengths. All are whole chunks, and on one side of the window."""
    step = multiple * math.ceil(_STEP / multiple)
    if step < window <= 3 * step:
        step = multiple * math.ceil(window / multiple)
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
    values = (getattr(config, key, None) for key in keys)
    return next((value for value in values if isinstance(value, int) and value > 0), default)


def _configured_heads(config: Any, hidden: int) -> tuple[int, int, int]:
    heads = _first(config, "num_attention_heads", default=1)
    key_value = _first(config, "num_key_value_heads", default=heads)
    size = _first(config, "qk_head_dim", "head_dim", default=max(hidden // heads, 1))
    return heads, heads if heads % key_value else key_value, size


def _learned_positions(config: Any) -> int | None:
    rotary = any(re.search("rope|rotary", key) for key in config.to_dict())
    return None if rotary else _first(config, "max_position_embeddings") or None


def _windowed(config: Any, layers: Sequence[nn.Module]) -> set[nn.Module]:
    kinds = getattr(config, "layer_types", None) or ["sliding"] * len(layers)
    return {layer for layer, kind in zip(layers, kinds, strict=False) if re.search("sliding|chunked", kind)}
