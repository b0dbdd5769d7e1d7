"""Puts a model's parameters under the engine."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, Set
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero import guards
from equishard.backends.torch.zero.borrow import Lender
from equishard.backends.torch.zero.bucket import DTYPES, Reader, Replication, ShardingContext
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.gradient_access import GradientAccess
from equishard.backends.torch.zero.initial import Initialiser, children_first, from_first_rank, reader
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.precision import cast_derived_weights, precise_parameters
from equishard.backends.torch.zero.unit import Unit, mentions_data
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
    routed: Mapping[int, range | None],
    holders: Mapping[int, frozenset[int]] | None = None,
    tables: tuple[nn.Module, nn.Module] | None = None,
) -> ModuleHooks:
    """Weights come from `read`, else from rank 0's model.

    `placements` and `routed` are keyed by the parameter's id. `routed` has those that serve an expert group's tokens,
    each with the experts that this rank holds of it, or None if it holds all of it. `holders` has, for a pipeline, the
    pipeline ranks that hold each parameter. `tables` are an embedding and a head that are to be units of their own.
    """
    params = _params(model, plan, world, placements, routed)
    if plan.precision in ("bf16", "fp16"):
        cast_derived_weights(model, DTYPES[plan.precision], patches)
    same_experts = Replication(world.expert_shard, world.replica)
    for param in params.values():
        param.replication = None if param.experts is None else same_experts
    if holders is not None:
        _place(params, holders, world)
    blocks = {block: name for name, block in find_blocks(model)}
    outside = list(children_first(model, "", set(blocks)))
    # A parameter that two blocks share, or a block and the rest, or several stages, belongs to the root.
    homes: dict[int, nn.Module] = {id(p): model for _, module in outside for p in module.parameters(recurse=False)}
    for block in blocks:
        for key in map(id, block.parameters()):
            homes[key] = model if key in homes or len(params[key].holders) > 1 else block
    embedding, head = ([table] for table in tables) if tables else ([], [])
    homes |= {id(p): table for table in tables or () for p in table.parameters()}
    members: dict[nn.Module, list[ShardedParam]] = {home: [] for home in (model, *embedding, *blocks, *head)}
    for key, param in params.items():
        members[homes[key]].append(param)
    members = {home: own for home, own in members.items() if own or home is model}
    names = {module: name for name, module in outside} | blocks | {model: "the parameters outside the blocks"}
    indices = {home: index for index, home in enumerate(members)}
    context = ShardingContext(plan, world)
    unset = set(world.all.from_rank(0, [param.name for param in params.values() if param.parameter.is_meta]))

    def make_units(homes: list[nn.Module], modules: list[tuple[str, nn.Module]]) -> list[Unit]:
        """`modules` initialise the parameters of all `homes`."""
        own = [param for home in homes for param in members[home]]
        source = read or _first_weights(own, modules, unset, initialiser, world)
        with world.together():
            uses_data = mentions_data(module for _, module in modules)
            made = [Unit(indices[home], names[home], members[home], context, uses_data) for home in homes]
            for bucket in (bucket for unit in made for bucket in unit.buckets):
                bucket.fill(source)
        for unit in made:
            for bucket in unit.buckets:
                bucket.publish().wait()
            unit.reshard()
        return made

    shared = [block for block in blocks if any(homes[id(p)] is model for p in block.parameters())]
    in_shared = [pair for block in shared for pair in children_first(block, blocks[block], set())]
    units = make_units([model, *embedding, *head], in_shared + outside)
    for unit in units[1:]:
        unit.is_table = True
    for block in (block for block in blocks if block in members):
        units += make_units([block], list(children_first(block, blocks[block], set())))
    units.sort(key=lambda unit: unit.index)

    module_hooks = ModuleHooks(Engine(context, units, hf_compat.is_stock(model)), model)
    module_hooks.weightless.update(embedding)
    lender, access = Lender(module_hooks), GradientAccess(module_hooks.engine)
    unit_of = {id(param.parameter): unit for unit in units for param in unit.params}
    for key, param in params.items():
        param.borrow, param.access = functools.partial(lender.borrow, param, unit_of[key]), access
        param.write = functools.partial(lender.write, param)
        _connect(param, unit_of[key], module_hooks, patches)
    for module in [*blocks, *(module for _, module in outside)]:
        needed = {unit_of[id(p)] for p in module.parameters() if unit_of[id(p)].held}
        if needed and type(module).forward is not nn.Module.forward:
            # Units that are never freed or sent gain nothing from calls of their own, which cost time on the host.
            passive = {unit for unit in units if module is model and unit.local and not unit.storages}
            needed = needed if module in blocks or module in (tables or ()) else needed & {units[0], *passive}
            module_hooks.units_of[module] = sorted(needed, key=lambda unit: unit.index)
            patches.wrap(module, functools.partial(module_hooks.forward, module))
            patches.wrap(module, module_hooks.zero_grad, "zero_grad")
    _guard_module_methods(model, params, patches)
    return module_hooks


def _params(
    model: nn.Module, plan: Plan, world: World, placements: Mapping[int, Placement], routed: Mapping[int, range | None]
) -> dict[int, ShardedParam]:
    keep = precise_parameters(model)
    params: dict[int, ShardedParam] = {}
    for name, p in model.named_parameters(remove_duplicate=False):
        if id(p) in params:
            params[id(p)].names.append(name)
        else:
            dtype = DTYPES[plan.precision] if plan.precision and p.is_floating_point() else p.dtype
            if id(p) in keep and dtype.itemsize < 4:
                dtype = p.dtype
            split = placements.get(id(p)), world.tensor.rank, routed.get(id(p)), id(p) in routed
            params[id(p)] = ShardedParam([name], p, dtype, *split)
    return params


def _place(params: dict[int, ShardedParam], holders: Mapping[int, frozenset[int]], world: World) -> None:
    """Stages that hold the same parameter treat it as replicas do: they sum its gradient once for each update."""
    copies = {ranks: world.copies(ranks) for ranks in dict.fromkeys(holders[key] for key in params) if len(ranks) > 1}
    for key, param in params.items():
        param.place(holders[key], world.pipeline.rank)
        if not param.held:
            param.replication = Replication(Group(), Group())
        elif len(param.holders) > 1:
            shard = world.shard if param.replication is None else param.replication.shard
            param.replication = Replication(shard, copies[param.holders])


def _first_weights(
    params: list[ShardedParam],
    modules: list[tuple[str, nn.Module]],
    unset: Set[str],
    initialiser: Initialiser,
    world: World,
) -> Reader:
    fresh = [param for param in params if param.name in unset]
    values = initialiser.parameters(fresh, modules) if any(param.held for param in fresh) else {}
    return reader(values | {s.name: from_first_rank(s.parameter, world) for s in params if s.name not in unset})


def _connect(param: ShardedParam, unit: Unit, module_hooks: ModuleHooks, patches: Patches) -> None:
    if param.sliced and param.dtype.is_floating_point:
        torch_compat.forget_gradient_node(param.parameter)
        param.forget_data()
    param.unshard()
    # The garbage collector cannot see through this hook, so a strong reference would keep the model for ever.
    hook = functools.partial(_take_gradient, weakref.ref(module_hooks), param.name, unit.index)
    patches.hook_gradient(param.parameter, Tensor.register_post_accumulate_grad_hook, hook)
    plain = param.bucket.resident and not (param.spread or param.routed or module_hooks.engine.scaler.dynamic)
    param.idle_class = guards.ResidentParameter if plain else guards.GuardedParameter
    param.evicted_class = guards.EvictedParameter if plain else guards.GuardedParameter
    param.reshard()


def _take_gradient(reference: weakref.ref[ModuleHooks], name: str, unit: int, parameter: Tensor) -> None:
    if (module_hooks := reference()) is not None:
        module_hooks.take_gradient(name, unit, parameter)


def _guard_module_methods(model: nn.Module, params: dict[int, ShardedParam], patches: Patches) -> None:
    def no_state_dict(*args: Any, **kwargs: Any) -> None:
        raise EquishardError(
            "This model's weights are not whole on this rank, so it has no state_dict. Use "
            "backend.export(path, model) for a Hugging Face folder, backend.save and backend.load for checkpoints, "
            "backend.full_state_dict(model), or `with backend.gathered(model):`."
        )

    def no_conversion(inner: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        for sample in {param.dtype: param.view.new_empty(0) for param in params.values()}.values():
            if ((converted := convert(sample)).dtype, converted.device) != (sample.dtype, sample.device):
                raise EquishardError("A sharded model cannot change its device or dtype. Set Plan.precision instead.")
        return model

    def plain_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """Whole and unsharded, as a moving average or a reference model needs it."""
        with patches.suspended():
            return copy.deepcopy(module, memo)

    for module in model.modules():
        if any(isinstance(p, guards.GuardedParameter) for p in module.parameters(recurse=False)):
            patches.set(module, torch_compat.SAVE_STATE, no_state_dict)
        if next(module.parameters(), None) is not None:
            patches.set(module, "__deepcopy__", functools.partial(plain_copy, module))
    patches.wrap(model, no_conversion, torch_compat.CONVERT)


def move_buffers(model: nn.Module, world: World) -> None:
    """Rank 0's buffers, on the device, in their own dtypes."""
    for buffer in model.buffers():
        buffer.data = from_first_rank(buffer, world)
