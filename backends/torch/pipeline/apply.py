"""Makes a model's forward run one stage at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import local, parts_in
from equishard.backends.torch.pipeline.attributes import Attributes
from equishard.backends.torch.pipeline.buffers import Buffers, saved_buffers_of
from equishard.backends.torch.pipeline.layout import Layout, ancestors, blocks_of, outside_blocks
from equishard.backends.torch.pipeline.links import Links
from equishard.backends.torch.pipeline.messages import pack_parts
from equishard.backends.torch.pipeline.stage import Handover, StageEnded, StageForward
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError

Forward = Callable[..., Any]


class Check(Protocol):
    """Raises for a call that the stages cannot run. `entry` is the name of the module that is called."""

    def before(self, entry: str, args: Any, kwargs: Any) -> None:
        """On the first stage."""

    def after(self, entry: str, args: Any, kwargs: Any, result: Any, entered: bool) -> None:
        """On the last stage, which has `entered` its blocks unless the call skipped them all."""


class Pipeline:
    """Make it before ZeRO wraps the model, and call `connect` afterwards.

    ZeRO then sees a stage as a forward that returns a `Handover`, and never sees a block of another stage.

    Attributes:
        entries: by name, the modules whose call runs the blocks.
        holders: by the parameter's id, the pipeline ranks that hold it.
        running: the stage whose forward is under way.
        in_turns: True while the micro-batches are parts of one batch. They then all draw that batch's noise.
        passed_on: what that stage has handed over.
    """

    def __init__(self, model: nn.Module, layout: Layout, world: World, patches: Patches) -> None:
        self.model, self.layout, self.world = model, layout, world
        self.blocks, self.entries = blocks_of(model, layout.chain), ancestors(model, layout.chain)
        self.outside = list(outside_blocks(model, self.blocks).values())
        self._outside_with_buffers = list(filter(saved_buffers_of, self.outside))
        ranks = world.pipeline.size
        self.holders = {key: frozenset(s % ranks for s in stages) for key, stages in layout.stages_of(model).items()}
        runs = {m: s % ranks for s, run in enumerate(layout.cut) for at in run for m in self.blocks[at].modules()}
        self.buffers = Buffers(model, runs, world.pipeline)
        own_modules = [] if hf_compat.is_stock(model) else list(model.modules())
        self.attributes = Attributes(own_modules, set(self.outside), world)
        self.links = Links(world, ring=len(layout.cut) > ranks)
        self.running: StageForward | None = None
        self.passed_on: Handover | None = None
        self.in_turns = False
        self._entry: nn.Module | None = None
        self._in_call: int | None = None  # the block whose hooks and forward are running
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        places = {m: [layout.places.get(names[id(p)]) for p in m.parameters(recurse=False)] for m in self.outside}
        self._after_blocks = {m for m, own in places.items() if own and all(place == ["after"] for place in own)}
        for module in self.entries.values():
            patches.wrap(module, functools.partial(self._hand_over, module))

    @property
    def last(self) -> bool:
        """Whether this rank has the last stage."""
        return self.world.pipeline.rank == self.world.pipeline.size - 1

    def connect(self, patches: Patches, from_outside: Forward, check: Check) -> None:
        """A call of an entry while no schedule runs becomes `from_outside(its name, its forward, ...)`."""
        self._from_outside, self._check = from_outside, check
        for index, block in enumerate(self.blocks):
            patches.wrap(block, functools.partial(self._block, index))
            patches.wrap(block, functools.partial(self._block_with_hooks, index), torch_compat.CALL)
        for name, module in self.entries.items():
            patches.wrap(module, functools.partial(self._call, name))
        for module in set(self.outside) - set(self.entries.values()):
            if type(module).forward is nn.Module.forward:
                continue
            patches.wrap(module, functools.partial(self._other_with_hooks, module), torch_compat.CALL)
            if next(module.parameters(), None) is not None:
                patches.wrap(module, functools.partial(self._other_module, patches.unpatched(module)))

    @contextlib.contextmanager
    def stage(self, index: int, received: Handover | None) -> Iterator[StageForward]:
        """Inside, a call of the model runs this stage. Unless it is the last, it ends with `StageEnded`."""
        cut = self.layout.cut
        stage = StageForward(self.model, cut[index], index == len(cut) - 1, received, self.world.device)
        # transformers would run a checkpoint around a block that is only skipped.
        others = [block for at, block in enumerate(self.blocks) if at not in cut[index]]
        skipped = [(b, "gradient_checkpointing", False) for b in others if getattr(b, "gradient_checkpointing", False)]
        state = [(self, "running", stage), (self, "passed_on", None), (self, "_entry", None)]
        earlier = index + self.world.pipeline.size < len(cut)
        again = self.attributes.putting_aside() if earlier else contextlib.nullcontext()
        with temporarily([*state, *skipped]), again, stage.running(self._outside_with_buffers):
            yield stage

    @torch.compiler.disable(recursive=False)
    def _call(self, name: str, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.world.in_stage:
            return self._from_outside(name, functools.partial(self._call, name, inner), *args, **kwargs)
        if self.running is None or self._entry is not None:
            return inner(*args, **kwargs)
        if self.running.first:
            self._check.before(name, args, kwargs)
        self._entry = self.entries[name]
        if parts := parts_in((args, kwargs)):
            self.running.take_parts(parts[0].cut.peers)
        result = inner(*args, **kwargs)
        if self.running.last:
            self._check.after(name, args, kwargs, result, self.running.entered)
            return result
        self.passed_on = pack_parts(result)
        raise StageEnded

    @torch.compiler.disable(recursive=False)
    def _hand_over(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        stage = self.running
        if stage is None or stage.last or module is not self._entry:
            return inner(*args, **kwargs)
        with contextlib.suppress(StageEnded):
            inner(*args, **kwargs)
        return stage.handover()

    @torch.compiler.disable(recursive=False)
    def _block(self, index: int, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.world.in_stage:
            raise EquishardError(
                f"Block {index} of {self.layout.chain or 'the model'} was called alone, but in a pipeline only one "
                "stage holds it. Call a module whose forward runs all the blocks, or use backend.gathered(model)."
            )
        stage = self.running
        if stage is None or stage.by_hand or self._in_call == index:  # the first is when backward runs it again
            return inner(*args, **kwargs)
        return stage.block(index, inner, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _block_with_hooks(self, index: int, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Stands around a block's hooks, so that they act once: in the stage that runs it."""
        stage = self.running
        if stage is None or stage.by_hand:
            return inner(*args, **kwargs)
        with temporarily([(self, "_in_call", index)]):
            return stage.block(index, inner, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _other_with_hooks(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        stage = self.running
        if stage is None or stage.by_hand or self._in_call is not None:
            return inner(*args, **kwargs)
        if module in self._after_blocks:
            args, kwargs = stage.after_blocks(args, kwargs)
        elif not (stage.first or stage.entered) and hooks.has_any_users_hook(module) and self._is_blank(module, args):
            result = module.forward(*args, **kwargs)
            for hook in filter(hf_compat.is_recording_hook, torch_compat.forward_hooks(module)):
                hook(module, args, result)
            return result
        result = inner(*args, **kwargs)
        if not (stage.first or stage.entered):
            name = f"the result of {type(module).__name__}"
            hooks.refuse_terms(tensors_in(result), hooks.needs_whole_gradient(module), name)
        return result

    def _is_blank(self, module: nn.Module, inputs: Any) -> bool:
        """Whether its result is NaN, because this stage lacks its weights or its inputs."""
        lacks_weights = any(self.world.pipeline.rank not in self.holders[id(p)] for p in module.parameters())
        return lacks_weights or any(x.isnan().any() for x in tensors_in(local(inputs)) if x.is_floating_point())

    @torch.compiler.disable(recursive=False)
    def _other_module(self, plain: Forward, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Called alone, as the embedding often is, it runs on every rank, on whole copies of its weights."""
        return inner(*args, **kwargs) if self.world.in_stage else plain(*args, **kwargs)
