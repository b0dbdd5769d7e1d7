"""Decides by behaviour whether a module treats the rows of a batch, or the documents of a row, independently."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks.loss_trace import Formula, LossTrace, NotSeparable
from equishard.backends.torch.checks.separable import find_roles
from equishard.backends.torch.checks.stand_in import differs, make_stand_in, on_cpu
from equishard.backends.torch.hf.model_loss import loss_in
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.utils.randomness import fingerprint, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.parameter import whole_shape

_CPU = torch.device("cpu")
_TOKENS = 32  # of longer rows; a real vocabulary's logits take the CPU minutes at a real length

Call = Callable[[Callable[..., Any], dict[str, Any]], Any]
"""Calls a forward with the named inputs."""


@torch.no_grad()
def why_rows_depend(module: nn.Module, call: Call, inputs: dict[str, Any]) -> str | None:
    """Why the results for two rows are not those for each, joined. None if they are."""
    with seeded(0, _CPU), torch.autocast("cpu", enabled=False):
        try:
            batches = on_cpu(BatchRows(module, inputs).pair())
            stand_in = make_stand_in(module, whole_shape)
            try:
                return _compare(stand_in, call, [_shortened(batch) for batch in batches], module.training)
            except (RuntimeError, ValueError, IndexError):  # it may need a row's last token, say
                return _compare(stand_in, call, batches, module.training)
        except NotSeparable as why:
            return f"its loss cannot be split: {why}"
        except Exception as error:
            return f"a copy of it does not run on single rows on the CPU ({error!r})"


@torch.no_grad()
def separates_documents(model: Any) -> bool:
    """Whether a causal language model, given positions that restart, treats each document as if it were alone."""
    ids, positions = torch.arange(3, 10, device=_CPU)[None], torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=_CPU)
    with seeded(0, _CPU), torch.autocast("cpu", enabled=False):
        try:
            stand_in = make_stand_in(model, whole_shape)
            packed = stand_in(input_ids=ids, position_ids=positions, use_cache=False).logits
            alone = stand_in(input_ids=ids[:, 3:], position_ids=positions[:, 3:], use_cache=False).logits
        except Exception:
            return False
    return not differs(packed[:, 3:], alone)


def _compare(stand_in: nn.Module, call: Call, batches: list[Any], training: bool) -> str | None:
    results, formulas, before = list[Any](), list[Formula](), fingerprint(_CPU)
    for batch in batches:
        with LossTrace() as trace:
            results.append(call(stand_in, batch))
        if (loss := loss_in(results[-1])) is not None:
            formulas.append(trace.formula(loss))
    random = fingerprint(_CPU) != before  # then only the shapes can be compared
    if formulas and not random:
        find_roles(formulas.__getitem__, range(3), tolerance=1e-4)
    others = [[tensor for tensor in tensors_in(result) if tensor is not loss_in(result)] for result in results]
    if not (others[2] or formulas):
        return "it returns no tensors"
    for first, second, both in zip(*others, strict=True):
        if not both.ndim:
            if differs(both.double(), first.double()) or differs(both.double(), second.double()):
                return "it returns a number that depends on the batch, besides its loss"
        elif first.shape[1:] != both.shape[1:] or len(first) + len(second) != len(both):
            return f"it returns a tensor whose first dimension is not the rows, of shape {list(both.shape)} for two"
        elif not random and differs(_finite(both), _finite(torch.cat([first, second]))):
            return "its rows change each other's results"
    return _changed_buffer(stand_in.train(training), call, batches[2])


def _changed_buffer(stand_in: nn.Module, call: Call, batch: dict[str, Any]) -> str | None:
    """Batch norm is synchronised, and the rotary tables depend only on the length."""
    modules = [
        (n, m) for n, m in stand_in.named_modules() if not (isinstance(m, BATCH_NORMS) or hasattr(m, "rope_type"))
    ]

    def buffers() -> dict[str, Tensor]:
        return {name: b.clone() for prefix, m in modules for name, b in m.named_buffers(prefix, recurse=False)}

    before = buffers()
    call(stand_in, batch)
    changed = [name for name, now in buffers().items() if name not in before or not torch.equal(now, before[name])]
    return f"its forward changes {changed[0]}" if changed else None


def _shortened(batch: dict[str, Any]) -> dict[str, Any]:
    ids = batch.get("input_ids")
    if not isinstance(ids, Tensor) or any(tensor.ndim > 2 for tensor in tensors_in(batch)):
        return batch
    return map_tensors(lambda tensor: tensor[:, :_TOKENS].contiguous() if tensor.shape == ids.shape else tensor, batch)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.double().nan_to_num(0, 0, 0)
