"""From what a watched call has done, to its module's verdict."""

import gc
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.checks.settings import Settings
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Cut, Part, parts_in
from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.parts.watch import Crossing, Frame, Length, Watch
from equishard.backends.torch.runtime.row_trial import try_rows
from equishard.backends.torch.runtime.verdicts import CHANGES, KEEPS, Verdict, kind_of
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.graphs import nodes_since
from equishard.backends.torch.utils.trees import tensors_in
from equishard.backends.torch.zero.unit import mentions_data

Forward = Callable[..., Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Before:
    """What a watched call starts from."""

    def __init__(self, module: nn.Module, inputs: Any) -> None:
        self.state = Settings(module.modules(), {})
        self.weights = torch_compat.versions(module.parameters())
        self.inputs = describe_inputs(inputs)
        self.generators = _python_generators()
        self.first_node = torch_compat.next_node_number()


def judge(
    world: World,
    module: nn.Module,
    inner: Forward,
    inputs: Inputs,
    frame: Frame,
    flaw: str | None,
    before: Before,
    result: Any,
) -> Verdict:
    crossings = frame.crossings
    reads_length = frame.read_length and not crossings and not own_code.is_library_module(module)
    if (reads_length or Crossing.MOVES in crossings) and _may_edit_weights(module, before):
        return Verdict("parts", flaw or "it may edit its weights, which a trial would do again")
    if reads_length:
        _try_other_lengths(world, module, inner, inputs, frame, flaw, result)
    if Crossing.MOVES in crossings and Crossing.COUPLES not in crossings:
        flaws = world.control.meet("a module that moves rows", str(bool(flaw)))
        if "True" in flaws:
            return Verdict("parts", flaw or KEEPS)
        found = try_rows(module, inner, inputs, world, result)
        return Verdict("parts", f"{found}, after {crossings[Crossing.MOVES]}") if isinstance(found, str) else found
    if flaw in (CHANGES, KEEPS):
        return Verdict("parts", flaw)
    for crossing in (Crossing.COUPLES, Crossing.COUNTS):
        if crossing in crossings:
            return Verdict("parts", f"{crossing.value}, through {crossings[crossing]}")
    if function := own_autograd_function(result, before.first_node):
        return Verdict("parts", f"the backward of {function} may need the true gradient")
    axes = axes_of(result, parts_in(inputs)[0].cut)
    if flaw is not None or axes is None:
        return Verdict("parts", flaw or "a result is not cut as its rows are")
    return Verdict("bare", axes=axes)


def _may_edit_weights(module: nn.Module, before: Before) -> bool:
    return before.weights != torch_compat.versions(module.parameters()) or mentions_data(module.modules())


def _try_other_lengths(
    world: World, module: nn.Module, inner: Forward, inputs: Inputs, frame: Frame, flaw: str | None, result: Any
) -> None:
    """A `Length` cannot see all its uses, such as `1.0 / rows`. So the module's values are checked too."""
    if "True" in world.control.meet("a module that reads the number of rows", str(bool(flaw))):
        frame.crossings[Crossing.COUNTS] = "the number of rows"
    elif isinstance(try_rows(module, inner, inputs, world, result), str):
        frame.crossings[Crossing.COUPLES] = "the number of rows"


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
    own = (node for node in nodes_since(result, first_node) if torch_compat.node_number(node) >= first_node)
    functions = filter(None, map(torch_compat.function_of, own))
    return next((one.__name__ for one in functions if not own_code.is_library_name(one.__module__)), None)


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
