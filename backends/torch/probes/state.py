"""Refuses a module that changes its own state in forward, where it sees a piece of the batch that is no part.

That is so where tokens are split, and where each data rank passes its own rows. State that does not depend on the
inputs, such as a step count or a spectral norm's vectors, is the same on every rank, and is fine. Under FPDT a module
runs once for each chunk, so there no change is fine.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.parts import Part
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.utils.stand_in import make_stand_in, on_cpu
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.backends.torch.zero.unit import mentions_data
from equishard.errors import EquishardError

_BY_VALUE = 2
"""In this many first forwards of each mode values are compared, since a write through `.data` leaves no other sign. In
a model whose own code uses `.data`, they are always compared."""


class StateCheck:
    """`check` wraps the model's forward."""

    def __init__(self, model: nn.Module, world: World, splits_tokens: bool, by_chunks: bool) -> None:
        self.model = model
        self.world = world
        self.splits_tokens = splits_tokens
        self.by_chunks = by_chunks
        # Batch norm is synchronised, and the rotary tables are shown the whole batch's length.
        modules = [
            (n, m) for n, m in model.named_modules() if not isinstance(m, BATCH_NORMS) and not hasattr(m, "rope_type")
        ]
        self._with_buffers = [(name, module) for name, module in modules if torch_compat.own_buffers(module)]
        in_blocks = {inner for _, block in find_blocks(model) for inner in block.modules()} if splits_tokens else ()
        self._with_attributes = [(name, module) for name, module in modules if module in in_blocks]
        self._uses_data = mentions_data(model.modules())
        self._forwards = {False: 0, True: 0}
        self._harmless: set[str] = set()

    @torch.compiler.disable(recursive=False)
    def check(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        own_rows = self.world.batch.size > 1 and not self.world.on_pieces
        if not (self.splits_tokens or own_rows) or not (self._with_buffers or self._with_attributes):
            return inner(*args, **kwargs)
        before = self._snapshot()
        result = inner(*args, **kwargs)
        self._compare(before, args, kwargs)
        return result

    @torch.compiler.disable
    def _snapshot(self) -> list[tuple[Any, ...]]:
        by_value = self._uses_data or self._forwards[self.model.training] < _BY_VALUE
        self._forwards[self.model.training] += 1
        return [
            (name, table, key, value, _version(value), value.clone() if by_value and _is_plain(value) else None)
            for name, table, key in self._places()
            for value in [table[key]]
        ]

    @torch.compiler.disable
    def _compare(self, before: list[tuple[Any, ...]], args: Any, kwargs: Any) -> None:
        changed, known = [], {name for name, *_ in before}
        for name, table, key, old, version, values in before:
            new = table.get(key)
            if isinstance(old, Tensor):
                same = new is old and _version(new) == version and (values is None or _equal(values, old))
            else:
                same = not isinstance(new, Tensor) and new == old
            changed += [] if same or name in self._harmless else [name]
        changed += [name for name, table, key in self._places() if name not in known and isinstance(table[key], Tensor)]
        if changed and (self.by_chunks or self._depends_on_inputs(changed, args, kwargs)):
            for _, table, key, old, _, values in before:
                table[key] = old
                if values is not None:
                    old.data.copy_(values)
            remedy = (
                "use a plan that does not split the tokens"
                if self.splits_tokens
                else "pass backend.global_batch(model, rows)"
            )
            raise EquishardError(
                f"The forward changes {changed[0]}, a buffer or an attribute. In this call its module sees only a "
                "piece of the batch, so the value would differ from the plain model's. Update it outside forward, or "
                f"{remedy}."
            )
        self._harmless.update(changed)

    def _places(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for prefix, module in self._with_buffers:
            table = torch_compat.own_buffers(module)
            yield from ((f"{prefix}.{key}".lstrip("."), table, key) for key in table)
        for prefix, module in self._with_attributes:
            found = [key for key, value in vars(module).items() if type(value) in (int, float, Tensor, Part)]
            yield from ((f"{prefix}.{key}", vars(module), key) for key in found)

    @torch.no_grad()
    def _depends_on_inputs(self, names: list[str], args: Any, kwargs: Any) -> bool:
        """Whether stand-ins end in different states after different batches. What cannot be found out counts as yes."""
        inputs = dict(zip(inspect.signature(self.model.forward).parameters, args, strict=False)) | kwargs

        def state_after(batch: dict[str, Any]) -> list[Tensor]:
            stand_in = make_stand_in(self.model, whole_shape).train(self.model.training)
            with seeded(0, torch.device("cpu")):
                stand_in(**batch)
            modules = dict(stand_in.named_modules(remove_duplicate=False))
            places = [name.rpartition(".") for name in names]
            return [torch.as_tensor(getattr(modules[at], key)).double() for at, _, key in places if at in modules]

        def states() -> list[list[Tensor]]:
            first, second, both = BatchRows(self.model, on_cpu(inputs)).pair()
            if isinstance(ids := second.get("input_ids"), Tensor):  # other tokens, and fewer
                shorter = map_tensors(lambda x: x[:, : len(ids[0]) // 2 + 1] if x.shape == ids.shape else x, second)
                second = (shorter if self.splits_tokens else second).copy()
                second["input_ids"] = second["input_ids"] // 2
            return list(map(state_after, (first, second, both)))

        ends = attempt("a copy of the model on other rows", states)
        if isinstance(ends, Failure) or not ends[0]:
            return True
        return any(not _equal(a, b) for other in ends[1:] for a, b in zip(ends[0], other, strict=True))


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and not value.requires_grad


def _version(value: Any) -> int | None:
    return torch_compat.version(value) if isinstance(value, Tensor) and not value.is_inference() else None


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
