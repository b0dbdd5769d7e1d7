"""Cuts a model into stages, and checks the cut on a stand-in: at once if its inputs are known, else when called."""

import functools
import inspect
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.expert.layers import ExpertLayer
from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.hf.diffusers import used_after_blocks
from equishard.backends.torch.hf.rows import BatchRows, own_entry
from equishard.backends.torch.hf.stages import block_cost, light, place_of_unused
from equishard.backends.torch.parts import local, parts_in
from equishard.backends.torch.parts.turns import Total
from equishard.backends.torch.pipeline.buffers import saved_buffers_of
from equishard.backends.torch.pipeline.layout import Layout, Places, ancestors, blocks_of, find_chain, outside_blocks
from equishard.backends.torch.pipeline.stage import NoChain
from equishard.backends.torch.probes.stages import Call, check_stages, find_places
from equishard.backends.torch.probes.tensors import example_inputs
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.utils.stand_in import make_stand_in, on_cpu
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.utils.trials import SHORT, Failure, attempt, first_tokens
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.errors import EquishardError
from equishard.pipeline import TYPICAL_CHUNKS, count_stages
from equishard.plan import Plan

_TOKENS = 8


def cut_model(model: nn.Module, plan: Plan, world: World, experts: list[ExpertLayer]) -> tuple[Layout, bool]:
    """The stages, and whether a probe has checked them. Collective."""
    lm, places = find_causal_lm(model), None
    chain = find_chain(model, lm.get_decoder() if lm is not None and hf_compat.is_multimodal_lm(lm) else model)
    if chain is None or not ancestors(model, chain):
        raise NoChain(model, "no forward of it runs through an nn.ModuleList or an nn.Sequential")
    count_stages(plan.schedule, world.pipeline.size, len(blocks_of(model, chain)))
    with seeded(0, world.device), world.together(), torch.autocast("cpu", enabled=False):
        if world.rank == 0:
            places = _find_places(model, chain)
    places = world.all.from_rank(0, places)
    weights, attention = block_cost(model, experts), 0
    if plan.fpdt and lm is not None:
        attention = TYPICAL_CHUNKS * plan.fpdt.chunk * lm.get_input_embeddings().weight.shape[1]

    def cost(block: nn.Module) -> float:
        return weights(block) + attention

    known = {name: ["after"] for name in used_after_blocks(model)} if places is None else places
    names = dict(model.named_parameters())  # the bytes of a quantised weight have other names, and go to every stage
    known = {name: needed for name, needed in known.items() if name in names}
    return Layout.balanced(model, chain, known, plan.schedule, world.pipeline.size, cost), places is not None


def _find_places(model: nn.Module, chain: str) -> Places | None:
    """None if the model does not run on token ids alone."""
    stand_in = attempt("a copy of the model", make_stand_in, model)
    if isinstance(stand_in, Failure):  # its first call will say why it cannot be checked
        return None
    # A module that keeps statistics may check its inputs in training, and so notice a stage's blanks.
    stand_in.train(any(map(saved_buffers_of, outside_blocks(stand_in, blocks_of(stand_in, chain)).values())))
    with light(stand_in):
        call = next(filter(functools.partial(_runs, stand_in), _example_calls(stand_in, chain)), None)
        return call and find_places(stand_in, chain, call, place_of_unused(model))


def _example_calls(stand_in: nn.Module, chain: str) -> list[Call]:
    entries = list(ancestors(stand_in, chain).values())
    for entry in filter(hf_compat.is_pretrained_model, entries):
        inputs = example_inputs(entry, _TOKENS)
        return [functools.partial(entry, **inputs, **more) for more in ({"use_cache": False}, {}) if inputs]
    outside = outside_blocks(stand_in, blocks_of(stand_in, chain)).values()
    sizes = [module.num_embeddings for module in outside if isinstance(module, nn.Embedding)]
    if not sizes:
        return []
    tokens = min(_TOKENS, *sizes)
    ids = torch.arange(2 * tokens, device="cpu").view(2, tokens) * 7 % min(sizes)
    return [functools.partial(entries[0], *[ids] * count) for count in (2, 1)]  # with targets, if it takes them


@torch.no_grad()
def _try(stand_in: nn.Module, call: Call) -> Any:
    with ModuleState(stand_in).restored():
        return attempt("a call of a copy of the model", call)


def _runs(stand_in: nn.Module, call: Call) -> bool:
    return not isinstance(_try(stand_in, call), Failure)


class CallCheck:
    """Checks each new kind of call on a stand-in, unless it is of a stock model that `cut_model` has checked."""

    def __init__(self, model: nn.Module, layout: Layout, world: World, checked: bool) -> None:
        self.model, self.layout, self.world = model, layout, world
        self._trusted = checked and hf_compat.is_stock(model)
        self._passed: set[Hashable] = set()

    @torch.compiler.disable
    def before(self, entry: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = [key for key, value in kwargs.items() if value is not None]
        kind = entry, self.model.training, *(value is None for value in args), *given
        if not self._trusted and kind not in self._passed:
            self._check(entry, args, kwargs)
            self._passed.add(kind)

    @torch.compiler.disable
    def after(self, entry: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, entered: bool) -> None:
        """A forward may take a new path at any time. If that needs what another stage has, its result has NaN."""
        result = map_tensors(lambda total: total.plain, result, Total)
        if not self._trusted and any(t.isnan().any() for t in tensors_in(local(result)) if t.is_floating_point()):
            if not entered:
                raise NoChain(self.model, "this call skipped every block of the last stage")
            self._check(entry, args, kwargs)

    def _check(self, entry: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {k: v for k, v in kwargs.items() if not k.startswith(("equishard_", "return_logits", "output_hidden"))}
        for part in parts_in((args, given))[:1]:  # lists and arrays must match the piece, which has at least one row
            rows = functools.partial(own_entry, total=part.cut.total, first=0, size=part.cut.size or 1)
            args, given = tuple(map(rows, args)), {name: rows(value) for name, value in given.items()}
        args, given = on_cpu((args, given))
        with seeded(0, self.world.device), torch.autocast("cpu", enabled=False):
            stand_in = make_stand_in(self.model, whole_shape).train(self.model.training)
            count, layout = len(blocks_of(stand_in, self.layout.chain)), self.layout
            if count < layout.cut[-1].stop:
                layout = Layout(layout.chain, [range(index, index + 1) for index in range(count)], layout.places)
            with light(stand_in):
                calls = _calls_on_rows(stand_in.get_submodule(entry), args, given)
                for call in calls:
                    if not isinstance(found := _try(stand_in, call), Failure):
                        check_stages(stand_in, layout, call)
                        return
        raise EquishardError(
            f"A copy of {type(self.model).__name__} does not run on these inputs on the CPU, so its stages cannot "
            f"be checked ({found.error!r}). Fix the inputs, or use a plan without a pipeline."
        ) from found.error


def _calls_on_rows(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Call]:
    """On the start of two long rows, on two rows, and on all, for a model whose rows do not come first."""
    names = list(inspect.signature(module.forward).parameters)
    names = [*names, *map(str, range(len(args)))][: len(args)]
    inputs = dict(zip(names, args, strict=True)) | kwargs

    tokens = max((size for tensor in tensors_in(inputs)[:1] for size in tensor.shape[1:2]), default=0)

    def call(rows: int | None, is_short: bool = False) -> Any:
        whole = BatchRows(module, inputs)
        named = on_cpu(inputs if rows is None else whole.take(range(min(rows, whole.count))))
        named = map_tensors(lambda tensor: first_tokens(tensor, tokens), named) if is_short else named
        positional = [named.pop(name, None) for name in names]
        return module(*positional, **named)

    short = [functools.partial(call, 2, True)] if tokens > SHORT else []
    return [*short, functools.partial(call, 2), functools.partial(call, None)]
