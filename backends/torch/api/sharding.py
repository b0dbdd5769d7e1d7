"""`shard`: the order in which the transforms apply."""

import difflib
import functools
import hashlib
import warnings
from typing import Any, NamedTuple, TypeVar

from torch import nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.checks.libraries import LibraryCheck, drop_hub_kernels
from equishard.backends.torch.checks.module_tree import ModuleTree, refuse_stored_views
from equishard.backends.torch.comm import launch
from equishard.backends.torch.comm.extensions import Extensions
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.expert.apply import ExpertSplit
from equishard.backends.torch.hf import quantized
from equishard.backends.torch.hf.causal_lm import CausalLM, splits_tokens
from equishard.backends.torch.hf.checkpointing import Checkpoints
from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.hf.kernels import apply_kernels
from equishard.backends.torch.hf.stages import adapt, pass_on_hidden_states
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.probes.cut_stages import CallCheck
from equishard.backends.torch.probes.fallbacks import list_fallbacks
from equishard.backends.torch.probes.start import (
    Findings,
    check_first_call,
    probe,
    token_blocks,
)
from equishard.backends.torch.probes.state import StateCheck
from equishard.backends.torch.probes.tensors import FirstCalls
from equishard.backends.torch.quantized.modules import set_precision, show_slices
from equishard.backends.torch.runtime.calls import Calls
from equishard.backends.torch.runtime.compiled import compile_blocks
from equishard.backends.torch.runtime.decoder_calls import DecoderCalls
from equishard.backends.torch.runtime.generation import generate_on_parts
from equishard.backends.torch.runtime.own_rows import make_losses_global
from equishard.backends.torch.runtime.pipeline_calls import PipelineCalls
from equishard.backends.torch.runtime.same_batch import SameBatch
from equishard.backends.torch.runtime.shared_calls import SharedCalls
from equishard.backends.torch.runtime.state import ATTRIBUTE, Sharded
from equishard.backends.torch.runtime.token_blocks import TokenBlocks, refuse_without_blocks
from equishard.backends.torch.runtime.windows import Windows
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.hooks import FeatureHooks
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import draw_seed
from equishard.backends.torch.zero.apply import apply_zero, move_buffers
from equishard.backends.torch.zero.batch_norm import synchronise_batch_norms
from equishard.backends.torch.zero.bucket import DTYPES, Reader
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.initial import Initialiser
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.errors import EquishardError
from equishard.kernels import selfcheck
from equishard.mesh import Mesh
from equishard.plan import Plan

Model = TypeVar("Model", bound=nn.Module)


def shard(model: Model, plan: Plan, extensions: Extensions | None = None) -> Model:
    """Split `model` in place, as `plan` says, and return it. Every rank calls it and gets rank 0's weights.

    It uses the default process group if one exists, else starts one from the launcher's environment, else runs alone.
    A model on the meta device is initialised here, with weights that do not depend on the mesh.

    Args:
        model: any module. Add its adapters and heads first.
        plan: the same on every rank.
        extensions: code of your own for parts of the plan.

    Example:
        model = backend.shard(model, Plan(mesh=Mesh(sequence=2), zero=3, precision="bf16"))
    """
    return shard_from(model, plan, None, extensions)


def shard_from(model: Model, plan: Plan, read: Reader | None, extensions: Extensions | None = None) -> Model:
    """`shard`, with the parameters' values taken from `read`."""
    if not isinstance(plan, Plan) or not isinstance(model, nn.Module):
        raise EquishardError(
            f"shard takes an nn.Module and a Plan, not {type(model).__name__} and {type(plan).__name__}."
        )
    world = _start(model, plan)
    lm = find_causal_lm(model)
    world.extensions = _checked(extensions or Extensions(), lm, plan, world)
    patches = Patches()
    with quantized.packed(model, world.device):
        _check(model, lm, plan)
        initialiser = _initialiser(model, world)
        drop_hub_kernels(model)
        try:
            found = probe(model, lm, plan, world)
            split = _split_modules(model, lm, plan, world, patches, found)
            if world.extensions.transform is not None:
                world.extensions.transform(model, world.groups)
        except BaseException:
            patches.undo()  # a refused model is left as it came
            raise
    fallbacks = list_fallbacks(model, plan, found, split.tensor.placing if split.tensor else None, split.pipeline)
    for line in fallbacks if world.rank == 0 else ():
        warnings.warn(line, stacklevel=3)
    module_hooks = _shard_parameters(model, plan, world, patches, split, initialiser, read)
    tree = ModuleTree(model)
    _check_calls(model, lm, plan, world, patches, found, split, tree)
    vars(model)[ATTRIBUTE] = state = Sharded(
        plan=plan,
        world=world,
        patches=patches,
        module_hooks=module_hooks,
        lm=split.lm,
        calls=Calls(model, module_hooks.engine, patches, tokenwise=_tokenwise(found, world), tokens=split.tokens),
        same_batch=SameBatch(world),
        tree=tree,
        kernels=split.kernels,
        libraries=LibraryCheck(model, patches),
        fallbacks=fallbacks,
        experts=found.experts,
        pipeline=split.pipeline,
        checkpoints=split.checkpoints,
    )
    _route_calls(state, found)
    world.traffic.reset()
    return model


class _Split(NamedTuple):
    """The transforms that change what a module computes. Each is None if the plan does not ask for it."""

    kernels: dict[str, int]
    experts: ExpertSplit | None
    tensor: TensorSplit | None
    lm: CausalLM | None
    pipeline: Pipeline | None
    tokens: TokenBlocks | None
    checkpoints: Checkpoints | None


def _start(model: nn.Module, plan: Plan) -> World:
    process_groups = find_process_groups(launch.start(plan.timeout), plan.timeout)
    everyone = World(process_groups, Mesh())
    everyone.control.meet("shard()")
    _compare_ranks(model, plan, everyone)
    return World(process_groups, plan.mesh)


def _initialiser(model: nn.Module, world: World) -> Initialiser:
    fresh = world.all.from_rank(0, any(p.is_meta for p in model.parameters()))
    seed = world.all.from_rank(0, draw_seed() if fresh else 0)
    initialiser = Initialiser(model, seed, world.device)
    with world.together():
        initialiser.buffers()
    return initialiser


def _split_modules(model: nn.Module, lm: Any, plan: Plan, world: World, patches: Patches, found: Findings) -> _Split:
    """Innermost first."""
    kernels = apply_kernels(model, patches, world.device) if plan.kernels and world.device.type == "cuda" else {}
    if plan.compile:
        compile_blocks(model, plan.compile, patches)
    experts = ExpertSplit(model, found.experts, world, patches, plan.kernels) if world.expert.size > 1 else None
    tensor = None
    if world.tensor.size > 1:
        blocks = token_blocks(lm, plan)
        tensor = TensorSplit(model, plan, world.tensor, patches, world.device, blocks, found.replicated or {})
    synchronise_batch_norms(model, world, patches)
    checkpoints = None
    if plan.checkpointing and not splits_tokens(plan):
        checkpoints = Checkpoints(model, world, patches, spares_blocks=plan.checkpointing == "auto")
    causal = None if lm is None else CausalLM(lm, plan, world, patches, found.traits, found.chunks, tensor)
    pipeline = Pipeline(model, found.layout, world, patches) if found.layout else None
    if pipeline is not None:
        pass_on_hidden_states(pipeline, patches)
    tokens = None
    if splits_tokens(plan) and lm is None:
        tokens = TokenBlocks(model, plan, world, patches, _tokenwise(found, world))
    elif splits_tokens(plan) and causal is not None:
        fallback = TokenBlocks(lm.base_model, plan, world, patches, _tokenwise(found, world), always=False)
        causal.on_token_parts = fallback.splitting
    return _Split(kernels, experts, tensor, causal, pipeline, tokens, checkpoints)


def _shard_parameters(
    model: nn.Module,
    plan: Plan,
    world: World,
    patches: Patches,
    split: _Split,
    initialiser: Initialiser,
    read: Reader | None,
) -> ModuleHooks:
    move_buffers(model, world)
    placements = split.tensor.placements if split.tensor else {}
    routed = split.experts.routed if split.experts else {}
    if split.experts:
        split.experts.free_first_dimension(placements)
    holders = split.pipeline.holders if split.pipeline else None
    tables = split.lm.separate_tables() if split.lm and hf_compat.is_stock(model) else None
    module_hooks = apply_zero(model, plan, world, patches, placements, initialiser, read, routed, holders, tables)
    if split.lm and tables:
        split.lm.in_place_of = module_hooks.in_place_of
    if split.tensor:
        split.tensor.sum_copies()
        show_slices(model, split.tensor.placing.slices, world.tensor.rank, patches)
    set_precision(model, DTYPES[plan.precision] if plan.precision else None, plan.kernels)
    quantized.refuse_saving_packed(model, patches)
    for memory in (one.memory for one in (split.tokens, split.lm and split.lm.pieces) if one):
        memory.promised = module_hooks.engine.promised_host_bytes
        memory.device.promised = module_hooks.engine.promised_device_bytes
    if split.checkpoints:
        split.checkpoints.room.promised = module_hooks.engine.promised_device_bytes
    if split.lm and (pieces := split.lm.pieces):
        pieces.holding = module_hooks.holding
        pieces.peers = world.expert
        pieces.holds_all = functools.partial(_can_hold_all, module_hooks.engine)
        if world.device.type == "cuda":
            pieces.operator(module_hooks.engine.dtype)
            selfcheck.verdicts().share(world.all.exchange)
    return module_hooks


def _can_hold_all(engine: Engine) -> bool:
    """Whether a stage's blocks cost no more memory when all of them are in use at once."""
    return all(unit.local or engine.plan.zero < 2 for unit in engine.units) and not engine.plan.offload.parameters


def _tokenwise(found: Findings, world: World) -> list[nn.Module]:
    """The layers of experts that are known to treat each token alone. Their names and shapes alone do not show it."""
    modules = [layer.module for layer in found.experts]
    checked = world.expert.size > 1
    return [module for module in modules if checked or own_code.is_library_name(type(module).__module__)]


def _check_calls(
    model: nn.Module,
    lm: Any,
    plan: Plan,
    world: World,
    patches: Patches,
    found: Findings,
    split: _Split,
    tree: ModuleTree,
) -> None:
    """The wrappers that refuse a call whose result the plan would change."""
    hooks = FeatureHooks(split.tensor) if split.tensor else None
    SharedCalls(model, world, patches, plan.zero == 3, lm if splits_tokens(plan) else None, hooks)
    in_pieces = splits_tokens(plan) and lm is not None
    if in_pieces or world.data_ranks.size > 1:
        patches.wrap(model, StateCheck(model, world, in_pieces, by_chunks=in_pieces and plan.fpdt is not None).check)
    if split.tensor:
        patches.wrap(model, tree.refuse_removals)
    if found.replicated is None and split.tensor:
        FirstCalls(model, patches, functools.partial(check_first_call, split.tensor, plan, world), world.tensor)


def _route_calls(state: Sharded, found: Findings) -> None:
    """The outermost wrappers: from parts to bare pieces, and from one call to a pipeline's schedule."""
    model, world, patches, lm = state.model, state.world, state.patches, state.lm
    if world.data_ranks.size > 1 or state.pipeline is not None:
        state.take_parts()
    windows = (
        Windows(lm.decoder.model, state.calls, splits_tokens(state.plan), lm.fallbacks.draws_noise) if lm else None
    )
    if state.pipeline is not None:
        if windows is not None:
            windows.prepare(state.pipeline.blocks)
        _connect_pipeline(state, state.pipeline, found.stages_checked)
    if lm is not None and windows is not None:
        state.decoder_calls = DecoderCalls(lm, state.calls, windows, state.engine)
    make_losses_global(model, world, patches, lm.decoder.model if lm else None)
    for module in hf_compat.outermost_models(model) if world.data_ranks.size > 1 else ():
        if callable(getattr(module, "generate", None)):
            patches.wrap(module, functools.partial(generate_on_parts, state, module), "generate")


def _connect_pipeline(state: Sharded, pipeline: Pipeline, checked: bool) -> None:
    """The transforms inside it see one stage's forward of one micro-batch."""
    calls = state.pipeline_calls = PipelineCalls(state)
    patches = state.patches
    state.calls.always_on_parts = set(pipeline.entries.values())
    pipeline.connect(patches, calls.call, CallCheck(state.model, pipeline.layout, state.world, checked))
    adapt(pipeline, patches)
    for module in pipeline.entries.values():
        if callable(getattr(type(module), "generate", None)):
            patches.wrap(module, functools.partial(calls.generate, module), "generate")
    if state.lm is not None:
        state.lm.routers.pipeline = pipeline
        if state.lm.pieces is not None:
            state.lm.pieces.pipeline = pipeline


def unshard_for_good(state: Sharded) -> None:
    """Leave the model plain, with the values that its parameters show now."""
    state.patches.undo()
    state.patches.remove_hooks()
    for param in state.engine.params.values():
        param.detach()
    state.engine.retired = True
    del vars(state.model)[ATTRIBUTE]


def _compare_ranks(model: nn.Module, plan: Plan, world: World) -> None:
    def flat(prefix: str, value: Any) -> list[str]:
        if isinstance(value, dict):
            return [line for key, inner in sorted(value.items()) for line in flat(f"{prefix}.{key}", inner)]
        return [f"{prefix} = {value}"]

    lines = [line for line in flat("Plan", plan.to_dict()) if not line.startswith("Plan.offload.path")]
    for name, t in (*model.named_parameters(remove_duplicate=False), *model.named_buffers()):
        lines.append(f"{name}: {list(t.shape)} {t.dtype}{' trainable' * t.requires_grad}")
    config: Any = getattr(model, "config", None)
    if hasattr(config, "to_dict"):
        simple = {k: v for k, v in config.to_dict().items() if isinstance(v, int | float) or k.startswith("rope")}
        lines += flat("config", simple)
    digests = world.all.exchange(hashlib.sha256("\n".join(lines).encode()).hexdigest())
    if len(set(digests)) > 1:
        other = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        said = world.all.exchange(lines if world.rank in (0, other) else None)
        changes = [line for line in difflib.unified_diff(said[0], said[other], n=0) if line[0] in "+-"][2:10]
        shown = "".join(f"\n  rank {0 if line[0] == '-' else other}: {line[1:]}" for line in changes)
        raise EquishardError(f"The ranks were given different plans or models. Give all of them the same.{shown}")


def _checked(extensions: Extensions, lm: Any, plan: Plan, world: World) -> Extensions:
    if not isinstance(extensions, Extensions):
        raise EquishardError(f"extensions must be a backend.Extensions(...), not a {type(extensions).__name__}.")
    if extensions.attention and (lm is None or plan.mesh.sequence == 1 or plan.fpdt or plan.checkpointing):
        raise EquishardError(
            "An attention of your own needs a causal language model of transformers, and a plan with sequence ranks "
            "and with neither fpdt nor checkpointing."
        )
    if extensions.schedule and plan.mesh.pipeline == 1:
        raise EquishardError("A schedule of your own needs a plan with pipeline ranks, such as Mesh(pipeline=2).")
    if extensions.reduction and world.shard.size == 1 and world.replica.size > 1:
        raise EquishardError(
            "A reduction of your own sums over data and sequence ranks, and this plan has only replicas. "
            "Use Mesh(data=...) in the place of replica."
        )
    return extensions


def _check(model: nn.Module, lm: Any, plan: Plan) -> None:
    for name, p in model.named_parameters():
        if sharded_param(p) is not None:
            raise EquishardError(f"{name} is already sharded. Shard a model once, after wrapping it.")
        if type(p) is not nn.Parameter or (p.is_complex() and p.requires_grad):
            raise EquishardError(
                f"{name} is a {type(p).__name__} of {p.dtype}. Only plain, real parameters can be sharded."
            )
    for name, module in model.named_modules():
        if getattr(module, "max_norm", None) is not None or getattr(module, "scale_grad_by_freq", False) is True:
            raise EquishardError(f"{name} uses max_norm or scale_grad_by_freq, which depend on each rank's batch.")
    refuse_stored_views(model)
    if splits_tokens(plan) and lm is None:
        refuse_without_blocks(model, plan)
