"""Puts a model's parameters under the engine."""

import functools
import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.patches import Patches
from equishard.backends.torch.world import World
from equishard.backends.torch.zero import guards
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.bucket import DTYPES, Reader, Setting
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.initial import Initialiser, children_first, from_first_rank, reader
from equishard.backends.torch.zero.parameter import Slot, slot_of
from equishard.backends.torch.zero.passes import Passes
from equishard.backends.torch.zero.unit import Unit, find_blocks
from equishard.errors import EquishardError
from equishard.layout import Placement
from equishard.plan import Plan


def apply_zero(
    model: nn.Module,
    plan: Plan,
    world: World,
    patches: Patches,
    placements: Mapping[int, Placement],
    initialiser: Initialiser,
    read: Reader | None,
) -> Passes:
    """`placements` are keyed by the parameter's id. Weights come from `read`, else from rank 0's model."""
    slots = _slots(model, plan, world, placements)
    blocks = {block: name for name, block in find_blocks(model)}
    outside = list(children_first(model, "", set(blocks)))
    # A parameter that two blocks share, or a block and the rest, belongs to the root.
    homes: dict[int, nn.Module] = {id(p): model for _, module in outside for p in module.parameters(recurse=False)}
    for block in blocks:
        homes |= {id(p): model if id(p) in homes else block for p in block.parameters()}
    members: dict[nn.Module, list[Slot]] = {home: [] for home in (model, *blocks)}
    for key, slot in slots.items():
        members[homes[key]].append(slot)

    setting, units = Setting(plan, world), list[Unit]()
    unset = set(world.all.exchange([slot.name for slot in slots.values() if slot.parameter.is_meta])[0])
    for home, own in members.items():
        if own or home is model:
            name = blocks.get(home, "")
            if home is model:
                shared = [block for block in blocks if any(homes[id(p)] is model for p in block.parameters())]
                modules = [pair for block in shared for pair in children_first(block, blocks[block], set())] + outside
            else:
                modules = list(children_first(home, name, set()))
            source = read or _first_weights(own, modules, unset, initialiser, world)
            with world.together():
                units.append(Unit(len(units), name or "the parameters outside the blocks", own, setting))
                for bucket in units[-1].buckets:
                    bucket.fill(source)
            for bucket in units[-1].buckets:
                bucket.publish().wait()
            units[-1].rest()

    passes = Passes(Engine(setting, units), model)
    unit_of = {id(slot.parameter): unit for unit in units for slot in unit.slots}
    for key, slot in slots.items():
        _connect(slot, unit_of[key], passes)
    for module in [*blocks, *(module for _, module in outside)]:
        needed = {unit_of[id(p)] for p in module.parameters()}
        if needed and type(module).forward is not nn.Module.forward:
            needed = needed if module in blocks else needed & {units[0]}
            passes.units_of[module] = sorted(needed, key=lambda unit: unit.index)
            patches.wrap(module, functools.partial(passes.forward, module))
            patches.wrap(module, passes.zero_grad, "zero_grad")
    _guard_module_methods(model, slots, patches)
    return passes


def _slots(model: nn.Module, plan: Plan, world: World, placements: Mapping[int, Placement]) -> dict[int, Slot]:
    # Batch norm wants its weights in the dtype of its running statistics, and buffers keep theirs.
    keep = {id(p) for m in model.modules() if isinstance(m, BATCH_NORMS) for p in m.parameters()}
    slots: dict[int, Slot] = {}
    for name, p in model.named_parameters(remove_duplicate=False):
        if id(p) in slots:
            slots[id(p)].names.append(name)
        else:
            dtype = DTYPES[plan.precision] if plan.precision and p.is_floating_point() else p.dtype
            if id(p) in keep and dtype.itemsize < 4:
                dtype = p.dtype
            slots[id(p)] = Slot([name], p, dtype, placements.get(id(p)), world.tensor.rank)
    return slots


def _first_weights(
    slots: list[Slot], modules: list[tuple[str, nn.Module]], unset: Set[str], initialiser: Initialiser, world: World
) -> Reader:
    fresh = [slot for slot in slots if slot.name in unset]
    values = initialiser.parameters(fresh, modules) if fresh else {}
    return reader(values | {s.name: from_first_rank(s.parameter, world) for s in slots if s.name not in unset})


def _connect(slot: Slot, unit: Unit, passes: Passes) -> None:
    def refuse() -> Tensor:
        raise EquishardError(
            f"{slot.name} is split over the tensor ranks, so it cannot be used outside its module. "
            "Call the module instead, or use it inside `with backend.gathered(model):`."
        )

    slot.wake()
    if slot.bucket.trainable:
        # The garbage collector cannot see through this hook, so a strong reference would keep the model for ever.
        hook = functools.partial(_take_gradient, weakref.ref(passes), unit.index)
        slot.parameter.register_post_accumulate_grad_hook(hook)
    plain = slot.bucket.resident and slot.placement is None and not passes.engine.scaler.dynamic
    slot.resting_class = guards.Resting if plain else guards.Guarded
    slot.borrow = refuse if slot.placement else functools.partial(passes.borrow, slot, unit)
    slot.rest()


def _take_gradient(reference: weakref.ref[Passes], unit: int, parameter: Tensor) -> None:
    passes, slot = reference(), slot_of(parameter)
    if passes is not None and slot is not None:
        passes.take_gradient(slot, passes.engine.units[unit], parameter)


def _guard_module_methods(model: nn.Module, slots: dict[int, Slot], patches: Patches) -> None:
    def no_state_dict(*args: Any, **kwargs: Any) -> None:
        raise EquishardError(
            "This model's weights are not whole on this rank, so it has no state_dict to read or load. Use "
            "backend.export(path, model) for a Hugging Face folder, backend.save and backend.load for checkpoints, "
            "backend.full_state_dict(model), or `with backend.gathered(model):`."
        )

    def no_conversion(inner: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for sample in {slot.dtype: slot.view.new_empty(0) for slot in slots.values()}.values():
            if ((converted := convert(sample)).dtype, converted.device) != (sample.dtype, sample.device):
                raise EquishardError("A sharded model cannot change its device or dtype. Set Plan.precision instead.")
        return model

    for module in model.modules():
        if any(isinstance(p, guards.Guarded) for p in module.parameters(recurse=False)):
            patches.set(module, "_save_to_state_dict", no_state_dict)
            patches.set(module, "_load_from_state_dict", no_state_dict)
    patches.wrap(model, no_conversion, "_apply")


def move_buffers(model: nn.Module, world: World) -> None:
    """Rank 0's buffers, on the device, in their own dtypes."""
    for buffer in model.buffers():
        buffer.data = from_first_rank(buffer, world)
