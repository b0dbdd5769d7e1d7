"""Runs the probes on stand-ins of the model, on as few ranks as each needs, and tells all ranks what they found."""

import dataclasses
from typing import Any

import torch
from torch import nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.expert.layers import ExpertLayer, find_experts
from equishard.backends.torch.hf.decoder import Decoder, find_causal_lm
from equishard.backends.torch.hf.traits import ChunkTraits, ModelTraits
from equishard.backends.torch.pipeline.layout import Layout
from equishard.backends.torch.probes.chunks import check_on_sequence_ranks
from equishard.backends.torch.probes.cut_stages import cut_model
from equishard.backends.torch.probes.head import probe_causal_lm
from equishard.backends.torch.probes.tensors import Differs, accepts, example_inputs, find_replicated, probe_split
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.own_heads import HeadLayout
from equishard.backends.torch.tensor.placing import Placing
from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.utils.stand_in import make_stand_in
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.plan import Plan


@dataclasses.dataclass(frozen=True)
class Findings:
    """What `shard` knows of a model before it changes anything.

    Attributes:
        chunks: None unless the plan splits the tokens.
        replicated: as `probe_tensors` gives it.
        layout: None without a pipeline.
        stages_checked: False if that must wait for the model's first call.
    """

    traits: ModelTraits
    chunks: ChunkTraits | None
    replicated: dict[str, str] | None
    experts: list[ExpertLayer]
    layout: Layout | None
    stages_checked: bool


def probe(model: nn.Module, lm: Any, plan: Plan, world: World) -> Findings:
    """Collective. `lm` is the causal language model in `model`, if it has one."""
    traits, chunks = probe_tokens(lm, plan, world)
    replicated = probe_tensors(model, plan, world)
    experts = find_experts(model)
    layout, checked = cut_model(model, plan, world, experts) if world.pipeline.size > 1 else (None, False)
    return Findings(traits, chunks, replicated, experts, layout, checked)


def token_blocks(lm: Any, plan: Plan) -> list[nn.Module]:
    """The blocks whose norms and residuals the tensor ranks split by token."""
    return list(Decoder(lm).blocks) if plan.sequence_split else []


def probe_tokens(lm: Any, plan: Plan, world: World) -> tuple[ModelTraits, ChunkTraits | None]:
    found: tuple[ModelTraits, ChunkTraits | None] = ModelTraits(), None
    with seeded(0, world.device), world.together():
        if lm is not None and (world.rank == world.all.size - 1 or world.all.fake):
            found = probe_causal_lm(lm, plan)
    head, blocks = world.all.from_rank(world.all.size - 1, [one and dataclasses.asdict(one) for one in found])
    traits, chunks = ModelTraits.from_json(head), blocks and ChunkTraits(**blocks)
    if chunks and chunks.needs_stack and world.sequence.size > 1 and not world.all.fake:
        with seeded(0, world.device), world.together():
            checks = world.batch.rank == world.tensor.rank == 0
            divides = checks and check_on_sequence_ranks(lm, world, traits, chunks)
        chunks = dataclasses.replace(chunks, divides_carriers=world.all.exchange(divides)[0] and world.tensor.size == 1)
    return traits, chunks


def probe_tensors(model: nn.Module, plan: Plan, world: World) -> dict[str, str] | None:
    """The kinds of module that the tensor ranks must leave whole, each with the reason.

    None if the model's inputs are unknown, so that `check_tensor_split` must wait for its first call.
    """
    if world.tensor.size == 1 or world.all.fake:
        return {}
    inputs, probes = example_inputs(model, tokens=2 * world.tensor.size), world.tokens.rank == 0
    with seeded(0, world.device):
        if inputs is None or not all(world.all.exchange(not probes or accepts(make_stand_in(model), inputs))):
            return None

    def check(replicated: dict[str, str]) -> None:
        check_tensor_split(model, "", (), inputs, plan, world, replicated)

    with world.together():
        found = find_replicated(Placing(model, plan, world.tensor.size, tolerant=True), check) if probes else None
    return world.all.from_rank(0, found)


def check_tensor_split(
    model: nn.Module,
    entry: str,
    args: Any,
    kwargs: Any,
    plan: Plan,
    world: World,
    replicated: Any = (),
    heads: HeadLayout = HeadLayout.GUESSED,
) -> bool:
    with seeded(0, world.device), torch.autocast("cpu", enabled=False):
        stand_in = make_stand_in(model, whole_shape)
        blocks = token_blocks(find_causal_lm(stand_in), plan)
        return probe_split(stand_in, entry, plan, world.tensor, blocks, dict(replicated), args, kwargs, heads)


def check_first_call(split: TensorSplit, plan: Plan, world: World, model: nn.Module, *call: Any) -> bool:
    """The weights are cut by now. If an attention's code does not fit its guessed heads, it still can get them all."""
    entry, args, kwargs = call
    layouts = list(HeadLayout)
    layouts = layouts[layouts.index(split.head_layout) :]
    if not any(one.may_keep_all_heads for one in split.placing.attention.values()):
        del layouts[1:]
    for layout in layouts:
        try:
            checked = check_tensor_split(model, entry, args, kwargs, plan, world, (), layout)
            break
        except Differs:
            if layout is layouts[-1]:
                raise
    split.lay_out_heads(layout)
    return checked
