"""Which modules may run on bare pieces, and for how long that holds.

Parts are exact for any code, but each operation on them passes through Python. So a module's first call of each kind
runs on parts, on its real inputs and in its real mode, and is watched. If nothing in it crossed the cut, needed the
piece's position or kept a part, later calls run bare, until one of its `Settings` changes.
"""

import enum
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.checks.settings import Glance, Settings, numbers_in
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Part
from equishard.backends.torch.parts.watch import Length
from equishard.backends.torch.utils import torch_compat

Key = tuple[nn.Module, bool, Hashable]
"""A module, whether gradients are on, and the kind of its inputs."""

_TABLES = 16  # kinds of call of the model that are remembered
_KINDS = 8  # of one module's inputs. An argument that is new each time, such as a rate, keeps it on parts.
_TRIES = 3  # how often a module whose state has changed is watched again
KEEPS = "it keeps a tensor of the batch"
CHANGES = "its forward changes its own state"


@dataclass(frozen=True)
class Verdict:
    """How a module runs: on "bare" pieces, on "parts", or on the "whole" batch.

    Attributes:
        why: it does not run bare.
        axes: for each tensor in its result, the dimension that has the rows.
        draws: True if it draws random numbers.
        sizes: if set, it holds only for these pieces.
        by_values: True if it moves rows, and a trial has shown that they stay apart.
    """

    how: Literal["bare", "parts", "whole"]
    why: str = ""
    axes: tuple[int | None, ...] = ()
    draws: bool = False
    sizes: tuple[int, ...] | None = None
    by_values: bool = False


class Verdicts:
    """Of one model. All ranks keep the same.

    Attributes:
        observed: the modules inside which a user's hook is waiting. They stay on parts while it does.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model = model
        self.world = world
        self.observed: set[nn.Module] = set()
        self._tables: dict[tuple[bool, Hashable], dict[Key, Verdict]] = {}
        self._states: dict[bool, dict[nn.Module, Settings]] = {}
        self._tries: dict[nn.Module, int] = {}
        self._glance: Glance | None = None
        self._modules: list[nn.Module] = []
        self._hook_tables: list[Mapping[int, Any]] = []

    @property
    def shows_parts(self) -> bool:
        """Whether tensors of the batch leave the model by another way than its result."""
        reasons = (verdict.why for table in self._tables.values() for verdict in table.values())
        return bool(self.observed or self._tries) or any(why in (KEEPS, CHANGES) for why in reasons)

    def on_parts(self) -> dict[nn.Module, str]:
        """The modules that do not run bare, each with the reason."""
        found = ((key[0], verdict) for table in self._tables.values() for key, verdict in table.items())
        return {module: verdict.why for module, verdict in found if verdict.how != "bare"}

    def table(self, kind: Hashable) -> dict[Key, Verdict]:
        """It never changes: `record` makes a new one."""
        return self._tables.get((self.model.training, kind), {})

    def is_open(self, table: Mapping[Key, Verdict], module: nn.Module) -> bool:
        """Whether the module is still worth watching."""
        return self._tries.get(module, 0) < _TRIES and sum(key[0] is module for key in table) < _KINDS

    def refresh(self) -> None:
        """Look for hooks, and forget the verdicts of modules that have changed. Collective."""
        changed = [] if self._glance is not None and self._glance.holds() else self._find_changed()
        modules = self._modules
        has_hooks = any(self._hook_tables) or torch_compat.has_global_module_hooks()
        hooked = [at for at, module in enumerate(modules) if hooks.sees_whole(module)] if has_hooks else []
        if len(set(self.world.control.meet("a call of the model", digest((changed, hooked))))) > 1:
            changed, hooked = (
                sorted(set().union(*said)) for said in zip(*self.world.all.exchange([changed, hooked]), strict=True)
            )
        self.observed = _holders(self.model, {modules[at] for at in hooked}, themselves=False)
        if changed:
            self._forget(_holders(self.model, {modules[at] for at in changed}, themselves=True))

    def record(self, kind: Hashable, found: Mapping[Key, Verdict]) -> None:
        """Collective. A module runs bare only if it may on every rank."""
        modules = list(self.model.modules())
        slow = {key[0] for key, verdict in found.items() if verdict.how != "bare"}
        changing = {key[0] for key, verdict in found.items() if verdict.why == CHANGES}
        own = [[at for at, module in enumerate(modules) if module in chosen] for chosen in (slow, changing)]
        elsewhere: set[nn.Module] = set()
        if len(set(self.world.control.meet("the end of a call of the model", digest(own)))) > 1:
            said = self.world.all.exchange(own)
            elsewhere = {modules[at] for theirs, _ in said for at in theirs} - slow
            changing = {modules[at] for _, theirs in said for at in theirs}
        table = dict(self._tables.pop((self.model.training, kind), {}))
        for key, verdict in found.items():
            module = key[0]
            if module in changing:  # it may do so only once, as ActNorm does
                self._tries[module] = self._tries.get(module, 0) + 1
            else:
                table[key] = Verdict("parts", "another rank saw it keep a tensor") if module in elsewhere else verdict
        self._tables[self.model.training, kind] = table
        while len(self._tables) > _TABLES:
            del self._tables[next(iter(self._tables))]

    def note_use(self, module: nn.Module) -> None:
        """A verdict has served, so a later change is no sign of a module that changes at every step."""
        if self._tries:
            self._tries.pop(module, None)

    def _find_changed(self) -> list[int]:
        modules = self._modules = list(self.model.modules())
        before = self._states.get(self.model.training, {})
        seen: dict[int, Hashable] = {}
        states = self._states[self.model.training] = {module: Settings([module], seen) for module in modules}
        self._glance = Glance(modules, states.values())
        self._hook_tables = [table for module in modules for table in torch_compat.hook_tables(module)]
        return [at for at, module in enumerate(modules) if before.get(module, states[module]) != states[module]]

    def _forget(self, modules: set[nn.Module]) -> None:
        forgotten = set()
        for (training, kind), table in self._tables.items():
            stale = {key for key, verdict in table.items() if key[0] in modules and verdict.how == "bare"}
            if stale and training == self.model.training:
                self._tables[training, kind] = {key: verdict for key, verdict in table.items() if key not in stale}
                forgotten |= {key[0] for key in stale}
        for module in forgotten:
            self._tries[module] = self._tries.get(module, 0) + 1


def kind_of(inputs: Any) -> Any:
    """Equal for inputs that take one path through a forward, as far as that does not depend on tensors."""
    if isinstance(inputs, Tensor):
        return (inputs.axis, inputs.ndim) if type(inputs) is Part else (None, inputs.ndim)
    if isinstance(inputs, Mapping):
        return tuple((key, kind_of(value)) for key, value in inputs.items())
    if isinstance(inputs, tuple | list):
        return tuple(map(kind_of, inputs))
    if isinstance(inputs, np.ndarray | np.generic):
        return inputs.shape, hash(inputs.tobytes())
    if inputs is None or isinstance(inputs, int | float | str | enum.Enum):
        return inputs.real if type(inputs) is Length else inputs
    return type(inputs), () if callable(inputs) else numbers_in(inputs)


def _holders(root: nn.Module, modules: set[nn.Module], themselves: bool) -> set[nn.Module]:
    """The modules in `root` that have one of `modules` inside them."""
    found: set[nn.Module] = set()

    def visit(module: nn.Module) -> bool:
        inside = [visit(child) for child in module.children()]
        if any(inside) or (themselves and module in modules):
            found.add(module)
        return any(inside) or module in modules

    if modules:
        visit(root)
    return found
