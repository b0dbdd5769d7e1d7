"""`forward_backward` and `evaluate`: the loss of a global batch of any size, run a few rows at a time."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.batches import deal
from equishard.backends.torch.api.parts import (
    as_one_forward,
    balanced,
    batch_norm_in,
    default_count,
    in_parts,
    pipeline_run,
    rehearse,
    run_forwards,
)
from equishard.backends.torch.api.sharding import Sharded, sharded
from equishard.backends.torch.checks.loss_trace import Formula, LossTrace, NotSeparable, Roles
from equishard.backends.torch.checks.separable import find_roles
from equishard.backends.torch.hf.causal_lm import targets_of
from equishard.backends.torch.hf.model_loss import loss_in
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.links import from_last_rank
from equishard.backends.torch.pipeline.run import Part
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError
from equishard.layout import split

LossFunction = Callable[[Any, Any], Tensor]


def forward_backward(model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Tensor:
    """Add the gradients of the loss of a global batch, and return that loss, detached, on every rank.

    The rows run in `Plan.microbatches` parts, and the result is that of the plain model on all rows at once. For a
    causal language model the labels are counted first. A balancing loss, or any other loss, has its counts taken in
    one more forward. In a pipeline, the parts run in the order of `Plan.schedule`.

    Args:
        model: a sharded model.
        batch: as for `local_batch`: the same on every rank, with any number of rows. Its entries are the model's
            keyword arguments.
        loss_fn: `loss_fn(the model's output, the batch)` gives the loss, written as for the whole batch at once. It
            is called on parts, some of them more than once. The model then gets no `labels`, nor any entry that its
            `forward` does not name. By default the loss is the output's `loss`, the one number in a tuple, or the
            output itself.
    """
    with torch.enable_grad():
        return _Run(model, batch, loss_fn).train()


@torch.no_grad()
def evaluate(model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Tensor:
    """`forward_backward` without gradients. The model stays in the mode that it is in, so call `model.eval()` first.

    Args:
        model, batch, loss_fn: as for `forward_backward`.
    """
    return _Run(model, batch, loss_fn).evaluate()


class _Run:
    def __init__(self, model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None) -> None:
        if not isinstance(batch, Mapping) or not any(tensor.ndim for tensor in tensors_in(dict(batch))):
            raise EquishardError('The batch must be a dict with tensors in it, such as {"input_ids": ids, ...}.')
        self.model, self.state, self.loss_fn = model, sharded(model), loss_fn
        self.state.same_batch.check(dict(batch))
        self.whole = BatchRows(self.state.model, dict(batch))
        self.parts = _cut(self.state, self.whole)
        self.name = f"{type(self.state.model).__name__}'s loss" if loss_fn is None else "loss_fn"
        lm, self.extra = self.state.lm, dict[str, Any]()
        ours = (
            lm is not None and lm.traits.plain_loss and hf_compat.unwrap_adapters(self.state.model) is lm.decoder.model
        )
        # The parts' losses simply add up if there is one part on one rank, or if they all divide by one count.
        self.adds_up = len(self.parts) == self.state.world.batch.size == 1
        if (
            lm is not None
            and ours
            and not lm.keeps_own_loss
            and loss_fn is None
            and not lm.has_unknown_balancing(batch)
        ):
            targets, self.adds_up = targets_of(batch), True
            self.extra = {} if targets is None else {"num_items_in_batch": (targets != -100).sum()}

    def train(self) -> Tensor:
        state = self.state
        with in_parts(state, self.whole.batch, len(self.parts)), self._balanced():
            terms = [] if self.adds_up or len(self.parts) == 1 else self._count()

            def loss_of(rows: range) -> Tensor:
                others = sum(terms) - terms[self.parts.index(rows)] if terms else None
                combine = functools.partial(state.loss.combine, name=self.name, others=others)
                return self._plain(rows) if self.adds_up else self._traced(rows, combine)

            parts = as_one_forward(state, self._each(loss_of))
            losses = self._in_turn(parts) if state.pipeline is None else self._by_schedule(parts)
        return self._on_every_stage(lambda: torch.stack(losses).sum(0) if self.adds_up else losses[-1])

    def evaluate(self) -> Tensor:
        formulas = list[Formula]()
        finish = functools.partial(self._terms, formulas)
        parts = self._each(self._plain if self.adds_up else lambda rows: self._traced(rows, finish))
        with in_parts(self.state, self.whole.batch, len(parts)), self._balanced():
            terms = run_forwards(self.state, as_one_forward(self.state, parts))

        def loss() -> Tensor:
            total = torch.stack(terms).sum(0)
            return total if self.adds_up else formulas[0].evaluate(total)

        return self._on_every_stage(loss)

    def _in_turn(self, parts: list[Part]) -> list[Tensor]:
        losses = []
        for part in parts:
            loss = part()
            # The caller may add more to this update, so the last part is left to the engine's guess.
            with temporarily([(self.state.engine, "last_backward", None if part is parts[-1] else False)]):
                loss.backward()
            losses.append(loss.detach())
        return losses

    def _by_schedule(self, parts: list[Part]) -> list[Tensor]:
        run, engine = pipeline_run(self.state, parts), self.state.engine
        run.train(self.state.plan.schedule)
        engine.begin_backward()  # all ranks end a backward together, also those with nothing to train
        engine.end_backward()
        return run.results

    def _on_every_stage(self, loss: Callable[[], Tensor]) -> Tensor:
        """In a pipeline, only the last stage can compute `loss`."""
        pipeline, world = self.state.pipeline, self.state.world
        if pipeline is None:
            return loss()
        return from_last_rank(messages.encode(loss()) if pipeline.last else None, world.pipeline, world.device)[1][0]

    def _each(self, run: Callable[[range], Any]) -> list[Part]:
        return [functools.partial(run, rows) for rows in self.parts]

    def _count(self) -> list[Tensor]:
        """Each part's terms."""
        finish = functools.partial(self._terms, list[Formula]())
        return rehearse(self.state, self._each(lambda rows: self._traced(rows, finish)), [])

    def _balanced(self) -> contextlib.AbstractContextManager[None]:
        def forward(rows: range) -> None:
            batch = deal(self.state, self.whole.take(rows))
            self.model(**batch) if self.loss_fn is None else self._forward(batch)

        return balanced(self.state, self.whole.batch, self._each(forward))

    def _terms(self, formulas: list[Any], formula: Formula | NotSeparable) -> Tensor:
        if formulas and isinstance(formula, Formula) and formula.fixed() != formulas[0].fixed():
            formula = NotSeparable("it is computed differently for different micro-batches")
        formulas.append(formula)
        return self.state.loss.sum_terms(formula, self.name)

    def _plain(self, rows: range) -> Tensor:
        batch = deal(self.state, self.whole.take(rows))
        if self.loss_fn is not None:
            return _one_number(self.loss_fn(self._forward(batch), batch))
        if (loss := loss_in(self.model(**(self.extra | batch)))) is None:
            raise EquishardError(
                f"{type(self.state.model).__name__} returned no loss. Put the labels into the batch, or pass a loss_fn."
            )
        return loss

    def _traced(self, rows: range, finish: Callable[[Any], Tensor]) -> Tensor:
        batch = deal(self.state, self.whole.take(rows))
        if self.loss_fn is None:  # traced inside the model's call, where the engine sees its backward begin
            with temporarily([(self.state.loss, "finish", finish)]):
                return self.model(**batch)
        output = self._forward(batch)
        try:
            formula = self._formula({"output": output, "batch": batch})
            key = getattr(self.loss_fn, "__code__", type(self.loss_fn)), formula.structure
            if key not in self.state.checked_losses:
                self.state.checked_losses[key] = self._probe(output, batch)
            formula.assign(self.state.checked_losses[key])
        except NotSeparable as why:
            return finish(why)
        return finish(formula)

    def _forward(self, batch: dict[str, Any]) -> Any:
        inner = hf_compat.unwrap_adapters(self.state.model)
        names = inspect.signature(inner.forward).parameters
        takes_all = not hf_compat.is_pretrained_model(inner) and any(p.kind is p.VAR_KEYWORD for p in names.values())
        return self.model(
            **{key: value for key, value in batch.items() if key != "labels" and (takes_all or key in names)}
        )

    def _formula(self, given: dict[str, Any]) -> Formula:
        assert self.loss_fn is not None
        with LossTrace() as trace:
            loss = self.loss_fn(given["output"], given["batch"])
        return trace.formula(_one_number(loss))

    def _probe(self, output: Any, batch: dict[str, Any]) -> Roles:
        outputs = BatchRows(nn.Module(), {"output": map_tensors(Tensor.detach, output)})
        rows = BatchRows(self.state.model, batch)
        outputs.count = rows.count
        narrow = any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors_in(output))
        try:
            pairs = [one | {"batch": other} for one, other in zip(outputs.pair(), rows.pair(), strict=True)]
            return find_roles(self._formula, pairs, tolerance=2**-6 if narrow else 1e-4)[1]
        except (RuntimeError, ValueError, IndexError, EquishardError) as error:
            raise NotSeparable(f"it does not run on single rows, so it cannot be checked ({error!r})") from error


def _cut(state: Sharded, whole: BatchRows) -> list[range]:
    """The micro-batches. All but the last divide evenly over the data ranks."""
    ranks, count = state.world.batch.size, state.plan.microbatches
    per_rank = -(-whole.count // ranks)
    if not per_rank:
        raise EquishardError("The batch has no rows.")
    norm = batch_norm_in(state.model)
    if count is None:
        tokens = whole.ids.shape[-1] if isinstance(whole.ids, Tensor) else 0
        count = default_count(state, per_rank, tokens) if norm is None else 1
    if norm is not None and min(count, per_rank) > 1:
        raise EquishardError(
            f"{norm} takes its statistics over the whole batch, which micro-batches would change. Use microbatches=1."
        )
    edges = [min(run.start * ranks, whole.count) for run in split(per_rank, min(count, per_rank))]
    return [range(start, stop) for start, stop in itertools.pairwise([*edges, whole.count])]


def _one_number(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise EquishardError(f"loss_fn must return a tensor of one number, not {getattr(loss, 'shape', type(loss))}.")
    return loss
