"""Lets code that was written for one process drive a sharded model.

Every rank runs that code on the global batch. Only the model's calls are divided: each data rank runs its rows, and
the results are joined again. So any loss of them is the lone process's, however it mixes the rows, and so is every
metric. A result is joined when it is first read, so one that is not used costs nothing.

Gradients: all ranks compute the same loss, and the engine averages over them. That is right for whatever every rank
computes. A rank's own rows get their gradient on that rank alone, so it is multiplied by the number of data ranks.
"""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.generation import generate_on_all_ranks
from equishard.backends.torch.api.lazy_output import LazyOutput
from equishard.backends.torch.api.sharding import Sharded
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.rows import Share
from equishard.backends.torch.hf import documents
from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.hf.head import PER_TOKEN
from equishard.backends.torch.hf.row_probe import separates_documents, why_rows_depend
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import mix, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError
from equishard.layout import split

Forward = Callable[..., Any]

_SAME_BATCH = (
    "every rank must load the whole global batch, of which the model then runs a part. Remove any DistributedSampler "
    "or splitting by rank, and let the data's randomness come from torch's, NumPy's or Python's seeded generator."
)


class _Part(NamedTuple):
    """One data rank's inputs. `dim` is 0 for rows and 1 for a packed row's documents. A `filler` counts for nothing."""

    inputs: dict[str, Any]
    dim: int
    filler: bool


class GlobalBatches:
    """Inside `step`, the `entries` take the global batch and return its results.

    Outside, they are as `shard` left them.

    Args:
        state: of the sharded model.
        entries: the model itself, or the modules in it that the code calls.
    """

    def __init__(self, state: Sharded, entries: Sequence[nn.Module]) -> None:
        self.state, self.world, self.active = state, state.world, False
        self._key: Hashable = None
        self._calls = 0
        self._whole: dict[Hashable, bool] = {}  # for each kind of call: True if its rows must stay together
        self._reads_logits: set[tuple[nn.Module, bool]] = set()
        for module in entries:
            state.patches.wrap(module, functools.partial(self._forward, module))
            if callable(getattr(module, "generate", None)):
                state.patches.wrap(module, functools.partial(self._generate, module), "generate")
        if state.model not in entries and type(state.model).forward is not nn.Module.forward:
            state.patches.wrap(state.model, self._script_forward)

    @classmethod
    def of(cls, state: Sharded, entries: Sequence[nn.Module]) -> "GlobalBatches":
        """A model has one, however many trainers drive it."""
        state.global_batches = state.global_batches or cls(state, entries)
        return state.global_batches

    @contextlib.contextmanager
    def step(self, key: Hashable, batch: Any = None) -> Iterator[None]:
        """Dropout draws from a stream that depends on `key`, so the caller's generators stay the same on all ranks.

        Args:
            key: names the step, the same on all ranks and after a resume.
            batch: is checked to be the same on all ranks.
        """
        if key != self._key:
            self._key, self._calls = key, 0
        self._check(dict(batch) if isinstance(batch, Mapping) else batch)
        whole_rows = self.state.state_check, "split", splits_tokens(self.state.plan)
        with temporarily([(self, "active", True), whole_rows]), self.world.splitting_rows(False):
            yield

    def _script_forward(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A model whose children are the entries is itself part of the caller's code."""
        model = self.state.model
        return type(model).forward(model, *args, **kwargs) if self.active else inner(*args, **kwargs)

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

        def call(forward: Forward, named: dict[str, Any]) -> Any:
            return forward(*(named.get(name) for name in names), **{k: v for k, v in named.items() if k not in names})

        part, seed, grad_mode = self._part(module, call, inputs), self._seed(), torch.is_grad_enabled()
        hides_logits = self._is_causal(module) and PER_TOKEN not in inputs and not self.state.lm.keeps_own_loss  # type: ignore[union-attr]
        hides_logits &= any(inputs.get(name) is not None for name in ("labels", "shift_labels"))

        def run(**extra: Any) -> Any:
            with torch.set_grad_enabled(grad_mode), self._running(module, part, seed):
                return call(inner, (inputs if part is None else part.inputs) | extra)

        def join(value: Any) -> Any:
            with torch.set_grad_enabled(grad_mode):
                return None if part and _is_cache(value) else map_tensors(functools.partial(self._join, part), value)

        def logits() -> Tensor:
            """The fused loss made none. From now on this model's calls will."""
            self._reads_logits.add((module, module.training))
            return join(run(return_logits=True).logits)

        wanted = hides_logits and (
            (module, module.training) in self._reads_logits or inputs.get("return_dict") is False
        )
        result = run(**{"return_logits": True} if wanted else {})
        if not isinstance(result, Mapping) or (part is None and not hides_logits):
            return join(result)
        fields = {name: functools.partial(join, value) for name, value in result.items()}
        if hides_logits and "logits" not in fields:
            return LazyOutput({"loss": fields.pop("loss"), "logits": logits} | fields, result)
        return LazyOutput(fields, result)

    @contextlib.contextmanager
    def _running(self, module: nn.Module, part: _Part | None, seed: int) -> Iterator[None]:
        world = self.world
        with world.splitting_rows(part is not None), seeded(mix(seed, world.batch.rank), world.device):
            share = Share(0, 1, world.batch.size) if part and part.filler else Share()
            loss = self.state.loss, "also_global", part and module
            with temporarily([(self, "active", False), (world.rows, "pinned", share), loss]):
                yield

    @torch.compiler.disable
    def _part(self, module: nn.Module, call: Callable[..., Any], inputs: dict[str, Any]) -> _Part | None:
        """None if every rank runs the whole call."""
        ranks = self.world.rows.group
        if ranks.size == 1 or inputs.get("use_cache") or any(map(_is_cache, inputs.values())):
            return None
        self._check(_integers(inputs))
        if self._is_causal(module) and documents.is_packed_row(inputs):
            runs = documents.document_runs(inputs["position_ids"], ranks.size)
            if sum(map(bool, runs)) < 2 or self._stays_whole(module, "documents", lambda: self._why_joined(inputs)):
                return None
            return _Part(documents.take_tokens(inputs, runs[ranks.rank] or max(runs, key=len)), 1, not runs[ranks.rank])
        count = BatchRows(module, inputs).count
        if count < 2:
            return None
        kind = module.training, *inputs, *((t.ndim, t.ndim and len(t) == count) for t in tensors_in(inputs))
        if not self._is_causal(module) and self._stays_whole(
            module, kind, lambda: why_rows_depend(module, call, inputs)
        ):
            return None
        rows = split(count, ranks.size)[ranks.rank]
        return _Part(BatchRows(module, map_tensors(self._share, inputs)).take(rows or range(1)), 0, not rows)

    def _stays_whole(self, module: nn.Module, kind: Hashable, probe: Callable[[], str | None]) -> bool:
        if (module, kind) not in self._whole:
            why = next(filter(None, self.world.all.exchange(probe())), None)
            self._whole[module, kind] = why is not None
            if why is not None and self.world.rank == 0:
                warnings.warn(
                    f"Every data rank runs {type(module).__name__} on the whole batch, which is exact but saves no "
                    "time "
                    f"and no activation memory, because {why}.",
                    stacklevel=2,
                )
        return self._whole[module, kind]

    def _why_joined(self, inputs: dict[str, Any]) -> str | None:
        lm = self.state.lm
        assert lm is not None
        if lm.decoder.scaled_ropes:
            return "its rotary tables depend on the longest document"
        return None if separates_documents(lm.decoder.model) else "the documents of its packed row see each other"

    def _share(self, tensor: Tensor) -> Tensor:
        """An input's gradient comes from one rank for each row, and the code before it expects all of it."""
        ranks = self.world.rows.group

        def average(grad: Tensor) -> Tensor:
            self.world.control.meet("the gradient of a model's input")
            return collectives.all_reduce(grad, ranks) / ranks.size

        return collectives.linear_map(tensor, lambda x: x, average) if tensor.requires_grad else tensor

    def _join(self, part: _Part | None, tensor: Tensor) -> Tensor:
        if part is not None and tensor.ndim:  # a number is a loss, which is global already, or a constant
            ranks, dim = self.world.rows.group, part.dim if len(tensor) == 1 else 0
            own = tensor.narrow(dim, 0, 0) if part.filler else tensor
            self.world.control.meet("the read of a model's output")
            shapes = ranks.exchange(list(own.shape))
            sizes = [shape.pop(dim) for shape in shapes]
            if any(shape != shapes[0] for shape in shapes):
                raise EquishardError(
                    f"A result of the model has the shapes {shapes} for the data ranks' rows, which cannot be joined. "
                    "Pad it to one shape, or use a mesh with data=1."
                )
            tensor = collectives.scale_gradient(collectives.gather(own, dim, ranks, sizes), ranks.size)
        narrow = self.state.plan.precision is not None and tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.float() if narrow else tensor

    def _is_causal(self, module: nn.Module) -> bool:
        lm = self.state.lm
        return lm is not None and lm.traits.plain_loss and hf_compat.unwrap_adapters(module) is lm.decoder.model

    def _check(self, batch: Any) -> None:
        if tensors_in(batch):
            with self.world.splitting_rows(True):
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


def _is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")
