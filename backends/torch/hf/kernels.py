"""Puts the fused norm, residual add, gated activation and rotary embedding into a model's own modules.

Each kernel is offered to every module of a fitting shape, and taken only if a probe on small stand-in weights shows
the module's own values, gradients and dtypes. The probe runs the kernel's reference, so it compiles nothing.
"""

import copy
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.hf.residual import Residual, with_fused_residual
from equishard.backends.torch.hf.rotation import TABLES, rotates_as_the_kernel, with_fused_rotation
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.halves import joined
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.recomputed import recomputed
from equishard.backends.torch.utils.trees import tensors_in
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.kernels.glu import ACTIVATIONS, glu
from equishard.kernels.norm import add_and_rms_norm, rms_norm

Forward = Callable[..., Any]
"""A replacement for a module's `forward`; its first argument is the module."""

BOOKKEEPING = frozenset(vars(nn.Module()))
MIXED_DTYPES = ((torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16))


def apply_kernels(model: nn.Module, patches: Patches, device: torch.device) -> dict[str, int]:
    """Replace `forward` wherever a kernel computes the same function, and count the modules of each kind.

    Args:
        model: any module. Its weights are not read, so it may be on the meta device.
        patches: records the replacements, so that they can be undone.
        device: where the probes run.
    """
    device = torch.device(device)
    verdicts: dict[tuple[Any, ...], tuple[str, Forward] | None] = {}
    takes_residual: dict[tuple[Any, ...], bool] = {}
    norms: dict[nn.Module, Forward] = {}
    counts: Counter[str] = Counter()
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        for module in model.modules():
            if "forward" in vars(module):
                continue
            key = _settings(module)
            if key not in verdicts:
                probe = _Probe(device)
                verdicts[key] = _find_norm(module, probe) or _find_glu(module, probe) or _find_rope(module)
            if verdict := verdicts[key]:
                kind, forward = verdict
                patches.set(module, "forward", MethodType(forward, module))
                counts[kind] += 1
                if kind == "RMSNorm":
                    norms[module] = forward
        for _, block in find_blocks(model):
            own = {name: child for name, child in block.named_children() if child in norms}
            key = _settings(block)
            if key not in takes_residual:
                takes_residual[key] = _takes_residual(block, {name: norms[own[name]] for name in own}, _Probe(device))
            if takes_residual[key] and "forward" not in vars(block):
                usable = partial(_unobserved, patches, own)
                patches.set(block, "forward", MethodType(_block_forward(type(block), usable), block))
                counts["residual add"] += 1
    return dict(counts)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that a probe cannot tell apart."""
    own = {name: value for name, value in vars(module).items() if name not in BOOKKEEPING and name != "layer_idx"}
    return (
        type(module),
        tuple((name, repr(x) if isinstance(x, (int, float, str, partial)) else id(x)) for name, x in own.items()),
        tuple((name, x.shape) for name, x in _own_tensors(module).items()),
        tuple((name, _hooked(child), _settings(child)) for name, child in module.named_children()),
    )


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}


def _hooked(module: nn.Module) -> bool:
    return (
        torch_compat.has_forward_hooks(module) or torch_compat.has_backward_hooks(module) or "forward" in vars(module)
    )


def _takes_one_argument(module: nn.Module) -> bool:
    kinds = [parameter.kind for parameter in inspect.signature(module.forward).parameters.values()]
    return kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _stand_in(module: nn.Module, training: bool, parameters: dict[str, Any], children: dict[str, Any]) -> nn.Module:
    """A module with the class and settings of `module`, which is left as it is."""
    other = object.__new__(type(module))
    vars(other).update(vars(module) | {torch_compat.PARAMETERS: parameters, torch_compat.CHILDREN: children})
    other.training = training
    return other


class _Probe:
    """Seeded inputs, and the comparison of a stock function with a candidate."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.generator = device, torch.Generator().manual_seed(0)

    def randn(self, *shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, dtype).requires_grad_()

    def rows(self, size: int, dtype: torch.dtype = torch.float64) -> Tensor:
        """Rows from tiny to huge, so that a different epsilon or a clamp shows."""
        scales = torch.logspace(-6, 3, 10, device=self.device)[:, None]
        return (self.randn(2, 3, 10, size) * scales).to(dtype).detach().requires_grad_()

    def agree(self, stock: Forward, ours: Forward, args: Sequence[Any], leaves: Sequence[Tensor] = ()) -> bool:
        """Whether both give the same dtypes and, with `leaves`, the same values and gradients for those."""
        state = self._random_state()
        results = attempt("a comparison with a kernel", lambda: [self._results(f, args, leaves) for f in (stock, ours)])
        if isinstance(results, Failure):  # so it is not the function that was looked for
            return False
        for expected, actual in zip(*results, strict=True):
            if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
                return False
            # transformers computes norms in fp32 even for float64 inputs.
            if leaves and not ((expected - actual).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all():
                return False
        return torch.equal(state, self._random_state())  # Dropout may be too rare to show in the values.

    def _results(self, function: Forward, args: Sequence[Any], leaves: Sequence[Tensor]) -> list[Tensor]:
        outputs = [function(*args)]
        cotangents = [_Probe(self.device).randn(*out.shape, dtype=out.dtype) for out in outputs]
        gradients = torch.autograd.grad(outputs, leaves, cotangents) if leaves else ()
        return [*outputs, *gradients]

    def _random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()


def _norm_forward(eps: str, offset: float, round_first: bool, fused: bool = True) -> Forward:
    def forward(module: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        (x,) = *args, *kwargs.values()
        settings: dict[str, Any] = {"offset": offset, "round_first": round_first, "fused": fused}
        if not isinstance(x, Residual):
            return rms_norm(joined(x), module.weight, getattr(module, eps), **settings)
        return x.normalised(lambda a, b: add_and_rms_norm(a, b, module.weight, getattr(module, eps), **settings))

    return forward


def _find_norm(module: nn.Module, probe: _Probe) -> tuple[str, Forward] | None:
    tensors = _own_tensors(module)
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1 or list(module.children()):
        return None
    if isinstance(module, nn.RMSNorm) or not _takes_one_argument(module):  # torch fuses its own.
        return None
    size, stock = len(tensors["weight"]), type(module).forward

    def inputs(x: torch.dtype, weight: torch.dtype, training: bool = True) -> tuple[Any, Tensor]:
        return _stand_in(module, training, {"weight": probe.randn(size, dtype=weight)}, {}), probe.rows(size, x)

    exact = [inputs(torch.float64, torch.float64, training) for training in (True, False)]
    narrow = inputs(torch.bfloat16, torch.bfloat16)
    names = [name for name, value in vars(module).items() if isinstance(value, float)]
    for style in itertools.product(names, (0.0, 1.0), (True, False)):
        reference = _norm_forward(*style, fused=False)
        if (
            all(probe.agree(stock, reference, (other, x), (x, other.weight)) for other, x in exact)
            and all(probe.agree(stock, reference, args) for args in (narrow, *(inputs(*pair) for pair in MIXED_DTYPES)))
            # Rounding in another place changes about a quarter of the values.
            and (stock(*narrow) != reference(*narrow)).float().mean() < 0.02
        ):
            return "RMSNorm", _norm_forward(*style)
    return None


def _glu_forward(down: str, ups: Sequence[str], activation: str) -> Forward:
    def forward(module: nn.Module, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        bypassed = (child for name, child in module.named_children() if name != down and name not in ups)
        if any(map(torch_compat.module_hooks, bypassed)):
            return type(module).forward(module, *args, **kwargs)  # the activation must run, for its hook
        (x,) = *args, *kwargs.values()
        inputs = [getattr(module, name)(x) for name in ups]
        return recomputed(getattr(module, down), partial(glu, activation=activation), *inputs)

    vars(forward)["projections"] = down, ups  # for the planner, which imitates this
    return forward


class _Linear(nn.Module):
    """Stands in for a projection. It offers nothing but the call, which is all that a wrapped one still honours."""

    def __init__(self, probe: _Probe, inputs: int, outputs: int) -> None:
        super().__init__()
        self.leaves = probe.randn(outputs, inputs), probe.randn(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, *self.leaves)


def _find_glu(module: nn.Module, probe: _Probe) -> tuple[str, Forward] | None:
    linears = [name for name, child in module.named_children() if hasattr(child, "in_features")]
    others = {name: child for name, child in module.named_children() if name not in linears}
    bypassed = [inner for child in others.values() for inner in child.modules()]
    if len(linears) not in (2, 3) or any(map(_own_tensors, [module, *bypassed])) or any(map(_hooked, bypassed)):
        return None
    if not _takes_one_argument(module):
        return None

    def cases(down: str, ups: Sequence[str]) -> Iterator[tuple[tuple[nn.Module, Tensor], list[Tensor]]]:
        for training in (True, False):
            layers = {down: _Linear(probe, 11, 7), **{name: _Linear(probe, 7, 22 // len(ups)) for name in ups}}
            copies = {name: copy.deepcopy(child).train(training) for name, child in others.items()}
            x, weights = probe.rows(7), [leaf for layer in layers.values() for leaf in layer.leaves]
            yield (_stand_in(module, training, {}, layers | copies), x), [x, *weights]

    for (down, *ups), activation in itertools.product(itertools.permutations(linears), ACTIVATIONS):
        forward = _glu_forward(down, ups, activation)
        if all(probe.agree(type(module).forward, forward, *case) for case in cases(down, ups)):
            return "SwiGLU" if activation == "silu" else "GeGLU", forward
    return None


def _find_rope(module: nn.Module) -> tuple[str, Forward] | None:
    if TABLES not in inspect.signature(module.forward).parameters or any(map(_hooked, list(module.modules())[1:])):
        return None
    generator = torch.Generator().manual_seed(0)
    randn = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    return ("RoPE", with_fused_rotation) if rotates_as_the_kernel(module, randn) else None


class _Branch(nn.Module):
    """Stands in for a block's attention, which returns a pair, or for any other of its layers."""

    def __init__(self, probe: _Probe, size: int, attends: bool) -> None:
        super().__init__()
        self.gain = probe.randn(size)
        self.attends = attends

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        result = (args[0] if args else kwargs["hidden_states"]).sin() * self.gain
        return (result, None) if self.attends else result


def _takes_residual(block: nn.Module, norms: dict[str, Forward], probe: _Probe) -> bool:
    """Whether a stock block gives its input to nothing but its `norms` and additions."""
    if not norms or not type(block).__module__.startswith("transformers.") or _own_tensors(block):
        return False
    size = len(getattr(block, next(iter(norms))).weight)
    parameters = list(inspect.signature(type(block).forward).parameters.values())[2:]
    required = {p.name: None for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD}

    def case(training: bool) -> tuple[tuple[nn.Module, Tensor], list[Tensor]]:
        children = {name: _Branch(probe, size, hasattr(child, "is_causal")) for name, child in block.named_children()}
        stand_ins: dict[str, Any] = dict(children)
        for name, forward in norms.items():
            norm = stand_ins[name] = _stand_in(getattr(block, name), training, {"weight": probe.randn(size)}, {})
            vars(norm)["forward"] = MethodType(forward, norm)
        x = probe.randn(2, 3, size)
        return (_stand_in(block, training, {}, stand_ins), x), [x]

    def first(forward: Forward, other: nn.Module, x: Tensor) -> Tensor:
        return tensors_in(forward(other, x, **required))[0]

    pair = partial(first, type(block).forward), partial(first, with_fused_residual)
    return all(probe.agree(*pair, *case(training)) for training in (True, False))


def _block_forward(kind: type[nn.Module], usable: Callable[[nn.Module], bool]) -> Forward:
    @wraps(kind.forward)
    def forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        fused = not torch.compiler.is_compiling() and usable(block)  # a compiler fuses the stock block by itself
        return (with_fused_residual if fused else kind.forward)(block, *args, **kwargs)

    return forward


def _unobserved(patches: Patches, norms: dict[str, nn.Module], block: nn.Module) -> bool:
    """Whether only our own code would get the `Residual`."""
    children = torch_compat.children(block)
    return not torch_compat.has_global_module_hooks() and all(
        children.get(name) is norm
        and patches.is_outermost(norm, "forward")
        and not (torch_compat.has_forward_hooks(norm) or torch_compat.has_backward_hooks(norm))
        for name, norm in norms.items()
    )
