"""Decides by behaviour, on a stand-in, whether a model's balancing loss is the one of `loss/balancing.py`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.expert.layers import find_experts
from equishard.backends.torch.hf.traits import BalancingTraits, ModelTraits
from equishard.backends.torch.loss.balancing import balancing_loss, tally
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trials import Failure, attempt


@torch.no_grad()
def probe_balancing(stand_in: Any, ids: Tensor, traits: ModelTraits) -> ModelTraits:
    """`traits`, with what `output_router_logits=True` does to the loss."""
    routes = hasattr(stand_in.config.get_text_config(), "output_router_logits") or find_experts(stand_in)
    if not (traits.plain_loss and routes):
        return traits
    found = []
    for training in (False, True):
        with ModuleState(stand_in).restored():
            probed = attempt("a call with a balancing loss", _probe, stand_in.train(training), ids, traits)
            found.append(traits if isinstance(probed, Failure) else probed)
    stand_in.eval()
    return found[0] if found[0] == found[1] else traits


def _probe(stand_in: Any, ids: Tensor, traits: ModelTraits) -> ModelTraits:
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0

    def run() -> tuple[Any, Tensor]:
        """The result, and what its loss has on top of the cross-entropy."""
        result = stand_in(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False, output_router_logits=True)
        return result, result.loss - F.cross_entropy(result.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())

    with _watching(stand_in) as (made, layers):
        result, extra = run()
    if not isinstance(aux_loss := result.get("aux_loss"), Tensor):
        return dataclasses.replace(traits, ignores_routers=bool(extra.abs() < 1e-5))
    sources = {made[id(logits)][1:] for logits in layers[: len(layers) - 2] if id(logits) in made}
    if len(sources) != 1:
        return traits
    kind, name, index = sources.pop()
    routers = [key for key, module in stand_in.named_modules() if _is(module, key) == (kind, name)]
    formulas = itertools.product(range(1, layers[0].shape[-1] + 1), (False, True))
    formula = next((one for one in formulas if torch.isclose(_loss(layers, mask, *one), aux_loss.double(), 2e-6)), None)
    if formula is None or len(routers) != len(layers) - 2:
        return traits
    for path, owner, attribute in _coefficients(stand_in):
        with temporarily([(owner, attribute, 3.0)]):
            result, extra = run()
        if torch.isclose(extra, 3 * result.aux_loss, rtol=1e-4):
            return dataclasses.replace(traits, balancing=BalancingTraits(kind, name, index, *formula, path))
    return traits


def _is(module: nn.Module, name: str) -> tuple[str, str]:
    return type(module).__name__, name.rpartition(".")[2]


def _loss(layers: list[Tensor], mask: Tensor, top_k: int, counts_padding: bool) -> Tensor:
    weights = (torch.ones_like(mask) if counts_padding else mask).flatten().double()
    total = torch.stack([tally(logits.reshape(len(weights), -1), weights, top_k) for logits in layers]).sum(0)
    return balancing_loss(total, total)


@contextlib.contextmanager
def _watching(stand_in: Any) -> Iterator[tuple[dict[int, tuple[Any, ...]], list[Tensor]]]:
    """Gives the module that first returned each tensor, and the router logits that reach the loss.

    Two made-up layers are added to those. A stand-in may have only one, on which pooling the layers would not show.
    """
    made, layers, generator = dict[int, tuple[Any, ...]](), list[Tensor](), torch.Generator().manual_seed(0)

    def watch(name: str, module: nn.Module, result: Any) -> None:
        for index, item in enumerate(result if isinstance(result, tuple) else (result,)):
            if isinstance(item, Tensor):
                made.setdefault(id(item), (item, *_is(module, name), index))
        inner_model = module is not stand_in and hf_compat.is_pretrained_model(module) and isinstance(result, Mapping)
        if inner_model and not layers and (own := result.get("router_logits")):
            shape, experts = own[0].shape, own[0].shape[-1]
            tilts = (3 * torch.randn(experts, generator=generator, device="cpu") for _ in range(2))
            layers.extend([*own, *((torch.randn(shape, generator=generator, device="cpu") + t).float() for t in tilts)])
            result["router_logits"] = tuple(layers)

    with contextlib.ExitStack() as hooks:
        for name, module in stand_in.named_modules():
            hooks.enter_context(module.register_forward_hook(lambda m, _, result, name=name: watch(name, m, result)))
        yield made, layers


def _coefficients(stand_in: Any) -> Iterator[tuple[str, Any, str]]:
    """The attributes that may weight the balancing loss: each one's path from the model, owner and name."""
    owners = {"": stand_in, "config.": stand_in.config}
    owners |= {"config.text_config.": stand_in.config.text_config} if hasattr(stand_in.config, "text_config") else {}
    for prefix, owner in owners.items():
        yield from ((prefix + name, owner, name) for name in list(vars(owner)) if "aux_loss" in name)
