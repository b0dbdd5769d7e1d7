"""Which modules may run on bare pieces, and for how long that holds.

Parts are exact for any code, but each operation on them passes through Python. So a module's first call of each kind
runs on parts, on its real inputs and in its real mode, and is watched. If nothing in it crossed the cut, needed the
piece's position or kept a part, later calls run bare, until one of its `Settings` changes.
"""

import enum
import gc
import random
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks, own_code
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Cut, Part, parts_in
from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.parts.watch import Crossing, Frame, Length, Watch
from equishard.backends.torch.runtime.settings import Settings, numbers_in
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import tensors_in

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
        modules = list(self.model.modules())
        before = self._states.get(self.model.training, {})
        seen: dict[int, Hashable] = {}
        states = self._states[self.model.training] = {module: Settings([module], seen) for module in modules}
        changed = [at for at, module in enumerate(modules) if before.get(module, states[module]) != states[module]]
        hooked = [at for at, module in enumerate(modules) if hooks.sees_whole(module)]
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

    def _forget(self, modules: set[nn.Module]) -> None:
        forgotten = set()
        for (training, kind), table in self._tables.items():
            stale = {key for key, verdict in table.items() if key[0] in modules and verdict.how == "bare"}
            if stale and training == self.model.training:
                self._tables[training, kind] = {key: verdict for key, verdict in table.items() if key not in stale}
                forgotten |= {key[0] for key in stale}
        for module in forgotten:
            self._tries[module] = self._tries.get(module, 0) + 1


class Before:
    """What a watched call starts from."""

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        self.state = Settings(module.modules(), {})
        self.inputs = describe_inputs(inputs)
        self.generators = _python_generators()
        self.first_node = torch_compat.next_node_number()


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


def find_flaw(module: nn.Module, frame: Frame, before: Before, inputs: Any, result: Any) -> str | None:
    """Why the module could not have run bare, although nothing in it may have crossed the cut."""
    results = tensors_in(result)
    returned = set(map(id, results))
    if _keeps(frame, returned, parts_in(inputs)[0].watch):
        return KEEPS
    if Settings(module.modules(), {}) != before.state:
        return CHANGES
    if frame.flaw is not None:
        return frame.flaw
    if describe_inputs(inputs) != before.inputs:
        return "it changes its inputs"
    cut = parts_in(inputs)[0].cut
    unexplained = frame.spanned and not frame.sized and Crossing.MOVES not in frame.crossings  # routing makes such
    if unexplained or _has_whole_rows(inputs, cut, frame.spanned):
        return "it gets something with an entry for each row that is no part"
    if Crossing.MOVES not in frame.crossings and _has_whole_rows(result, cut, frame.sized):
        return "it returns something with an entry for each row that is no part"
    given = {id(torch_compat.base_of(part)) for part in parts_in(inputs)}
    if any(id(part) not in frame.inputs and id(torch_compat.base_of(part)) in given for part in parts_in(results)):
        return "it returns a view of its input"
    return None


def _keeps(frame: Frame, returned: set[int], watch: Watch | None) -> bool:
    """A cycle of garbage may hold a tensor too. Collecting is slow, so inner modules skip it once one has kept any."""

    def holds() -> bool:
        return any(id(made()) not in returned and torch_compat.is_held_by_python(made) for made in frame.made)

    if watch is not None and not (watch.has_kept and watch.frames) and holds():
        gc.collect()
        watch.has_kept = holds()
    return holds()


def draws_in_python(before: Before) -> bool:
    return _python_generators() != before.generators


def own_autograd_function(result: Any, first_node: int) -> str | None:
    """The name of one that made `result`. Its backward may need the true gradient, which bare pieces do not have."""
    waiting = [tensor.grad_fn for tensor in tensors_in(result)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen or torch_compat.node_number(node) < first_node:
            continue
        seen.add(node)
        function = torch_compat.function_of(node)
        if function is not None and not own_code.is_library_name(function.__module__):
            return function.__name__
        waiting += [following for following, _ in node.next_functions]
    return None


def axes_of(result: Any, cut: Cut) -> tuple[int | None, ...] | None:
    """None if a tensor in `result` is cut in a way that does not follow from the rows."""
    tensors = tensors_in(result)
    wrappers = [tensor for tensor in tensors if isinstance(tensor, Wrapper)]
    if not all(type(tensor) is Part and tensor.cut.is_multiple_of(cut) for tensor in wrappers):
        return None
    return tuple(tensor.axis if type(tensor) is Part else None for tensor in tensors)


def _has_whole_rows(tree: Any, cut: Cut, in_tensors: bool) -> bool:
    """Whether something that is no part may depend on the number of rows. Plain tensors count only `in_tensors`."""
    if type(tree) is Length:
        return True
    if isinstance(tree, Tensor):
        return in_tensors and type(tree) is not Part and any(size % max(cut.total, 1) == 0 for size in tree.shape)
    if isinstance(tree, np.ndarray | list) and len(tree) == cut.total and not parts_in(tree):
        return True
    items: Sequence[Any] = list(tree.values()) if isinstance(tree, Mapping) else tree
    return isinstance(items, tuple | list) and any(_has_whole_rows(item, cut, in_tensors) for item in items)


def describe_inputs(inputs: Any) -> Hashable:
    tensors = tensors_in(inputs)
    versions = [None if tensor.is_inference() else torch_compat.version(tensor) for tensor in tensors]
    return kind_of(inputs), tuple(map(id, tensors)), tuple(versions)


def _python_generators() -> Hashable:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2]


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
