"""The wrapper on each module that may get parts. It runs the module bare or on parts, and watches new kinds of call."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.checks.autograd_grad import average_through
from equishard.backends.torch.parts import Cut, Part, Peers, cut_from, parts_in, whole
from equishard.backends.torch.parts.part import NeedsMemory
from equishard.backends.torch.parts.turns import Coupled, Total
from equishard.backends.torch.parts.watch import Crossing, Frame, PlainOperations, Watch
from equishard.backends.torch.runtime import verdicts
from equishard.backends.torch.runtime.bare import Bare
from equishard.backends.torch.runtime.judge import Before, draws_in_python, find_flaw, judge
from equishard.backends.torch.runtime.restart import Restart
from equishard.backends.torch.runtime.row_trial import try_rows
from equishard.backends.torch.runtime.short_trial import short_trial
from equishard.backends.torch.runtime.token_blocks import TokenBlocks, has_hooks
from equishard.backends.torch.runtime.verdicts import Key, Verdict, Verdicts, kind_of
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import fingerprint
from equishard.backends.torch.utils.trees import call_with, map_tensors, tensors_in
from equishard.backends.torch.zero.engine import Engine
from equishard.errors import EquishardError

Forward = Callable[..., Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# A part's own rule runs these on the piece, as a wrapper would.
_ONE_RULE = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.ReLU, nn.SiLU, nn.Identity)

_ADVICE = (
    "{} ran on parts, which stand for the whole batch. If it needs plain tensors and treats each row alone, set "
    "`piecewise = True` on it."
)


class Calls:
    """Of one model.

    Args:
        tokenwise: the modules that are known to treat each row alone.
        tokens: None unless the blocks get parts of the tokens.

    Attributes:
        watch: the call that is under way.
        always_on_parts: the modules of which a call is never seen whole, as in a pipeline.
        interrupted: True if a call has raised while one of its modules had no verdict.
    """

    def __init__(
        self,
        model: nn.Module,
        engine: Engine,
        patches: Patches,
        tokenwise: Collection[nn.Module],
        tokens: TokenBlocks | None,
    ) -> None:
        self.tokens = tokens
        self.model = model
        self.engine = engine
        self.world = world = engine.world
        self.patches = patches
        self.peers = Peers(world)
        self.verdicts = Verdicts(model, world)
        self.watch: Watch | None = None
        self.always_on_parts: set[nn.Module] = set()
        self.interrupted = False
        self._tokenwise = set(tokenwise)
        self._blocks = {block for _, block in find_blocks(model)}
        self._wrapped: set[nn.Module] = set()
        self._found: dict[Key, Verdict] = {}
        self._refreshed = False

    def wrap(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            has_rule = type(module) in _ONE_RULE and "forward" not in vars(module)
            if module not in self._wrapped and type(module).forward is not nn.Module.forward and not has_rule:
                self._wrapped.add(module)
                self.patches.wrap(module, functools.partial(self._forward, module))

    @contextlib.contextmanager
    def one_batch(self) -> Iterator[None]:
        """The calls inside are passes over one batch, and see the model as it is now. Collective."""
        if not self._refreshed:
            self.verdicts.refresh()
        with temporarily([(self, "_refreshed", True)]):
            yield

    @contextlib.contextmanager
    def watching(self, kind: Hashable) -> Iterator[Watch]:
        """Around an outermost call. Collective."""
        with self.one_batch():
            watch = Watch(self.verdicts.table(kind))
            found: dict[Key, Verdict] = {}
            try:
                with temporarily([(self, "watch", watch), (self, "_found", found)]):
                    yield watch
            except Coupled:  # all ranks stop at the same operation, and what came before it holds
                self._record(kind, found)
                raise
            finally:
                watch.running = False
            self._record(kind, found)

    def _record(self, kind: Hashable, found: dict[Key, Verdict]) -> None:
        """Outside a stage, the ranks of other stages may have watched something when these have not."""
        if found or (self.world.pipeline.size > 1 and not self.world.in_stage):
            self.verdicts.record(kind, found)

    def accept(self, tree: Any, watch: Watch | None) -> Any:
        """`tree`, with parts that belong to `watch` and to this model's ranks. Parts of another mesh are gathered."""
        accepted: dict[int, Tensor] = {}

        def accept(part: Part) -> Tensor:
            if part.watch is watch and part.cut.peers.world is self.world:
                return part
            if part.watch is not None and part.watch.running and part.watch is not watch:
                part.watch.note(Crossing.COUPLES, "a call of another sharded model")
            peers = part.cut.peers
            if peers.group.host is not self.peers.group.host:
                return whole(part, "a model on another mesh")
            cut = part.cut if peers.in_turns or peers.world is self.world else Cut(part.cut.sizes, self.peers)
            if not part.requires_grad:
                return Part(part.bare(), part.axis, cut, watch)
            alias: Any = part[...]
            alias.cut = cut
            alias.join(watch)
            return alias

        def once(part: Part) -> Tensor:
            if id(part) not in accepted:
                accepted[id(part)] = accept(part)
            return accepted[id(part)]

        with torch_compat.unguarded():
            return map_tensors(once, tree, Part)

    def _forward(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.world.on_pieces or not parts_in((args, kwargs)):
            return inner(*args, **kwargs)
        return self._with_parts(module, inner, (args, kwargs))

    @torch.compiler.disable(recursive=False)
    def _with_parts(self, module: nn.Module, inner: Forward, inputs: Inputs) -> Any:
        if self.watch is not None:
            return self._run(self.watch, module, inner, inputs)
        if torch_compat.backward_pass() is not None:  # a checkpoint runs it again
            watch = next((part.watch for part in parts_in(inputs) if part.watch is not None), Watch({}))
            return self._run(watch, module, inner, inputs)
        restart = self._restart(module, inputs)
        with self.watching(module) as watch:
            result = self._run(watch, module, inner, inputs)
        if restart is not None and self._may_repeat(restart):
            del result
            restart.go_back()
            with self.watching(module) as watch:
                result = self._run(watch, module, inner, inputs)
        average_through(result, self.model, self.world)
        return result

    @torch.compiler.disable
    def _restart(self, module: nn.Module, inputs: Inputs) -> Restart | None:
        """For the first call with gradients after a resume. Micro-batches have been watched by their own passes."""
        if not (self.engine.resumed and torch.is_grad_enabled()) or self.world.in_stage or self.verdicts.table(module):
            return None
        return None if parts_in(inputs)[0].cut.peers.in_turns else Restart(module, inputs, self.world.device)

    @torch.compiler.disable
    def _may_repeat(self, restart: Restart) -> bool:
        keeping = [module for module, why in self.verdicts.on_parts().items() if why == verdicts.KEEPS]
        possible = restart.is_possible() and all(map(own_code.is_library_module, keeping))
        return "False" not in self.world.control.meet("the first call after a resume", str(possible))

    @torch.compiler.disable(recursive=False)
    def _run(self, watch: Watch, module: nn.Module, inner: Forward, given: Inputs) -> Any:
        inputs, verdict = self._look_up(watch, module, given)
        if verdict is None and self.tokens is not None and module in self.tokens.blocks and not has_hooks(module):
            verdict = self._judge_first(watch, module, inner, inputs)
        if verdict is None:
            return call_with(lambda *args, **kwargs: self._watched(watch, module, inner, (args, kwargs)), given, inputs)
        if verdict.how == "parts":
            return call_with(functools.partial(self._on_parts, watch, module, inner), given, inputs)
        if verdict.how == "whole":
            return self._on_whole(module, inner, inputs)
        return self._bare(watch, module, inner, inputs, verdict)

    @torch.compiler.disable
    def _look_up(self, watch: Watch, module: nn.Module, given: Inputs) -> tuple[Inputs, Verdict | None]:
        """The inputs to run on, and the verdict. That is None if this call is to be watched."""
        if watch.frames:
            watch.note_operands(part for part in parts_in(given) if part.watch is not watch)
        inputs = self.accept(given, watch)
        parts = parts_in(inputs)
        if watch.frames:
            watch.note_operands(parts)
        on_parts = Verdict("parts")
        if not parts or not Bare.can_run(parts) or any(type(tensor) is Total for tensor in tensors_in(inputs)):
            return inputs, on_parts
        if torch_compat.in_torch_func() or torch_compat.in_forward_mode() or module in self.always_on_parts:
            return inputs, on_parts
        if module in self._tokenwise or getattr(module, "piecewise", False) is True:
            return inputs, _BY_SHAPE
        if module in self.verdicts.observed and watch.running:
            return inputs, on_parts
        verdict = watch.verdicts.get(_key(module, inputs))
        if verdict is not None and verdict.sizes in (None, parts[0].cut.sizes) and module not in self.verdicts.observed:
            return inputs, verdict
        return inputs, None if watch.running and self.verdicts.is_open(watch.verdicts, module) else on_parts

    @torch.compiler.disable
    def _on_parts(self, watch: Watch, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Here a plain tensor is the same on all data ranks."""
        changes: list[Any] = [(watch, "blocks", watch.blocks + (module in self._blocks))]
        for part in parts_in((args, kwargs))[:1]:
            if part.cut.peers.in_turns:
                changes.append((part.cut.peers, "place", (module, kind_of((args, kwargs)))))
        with self.world.splitting_rows(False), temporarily(changes):
            try:
                return inner(*args, **kwargs)
            except (RuntimeError, TypeError) as error:
                if not isinstance(error, EquishardError) and not getattr(error, "__notes__", None):
                    error.add_note(_ADVICE.format(type(module).__name__))
                raise

    @torch.compiler.disable
    def _on_whole(self, module: nn.Module, inner: Forward, inputs: Inputs) -> Any:
        lead = parts_in(inputs)[0]
        args, kwargs = whole(inputs, type(module).__name__)
        with self.world.splitting_rows(False):
            result = inner(*args, **kwargs)
        axes = [
            lead.axis if t.ndim > lead.axis and t.shape[lead.axis] == lead.cut.total else None
            for t in tensors_in(result)
        ]
        return _cut_results(result, axes, lead)

    @torch.compiler.disable(recursive=False)
    def _bare(self, watch: Watch, module: nn.Module, inner: Forward, inputs: Inputs, verdict: Verdict) -> Any:
        bare, (args, kwargs) = self._take(watch, module, inputs)
        with bare.running(None if verdict is _BY_SHAPE else verdict.draws):
            result = inner(*args, **kwargs)
        return self._give(bare, module, result, verdict)

    @torch.compiler.disable
    def _take(self, watch: Watch, module: nn.Module, inputs: Inputs) -> tuple[Bare, Inputs]:
        self.verdicts.note_use(module)
        with temporarily([(watch, "frames", [])]):
            bare = Bare(parts_in(inputs)[0], self.world, watch)
            return bare, bare.take(inputs)

    @torch.compiler.disable
    def _give(self, bare: Bare, module: nn.Module, result: Any, verdict: Verdict) -> Any:
        if verdict is _BY_SHAPE:
            return bare.give_by_shape(result)
        if len(tensors_in(result)) != len(verdict.axes):
            raise EquishardError(
                f"{type(module).__name__} returned another number of tensors than before, from the same kind of inputs "
                "and the same attributes. Pass what decides that as an argument, or keep it as an attribute."
            )
        axes = iter(verdict.axes)
        return map_tensors(lambda tensor: bare.give(tensor, next(axes)), result)

    @torch.compiler.disable
    def _judge_first(self, watch: Watch, module: nn.Module, inner: Forward, inputs: Inputs) -> Verdict | None:
        """A block's tokens are split only on bare rows, and a watched call on all tokens may not fit on the device."""
        key = _key(module, inputs)
        found: dict[Key, Verdict] = {}
        with temporarily([(self, "_found", found), (self, "interrupted", False), (watch, "frames", [])]):
            short_trial(module, inputs, self.world, lambda short: self._watched(watch, module, inner, short))
        verdict = found.get(key)
        is_bare = verdict is not None and verdict.how == "bare"
        if "False" in self.world.control.meet("the trial of a block", str(is_bare)) or verdict is None:
            return None
        self._found[key] = verdict
        watch.verdicts = watch.verdicts | {key: verdict}  # for a checkpoint's rerun
        return verdict

    @torch.compiler.disable
    def _watched(self, watch: Watch, module: nn.Module, inner: Forward, inputs: Inputs) -> Any:
        key = _key(module, inputs)
        lead = parts_in(inputs)[0]
        before = Before(module, inputs)
        generators = fingerprint(self.world.device)
        restart = None if _is_torch_layer(module) else ModuleState(module)
        frame = Frame(next(watch.numbers), set(map(id, parts_in(inputs))))
        has_own_kernel = False
        try:
            with _opened(watch, frame):
                result = self._on_parts(watch, module, inner, *inputs[0], **inputs[1])
        except (NeedsMemory, torch_compat.CompilerError):
            has_own_kernel = True
        except BaseException:
            self.interrupted = True
            raise
        if has_own_kernel:  # Not in the handler: torch 2.11 leaves a checkpoint open while its exception lives.
            if restart is not None:
                restart.put_back()
            return self._with_own_kernel(watch, module, inner, inputs, key)
        if draws_in_python(before):
            frame.crossings.setdefault(Crossing.COUPLES, "random numbers")
        flaw = find_flaw(module, frame, before, inputs, result)
        if self.tokens is not None and module in self.tokens.holders:  # a trial on more rows would not fit
            verdict = Verdict("parts", flaw if flaw in (verdicts.KEEPS, verdicts.CHANGES) else "")
        else:
            verdict = judge(self.world, module, inner, inputs, frame, flaw, before, result)
        if verdict.by_values:
            result = _cut_results(result, verdict.axes, lead)
            self._found[module, not key[1], key[2]] = verdict
        elif verdict.how == "bare":
            draws = fingerprint(self.world.device) != generators
            verdict = dataclasses.replace(verdict, draws=draws, sizes=lead.cut.sizes if frame.compared else None)
        if watch.frames:
            _pass_up(frame, watch.frames[-1], crossings=not verdict.by_values)
            watch.frames[-1].made += map(weakref.ref, parts_in(result))
        earlier = self._found.get(key)
        if lead.cut.total > 1 and (earlier is None or earlier.how == "bare"):  # one row cannot show which spans them
            self._found[key] = verdict
        return result

    def _with_own_kernel(self, watch: Watch, module: nn.Module, inner: Forward, inputs: Inputs, key: Key) -> Any:
        """For a module that hands a tensor to a kernel or a compiler of its own, and so cannot run on parts."""
        found = try_rows(module, inner, inputs, self.world)
        verdict = Verdict("whole", f"it runs a kernel of its own, and {found}") if isinstance(found, str) else found
        self._found[key] = self._found[module, not key[1], key[2]] = verdict
        watch.verdicts = watch.verdicts | {key: verdict}  # a checkpoint's rerun must not try parts again
        if verdict.how == "bare":
            return self._bare(watch, module, inner, inputs, verdict)
        watch.note(Crossing.COUPLES, type(module).__name__)
        return self._on_whole(module, inner, inputs)


_BY_SHAPE = Verdict("bare")


def _is_torch_layer(module: nn.Module) -> bool:
    """These have no state that a restart would change twice."""
    return type(module).__module__.startswith("torch.") and next(module.children(), None) is None


def _key(module: nn.Module, inputs: Inputs) -> Key:
    return module, torch.is_grad_enabled(), kind_of(inputs)


@contextlib.contextmanager
def _opened(watch: Watch, frame: Frame) -> Iterator[None]:
    with contextlib.nullcontext() if watch.frames else PlainOperations(watch):
        watch.frames.append(frame)
        try:
            yield
        finally:
            watch.frames.pop()


def _pass_up(frame: Frame, caller: Frame, crossings: bool) -> None:
    caller.made += frame.made
    if crossings:
        caller.crossings = frame.crossings | caller.crossings
        caller.sized |= frame.sized
        caller.spanned |= frame.spanned


def _cut_results(result: Any, axes: Iterable[int | None], lead: Part) -> Any:
    """`result`, with parts in the place of the whole tensors that have the rows along `axes`."""
    remaining = iter(axes)

    def cut(tensor: Tensor) -> Tensor:
        axis = next(remaining)
        rows = None if axis is None else lead.cut.scaled(tensor.shape[axis], lead.cut.total)
        if axis is None or rows is None or (type(tensor) is Part and tensor.cut == rows):
            return tensor
        return cut_from(whole(tensor, "another cut"), axis, rows, lead.watch)

    with temporarily([(lead.watch, "frames", [])] if lead.watch else []), torch_compat.unguarded():
        return map_tensors(cut, result)
