"""Says what a plan leaves whole in a model, and what that costs. The result is exact either way."""

import collections

from torch import nn

from equishard.backends.torch.hf.decoder import Decoder, find_causal_lm
from equishard.backends.torch.hf.traits import ChunkTraits
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.probes.start import Findings
from equishard.backends.torch.tensor.placing import VOCABULARY, Placing
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.plan import Plan

_NOTABLE = 0.1  # of a model's parameters; routers and norms stay whole too, but hold far less


def list_fallbacks(
    model: nn.Module, plan: Plan, found: Findings, placing: Placing | None, pipeline: Pipeline | None
) -> list[str]:
    """Call it before the parameters are cut."""
    unchecked = found.traits.why_unchecked
    own_loss = f"{type(find_causal_lm(model)).__name__} computes its own loss, from whole logits, because {unchecked}."
    return [
        *(whole_tokens(model, plan, found.chunks) if found.chunks else ()),
        *(whole_modules(model, placing) if placing else ()),
        *(_on_every_stage(model, pipeline) if pipeline else ()),
        *([own_loss] if unchecked else ()),
    ]


def _on_every_stage(model: nn.Module, pipeline: Pipeline) -> list[str]:
    places, named = pipeline.layout.places, dict(model.named_parameters())
    outside = {id(p) for module in pipeline.outside for p in module.parameters(recurse=False)}
    names = [name for name, p in named.items() if id(p) in outside and "everywhere" in places.get(name, ["everywhere"])]
    share = sum(named[name].numel() for name in names) / sum(p.numel() for p in named.values())
    if share < _NOTABLE:
        return []
    return [
        f"Every stage holds {max(names, key=lambda name: named[name].numel())} and others outside the blocks, "
        f"{share:.0%} of the parameters, because no probe has shown that only the first or the last needs them."
    ]


def whole_modules(model: nn.Module, placing: Placing) -> list[str]:
    total, sizes = sum(p.numel() for p in model.parameters()), collections.Counter[str]()
    children = {child for _, block in find_blocks(model) for child in block.children()}
    for module in model.modules():
        kind, parameters = type(module).__name__, list(module.parameters())
        unruled = module in children and not any(id(p) in placing.placements for p in parameters)
        if kind in placing.replicated or unruled:
            sizes[kind] += sum(p.numel() for p in parameters if id(p) not in placing.placements)
    if VOCABULARY in placing.replicated:
        sizes[VOCABULARY] = sum(
            p.numel()
            for p in {placing.modules[name].weight for name, kind in placing.kinds.items() if kind == VOCABULARY}
        )
    return [
        f"Every tensor rank holds and runs {kind} whole, {size / total:.0%} of the parameters, because "
        f"{placing.replicated.get(kind, 'no rule fits it')}."
        for kind, size in sizes.items()
        if kind in placing.replicated or size >= _NOTABLE * total
    ]


def whole_tokens(model: nn.Module, plan: Plan, chunks: ChunkTraits) -> list[str]:
    lines, count = [], len(chunks.why_whole)
    width = Decoder(find_causal_lm(model)).model.get_input_embeddings().weight.shape[1]
    ranks = ", on every sequence rank" * (plan.mesh.sequence > 1)
    if chunks.whole:
        lines.append(
            f"{len(chunks.whole)} of {count} blocks run on all tokens at once{ranks}, because "
            f"{chunks.why_whole[chunks.whole[0]]}. The device holds the activations of one such block for the whole "
            "sequence, so its memory grows with the length."
        )
    elif chunks.whole_embedding:
        lines.append(
            f"The embedding runs on all tokens at once{ranks}, because it reads whole rows. The device holds a few "
            f"times {width:,} values for each token."
        )
    if (
        chunks.carriers
        and len(chunks.whole) < count
        and plan.mesh.sequence > 1
        and plan.fpdt is None
        and not chunks.divides_carriers
    ):
        lines.append(
            f"{chunks.carriers[0]} runs on all tokens at once{ranks}, so the ranks save it no memory. Add "
            "fpdt=FPDT(), and it runs on a chunk at a time."
        )
    return lines
