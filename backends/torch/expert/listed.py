"""Expert parallelism for experts in an `nn.ModuleList`, which the user's own loop calls one after another.

The module that holds them runs twice. The first time, each expert only notes its input. Then all inputs travel at
once, and each rank runs its own experts. The second time, each expert returns its result.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.expert.exchange import Arrived, Exchange
from equishard.backends.torch.parts import AnyPart
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import Generators, python_generators_kept, seeded
from equishard.backends.torch.utils.stand_in import differs, make_stand_in
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.errors import EquishardError
from equishard.layout import split

Forward = Callable[..., Any]


@dataclass(frozen=True)
class ExpertList:
    """`holder` is the module whose forward calls the `experts`."""

    name: str
    holder: nn.Module
    experts: nn.ModuleList

    @property
    def count(self) -> int:
        return len(self.experts)


def find_expert_lists(model: nn.Module) -> list[ExpertList]:
    """The lists that are named for experts, shared ones aside."""
    found = []
    for path, holder in model.named_modules():
        for name, child in holder.named_children() if type(holder).forward is not nn.Module.forward else ():
            if isinstance(child, nn.ModuleList) and "expert" in name and "shared" not in name and len(child) > 1:
                found.append(ExpertList(f"{path}.{name}".lstrip("."), holder, child))
    return found


@torch.no_grad()
def why_tokens_meet(expert: nn.Module) -> str | None:
    """Checks on a stand-in that it gives each token a result of the same width, whatever other tokens it gets."""
    stand_in = make_stand_in(expert).train()
    if any(map(torch_compat.own_buffers, stand_in.modules())):
        return "an expert has buffers, which may hold statistics of its tokens"
    stand_in.eval()
    for width in dict.fromkeys(size for p in stand_in.parameters() for size in reversed(p.shape)):
        with seeded(0, torch.device("cpu")):
            x = torch.randn(2, 3, width, device="cpu", dtype=torch.float32)
        alone = attempt("an expert on one token", lambda x: torch.cat(list(map(stand_in, x.view(6, 1, -1)))), x)
        if not isinstance(alone, Failure) and alone.shape == (6, width):
            others = stand_in(x.view(6, -1)), attempt("an expert on rows of tokens", stand_in, x)
            mixes = any(differs(alone, one.reshape(6, -1)) for one in others if not isinstance(one, Failure))
            return "an expert's tokens change each other's results" if mixes else None
    return "an expert does not map one tensor of tokens to another of the same width"


class ListSplit:
    """Of one list.

    Attributes:
        routed: as `apply_zero` takes it. Of another rank's expert, this one holds no entry of the first dimension.
    """

    def __init__(self, layer: ExpertList, world: World, patches: Patches) -> None:
        self.layer = layer
        self.world = world
        self.runs = split(layer.count, world.expert.size)
        own = self.runs[world.expert.rank]
        self.routed = {
            id(p): range(len(p) if index in own else 0)
            for index, expert in enumerate(layer.experts)
            for p in expert.parameters()
        }
        self._answer: Callable[[int, Tensor], Tensor] | None = None
        self._running_own = False
        for index, expert in enumerate(layer.experts):
            patches.wrap(expert, functools.partial(self._expert, index))
        patches.wrap(layer.holder, self._holder)

    @torch.compiler.disable
    def _expert(self, index: int, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._running_own:
            return inner(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if self._answer is None:
            self._refuse("an expert was called from outside the module that holds the list")
        if len(given) != 1 or not isinstance(given[0], Tensor):
            self._refuse("an expert takes more than its tokens")
        return _on_piece(functools.partial(self._answer, index), given[0])

    @torch.compiler.disable
    def _holder(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        holder = self.layer.holder
        if any(hooks.has_any_users_hook(module) for module in holder.modules() if module is not holder):
            self._refuse("there is a hook inside the module that holds them, which runs twice")
        calls: list[tuple[int, Tensor]] = []

        def note(index: int, x: Tensor) -> Tensor:
            calls.append((index, x))
            return torch.zeros_like(x)

        with ModuleState(holder).restored(), Generators(self.world.device).restored(), python_generators_kept():
            copies = map_tensors(Tensor.clone, (args, kwargs))  # it may change its inputs in place
            with temporarily([(self, "_answer", note)]):
                inner(*copies[0], **copies[1])
        results = list(zip(calls, self._results(calls), strict=True))[::-1]

        def answer(index: int, x: Tensor) -> Tensor:
            if not results or results[-1][0][0] != index or results[-1][0][1].shape != x.shape:
                self._refuse("which expert runs depends on the results of others")
            (_, first), result = results.pop()
            torch_compat.require((first == x).logical_or(x.isnan()).all(), self._why("one's input is another's result"))
            return result

        with temporarily([(self, "_answer", answer)]):
            return inner(*args, **kwargs)

    def _results(self, calls: list[tuple[int, Tensor]]) -> list[Tensor]:
        """Collective."""
        world, name = self.world, self.layer.name
        notes = world.control.meet(f"the experts of {name}", str(bool(calls)))
        if "False" in notes:
            if "True" in notes:
                self._refuse("some ranks called none of them")
            return []
        called = set().union(*world.expert.exchange([index for index, _ in calls]))
        rows = [x.reshape(-1, x.shape[-1]) for _, x in calls]
        index = [x.new_full((len(x), 1), expert, dtype=torch.long) for (expert, _), x in zip(calls, rows, strict=True)]
        own = self.runs[world.expert.rank]

        def run_own(arrived: Arrived) -> Tensor:
            groups = arrived.rows.tensor_split(arrived.ends[:-1].tolist())
            with temporarily([(self, "_running_own", True)]):
                made = [self.layer.experts[at](x) if at in called else x for at, x in zip(own, groups, strict=True)]
            device = arrived.rows.device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else arrived.rows.dtype
            joined = torch.cat([x.to(dtype) for x in made])
            if torch.is_grad_enabled() and not joined.requires_grad:  # another rank's expert may train
                joined.requires_grad_()
            return joined

        meet = functools.partial(world.control.meet, f"the backward of {name}")
        (terms,) = Exchange(torch.cat(index), self.runs, world.expert).through(torch.cat(rows), run_own, meet)
        results = terms[:, 0].split(list(map(len, rows)))
        return [result.reshape(x.shape).clone() for result, (_, x) in zip(results, calls, strict=True)]

    def _why(self, why: str) -> str:
        return f"The experts of {self.layer.name} cannot be divided, because {why}. Use expert=1."

    def _refuse(self, why: str) -> NoReturn:
        raise EquishardError(self._why(why))


def _on_piece(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not isinstance(x, AnyPart):
        return function(x)
    with torch_compat.unguarded():
        return x.map_piece(functools.partial(_on_piece, function))
