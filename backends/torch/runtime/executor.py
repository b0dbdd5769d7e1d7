"""The loss and the gradients of a global batch, run a few rows at a time. Every way gives the plain model's.

The first of these that applies is taken:

    at once       There is one micro-batch.
    adding up     A stock decoder's own loss. Its labels are counted first, so each micro-batch gives a term.
    by sums       The rows meet only in sums and counts. A pass without gradients finds their totals.
    by outputs    The rows meet in other ways, but only in `loss_fn`. It runs once, on the outputs of all rows.
    at once       The rows meet inside the model. A warning says so.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.control import InsideStage
from equishard.backends.torch.loss.targets import loss_in, targets_of
from equishard.backends.torch.parts import Cut, Part, parts_in, whole
from equishard.backends.torch.parts.part import Wrapper, piece_of
from equishard.backends.torch.parts.turns import Coupled, Rehearsal, Turns, Waiting
from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.links import from_last_rank
from equishard.backends.torch.pipeline.run import Microbatch
from equishard.backends.torch.runtime import microbatches as passes
from equishard.backends.torch.runtime.split import Split
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators, python_generators_kept
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError

LossFunction = Callable[[Any, Any], Tensor]
Body = Callable[[int, Any], Any]
"""What a pass does with a micro-batch, given its number and the batch as parts."""

_MOST_PASSES = 6  # without gradients; each finds the values that depend on those of the one before


@dataclass(frozen=True)
class _Obstacle:
    """Why the micro-batches cannot run one after another. `in_model` is False if only `loss_fn` needs all rows."""

    why: str
    in_model: bool


class Executor:
    """For one batch. `model` is what the user passed, which may be a wrapper around the sharded one."""

    def __init__(self, state: Sharded, model: Any, batch: Mapping[str, Any], loss_fn: LossFunction | None) -> None:
        self.state = state
        self.model = model
        self.loss_fn = loss_fn
        self.split = Split.of(state, batch)
        self.count = self.split.microbatches
        self.trains = torch.is_grad_enabled()
        self._in_loss_fn = False
        self._versions = self._parameter_versions() if self.count > 1 else []

    def run(self) -> Tensor:
        """The loss, detached, on every rank."""
        state = self.state
        direct = hf_compat.unwrap_adapters(state.model) is getattr(state.lm and state.lm.decoder, "model", None)
        if direct and self.loss_fn is None:
            self.split = self.split.by_cost()
        if self.count == 1:
            return self._at_once()
        without_logits = [(state.decoder_calls, "makes_logits", False)] if state.decoder_calls else []
        with passes.in_microbatches(state, self.split.rows.batch), temporarily(without_logits if direct else []):
            if direct and self._adds_up():
                return self._adding_up()
            state.take_parts()
            with state.calls.one_batch():
                found = self._in_turns()
        if isinstance(found, Tensor):
            return found
        if state.world.rank == 0:
            warnings.warn(
                f"This batch runs at once instead of in {self.count} micro-batches, because {found.why} needs "
                "its rows together. That is exact, but takes the memory of all of them. If a module or a hook treats "
                "each row alone, set `piecewise = True` on it.",
                stacklevel=3,
            )
        return self._at_once()

    def _at_once(self) -> Tensor:
        loss = self._loss(self.split.at_once())
        if self.trains:
            loss.backward()
        return loss.detach()

    def _adds_up(self) -> bool:
        lm, decoder_calls, batch = self.state.lm, self.state.decoder_calls, self.split.rows.batch
        assert lm is not None and decoder_calls is not None
        own_loss = lm.keeps_own_loss and batch.get("return_logits") is not False
        if self.loss_fn is not None or own_loss or not lm.traits.plain_loss or lm.has_unknown_balancing(batch):
            return False
        return "True" not in self.state.world.control.meet("a batch", str(decoder_calls.has_users_code()))

    def _adding_up(self) -> Tensor:
        state, batch = self.state, self.split.rows.batch
        targets = targets_of(batch)
        count = {} if targets is None else {"num_items_in_batch": (targets != -100).sum()}
        del targets

        def term(number: int) -> Tensor:
            return self._loss(count | self.split.alone(number).at_once())

        microbatches: list[Microbatch] = [functools.partial(term, number) for number in range(self.count)]
        is_gpipe = state.plan.schedule == "gpipe" and state.world.extensions.schedule is None
        forwards_first = not self.trains or (state.pipeline is not None and is_gpipe)
        with passes.balanced(state, batch, microbatches, forwards_first) as to_run:
            terms = self._last_pass(to_run)
        return self._on_every_stage(lambda: torch.stack(terms).sum(0))

    def _in_turns(self) -> Tensor | _Obstacle:
        calls = self.state.calls
        if self.trains and self._any_rank(any(map(hooks.needs_whole_gradient, self.state.model.modules()))):
            return _Obstacle("a backward hook", in_model=True)
        calls.interrupted = False
        found = self._by_sums()
        if isinstance(found, _Obstacle) and found.in_model and self._any_rank(calls.interrupted):
            passes.rehearse(self.state, [self._watch_one])
            found = self._by_sums()
        if isinstance(found, _Obstacle) and not found.in_model and not self._any_rank(self._shows_parts()):
            return self._by_outputs()
        return found

    def _watch_one(self) -> None:
        """What looked like coupling may be routing, which a watch of one micro-batch alone can tell apart."""
        with contextlib.suppress(Coupled):
            self._output(self.split.alone(0).among(Rehearsal(self.state.world)))

    def _by_sums(self) -> Tensor | _Obstacle:
        losses: list[Tensor] = []

        def share(_: int, batch: Any) -> Tensor:
            loss = self._loss(batch)
            losses.append(loss.detach())
            return loss / self.count

        with self._turns() as turns:
            found = self._count(turns, lambda _, batch: self._loss(batch))
            if isinstance(found, _Obstacle):
                return found
            if self.state.pipeline is not None and self.loss_fn is not None and self._any_rank(self._shows_parts()):
                return _Obstacle(
                    "a tensor that a hook or an attribute keeps, and that loss_fn may read,", in_model=True
                )
            turns.counting = False
            self._last_pass(self._microbatches(turns, share))
        return self._on_every_stage(lambda: torch.stack(losses).double().mean(0).to(losses[0].dtype))

    def _by_outputs(self) -> Tensor | _Obstacle:
        """Forwards without gradients, `loss_fn` on every rank, and then each micro-batch with its output's gradient."""
        assert self.loss_fn is not None
        ranks = self.state.world.data_ranks.size

        def settled(_: int, batch: Any) -> Any:
            return map_tensors(lambda t: t if type(t) is Part else t.values_of_whole(), self._output(batch), Wrapper)

        def surrogate(number: int, batch: Any) -> Tensor:
            """A loss whose gradient at the output is the true one."""
            terms = []
            for tensor, leaf in zip(tensors_in(self._output(batch)), leaves, strict=True):
                if leaf.grad is None or not tensor.requires_grad:
                    continue
                if type(tensor) is not Part:
                    terms.append((tensor * leaf.grad).sum() / self.count)
                    continue
                first = tensor.cut.peers.index - number
                start = sum(tensor.cut.sizes[first : first + number])
                grad = gradients[id(leaf)].narrow(tensor.axis, start, tensor.cut.size)
                terms.append((tensor.bare() * grad).sum() * ranks)
            return sum(terms, torch.zeros((), device=self.state.world.device, requires_grad=self.trains))

        with self._turns() as turns:
            found = self._count(turns, settled)
            if isinstance(found, _Obstacle):
                return found
            output = self._on_every_stage(functools.partial(self._join, found))
            del found
            output = map_tensors(lambda t: t.detach().requires_grad_(self.trains and t.is_floating_point()), output)
            leaves = tensors_in(output)
            generators = Generators(self.state.world.device)
            loss = _one_number(self.loss_fn(map_tensors(Tensor.clone, output), self.split.at_once()))
            if self.trains:
                with temporarily([(self.state.engine, "last_backward", False)]):
                    loss.backward()
            with torch_compat.unguarded():
                gradients = {
                    id(leaf): piece_of(leaf.cut, leaf.axis)(leaf.grad)
                    for leaf in parts_in(leaves)
                    if leaf.grad is not None
                }
            turns.counting = False
            with generators.restored():  # so that dropout has the masks that gave the outputs
                self._last_pass(self._microbatches(turns, surrogate))
            generators.move_on()
        return loss.detach()

    def _join(self, outputs: list[Any]) -> Any:
        """A rank's micro-batches follow each other, so its pieces join without a collective."""
        columns = zip(*map(tensors_in, outputs), strict=True)

        def join(_: Tensor) -> Tensor:
            column = next(columns)
            first = column[0]
            if type(first) is not Part:
                return first
            sizes = first.cut.sizes
            by_rank = tuple(sum(sizes[start : start + self.count]) for start in range(0, len(sizes), self.count))
            piece = torch.cat([part.piece for part in column], first.axis)
            return Part(piece, first.axis, Cut(by_rank, self.state.calls.peers))

        return map_tensors(join, outputs[0])

    def _count(self, turns: Turns, body: Body) -> list[Any] | _Obstacle:
        """Passes without gradients, until one runs to its end. Returns what `body` gave in that."""
        obstacles: list[_Obstacle] = []
        waited_in_model: list[bool] = []
        # The user's code may hook a tensor only if that needs a gradient, so one micro-batch runs with them.
        has_users_code = bool(self.state.calls.verdicts.observed) or not hf_compat.is_stock(self.state.model)
        shows_hooks = self.trains and (has_users_code or self.state.engine.resumed)  # see also `restart.py`

        def tolerant(number: int, batch: Any) -> Any:
            self._in_loss_fn = False
            try:
                with torch.set_grad_enabled(shows_hooks and number == 0):
                    return None if obstacles else _detached(body(number, batch))
            except Waiting:
                waited_in_model.append(not self._in_loss_fn)
            except Coupled as coupled:
                obstacles.append(_Obstacle(str(coupled), not self._in_loss_fn))
            except InsideStage:
                if not self._in_loss_fn:
                    raise
                obstacles.append(_Obstacle("a use of other stages in loss_fn", in_model=False))
            return None

        world = self.state.world
        for _ in range(_MOST_PASSES):
            waited_in_model.clear()
            results = passes.rehearse(self.state, self._microbatches(turns, tolerant))
            note = "coupled" if obstacles else "waiting" if waited_in_model else "done"
            notes = world.control.meet("the end of a pass", note)
            if "coupled" in notes:
                said = world.all.exchange([[obstacle.in_model, obstacle.why] for obstacle in obstacles])
                in_model, why = max(found for rank in said for found in rank)
                return _Obstacle(why, in_model)
            if "waiting" not in notes:
                return results
        return _Obstacle("a long chain of counts", in_model=self._any_rank(any(waited_in_model)))

    @contextlib.contextmanager
    def _turns(self) -> Iterator[Turns]:
        turns = Turns(self.state.world, self.count)
        pipeline = self.state.pipeline
        try:
            with temporarily([] if pipeline is None else [(pipeline, "in_turns", True)]):
                yield turns
        finally:
            turns.over = True

    def _microbatches(self, turns: Turns, body: Body) -> list[Microbatch]:
        """Each starts from the same generators, so that noise for the whole batch is the same in all of them."""
        state = self.state

        def run(number: int) -> Any:
            batch = self.split.in_turn(turns.turn(number, state.engine.stage))
            with contextlib.ExitStack() as kept:
                if number < self.count - 1:
                    kept.enter_context(python_generators_kept())
                if number < self.count - 1 and state.pipeline is None:  # a stage puts them back itself
                    kept.enter_context(Generators(state.world.device).restored())
                return body(number, batch)

        return [functools.partial(run, number) for number in range(self.count)]

    def _last_pass(self, microbatches: list[Microbatch]) -> list[Tensor]:
        state = self.state
        edited = self._versions != self._parameter_versions()
        before = self._weights() if edited else torch.zeros(0)
        run = passes.run_with_backward if self.trains else passes.run_forwards
        results = run(state, passes.as_one_forward(state, microbatches))
        if self._versions and self._any_rank(edited and not torch.equal(before, self._weights())):
            raise EquishardError(
                "The forward changes the model's weights, and with micro-batches it has done so several times. Change "
                "them outside forward, or use microbatches=1. A change that can be repeated, such as a clamp, is fine."
            )
        return results

    def _parameter_versions(self) -> list[int]:
        """Empty for a stock model, which does not edit its weights."""
        engine = self.state.engine
        return [] if engine.known_order else torch_compat.versions(p.parameter for p in engine.params.values())

    def _weights(self) -> Tensor:
        return torch.stack([bucket.shard.sum(dtype=torch.float64).cpu() for bucket in self.state.engine.buckets])

    def _loss(self, batch: dict[str, Any]) -> Tensor:
        output = self._output(batch)
        if self.loss_fn is not None:
            self._in_loss_fn = True
            return _one_number(self.loss_fn(output, batch))
        if (loss := loss_in(output)) is None:
            raise EquishardError(
                f"{type(self.state.model).__name__} returned no loss. Put the labels into the batch, or pass a loss_fn."
            )
        return _one_number(loss)

    def _output(self, batch: dict[str, Any]) -> Any:
        if self.loss_fn is None:
            return self.model(**batch)
        inner = hf_compat.unwrap_adapters(self.state.model)
        names = inspect.signature(inner.forward).parameters
        takes_all = not hf_compat.is_pretrained_model(inner) and any(p.kind is p.VAR_KEYWORD for p in names.values())
        return self.model(
            **{key: value for key, value in batch.items() if key != "labels" and (takes_all or key in names)}
        )

    def _shows_parts(self) -> bool:
        """Then `loss_fn` may read what a hook or an attribute holds, which only one micro-batch has."""
        return self.state.calls.verdicts.shows_parts

    def _any_rank(self, flag: bool) -> bool:
        return "True" in self.state.world.control.meet("a batch", str(flag))

    def _on_every_stage(self, value: Callable[[], Any]) -> Any:
        """In a pipeline, only the last stage can compute `value`."""
        pipeline, world = self.state.pipeline, self.state.world
        if pipeline is None:
            return value()
        own = messages.encode(messages.pack_parts(value())) if pipeline.last else None
        return messages.unpack_parts(
            messages.decode(*from_last_rank(own, world.pipeline, world.device)), self.state.calls.peers
        )


def _detached(tree: Any) -> Any:
    return map_tensors(Tensor.detach, tree)


def _one_number(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise EquishardError(f"loss_fn must return a tensor of one number, not {getattr(loss, 'shape', type(loss))}.")
    return whole(loss) if type(loss) is Part else loss
