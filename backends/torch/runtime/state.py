"""All that the backend keeps about one model. It hangs on the model, so nothing is global."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from equishard.backends.torch.checks.libraries import LibraryCheck
from equishard.backends.torch.checks.module_tree import ModuleTree
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.expert.layers import ExpertLayer
from equishard.backends.torch.hf.causal_lm import CausalLM
from equishard.backends.torch.hf.checkpointing import Checkpoints
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.runtime.calls import Calls
from equishard.backends.torch.runtime.decoder_calls import DecoderCalls
from equishard.backends.torch.runtime.same_batch import SameBatch
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.errors import EquishardError
from equishard.plan import Plan

ATTRIBUTE = "_equishard"


@dataclass
class Sharded:
    plan: Plan
    world: World
    patches: Patches
    module_hooks: ModuleHooks
    lm: CausalLM | None
    calls: Calls
    same_batch: SameBatch
    tree: ModuleTree
    kernels: dict[str, int]
    libraries: LibraryCheck
    fallbacks: list[str]  # what the plan leaves whole, and what that costs
    experts: list[ExpertLayer]
    pipeline: Pipeline | None
    checkpoints: Checkpoints | None
    decoder_calls: DecoderCalls | None = None
    pipeline_calls: Any = None  # in a pipeline
    gathered: bool = False
    rehearsing: bool = False  # True during a forward that only counts, and will be run again
    global_batches: Any = None  # made when a trainer first drives the model
    state_dicts: Any = None  # likewise
    stop_points: Any = None  # made when a run first listens for signals

    def __deepcopy__(self, memo: Any) -> None:
        """A copy of the model is a plain one."""

    @property
    def model(self) -> nn.Module:
        """Without wrappers such as torch.compile's."""
        return self.module_hooks.model

    @property
    def engine(self) -> Engine:
        return self.module_hooks.engine

    def take_parts(self) -> None:
        """Prepare the modules for parts. A model that is never given any is spared those wrappers."""
        decoder = self.lm.decoder.model if self.lm else None
        stock = set(decoder.modules()) if decoder else set()
        self.calls.wrap(
            m for m in self.model.modules() if m not in stock and hf_compat.unwrap_adapters(m) is not decoder
        )


def is_sharded(model: nn.Module) -> bool:
    return getattr(model, ATTRIBUTE, None) is not None


def sharded(model: nn.Module) -> Sharded:
    state = getattr(model, ATTRIBUTE, None)  # torch.compile's and peft's wrappers pass this on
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
