"""`shard`: the order in which the transforms apply."""

import difflib
import functools
import hashlib
import warnings
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from equishard.backends.torch.api.fallbacks import list_fallbacks
from equishard.backends.torch.api.pipeline_calls import PipelineCalls
from equishard.backends.torch.api.probing import check_tensor_split, probe_tensors, probe_tokens, token_blocks
from equishard.backends.torch.api.same_batch import SameBatch
from equishard.backends.torch.api.shared_calls import SharedCalls
from equishard.backends.torch.api.stage_probing import CallCheck, cut_model
from equishard.backends.torch.checks.libraries import LibraryCheck, drop_hub_kernels
from equishard.backends.torch.checks.loss_trace import Roles
from equishard.backends.torch.checks.module_tree import ModuleTree, refuse_stored_views
from equishard.backends.torch.comm import launch
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.expert.apply import ExpertSplit
from equishard.backends.torch.expert.layers import ExpertLayer, find_experts
from equishard.backends.torch.hf.causal_lm import CausalLM, splits_tokens
from equishard.backends.torch.hf.checkpointing import checkpoint_blocks
from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.hf.model_loss import ModelLoss
from equishard.backends.torch.hf.stages import adapt
from equishard.backends.torch.hf.state_check import StateCheck
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.probe import FirstCalls
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.apply import apply_zero, move_buffers
from equishard.backends.torch.zero.batch_norm import synchronise_batch_norms
from equishard.backends.torch.zero.bucket import Reader
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.initial import Initialiser
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.errors import EquishardError
from equishard.kernels import selfcheck
from equishard.mesh import Mesh
from equishard.plan import Plan

Model = TypeVar("Model", bound=nn.Module)
_ATTRIBUTE = "_equishard"


@dataclass
class Sharded:
    """All that the backend keeps about one model. It hangs on the model, so nothing is global."""

    plan: Plan
    world: World
    patches: Patches
    module_hooks: ModuleHooks
    lm: CausalLM | None
    loss: ModelLoss
    state_check: StateCheck
    same_batch: SameBatch
    tree: ModuleTree
    kernels: dict[str, int]
    libraries: LibraryCheck
    fallbacks: list[str]  # what the plan leaves whole, and what that costs
    experts: list[ExpertLayer]
    pipeline: Pipeline | None
    gathered: bool = False
    rehearsing: bool = False  # True during a forward that only counts, and will be run again
    global_batches: Any = None  # made when a trainer first drives the model
    state_dicts: Any = None  # likewise
    stop_points: Any = None  # made when a run first listens for signals
    checked_losses: dict[Any, Roles] = field(default_factory=dict)  # users' `loss_fn`s, with their roles

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the model is a plain one."""

    @property
    def model(self) -> nn.Module:
        """Without wrappers such as torch.compile's."""
        return self.module_hooks.model

    @property
    def engine(self) -> Engine:
        return self.module_hooks.engine


def is_sharded(model: nn.Module) -> bool:
    return getattr(model, _ATTRIBUTE, None) is not None


def sharded(model: nn.Module) -> Sharded:
    state = getattr(model, _ATTRIBUTE, None)  # torch.compile's and peft's wrappers pass this on
    if state is None:
        raise EquishardError(f"This {type(model).__name__} is not sharded. Call backend.shard(model, plan) first.")
    if state.gathered:
        raise EquishardError("This cannot be done inside `with backend.gathered(model):`. Leave it first.")
    if state.tree.changed() and (late := [name for name, p in model.named_parameters() if sharded_param(p) is None]):
        raise EquishardError(
            f"{late[0]} was added after shard(). Add adapters and heads before sharding the model, or inside "
            "`with backend.gathered(model):`."
        )
    return state


def shard(model: Model, plan: Plan) -> Model:
    """Split `model` in place, as `plan` says, and return it. Every rank calls it and gets rank 0's weights.

    It uses the default process group if one exists, else starts one from the launcher's environment, else runs alone.
    A model on the meta device is initialised here, with weights that do not depend on the mesh.

    Args:
        model: any module. Add its adapters and heads first.
        plan: the same on every rank.
    """
    return shard_from(model, plan, None)


def shard_from(model: Model, plan: Plan, read: Reader | None) -> Model:
    """`shard`, with the parameters' values taken from `read`."""
    if not isinstance(plan, Plan) or not isinstance(model, nn.Module):
        raise EquishardError(
            f"shard takes an nn.Module and a Plan, not {type(model).__name__} and {type(plan).__name__}."
        )
    process_groups = find_process_groups(launch.start(plan.timeout), plan.timeout)
    everyone = World(process_groups, Mesh())
    everyone.control.meet("shard()")
    process_groups.uneven.clear()  # those batches were for earlier models
    _compare_ranks(model, plan, everyone)
    world = World(process_groups, plan.mesh)
    lm = find_causal_lm(model)
    _check(model, lm, plan)
    fresh = any(world.all.exchange(any(p.is_meta for p in model.parameters())))
    seed = world.all.exchange(int(torch.randint(2**62, (), device="cpu")) if fresh else 0)[0]
    initialiser = Initialiser(model, seed, world.device)
    with world.together():
        initialiser.buffers()

    patches = Patches()
    drop_hub_kernels(model)
    try:
        traits, chunks = probe_tokens(lm, plan, world)
        replicated = probe_tensors(model, plan, world)
        layers = find_experts(model)
        layout, checked = cut_model(model, plan, world, layers) if world.pipeline.size > 1 else (None, False)
        kernels = {}
        if plan.kernels and world.device.type == "cuda":
            from equishard.backends.torch.hf.kernels import apply_kernels

            kernels = apply_kernels(model, patches, world.device)
        experts = ExpertSplit(model, layers, world, patches) if world.expert.size > 1 else None
        tensor = None
        if world.tensor.size > 1:
            tensor = TensorSplit(
                model, plan, world.tensor, patches, world.device, token_blocks(lm, plan), replicated or {}
            )
        synchronise_batch_norms(model, world, patches)
        if plan.checkpointing and not splits_tokens(plan):
            checkpoint_blocks(model, patches)
        causal = None if lm is None else CausalLM(lm, plan, world, patches, traits, chunks, tensor)
        loss = ModelLoss(
            model, world, patches, handled=lm if causal and traits.plain_loss and not causal.keeps_own_loss else None
        )
        if causal:
            loss.prepare = causal.routers.imitate
        pipeline = Pipeline(model, layout, world, patches) if layout else None
    except BaseException:
        patches.undo()  # a refused model is left as it came
        raise
    fallbacks = list_fallbacks(model, plan, chunks, tensor.placing if tensor else None, pipeline)
    if traits.why_unchecked:
        fallbacks.append(
            f"{type(lm).__name__} computes its own loss, from whole logits, because {traits.why_unchecked}."
        )
    for line in fallbacks if world.rank == 0 else ():
        warnings.warn(line, stacklevel=3)
    move_buffers(model, world)
    placements, routed = tensor.placements if tensor else {}, experts.routed if experts else {}
    if experts:
        experts.free_first_dimension(placements)
    holders = pipeline.holders if pipeline else None
    module_hooks = apply_zero(model, plan, world, patches, placements, initialiser, read, routed, holders)
    if experts:
        experts.row_weight = lambda: module_hooks.engine.row_weight
    if tensor:
        tensor.sum_copies()
    if causal and causal.pieces:
        causal.pieces.holding, causal.pieces.peers = module_hooks.holding, world.expert
        causal.pieces.host.promised = module_hooks.engine.promised_host_bytes
        if world.device.type == "cuda":
            causal.pieces.operator(module_hooks.engine.dtype)
            selfcheck.verdicts().share(world.all.exchange)
    SharedCalls(model, world, patches, plan.zero == 3, lm if splits_tokens(plan) else None)
    by_chunks = plan.fpdt is not None
    state_check, tree = StateCheck(model, world.batch.size > 1 or splits_tokens(plan), by_chunks), ModuleTree(model)
    for check in filter(None, (state_check.check, tree.refuse_removals if tensor else None)):
        patches.wrap(model, check)
    if replicated is None:
        FirstCalls(model, patches, functools.partial(check_tensor_split, plan=plan, world=world), world.tensor)
    parts = causal, loss, state_check, SameBatch(world), tree, kernels, LibraryCheck(model, patches), fallbacks
    vars(model)[_ATTRIBUTE] = state = Sharded(plan, world, patches, module_hooks, *parts, layers, pipeline)
    if pipeline:
        _connect_pipeline(state, pipeline, checked)
    world.traffic.reset()
    return model


def _connect_pipeline(state: Sharded, pipeline: Pipeline, checked: bool) -> None:
    """Outermost, so that all the other transforms see one stage's forward of one micro-batch."""
    calls, patches = PipelineCalls(state), state.patches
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
    del vars(state.model)[_ATTRIBUTE]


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
        raise EquishardError(
            f"sequence, fpdt and sequence_split need a transformers causal language model, and {type(model).__name__} "
            "holds none. In a model of your own, call backend.fpdt_attention and backend.ulysses directly."
        )
