"""Finds out whether an optimizer class treats each tensor alone, so that its tensors can be on different ranks."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn, optim

from equishard.backends.torch.optim import libraries
from equishard.backends.torch.optim.updates import Groups, settings_of
from equishard.backends.torch.parts.edges import UNDER_ZERO
from equishard.backends.torch.utils.randomness import python_generators_kept, seeded
from equishard.backends.torch.utils.trees import tensors_in
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param

PER_TENSOR = (optim.Muon, optim.Adafactor)
"""Their update of one tensor reads no other. Another class can say so, or the opposite, with `per_tensor`."""

_STEPS = 24
_SIDE = 160  # the longest of a trial's tensors
_ALIKE = 2  # tensors of one group with the same number of dimensions

Build = Callable[[Groups], optim.Optimizer]
Sample = tuple[int, ShardedParam, str | None]
"""A parameter, between the index of its group and its name there."""


def stand_in_for(param: ShardedParam, values: Tensor) -> Tensor:
    """A parameter with `values`, and the attributes that the script has set on the model's."""
    stand_in = nn.Parameter(values)
    vars(stand_in).update({name: value for name, value in vars(param.parameter).items() if name != UNDER_ZERO})
    return stand_in


def lists_parameters(groups: Groups, defaults: dict[str, Any]) -> bool:
    """Whether a setting that the class has no default for has an entry for each parameter, such as its name."""
    return any(
        isinstance(value, list | tuple) and len(value) == len(group["params"]) > 0 and key not in defaults
        for group in groups
        for key, value in settings_of(group).items()
    )


def saves_itself(cls: Any) -> bool:
    """Whether its state dict has more than torch's, such as an inner optimizer's state or a counter."""
    own = any(getattr(cls, name) is not getattr(optim.Optimizer, name) for name in ("state_dict", "load_state_dict"))
    return own and not libraries.treats_tensors_alone(cls)


def is_known(cls: type) -> bool:
    """Whether we or its author have said how it treats its tensors, so that it needs no trial."""
    return hasattr(cls, "per_tensor") or cls in PER_TENSOR or libraries.treats_tensors_alone(cls)


def why_coupled(cls: type, build: Build, groups: Groups, device: torch.device, ranks: int) -> str | None:
    """None if it treats tensors alone. `build` makes one of `cls` from groups."""
    if saves_itself(cls):
        return "it has a state dict of its own"
    if is_known(cls):
        return None if getattr(cls, "per_tensor", True) else "its per_tensor is False"
    if ranks == 1:
        return "there is one rank"
    return _verdict(device, "a trial on small tensors", _trial, build, groups, device)


def why_next_step_couples(
    build: Build, groups: Groups, states: dict[Sample, Any], device: torch.device, step: Callable[[Any], Any]
) -> str | None:
    """A class may begin to couple its tensors at any step, and only those of some size.

    So the coming `step` is tried on each sample at its real size and with its real state: alone, and beside a twin.
    """
    trials = (functools.partial(_step_beside_twin, build, groups, *pair, device, step) for pair in states.items())
    return next(filter(None, (_verdict(device, "a trial of its next step", trial) for trial in trials)), None)


def _verdict(device: torch.device, name: str, trial: Callable[..., str | None], *args: Any) -> str | None:
    with seeded(0, device), python_generators_kept(), torch.no_grad():
        verdict = attempt(name, trial, *args)
    return verdict.why if isinstance(verdict, Failure) else verdict


def _step_beside_twin(
    build: Build, groups: Groups, sample: Sample, state: Any, device: torch.device, step: Callable[[Any], Any]
) -> str | None:
    param = sample[1]
    settings = list(map(settings_of, groups))

    def stepped(*seeds: int) -> list[Any]:
        """What a step leaves of the tensor with the seed 0, and in the groups."""
        tensors = {}
        for seed in seeds:
            generator = torch.Generator(device).manual_seed(seed)
            draw = functools.partial(torch.randn, param.shape, generator=generator, device=device)
            tensors[seed] = stand_in_for(param, draw(dtype=param.bucket.master.dtype))
            tensors[seed].grad = draw(dtype=param.bucket.master.dtype).mul_(10**seed)
        optimizer = build(_groups(settings, [(sample, tensor) for tensor in tensors.values()]))
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            group.update(copy.deepcopy(own))
        optimizer.state.update({tensor: copy.deepcopy(state) for tensor in tensors.values() if state})
        step(optimizer)
        shared = [key for key in optimizer.state if isinstance(key, str)]
        return [tensors[0].detach(), shared, list(map(settings_of, optimizer.param_groups))]

    alone, beside = stepped(0), stepped(1, 0)
    if alone[1] or not _same(alone, beside):
        return f"in a trial of its next step it gave {param.name} other values alone than among others"
    return None


def _trial(build: Build, groups: Groups, device: torch.device) -> str | None:
    """Steps a few small tensors in one optimizer, and each in one of its own, as their owners would."""
    samples = _samples(groups)
    generator = torch.Generator().manual_seed(0)

    def random(param: ShardedParam) -> Tensor:
        shape = [min(size, _SIDE) for size in param.shape]
        return torch.randn(shape, generator=generator, dtype=param.bucket.master.dtype, device="cpu").to(device)

    together = [stand_in_for(param, random(param)) for _, param, _ in samples]
    alone = [stand_in_for(param, tensor.clone()) for (_, param, _), tensor in zip(samples, together, strict=True)]
    # A schedule's first rate may be 0, at which any class leaves its tensors alone.
    settings = [settings_of(group) | ({"lr": group["lr"] + 1e-3} if group.get("lr") == 0 else {}) for group in groups]
    joint = build(_groups(settings, list(zip(samples, together, strict=True))))
    singles = [build(_groups(settings, [pair])) for pair in zip(samples, alone, strict=True)]
    start, attributes = [tensor.clone() for tensor in together], own_attributes(joint)
    if name := next((name for name, value in attributes.items() if not _is_constant(value)), None):
        return f"its {name} may hold state of all tensors"
    untried = _note_calls(joint)
    for step in range(_STEPS):
        for number, ((_, param, _), first, second) in enumerate(zip(samples, together, alone, strict=True)):
            # Gradients of very different sizes reach a threshold on their joint norm, wherever it is.
            scale = 10.0 ** int(torch.randint(-4, 5, (), generator=generator, device="cpu"))
            first.grad = None if step % 8 == 7 and number % 2 else random(param) * scale
            second.grad = None if first.grad is None else first.grad.clone()
            second.data = second.clone()  # an owner gets the weights anew for each step
        for optimizer in (joint, *singles):
            optimizer.step()
        if any(isinstance(key, str) for key in joint.state):
            return "it keeps state that belongs to no tensor"
        for single, first, second in zip(singles, together, alone, strict=True):
            if not _same([first, joint.state.get(first, {})], [second, single.state.get(second, {})]):
                return "in a trial it gave a tensor other values alone than among others"
            if not _same(*([settings_of(group) for group in one.param_groups] for one in (joint, single))):
                return "what it keeps in its groups depends on their tensors"
    if untried:
        return f"a step does not call its {min(untried)}(), so a trial cannot check that"
    if any(not callable(value) and value is not attributes.get(name) for name, value in own_attributes(joint).items()):
        return "a step changes its attributes"
    return "in a trial it changed no tensor" if samples and all(map(torch.equal, start, together)) else None


def own_attributes(optimizer: optim.Optimizer) -> dict[str, Any]:
    """Those that torch's base class does not have."""
    torchs = vars(optim.Optimizer([torch.zeros(1, device="cpu")], {})).keys()
    return {name: value for name, value in vars(optimizer).items() if name not in torchs}


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | float | str | torch.dtype | torch.device | FunctionType | None)


def _note_calls(optimizer: optim.Optimizer) -> set[str]:
    """The names of the class's own public methods. Each is removed from the result when it is called."""
    kind = type(optimizer)
    names = {name for name in dir(kind) if name[0] != "_" and not hasattr(optim.Optimizer, name)}
    untried = {name for name in names if inspect.ismethod(getattr(optimizer, name, None))}

    def noted(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        untried.discard(name)
        return method(*args, **kwargs)

    vars(optimizer).update({name: functools.partial(noted, name, getattr(optimizer, name)) for name in untried})
    return untried


def _samples(groups: Groups) -> list[Sample]:
    kinds: dict[tuple[int, int], list[Sample]] = {}
    for sample in _trainable(groups):
        kinds.setdefault((sample[0], len(sample[1].shape)), []).append(sample)
    return [sample for alike in kinds.values() for sample in (alike * _ALIKE)[:_ALIKE]]


def one_of_each_shape(groups: Groups) -> list[Sample]:
    """Of the parameters that have gradients, in each group."""
    return list({(sample[0], sample[1].shape): sample for sample in _trainable(groups) if sample[1].used}.values())


def _trainable(groups: Groups) -> Iterator[Sample]:
    for index, group in enumerate(groups):
        names = group.get("param_names") or [None] * len(group["params"])
        for parameter, name in zip(group["params"], names, strict=False):
            if (param := sharded_param(parameter)) is not None and param.trainable:
                yield index, param, name


def _groups(settings: Groups, tensors: list[tuple[Sample, Tensor]]) -> Groups:
    groups: Groups = [group | {"params": []} for group in settings]
    for (index, _, name), tensor in tensors:
        groups[index]["params"].append(tensor if name is None else (name, tensor))
    return groups


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor):
        if first.shape != second.shape or torch.equal(first, second):
            return first.shape == second.shape
        return torch.allclose(first.double(), second.double(), 0, 1e-6 * float(first.double().abs().max()))
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(_same(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, int | float | str | None):
        return first == second
    return _same(tensors_in(getattr(first, "__dict__", {})), tensors_in(getattr(second, "__dict__", {})))
