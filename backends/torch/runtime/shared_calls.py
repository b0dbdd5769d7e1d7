"""Ranks that differ only in sequence or tensor run one call together: on the same inputs, with one random stream."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from equishard.backends.torch.comm.control import InsideStage
from equishard.backends.torch.comm.world import World, why_out_of_step
from equishard.backends.torch.parts import Part
from equishard.backends.torch.tensor.hooks import FeatureHooks
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import callable_children
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import draw_seed, fingerprint, seeded
from equishard.backends.torch.utils.streams import LateFlag
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError

_SAMPLE = 1 << 16  # the most elements of an input that are looked at, evenly spread


class SharedCalls:
    """The modules inside `by_pieces` get each rank's own tokens, and are left alone."""

    def __init__(
        self,
        model: nn.Module,
        world: World,
        patches: Patches,
        sharded_parameters: bool,
        by_pieces: nn.Module | None,
        hooks: FeatureHooks | None,
    ) -> None:
        apart = set(by_pieces.modules()) - {by_pieces} if by_pieces else set()
        children = {child for _, child in callable_children(model)} if by_pieces is None else set()
        self.world = world
        self.sharded_parameters = sharded_parameters
        self.hooks = hooks
        self._inside = False
        self._unread: tuple[list[str], LateFlag] | None = None  # the comparison on the GPU of the call before
        self._first = True
        for module in model.modules():
            entry = (
                module is model or module in children or (hf_compat.is_pretrained_model(module) and module not in apart)
            )
            if entry and world.model.size > 1:
                patches.wrap(module, functools.partial(self._call, module))
            if callable(getattr(type(module), "generate", None)):
                patches.wrap(module, functools.partial(self._call, None), "generate")

    def _call(self, module: nn.Module | None, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`module` is None for `generate`."""
        if self._inside or torch_compat.backward_pass() is not None:
            return inner(*args, **kwargs)
        with temporarily([(self, "_inside", True)]):
            seed = self._agree(inner, args, kwargs, random=module is None or module.training)
            with contextlib.nullcontext() if seed is None else seeded(seed, self.world.device) as stream:
                result = inner(*args, **kwargs)
        if stream is not None and stream.used:
            draw_seed()  # so that the next call gets another stream
        if module is None and self.sharded_parameters:  # serve the ranks whose answers are longer
            self.world.control.meet("the end of generate()")
        return result

    @torch.compiler.disable
    def _agree(self, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any], random: bool) -> int | None:
        """Checks the inputs. Returns a seed for all peers if their generators differ."""
        world = self.world
        if world.model.size == 1:
            return None
        if world.control.in_stage:
            raise InsideStage("Another sharded model")
        # A peer may first want a parameter, or be in another call. A pipeline's ranks have met already.
        # Below stage 3, other data ranks need not take part in a forward, and so may not come to a round.
        if world.pipeline.size == 1 and (world.data_ranks.size == 1 or self.sharded_parameters):
            world.control.wait_for(
                world.mesh.group(world.rank, ("sequence", "tensor")), "the start of a call of the model"
            )
        inputs = _named_tensors(inner, args, kwargs)
        own = {
            "shapes": {name: list(tensor.shape) for name, tensor in inputs.items()},
            "sums": {name: _summary(tensor).tolist() for name, tensor in inputs.items() if tensor.is_cpu},
            "generators": fingerprint(world.device) if random else None,
            "hooks": self.hooks.find() if self.hooks else [],
            "observed": self.hooks is not None and self.hooks.is_observed(),
            "launches": world.process_groups.launches(("tensor", "sequence")),
        }
        said = world.model.exchange(own)
        if why := why_out_of_step([other["launches"] for other in said]):  # as after an error that one rank caught
            world.process_groups.end(why)
            raise EquishardError(why)
        if name := _first_difference(said):
            _refuse(name, "this call")
        self._compare_on_gpu({name: tensor for name, tensor in inputs.items() if not tensor.is_cpu})
        if self.hooks:
            self.hooks.prepare({name for other in said for name in other["hooks"]})
            self.hooks.split.overlap.allowed = not any(other["observed"] for other in said)
        # Seeded alike, they sample as the plain model would.
        return None if len({other["generators"] for other in said}) == 1 else said[0]["generators"]

    def _compare_on_gpu(self, inputs: dict[str, Tensor]) -> None:
        """Reading the result makes the host wait, so after the first call it is read a call later."""
        unread, self._unread = self._unread, None
        if unread is not None:
            _refuse_any(*unread, "the call before this one")
        if not inputs:
            return
        summaries = torch.stack(list(map(_summary, inputs.values())))
        extremes = torch.stack([summaries[:, 0], -summaries[:, 0], summaries[:, 1]])
        self.world.model.uncounted().all_reduce(extremes, dist.ReduceOp.MAX).wait()
        self._unread = list(inputs), LateFlag(extremes[0] + extremes[1] > extremes[2])
        if self._first:
            self._first = False
            unread, self._unread = self._unread, None
            _refuse_any(*unread, "this call")


def _named_tensors(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """Of parts, the pieces."""
    parameters = inspect.signature(function).parameters.values() if args else ()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    names += [f"argument {index}" for index in range(len(names), len(args))]
    found: dict[str, Any] = {}
    for name, value in (dict(zip(names, args, strict=False)) | kwargs).items():
        tensors = [tensor.piece if type(tensor) is Part else tensor for tensor in tensors_in(value)]
        tensors = [tensor for tensor in tensors if type(tensor) is Tensor and tensor.layout is torch.strided]
        found |= {name if len(tensors) == 1 else f"{name}[{at}]": tensor for at, tensor in enumerate(tensors)}
    return found


@torch.no_grad()
def _summary(tensor: Tensor) -> Tensor:
    """A weighted sum of a sample, and by how much it may differ. Floats may be activations, whose last bits can."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    values = flat[:: len(flat) // _SAMPLE + 1].double().nan_to_num(0, 0, 0).clamp(-1e9, 1e9)
    places = torch.arange(1, len(values) + 1, dtype=torch.float64, device=values.device)
    if not flat.is_floating_point():
        return torch.stack([(values * places).sum(), values.new_zeros(())])
    return torch.stack([(values * places.square().cos()).sum(), values.norm() * (1e-5 if flat.itemsize > 2 else 1e-3)])


def _first_difference(said: list[dict[str, Any]]) -> str | None:
    for name in dict.fromkeys(name for other in said for name in other["shapes"]):
        if any(other["shapes"].get(name) != said[0]["shapes"].get(name) for other in said):
            return name
        sums = [other["sums"].get(name) for other in said]
        if any(sums) and (None in sums or max(sums)[0] - min(sums)[0] > max(margin for _, margin in sums)):
            return name
    return None


def _refuse_any(names: list[str], differed: LateFlag, when: str) -> None:
    for name, flag in zip(names, differed.read_each(), strict=True):
        if flag:
            _refuse(name, when)


def _refuse(name: str, when: str) -> NoReturn:
    raise EquishardError(
        f"Ranks that differ only in sequence or tensor were given different inputs in {when}: {name} differs. They "
        "must get the same whole rows. Give every rank the global batch, call backend.local_batch(model, batch), and "
        "draw any noise from the same seed on these ranks."
    )
