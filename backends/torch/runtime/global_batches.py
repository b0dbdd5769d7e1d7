"""Lets code that was written for one process drive a sharded model.

Every rank runs that code on the global batch. Only the model's calls are divided: their inputs become parts, and their
results are whole again. A result is gathered when it is first read, so one that is not used costs nothing. Logits stay
parts: those of a global batch would not fit on one device.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch.hf import dealing, documents
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.loss.head import PER_TOKEN
from equishard.backends.torch.parts import Cut, Part, Peers, parts_in, whole
from equishard.backends.torch.parts.part import NeedsMemory
from equishard.backends.torch.probes.documents import why_documents_meet
from equishard.backends.torch.runtime.dealing import break_even, order_by_cost
from equishard.backends.torch.runtime.generation import generate_on_all_ranks
from equishard.backends.torch.runtime.lazy_output import Later, stored_fields, with_later_fields
from equishard.backends.torch.runtime.one_process import OneProcess
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators, PythonGenerators, mix
from equishard.backends.torch.utils.trees import call_with, map_tensors, tensors_in

Forward = Callable[..., Any]

_SAME_BATCH = (
    "every rank must load the whole global batch, of which the model then runs a part. Remove any DistributedSampler "
    "or splitting by rank, and let the data's randomness come from torch's, NumPy's or Python's seeded generator."
)


class GlobalBatches:
    """Inside `step`, the `entries` take the global batch and return its results.

    Outside, they are as `shard` left them.

    Args:
        state: of the sharded model.
        entries: the model itself, or the modules in it that the code calls.

    Attributes:
        reads_only_loss: True while the code is known to read nothing else of a result that has a loss.
        divides_logits: False once the code has needed their memory, as a kernel does.
    """

    def __init__(self, state: Sharded, entries: Sequence[nn.Module]) -> None:
        self.state, self.world, self.active = state, state.world, False
        self.reads_only_loss = False
        self.divides_logits = True
        self.one_process = OneProcess(state.model, state.world)
        self._key: Hashable = None
        self._calls = 0
        self._separates_documents: bool | None = None
        for module in entries:
            state.patches.wrap(module, functools.partial(self._forward, module))
            if callable(getattr(module, "generate", None)):
                state.patches.wrap(module, functools.partial(self._generate, module), "generate")
        if state.model not in entries and type(state.model).forward is not nn.Module.forward:
            state.patches.wrap(
                state.model, functools.partial(self._script_forward, state.patches.unpatched(state.model))
            )

    @classmethod
    def of(cls, state: Sharded, entries: Sequence[nn.Module]) -> "GlobalBatches":
        """A model has one, however many trainers drive it."""
        state.global_batches = state.global_batches or cls(state, entries)
        return state.global_batches

    @contextlib.contextmanager
    def step(self, key: Hashable, batch: Any = None) -> Iterator[None]:
        """If the ranks' generators differ, `generate` samples from a stream that depends on `key`.

        Args:
            key: names the step, the same on all ranks and after a resume.
            batch: is checked to be the same on all ranks.
        """
        if key != self._key:
            self._key, self._calls = key, 0
        self._check(dict(batch) if isinstance(batch, Mapping) else batch)
        with temporarily([(self, "active", True)]), self.world.splitting_rows(False):
            yield

    @contextlib.contextmanager
    def training(self, reads_only_loss: bool = False, loss_gradient: float | None = None) -> Iterator[None]:
        """Around forwards whose backward the caller will run through `backward`.

        Args:
            reads_only_loss: the caller reads nothing else of a result that has a loss.
            loss_gradient: what backward will bring to that loss, if it is known.
        """
        pipeline = self.state.pipeline_calls
        by_schedule = contextlib.nullcontext() if pipeline is None else pipeline.by_schedule(loss_gradient)
        with temporarily([(self, "reads_only_loss", reads_only_loss)]), by_schedule:
            yield

    def backward(self, run: Callable[[], Any]) -> None:
        """`run()` is the caller's own backward."""
        with self.one_process.shown():
            run()
        if self.state.pipeline_calls is not None:
            with temporarily([(self, "active", False)]):
                self.state.pipeline_calls.finish_backward()

    def run_loss(self, compute: Callable[[], Any], undo: Callable[[], bool] = lambda: True) -> Any:
        """`compute()`, which calls the model. It runs again if it needs whole logits, or gathers for itself."""
        return self.one_process.run(functools.partial(self._with_whole_logits_if_needed, compute, undo), undo)

    def _with_whole_logits_if_needed(self, compute: Callable[[], Any], undo: Callable[[], bool]) -> Any:
        generators, pythons = Generators(self.world.device), PythonGenerators()
        try:
            return compute()
        except NeedsMemory:
            if not self.divides_logits or not undo():
                raise
        self.divides_logits = False
        generators.put_back()
        pythons.put_back()
        return compute()

    def _script_forward(self, plain: Forward, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A model whose children are the entries is itself part of the caller's code."""
        return plain(*args, **kwargs) if self.active else inner(*args, **kwargs)

    def _generate(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return inner(*args, **kwargs)
        self._check(_integers((args, kwargs)))
        return generate_on_all_ranks(self.state, module, self._seed(), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _forward(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self.active:
            return inner(*args, **kwargs)
        names = _positional_names(module, len(args))
        inputs = dict(zip(names, args, strict=True)) | kwargs
        divided, order = self._divide(module, inputs)
        given = tuple(divided[name] for name in names), {name: divided[name] for name in divided if name not in names}
        with temporarily([(self, "active", False)]):
            if divided.keys() == inputs.keys():
                result = call_with(inner, (args, kwargs), given)
            else:
                result = inner(*given[0], **given[1])
        return self._whole_results(result, args, kwargs, divided is not inputs, order)

    @torch.compiler.disable
    def _divide(self, module: nn.Module, inputs: dict[str, Any]) -> tuple[dict[str, Any], list[int] | None]:
        """The inputs as parts, or as they are if every rank is to run the whole call. Also any new order of rows."""
        peers = self.state.calls.peers
        if (
            peers.count == 1
            or inputs.get("use_cache")
            or any(map(hf_compat.is_cache, inputs.values()))
            or parts_in(inputs)
        ):
            return inputs, None
        self._check(_integers(inputs))
        is_causal = self._is_causal(module)
        if is_causal and documents.is_packed_row(inputs):
            runs = dealing.document_runs(inputs, peers.count, break_even(self.state))
            if sum(map(bool, runs)) < 2 or not self._can_cut_documents():
                return inputs, None
            return documents.as_parts(inputs, Cut(tuple(map(len, runs)), Peers(self.world, by_documents=True))), None
        rows = BatchRows(module, inputs)
        if rows.count < 2:
            return inputs, None
        cut, order = peers.even(rows.count), None
        # Putting the results back in order gathers them, so they must be small.
        if is_causal and (PER_TOKEN in inputs or (self.reads_only_loss and inputs.get("labels") is not None)):
            order = order_by_cost(self.state, inputs, [cut.sizes])
        if order is not None:
            rows = BatchRows(module, dealing.reordered(inputs, order))
        return rows.as_parts(cut, strict=is_causal), order

    @torch.compiler.disable
    def _whole_results(
        self, result: Any, args: Any, kwargs: dict[str, Any], divided: bool, order: list[int] | None
    ) -> Any:
        grad_mode = torch.is_grad_enabled()

        def in_given_order(part: Part) -> Tensor:
            """Its cut dimension has the rows, or their tokens."""
            rows = whole(part, "an output").movedim(part.axis, 0).unflatten(0, (len(order or ()), -1))
            return dealing.in_order(rows, np.argsort(order or ()).tolist()).flatten(0, 1).movedim(0, part.axis)

        def read(value: Any, name: str = "") -> Any:
            with torch.set_grad_enabled(grad_mode), temporarily([(self, "active", False)]):
                value = value.get() if isinstance(value, Later) else value
                if divided and hf_compat.is_cache(value):
                    return None
                if order is not None:
                    value = map_tensors(in_given_order, value, Part)
                is_logits = name == "logits" and PER_TOKEN not in kwargs and getattr(value, "ndim", 0) == 3
                return map_tensors(
                    self._widened, value if is_logits and self.divides_logits else whole(value, "an output")
                )

        def later(value: Any, name: str) -> Any:
            is_costly = isinstance(value, Later) or parts_in(value)
            return Later(functools.partial(read, value, name)) if is_costly else read(value)

        for table in (value for value in (*args, *kwargs.values()) if isinstance(value, dict) and parts_in(value)):
            table.update({key: read(value) for key, value in table.items()})  # the model has written into it
        if not isinstance(result, dict):
            return read(result)
        return with_later_fields(result, {name: later(value, name) for name, value in stored_fields(result).items()})

    def _widened(self, tensor: Tensor) -> Tensor:
        narrow = self.state.plan.precision is not None and tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.float() if narrow else tensor

    def _can_cut_documents(self) -> bool:
        lm = self.state.lm
        assert lm is not None
        if self._separates_documents is None:
            why = "its rotary tables depend on the longest document" if lm.decoder.scaled_ropes else None
            why = next(filter(None, self.world.all.exchange(why or why_documents_meet(lm.decoder.model))), None)
            self._separates_documents = why is None
            if why is not None and self.world.rank == 0:
                warnings.warn(
                    f"Every data rank runs {type(lm.decoder.model).__name__} on the whole packed row, which is exact "
                    f"but saves no time and no activation memory, because {why}.",
                    stacklevel=2,
                )
        return self._separates_documents

    def _is_causal(self, module: nn.Module) -> bool:
        lm = self.state.lm
        return lm is not None and lm.traits.plain_loss and hf_compat.unwrap_adapters(module) is lm.decoder.model

    def _check(self, batch: Any) -> None:
        if tensors_in(batch):
            self.state.same_batch.check(batch, _SAME_BATCH)

    def _seed(self) -> int:
        self._calls += 1
        return mix(self._key, self._calls)


def _positional_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(type(hf_compat.unwrap_adapters(module)).forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]
    return [*names[:count], *(f"argument {index}" for index in range(len(names), count))]


def _integers(inputs: Any) -> list[Tensor]:
    """Floats may be activations, whose last bits can differ between GPUs."""
    return [tensor for tensor in tensors_in(inputs) if not tensor.is_floating_point()]
