"""Makes each layer of experts compute with this rank's experts, on the tokens of its whole expert group."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.in_flight import is_worth_overlap
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.expert.exchange import Arrived, Exchange
from equishard.backends.torch.expert.layers import ExpertLayer, as_top_1, why_undivided
from equishard.backends.torch.expert.listed import ExpertList, ListSplit, find_expert_lists, why_tokens_meet
from equishard.backends.torch.expert.lockstep import Lockstep
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError
from equishard.kernels.glu import glu
from equishard.layout import Placement, split
from equishard.rates import EXPERT_SLICES

Forward = Callable[..., Any]

_ADAPTER_METHODS = ("get_delta_factors", "get_delta_weight")  # peft's; each gives tensors with an entry per expert


class ExpertSplit:
    """Make it before a `TensorSplit`, so that the exchange runs inside the tensor ranks' collectives.

    Attributes:
        routed: as `apply_zero` takes it.
    """

    def __init__(
        self, model: nn.Module, layers: list[ExpertLayer], world: World, patches: Patches, fused: bool
    ) -> None:
        lists = find_expert_lists(model)
        _check(model, layers, lists, world)
        self.world, self.routed = world, dict[int, range | None]()
        self._fused = fused
        self._lockstep = Lockstep(model, world)
        self._grouped = {
            layer.name for layer in layers if not layer.adapters and hf_compat.has_grouped_form(layer.module)
        }
        self._dimensions: dict[int, torch.Size] = {}
        for layer in layers:
            runs = split(layer.count, world.expert.size)
            own = runs[world.expert.rank]
            self.routed |= dict.fromkeys(map(id, layer.parameters())) | {id(p): own for p in layer.stacked().values()}
            self._dimensions |= {id(p): p.shape for p in layer.stacked().values()}
            for change in layer.holding(own):
                patches.set(*change)
            patches.wrap(layer.module, functools.partial(self._forward, layer, runs))
            for adapter in layer.adapters:
                for method in (method for method in _ADAPTER_METHODS if hasattr(adapter, method)):
                    patches.wrap(adapter, functools.partial(_own_entries, own), method)
        for listed in lists:
            self.routed |= ListSplit(listed, world, patches).routed
        for module in model.modules():
            if "synced_gpus" in _arguments(getattr(type(module), "generate", None)):
                patches.wrap(module, _generate_in_step, "generate")

    def free_first_dimension(self, placements: dict[int, Placement]) -> None:
        """Where every tensor rank holds all of a stacked parameter, say so along its last dimension instead."""
        for key, shape in self._dimensions.items():
            if key in placements and placements[key].dim == 0:
                placements[key] = Placement(len(shape) - 1, ((range(shape[-1]),),) * len(placements[key].ranges))

    @torch.compiler.disable
    def _forward(self, layer: ExpertLayer, runs: list[range], inner: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        bound = inspect.signature(type(layer.module).forward).bind(layer.module, *args, **kwargs)
        _, hidden, index, weights = bound.arguments.values()
        tokens = hidden.reshape(-1, hidden.shape[-1])
        index = index.reshape(-1, index.shape[-1])
        all_large, before_backward = self._lockstep.meet(layer.name, is_worth_overlap(tokens))
        grouped = all_large and layer.name in self._grouped and hf_compat.runs_grouped(layer.module)

        def run_own(arrived: Arrived) -> Tensor:
            rows, experts, ends = arrived
            if not len(
                rows
            ):  # a row of zeros gives the weights their gradient of zero, and keeps this rank in backward
                return as_top_1(inner, torch.cat([rows, rows.new_zeros(1, rows.shape[1])]), experts.new_zeros(1))[:0]
            if not grouped:
                return as_top_1(inner, rows, experts)
            swiglu = functools.partial(glu, activation="silu", fused=self._fused)
            return hf_compat.grouped_experts(layer.module, rows, experts, ends, swiglu)

        exchange = Exchange(index, runs, self.world.expert, EXPERT_SLICES if grouped else 1)
        by_slice = weights.reshape(index.shape).split(list(map(len, exchange.slices)))
        totals = list(map(_weighted_sum, exchange.through(tokens, run_own, before_backward), by_slice))
        total = torch.cat(totals) if len(totals) > 1 else totals[0]
        return total.view(*hidden.shape[:-1], total.shape[-1])


def _weighted_sum(terms: Tensor, weights: Tensor) -> Tensor:
    """As a product, it reads the terms once and stores no other tensor of their size."""
    if weights.dtype != terms.dtype:
        return (terms * weights[..., None]).sum(1).to(terms.dtype)
    with torch.autocast(terms.device.type, enabled=False):
        return torch.bmm(weights[:, None], terms).squeeze(1)


def _own_entries(own: range, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(lambda tensor: tensor[own.start : own.stop], inner(*args, **kwargs))


def _generate_in_step(inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished its answers must go on running its experts for the others."""
    return inner(*args, **(kwargs | {"synced_gpus": True}))


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []


def _check(model: nn.Module, layers: list[ExpertLayer], lists: list[ExpertList], world: World) -> None:
    mesh, whole = world.mesh, dataclasses.replace(world.mesh, expert=1)
    if not layers and not lists:
        raise EquishardError(
            f"expert={mesh.expert} needs a mixture of experts, and {type(model).__name__} has no module that stacks "
            f"experts in 3-D parameters and is called with each token's experts and their weights, nor an "
            f"nn.ModuleList named experts. Use {whole}."
        )
    if lists and mesh.tensor > 1:
        raise EquishardError(
            f"Tensor ranks cannot share the experts of {lists[0].name}, a list. Use tensor=1, or {whole}."
        )
    mixtures: list[ExpertLayer | ExpertList] = [*layers, *lists]
    fewest = min(mixtures, key=lambda layer: layer.count)
    if fewest.count < mesh.expert:
        raise EquishardError(
            f"expert={mesh.expert} would leave ranks without an expert: {fewest.name} has {fewest.count}. "
            f"Use {mesh.with_experts_up_to(fewest.count)}."
        )
    kinds = {(type(layer.module), *(p.shape for p in layer.module.parameters())): layer for layer in layers}
    with world.together():
        for layer in kinds.values() if world.rank == 0 else ():
            if why := why_undivided(layer, split(layer.count, mesh.expert)):
                raise EquishardError(f"The experts of {layer.name} cannot be divided, because {why}. Use {whole}.")
        for listed in lists if world.rank == 0 else ():
            experts = {(type(one), *(p.shape for p in one.parameters())): one for one in listed.experts}.values()
            why = next(filter(None, map(why_tokens_meet, experts)), None)
            if any(not p.ndim for p in listed.experts.parameters()):
                why = "an expert has a scalar parameter"
            if why:
                raise EquishardError(f"The experts of {listed.name} cannot be divided, because {why}. Use {whole}.")
