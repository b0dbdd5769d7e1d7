"""Finds where a model needs its parameters, and checks on a stand-in that its stages compute what it does."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from equishard.backends.torch.pipeline.layout import Layout, Places, blocks_of, outside_blocks
from equishard.backends.torch.pipeline.stage import Handover, NoChain, StageEnded, StageForward
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.utils.stand_in import differs
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError

Call = Callable[[], Any]
"""Runs the stand-in on the probe's inputs."""

_CPU = torch.device("cpu")


def find_places(stand_in: nn.Module, chain: str, call: Call, unused: str) -> Places:
    """The fewest places with which the stages work. `unused` is the place of parameters that `call` leaves out."""
    seen = _trace(stand_in, chain, call)
    named, count = dict(stand_in.named_parameters()), len(blocks_of(stand_in, chain))
    first = [name for name in seen if "before" in seen[name]]
    largest = max(first, key=lambda name: named[name].numel(), default=None)
    # What precedes the blocks may also make their other inputs. Even then, the embedding itself often does not.
    trials = list[str](), [name for name in first if name != largest], first
    for shared in trials:
        places = {name: ["everywhere"] if name in shared else sorted(seen[name]) or [unused] for name in seen}
        try:
            check_stages(stand_in, Layout(chain, [range(n, n + 1) for n in range(count)], places), call)
        except NoChain:
            if shared is trials[-1]:
                raise
        else:
            break
    return places


@torch.no_grad()
def check_stages(stand_in: nn.Module, layout: Layout, call: Call) -> None:
    """Run the stages one after another, each from the same state and with only its own weights."""
    blocks, needed = blocks_of(stand_in, layout.chain), layout.stages_of(stand_in)

    def whole() -> list[Tensor]:
        return tensors_in(_run(stand_in, blocks, StageForward(stand_in, range(len(blocks)), True, None, _CPU), call))

    expected = whole()
    result: Any = None
    for index, own in enumerate(layout.cut):
        stage = StageForward(stand_in, own, index == len(layout.cut) - 1, result, _CPU)
        try:
            with _blanked([p for p in stand_in.parameters() if index not in needed[id(p)]]):
                result = _run(stand_in, blocks, stage, call)
        except NoChain:
            raise
        except Exception as error:
            raise NoChain(stand_in, f"the stage that starts at block {own.start} fails alone ({error!r})") from error
    got = tensors_in(result)
    if len(got) != len(expected) or any(map(_differs, expected, got)):
        if any(map(_differs, expected, whole())):
            raise EquishardError(
                f"{type(stand_in).__name__} gives another result each time from the same seed, so the stages of a "
                "pipeline would disagree. Draw its random numbers from torch's default generator."
            )
        raise NoChain(stand_in, "its result needs more from a block than what goes into the next one")


def _differs(expected: Tensor, got: Tensor) -> bool:
    if expected.shape != got.shape or not torch.equal(expected.isfinite(), got.isfinite()):
        return True
    return differs(expected.double().nan_to_num(0, 0, 0), got.double().nan_to_num(0, 0, 0))


def _run(stand_in: nn.Module, blocks: list[nn.Module], stage: StageForward, call: Call) -> Any | Handover:
    def block(index: int, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stage.block(index, inner, args, kwargs)

    with ModuleState(stand_in).restored(), _wrapped(blocks, block), seeded(0, _CPU), contextlib.suppress(StageEnded):
        result = call()
    return result if stage.last else stage.handover()


@torch.no_grad()
def _trace(stand_in: nn.Module, chain: str, call: Call) -> dict[str, set[str]]:
    """Where each parameter outside the blocks is used, and each of a block's that is also used outside it."""
    blocks, used = blocks_of(stand_in, chain), _Used()
    own = {id(p) for module in outside_blocks(stand_in, blocks).values() for p in module.parameters(recurse=False)}
    places: dict[int, set[str]] = {id(p): set() for p in stand_in.parameters()}
    called: list[int] = []

    def assign(place: str, running: nn.Module | None = None) -> None:
        at_home = set() if running is None else set(map(id, running.parameters())) - own
        for key in (places.keys() & used.take()) - at_home:
            places[key].add(place)

    def block(index: int, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        assign("everywhere" if called else "before")
        called.append(index)
        result = inner(*args, **kwargs)
        assign("everywhere", blocks[index])
        return result

    with ModuleState(stand_in).restored(), _wrapped(blocks, block), used:
        call()
    assign("after")
    return {name: places[id(p)] for name, p in stand_in.named_parameters() if id(p) in own or places[id(p)]}


class _Used(TorchFunctionMode):
    """Notes the tensors from which others are computed."""

    def __init__(self) -> None:
        super().__init__()
        self._ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):
            self._ids.update(map(id, tensors_in((args, kwargs))))
        return result

    def take(self) -> set[int]:
        found, self._ids = self._ids, set()
        return found


@contextlib.contextmanager
def _wrapped(blocks: list[nn.Module], around: Callable[..., Any]) -> Iterator[None]:
    patches = Patches()
    for index, block in enumerate(blocks):
        patches.wrap(block, functools.partial(around, index))
    try:
        yield
    finally:
        patches.undo()


@contextlib.contextmanager
def _blanked(parameters: list[nn.Parameter]) -> Iterator[None]:
    values = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.new_full((), math.nan if parameter.is_floating_point() else 0).expand_as(parameter)
    try:
        yield
    finally:
        for parameter, data in zip(parameters, values, strict=True):
            parameter.data = data
