"""Hypothesis strategies for cases that the backends must take. They shrink towards one rank and a plain model.

With `jax=True` a strategy keeps to what both backends support.
"""

import dataclasses
import functools
import itertools
import math
import random
from typing import Any

from hypothesis import strategies as st

from equishard.mesh import AXES, Mesh
from equishard.pipeline import SCHEDULES
from equishard.plan import FPDT, Offload, Plan
from equishard.quantization import FORMATS
from equishard.research.equivalence.cases import MASKS, Case, Data
from equishard.research.equivalence.head_models import HEAD_FAMILIES, Head
from equishard.research.equivalence.models import FAMILIES, JAX_FAMILIES, MIXTURES, ROPES, Decoder, Network
from equishard.research.equivalence.optimizers import IN_JAX, OPTIMIZERS, WHOLE_TENSOR
from equishard.research.equivalence.users_code import HOOKS, LOSSES, TOKENWISE_HOOKS, UsersCode

__all__ = ["batches", "cases", "decoders", "heads", "meshes", "networks", "plans", "scripts"]

_SOMETIMES = st.sampled_from([False, False, False, True])
_HEADS = [(heads, group) for heads in range(1, 10) for group in range(1, heads + 1) if heads % group == 0]
_ODDS = {1: 2, 2: 20, 3: 10, 4: 11, 6: 2, 8: 2}  # of each number of ranks: a case on 8 costs as much as nine on 2
_KINDS = (*["decoder"] * 20, *["network"] * 5, *HEAD_FAMILIES)
_FROZEN = ("*embed*", "*wte*", "*norm*", "*.0.*", "*.bias", "*k_proj*", "lm_head*")


@functools.cache
def meshes(max_ranks: int = 8, sequence: bool = True, pipeline: bool = True) -> st.SearchStrategy[Mesh]:
    """A strategy for meshes. It draws the number of ranks first, and favours small numbers.

    Args:
        max_ranks: the largest number of ranks.
        sequence: allow sequence parallelism.
        pipeline: allow pipelines, of up to four ranks.

    Example:
        given(meshes(max_ranks=4))
    """
    by_size: dict[int, list[Mesh]] = {}
    for sizes in itertools.product(range(1, max_ranks + 1), repeat=len(AXES)):
        axes = dict(zip(AXES, sizes, strict=True))
        allowed = (sequence or axes["sequence"] == 1) and axes["pipeline"] <= (4 if pipeline else 1)
        if math.prod(sizes) <= max_ranks and allowed:
            by_size.setdefault(math.prod(sizes), []).append(Mesh(**axes))
    sizes_drawn = [size for size in sorted(by_size) for _ in range(_ODDS.get(size, 1))]
    return st.sampled_from(sizes_drawn).flatmap(lambda size: st.sampled_from(by_size[size]))


@st.composite
def plans(draw: st.DrawFn, mesh: Mesh, *, jax: bool = False, decoder: bool = True, disk: bool = True) -> Plan:
    """A strategy for plans.

    Args:
        draw: supplied by Hypothesis; do not pass it.
        mesh: the mesh of every plan.
        jax: draw only plans that the JAX backend supports.
        decoder: draw plans for a `Decoder`. False draws plans for a `Network`, and for a `Head` but for `tensor_rules`.
        disk: allow offloading the optimizer to disk.

    Example:
        given(plans(Mesh(data=2)))
    """
    zero, fpdt, offload = draw(st.integers(0, 3)), None, Offload()
    if draw(st.sampled_from([False, True, True] if decoder else [False, False, True])):
        fpdt = FPDT(
            chunk=draw(st.sampled_from([8, 5, 3, 4, 7, 2, 32])),
            offload=draw(st.booleans()),
            device_budget=0 if jax else draw(st.sampled_from([0, 3000, 2**30])),
            host_budget=None if jax else draw(st.sampled_from([None, None, 0, 20000])),
            recompute=draw(st.sampled_from([None, False, True])),
        )
    if not jax and draw(st.booleans()):
        offload = Offload(
            optimizer=draw(st.sampled_from([None, "cpu", *["disk"] * disk])),
            parameters=draw(st.sampled_from([None, "cpu", "disk"])) if zero == 3 else None,
        )
    return Plan(
        mesh=mesh,
        zero=zero,
        fpdt=fpdt,
        offload=offload,
        checkpointing=draw(_SOMETIMES),
        sequence_split=decoder and not jax and mesh.tensor > 1 and draw(st.booleans()),
        hierarchical_gather=not jax and draw(_SOMETIMES),
        tensor_rules=None if decoder or mesh.tensor == 1 else Network.RULES,
        microbatches=None if jax else draw(st.sampled_from([None] * 8 + [1, 2, 2, 3, 5])),
        schedule=draw(st.sampled_from(SCHEDULES)) if mesh.pipeline > 1 else Plan.schedule,
    )


@st.composite
def decoders(draw: st.DrawFn, tensor: int = 1, *, jax: bool = False, expert: int = 1) -> Decoder:
    """A strategy for decoders. Their sizes need not divide by the number of ranks.

    Args:
        draw: supplied by Hypothesis; do not pass it.
        tensor: the number of tensor-parallel ranks. Each gets at least one query head.
        jax: draw only models that the JAX backend supports.
        expert: the expert degree. Above 1, the model is a mixture with at least that many experts.

    Example:
        given(decoders(tensor=3))
    """
    heads, group = draw(st.sampled_from([pair for pair in _HEADS if pair[0] >= tensor] or [(tensor, 1)]))
    return Decoder(
        family=draw(st.sampled_from(MIXTURES if expert > 1 else JAX_FAMILIES if jax else FAMILIES)),
        layers=draw(st.integers(1, 2)),
        heads=heads,
        key_value_heads=heads // group,
        head_dim=draw(st.sampled_from([4, 6])),
        hidden=draw(st.integers(7, 13)),
        intermediate=tensor + draw(st.integers(2, 11)),
        vocabulary=tensor + draw(st.integers(7, 30)),
        tied=draw(st.booleans()),
        bias=not draw(_SOMETIMES),
        window=draw(st.none() | st.integers(1, 9)),
        rope=draw(st.just("default") | st.sampled_from([name for name in ROPES if not jax or name != "dynamic"])),
        lora=0 if jax else 2 * draw(_SOMETIMES),
        experts=max(expert, 2) + draw(st.integers(0, 3)),
        balancing=draw(st.sampled_from([0.5, 0.0])),
    )


@st.composite
def heads(draw: st.DrawFn, tensor: int = 1, kind: str | None = None) -> Head:
    """A strategy for models with other heads than a causal language model's.

    Args:
        draw: supplied by Hypothesis; do not pass it.
        tensor: the number of tensor-parallel ranks. Each gets at least one attention head.
        kind: the head of every model. None draws one.

    Example:
        given(heads(kind="seq2seq"))
    """
    kind = kind or draw(st.sampled_from(tuple(HEAD_FAMILIES)))
    return Head(
        kind=kind,
        family=draw(st.sampled_from(HEAD_FAMILIES[kind])),
        layers=draw(st.sampled_from([1, 1, 2])),
        heads=tensor + draw(st.integers(0, 2)),
        intermediate=tensor + draw(st.integers(2, 11)),
        vocabulary=tensor + draw(st.integers(9, 30)),
        labels=draw(st.sampled_from([3, 2, 5, *[1] * (kind == "sequence-classification")])),
    )


def networks(tensor: int = 1) -> st.SearchStrategy[Network]:
    """A strategy for `Network` models.

    Args:
        tensor: the number of tensor-parallel ranks. Each gets at least one intermediate feature.

    Example:
        given(networks(tensor=2))
    """
    return st.builds(
        Network,
        hidden=st.integers(4, 9),
        intermediate=st.integers(tensor, tensor + 9),
        vocabulary=st.integers(5, 12),
        experts=st.integers(1, 5),
        sparse=st.booleans(),
        batch_norm=_SOMETIMES,
        stateful=st.booleans(),
    )


def batches(*, jax: bool = False) -> st.SearchStrategy[Data]:
    """A strategy for `Data`: from rows shorter than the number of ranks to many chunks, and from all labels to none.

    Args:
        jax: draw only batches whose rows divide by the data ranks.

    Example:
        given(batches(jax=True))
    """
    return st.builds(
        Data,
        steps=st.sampled_from([2, 2, 2, 3]),
        micro_batches=st.sampled_from([1, 1, 1, 2, 2, 3]),
        rows=st.sampled_from([1, 1, 2, 3]),
        tokens=st.sampled_from([9, 2, 5, 7, 8, 11, 13, 16, 17]),
        ignored=st.sampled_from([0.0, 0.0, *[0.2] * 10, *[0.5] * 5, 0.8, 0.8, 1.0]),
        mask=st.sampled_from(MASKS),
        missing_rows=st.just(0) if jax else st.sampled_from([0, 0, 0, 1, 1, 2, 5]),
    )


@st.composite
def cases(draw: st.DrawFn, *, jax: bool = False, max_ranks: int = 8, mesh: Mesh | None = None) -> Case:
    """A strategy for complete cases.

    Args:
        draw: supplied by Hypothesis; do not pass it.
        jax: draw only cases that the JAX backend supports.
        max_ranks: the largest number of ranks, if `mesh` is None.
        mesh: the mesh of every case. None draws one.

    Example:
        given(cases(max_ranks=2))
    """
    # Hypothesis repeats its choices in runs, which would leave out some heads. A generator spreads them evenly.
    only_decoders = jax or (mesh is not None and mesh.expert * mesh.pipeline > 1)
    kind = "decoder" if only_decoders else random.Random(draw(st.binary(min_size=4, max_size=4))).choice(_KINDS)
    if mesh is None:
        mesh = draw(meshes(max_ranks, pipeline=kind != "network"))
        if kind == "decoder" and draw(_SOMETIMES):
            mesh = mesh.with_experts_up_to(draw(st.sampled_from([2, 3, 8])))
    optimizer = draw(st.sampled_from(IN_JAX if jax else tuple(OPTIMIZERS)))
    if kind == "decoder":
        model: Any = draw(decoders(mesh.tensor, jax=jax, expert=mesh.expert))
    else:
        model = draw(networks(mesh.tensor) if kind == "network" else heads(mesh.tensor, kind))
    freezes = not getattr(model, "lora", 0) and draw(st.booleans())
    plan = draw(plans(mesh, jax=jax, decoder=kind == "decoder", disk=optimizer not in WHOLE_TENSOR))
    data = draw(batches(jax=jax))
    if mesh.pipeline > 1:
        stages = mesh.pipeline * (2 if plan.schedule == "interleaved" else 1)
        model = dataclasses.replace(model, layers=stages + model.layers - 1)
        data = dataclasses.replace(data, rows=data.rows + draw(st.integers(0, 3)))
    if isinstance(model, Head):
        plan = dataclasses.replace(plan, tensor_rules=None)
    if plan.microbatches:
        data = dataclasses.replace(data, micro_batches=1, rows=data.rows + data.micro_batches)
    case = Case(
        plan=plan,
        model=model,
        data=data,
        frozen=tuple(draw(st.lists(st.sampled_from(_FROZEN), min_size=1, max_size=2, unique=True))) if freezes else (),
        optimizer=optimizer,
        max_grad_norm=draw(st.sampled_from([None, 0.01, 1.0])),
        seed=draw(st.integers(0, 2**31)),
    )
    if kind == "decoder" and not (jax or freezes):
        formats = FORMATS if model.family in MIXTURES else tuple(name for name in FORMATS if name != "mxfp4")
        case = dataclasses.replace(case, quantized=random.Random(case.seed).choice([*[None] * 6, *formats]))
    if not jax and case.seed % 16 == 1:
        case = dataclasses.replace(case, plan=dataclasses.replace(plan, compile="eager"))
    return case if jax else draw(scripts(case))


@st.composite
def scripts(draw: st.DrawFn, case: Case) -> Case:
    """A strategy for `case` with an entry point and code of the script's own.

    Args:
        draw: supplied by Hypothesis; do not pass it.
        case: gives the plan, the model and the data.

    Example:
        given(scripts(Case(plan=Plan(zero=3))))
    """
    if draw(st.sampled_from([True, *[False] * 9])):  # so that it shrinks towards the plainest script
        return case
    plan = case.plan
    splits_tokens = plan.fpdt or plan.sequence_split or plan.mesh.sequence > 1
    is_causal = isinstance(case.model, Decoder) or getattr(case.model, "kind", "") == "vision-language"
    hooks = TOKENWISE_HOOKS if splits_tokens and is_causal else tuple(HOOKS)
    if isinstance(case.model, Head) and plan.mesh.pipeline > 1:  # each stage has a term of an encoder's gradient
        hooks = tuple(hook for hook in hooks if hook != "clip gradient")
    if getattr(case.model, "kind", "") == "vision-language" and plan.mesh.size("replica", "data") > 1:
        hooks = TOKENWISE_HOOKS  # the first block is in the tower, which each data rank runs on its own images
    losses = () if isinstance(case.model, Head) else tuple(LOSSES)
    if case.quantized:  # its parameters are bytes, whose squares mean nothing
        losses = tuple(loss for loss in losses if loss != "weight penalty")
    if plan.sequence_split and getattr(case.model, "family", "") == "gemma2" and case.data.mask != "none":
        losses = ()  # its eager attention needs whole rows for the logits of padding
    generator = random.Random(draw(st.binary(min_size=4, max_size=4)))  # it spreads the choices evenly, as in `cases`
    code = UsersCode(loss=generator.choice([*[None] * 5, *losses]), hook=generator.choice([*[None] * 4, *hooks]))
    case = dataclasses.replace(case, code=code)
    entries = [None, *case.entries()]
    entries += ["command"] * 3 * ("command" in entries)  # few cases allow it
    return dataclasses.replace(case, entry=generator.choice(entries))
