"""A stand-in for a model, on which the probes run.

It has the model's own modules, with random fp32 weights: real ones may be absent, or zeros that hide a fault. It
costs next to no memory, since repeated blocks are dropped and a large weight is a strided view of a short vector.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import map_tensors, tensors_in

_SMALL = 1 << 16  # parameters up to this size are dense and get gradients
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_TOLERANCE = 1e-3  # of a tensor's largest value; fp32 rounding is a thousand times less, a fault about as much more


def make_stand_in(model: nn.Module, shape_of: Callable[[Tensor], Sequence[int]] = Tensor.size) -> Any:
    """`shape_of` gives a parameter's whole shape."""
    generator, memo = torch.Generator().manual_seed(0), dict[int, Any]()
    models = [model] if hasattr(getattr(model, "config", None), "to_dict") else hf_compat.outermost_models(model)
    lists = [module for outer in models for module in outer.modules() if isinstance(module, nn.ModuleList)]
    with temporarily([(blocks, torch_compat.CHILDREN, _one_of_each_kind(blocks)) for blocks in lists]):
        for quantized in filter(is_quantized, model.modules()):  # they get plain weights below
            memo |= {id(p): nn.Parameter() for p in quantized.parameters(False) if p.dtype == torch.uint8}
        for p in (p for p in model.parameters() if id(p) not in memo):
            memo[id(p)] = (
                _random(torch.Size(shape_of(p)), generator) if p.is_floating_point() else nn.Parameter(p.cpu(), False)
            )
        for b in model.buffers():
            memo[id(b)] = b.to("cpu", torch.float32 if b.is_floating_point() else _NARROWER.get(b.dtype), copy=True)
        for value in (value for module in model.modules() for value in vars(module).values()):
            # deepcopy refuses a pruned weight, say. A part would tie the stand-in to the other ranks.
            if (type(value) is Tensor and not value.is_leaf) or hasattr(type(value), "map_piece"):
                memo[id(value)] = on_cpu(value)
            elif type(value) is Tensor and value.dtype in _NARROWER:
                memo[id(value)] = value.to("cpu", _NARROWER[value.dtype])
        stand_in = copy.deepcopy(model, memo)
    for quantized in list[Any](filter(is_quantized, stand_in.modules())):
        shapes = {name: torch.Size(packing.weight_shape) for name, packing in quantized.packings.items()}
        quantized.unpack({name: _random(shape, generator) for name, shape in shapes.items()})
    hf_compat.keep_to_plain_torch(stand_in)
    causal = any(map(hf_compat.is_causal_lm, stand_in.modules()))
    for module in stand_in.modules():
        config: Any = vars(module).get("config")
        if hasattr(config, hf_compat.ATTENTION_SETTING):
            hf_compat.make_eager(config)
            if causal:  # a language model's balancing loss has a probe of its own
                config.output_router_logits = False
        if type(module) is nn.Linear and module.weight.numel() > _SMALL:
            vars(module)["forward"] = functools.partial(_tiled_linear, module)
    return stand_in.eval()


def is_quantized(module: nn.Module) -> bool:
    """Whether it is one of the packed modules of `quantized/`, which builds on this package."""
    return "packings" in vars(module) and hasattr(type(module), "unpack")


def _one_of_each_kind(blocks: nn.ModuleList) -> dict[str, nn.Module]:
    """The first of transformers' blocks: at least two, and as many as it takes to have each kind."""
    members = torch_compat.children(blocks)
    if not all(hasattr(type(block), "gradient_checkpointing") for block in blocks):
        return members
    kinds = [block_kind(block) for block in blocks]
    return dict(list(members.items())[: max([2, *(kinds.index(kind) + 1 for kind in kinds)])])


def block_kind(block: nn.Module) -> str:
    """Equal for blocks that have the same modules, settings and shapes."""
    settings = [
        (name, type(module).__name__, key, value)
        for name, module in block.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, str | int | None) and key not in ("layer_idx", "layer_num")
    ]
    return repr((settings, [(name, p.shape) for name, p in block.named_parameters()]))


def _random(shape: torch.Size, generator: torch.Generator) -> nn.Parameter:
    small = shape.numel() <= _SMALL
    values = torch.randn(shape.numel() if small else sum(shape), generator=generator, dtype=torch.float32, device="cpu")
    # An adapter multiplies its narrow matrices up; at full size they would saturate activations and magnify rounding.
    values = values / math.sqrt(max(shape[-1], 16)) if len(shape) > 1 else 0.5 + 0.25 * values
    return nn.Parameter(values.view(shape) if small else values.as_strided(shape, [1] * len(shape)), small)


def _tiled_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """A matmul makes its weight dense, so give it a little at a time."""
    y = torch.cat([F.linear(x, rows) for rows in layer.weight.split(1024)], -1)
    return y if layer.bias is None else y + layer.bias


def passing_through(*args: Any, **kwargs: Any) -> Tensor:
    return next(tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point())


def on_cpu(inputs: Any) -> Any:
    """A copy of a call's inputs that a stand-in can take. A part gives its piece, or a row of ones if that is empty."""

    def convert(tensor: Any) -> Tensor:
        if hasattr(type(tensor), "map_piece"):
            shape = [size or 1 for size in tensor.piece.shape]
            tensor = tensor.piece if tensor.piece.numel() else tensor.piece.new_ones(shape)
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    return map_tensors(convert, inputs)


def differs(a: Tensor, b: Tensor, floor: float = 0.0) -> bool:
    if a.shape != b.shape:
        return True
    return bool(a.numel()) and not (a - b).abs().max() <= _TOLERANCE * max(float(a.detach().abs().max()), floor)


def gradients(stand_in: nn.Module, result: Tensor) -> dict[str, Tensor]:
    """The gradients of a fixed random function of `result`, for the stand-in's small parameters."""
    stand_in.zero_grad()
    if result.requires_grad:
        result.backward(torch.randn(result.shape, generator=torch.Generator().manual_seed(1), dtype=result.dtype))
    named = [(name, p) for name, p in stand_in.named_parameters() if p.requires_grad]
    return {name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for name, p in named}


def first_difference(expected: dict[str, Tensor], got: dict[str, Tensor]) -> str | None:
    """The last parameter, and so the first in backward, whose gradients differ. Some are all rounding noise."""
    floor = 0.01 * max((float(grad.abs().max()) for grad in expected.values() if grad.numel()), default=0)
    return next((name for name in reversed(expected) if differs(expected[name], got[name], floor)), None)


class Trace:
    """The first input and result of each call of each module, and the module in which an exception arose."""

    def __init__(self) -> None:
        self.inputs: dict[str, list[Tensor]] = {}
        self.results: dict[str, list[Tensor]] = {}
        self.running: list[str] = []

    @contextlib.contextmanager
    def watching(self, stand_in: nn.Module) -> Iterator["Trace"]:
        def finished(name: str, module: nn.Module, args: Any, result: Any) -> None:
            if not hooks:  # a rerun in backward brings the hooks back
                return
            del self.running[self.running.index(name) :]
            for table, values in ((self.inputs, args), (self.results, result)):
                table.setdefault(name, []).extend(t.detach().clone() for t in tensors_in(values)[:1])

        hooks: list[Any] = []
        for name, module in stand_in.named_modules():
            label = f"{name or 'the model'} ({type(module).__name__})"
            hooks.append(module.register_forward_pre_hook(lambda *_, label=label: self.running.append(label)))
            hooks.append(module.register_forward_hook(functools.partial(finished, label)))
        try:
            yield self
        finally:
            while hooks:
                hooks.pop().remove()

    def culprit(self, other: "Trace", same: Callable[[str, Tensor, list[Tensor]], bool]) -> str:
        """The first module to finish that gets the `same` input in `other`, yet gives another result."""

        def agree(name: str, ours: list[Tensor], theirs: dict[str, list[Tensor]]) -> bool:
            return not ours or not ours[0].is_floating_point() or same(name, ours[0], theirs.get(name, []))

        for name, results in self.results.items():
            if agree(name, self.inputs[name], other.inputs) and not agree(name, results, other.results):
                return name
        return "the model"

    def failed_in(self) -> str:
        return self.running[-1] if self.running else "the model"
