"""A model's first weights: rank 0's, or for a model on the meta device, fresh ones that no mesh changes."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.quantized import bitsandbytes
from equishard.backends.torch.quantized.modules import Packed
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.randomness import mix, seeded
from equishard.backends.torch.zero.bucket import Reader
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.errors import EquishardError
from equishard.quantization import CODES, SCALES


class Initialiser:
    """Runs the model's own initialisation, module by module, each under a seed made from its name."""

    def __init__(self, model: nn.Module, seed: int, device: torch.device) -> None:
        self.model, self.seed, self.device = model, seed, device

    def buffers(self) -> None:
        """Give values to the buffers on the meta device, such as RoPE's frequencies."""
        for name, module in self.model.named_modules():
            empty = {key: b for key, b in module.named_buffers(recurse=False) if b.is_meta}
            for key, buffer in empty.items():
                setattr(module, key, self._blank(buffer))
            if empty:
                self._run([(name, module)], {})
                _check_filled({f"{name}.{key}": getattr(module, key) for key in empty})

    def parameters(self, params: list[ShardedParam], modules: Iterable[tuple[str, nn.Module]]) -> dict[str, Tensor]:
        """Whole values for `params`. `modules` come children first, so that a parent can overrule them."""
        values = {id(param.parameter): nn.Parameter(self._blank(param.parameter), False) for param in params}
        self._run(list(modules), values)
        found: dict[str, Tensor] = {param.name: values[id(param.parameter)] for param in params}
        _check_filled(found)
        return found

    def _blank(self, like: Tensor) -> Tensor:
        return torch.full_like(like, math.nan if like.is_floating_point() else 0, device=self.device)

    @torch.no_grad()
    def _run(self, modules: list[tuple[str, nn.Module]], values: dict[int, nn.Parameter]) -> None:
        """Initialise `modules` with `values` in their parameters' places, and meta tensors in all other places."""
        inside = {inner for _, module in modules for inner in module.modules()}
        tables = [torch_compat.own_parameters(module) for module in inside]
        places = [(table, key, p) for table in tables for key, p in table.items() if p is not None]
        kept = [(b, b.clone()) for m in inside for b in m.buffers(recurse=False) if values]
        for table, key, p in places:
            meta = torch.empty(p.shape, dtype=p.dtype, device="meta")
            table[key] = values[id(p)] if id(p) in values else nn.Parameter(meta, False)
        plain = self._plain_weights(inside, values)
        for (packed, key), weight in plain.items():
            vars(packed)[key] = weight
        try:
            for name, module in modules:
                with seeded(mix(self.seed, name), self.device):
                    for method in torch_compat.INITIALISERS:
                        if hasattr(module, method):
                            getattr(module, method)()
                            break
                    if (owner := self._transformers_model(name)) is not None:
                        hf_compat.initialise(owner, module)
        finally:
            for table, key, p in places:
                table[key] = p
            for buffer, value in kept:
                buffer.copy_(value)
            for packed, key in plain:
                del vars(packed)[key]
        for (packed, key), weight in plain.items():
            if not weight.is_meta:
                _check_filled({f"The {key} of a {type(packed).__name__}": weight})
                quantized = bitsandbytes.quantize(weight, packed.packings[key])
                for ending, tensor in ((CODES, quantized.codes), (SCALES, quantized.scales)):
                    values[id(getattr(packed, key + ending))].copy_(torch.from_numpy(tensor.read()))

    def _plain_weights(self, modules: set[nn.Module], values: dict[int, nn.Parameter]) -> dict[Any, nn.Parameter]:
        """What is initialised in the place of each quantised weight, by module and name, and quantised afterwards."""
        plain = {}
        for module in modules:
            for key, packing in module.packings.items() if isinstance(module, Packed) else ():
                wanted = any(value is getattr(module, key + CODES) for value in values.values())
                meta = torch.empty(packing.weight_shape, dtype=getattr(module, key).dtype, device="meta")
                plain[module, key] = nn.Parameter(self._blank(meta) if wanted else meta, False)
        return plain

    def _transformers_model(self, name: str) -> Any:
        path = name.split(".") if name else []
        ancestors = (self.model.get_submodule(".".join(path[:n])) for n in range(len(path), -1, -1))
        return next(filter(hf_compat.is_pretrained_model, ancestors), None)


def _check_filled(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise EquishardError(
                f"{name} is on the meta device and nothing initialises it. "
                "Give its module a reset_parameters() method, or build that module on the CPU."
            )


def children_first(module: nn.Module, name: str, skip: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for child_name, child in module.named_children():
        if child not in skip:
            yield from children_first(child, f"{name}.{child_name}" if name else child_name, skip)
    yield name, module


def from_first_rank(tensor: Tensor, world: World) -> Tensor:
    """Rank 0's `tensor`, on the device."""
    value = torch.empty_like(tensor, device=world.device) if tensor.is_meta else tensor.detach().to(world.device)
    value = value.contiguous()
    if value.numel():
        world.all.uncounted().broadcast(value).wait()
    return value


def reader(values: dict[str, Tensor]) -> Reader:
    return lambda name, box: values[name][box.slices()]
