"""Rules for torch's operators, below autograd. Each returns NotImplemented where it needs the whole."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.parts import along_tokens
from equishard.backends.torch.parts.cut import Cut
from equishard.backends.torch.parts.edges import any_parts_in
from equishard.backends.torch.parts.part import COUPLING, OPERATOR_RULES, AnyPart, Rule, TokenPart, watch_of
from equishard.backends.torch.parts.watch import Crossing
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in

aten = torch.ops.aten


def rule_for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        OPERATOR_RULES.update(dict.fromkeys((getattr(aten, name) for name in names.split()), rule))
        return rule

    return register


def _on_pieces(op: Any, args: Any, kwargs: Any, axis_of: Callable[[Tensor], int | None], cut: Cut) -> Any:
    """`op` on the pieces. `axis_of` gives the dimension along which an operand is cut, or None if it is not."""
    parts = any_parts_in((args, kwargs))
    written = torch_compat.written_by(op, args, kwargs)
    if any((part.axis, part.cut) != (axis_of(part), cut) for part in parts) or len(written) != len(
        any_parts_in(written)
    ):
        return NotImplemented
    watch = watch_of(parts)

    def piece(tensor: Tensor) -> Tensor:
        if isinstance(tensor, AnyPart):
            return tensor.piece
        if (axis := axis_of(tensor)) is None:
            return tensor
        if watch is not None:
            watch.note_spanning(tensor, axis)
        return cut.own(tensor, axis)

    given, named = map_tensors(piece, (args, kwargs))
    result = op(*given, **named)
    return (written[0] if len(written) == 1 else tuple(written)) if written else result


def _wrap(result: Any, axis: int, cut: Cut) -> Any:
    if result is NotImplemented:
        return result

    def wrap(tensor: Tensor) -> Tensor:
        is_wrapped = isinstance(tensor, AnyPart) and tensor.cut.peers.by_tokens == cut.peers.by_tokens
        return tensor if is_wrapped else AnyPart(tensor, axis, cut)

    return map_tensors(wrap, result)


# Operators that leave the cut dimension alone


@rule_for(
    """clone _to_copy copy_ copy fill_ fill zero_ ones_like zeros_like empty_like full_like masked_fill
    masked_fill_ where lift_fresh real imag complex polar view_as_real view_as_complex floor_divide
    floor_divide_ gelu gelu_ gelu_backward relu_ threshold threshold_ threshold_backward hardtanh_backward
    leaky_relu_backward elu_backward softplus_backward hardswish hardswish_ hardswish_backward hardsigmoid_backward
    mish_backward log_sigmoid_forward log_sigmoid_backward sigmoid_backward tanh_backward silu_backward rsub
    __and__ __or__ __xor__ __iand__ __ior__ __ixor__"""
)
def pointwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = tensors_in((args, kwargs))
    lead = any_parts_in(tensors)[0]
    cut = lead.cut
    back = lead.axis - lead.ndim  # counted from the end, as broadcasting does
    if op.overloadpacket in (aten.view_as_real, aten.view_as_complex):
        return NotImplemented if back == -1 and not lead.is_complex() else AnyPart(op(lead.piece), lead.axis, cut)
    if op.overloadpacket is aten.where and len(tensors) == 1 and len(args) == 1:
        return NotImplemented
    if op.overloadpacket is aten.log_sigmoid_forward and not lead.is_cpu:  # its second result is empty there
        result, buffer = op(lead.piece)
        return AnyPart(result, lead.axis, cut), buffer
    if any(tensor.ndim >= -back and tensor.shape[back] not in (1, cut.total) for tensor in tensors):
        return NotImplemented  # a batch of one row is spread over more

    def axis_of(tensor: Tensor) -> int | None:
        spans = tensor.ndim >= -back and (isinstance(tensor, AnyPart) or tensor.shape[back] == cut.total != 1)
        return tensor.ndim + back if spans else None

    result = _on_pieces(op, args, kwargs, axis_of, cut)
    return _wrap(result, max(tensor.ndim for tensor in tensors) + back, cut)


OPERATOR_RULES[torch.Tag.pointwise] = pointwise


@rule_for("rand_like randn_like randint_like uniform_ normal_ bernoulli_ exponential_ random_")
def _noise(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The noise of the whole is drawn, so that each row gets what the plain script gives it."""
    if not isinstance(x, AnyPart) or any_parts_in((args, kwargs)):
        return NotImplemented
    own = x.cut.own(op(torch.empty_like(_layout_of(x), device=x.device), *args, **kwargs), x.axis)
    if torch_compat.written_by(op, (x, *args), kwargs):
        x.piece.copy_(own)
        return x
    return AnyPart(own.clone(), x.axis, x.cut)


def _layout_of(x: AnyPart) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@rule_for("new_empty new_zeros new_ones new_full new_empty_strided")
def _new(op: Any, x: AnyPart, shape: Sequence[int], *args: Any, **kwargs: Any) -> Tensor:
    if len(shape) <= x.axis or shape[x.axis] != x.cut.total or x.cut.total == 1:
        return op(x.piece, shape, *args, **kwargs)
    own = _replaced(shape, x.axis, x.cut.size)
    if op.overloadpacket is not aten.new_empty_strided:
        return AnyPart(op(x.piece, own, *args, **kwargs), x.axis, x.cut)
    like = torch.empty_strided(own, args[0], device="meta")
    return AnyPart(op(x.piece, own, torch.empty_like(like).stride(), **kwargs), x.axis, x.cut)


@rule_for("_conj _neg_view")
def _resolved(op: Any, x: AnyPart) -> AnyPart:
    """torch only marks these views, and would not see the mark on a piece."""
    return AnyPart(op(x.piece).resolve_conj().resolve_neg(), x.axis, x.cut)


@rule_for("is_same_size")
def _same_size(op: Any, a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@rule_for("is_pinned record_stream")
def _about_memory(op: Any, x: AnyPart, *args: Any, **kwargs: Any) -> Any:
    return op(x.piece, *args, **kwargs)


# Views


@rule_for("view _unsafe_view")
def _view(op: Any, x: AnyPart, shape: Any) -> Any:
    if isinstance(shape, torch.dtype):
        return AnyPart(op(x.piece, shape), x.axis, x.cut) if x.axis < x.ndim - 1 else NotImplemented
    shape = list(torch.empty(x.shape, device="meta").view(shape).shape)
    if x.cut.repeats > 1:
        return _view_in_runs(x, shape)
    before = math.prod(x.shape[: x.axis])
    for axis, length in enumerate(shape):
        fits = math.prod(shape[:axis]) == before and (length > 1 or x.cut.total == 1)
        if fits and (cut := x.cut.scaled(length, x.cut.total)) is not None:
            piece = x.piece.reshape(_replaced(shape, axis, cut.size))
            is_lone_row = axis == x.axis == 0 and type(piece) is Tensor and len(piece) == len(x.piece) == 1
            if is_lone_row and x.stride(0) == max(x.stride()):
                # torch gives a lone row any stride. Operators choose their layout by it, and noise follows the layout.
                piece = piece.as_strided(piece.shape, [max(x.stride(0), *piece.stride()), *piece.stride()[1:]])
            return AnyPart(piece, axis, cut)
    return _view_in_runs(x, shape) if x.cut.peers.by_tokens and x.numel() else NotImplemented


def _view_in_runs(x: AnyPart, shape: list[int]) -> Any:
    """Merges the dimensions before the cut one into it, or takes them out again."""
    runs = math.prod(x.shape[: x.axis]) * x.cut.repeats
    one_run = dataclasses.replace(x.cut, repeats=1)
    for axis in reversed(range(len(shape))):
        repeats, rest = divmod(runs, math.prod(shape[:axis]))
        if rest or shape[axis] % repeats or shape[axis] == repeats:
            continue
        if (cut := one_run.scaled(shape[axis] // repeats, one_run.total)) is not None:
            cut = dataclasses.replace(cut, repeats=repeats)
            return AnyPart(x.piece.reshape(_replaced(shape, axis, cut.size)), axis, cut)
    return NotImplemented


@rule_for("t transpose permute")
def _permute(op: Any, x: AnyPart, *args: Any) -> AnyPart:
    order = list(range(x.ndim))
    if op.overloadpacket is aten.permute:
        order = [dim % x.ndim for dim in args[0]]
    else:
        first, second = args or (0, -1)
        order[first], order[second] = order[second], order[first]
    return AnyPart(x.piece.permute(order), order.index(x.axis), x.cut, None, [x.stride(dim) for dim in order])


@rule_for("detach alias")
def _alias(op: Any, x: AnyPart) -> AnyPart:
    return AnyPart(op(x.piece), x.axis, x.cut, None, x.stride())


@rule_for("unsqueeze")
def _unsqueeze(op: Any, x: AnyPart, dim: int) -> AnyPart:
    return AnyPart(op(x.piece, dim), x.axis + (dim % (x.ndim + 1) <= x.axis), x.cut)


@rule_for("squeeze")
def _squeeze(op: Any, x: AnyPart, dims: Any = None) -> Any:
    ones = [dim for dim in _dims(x, dims) if x.shape[dim] == 1] if dims != [] else []
    if x.axis in ones:
        return NotImplemented
    return AnyPart(x.piece.squeeze(ones), x.axis - sum(dim < x.axis for dim in ones), x.cut)


@rule_for("squeeze_ unsqueeze_ transpose_ t_")
def _view_in_place(op: Any, x: AnyPart, *args: Any) -> Any:
    viewed = getattr(aten, op.overloadpacket.__name__.removesuffix("_"))(x, *args)
    if not isinstance(viewed, AnyPart):  # the cut dimension had one entry, and is gone
        if not viewed.ndim:
            return NotImplemented
        cut = x.cut.peers.even(len(viewed))
        viewed = AnyPart(cut.own(viewed.values_of_whole(), 0), 0, cut)
    torch_compat.reshape_wrapper(x, viewed.shape, viewed.stride())
    x.piece, x.axis, x.cut = viewed.piece, viewed.axis, viewed.cut
    return x


@rule_for("expand")
def _expand(op: Any, x: AnyPart, shape: Sequence[int], **kwargs: Any) -> Any:
    axis = x.axis + len(shape) - x.ndim
    if shape[axis] not in (-1, x.cut.total):
        return NotImplemented
    return AnyPart(op(x.piece, _replaced(shape, axis, x.cut.size)), axis, x.cut)


@rule_for("repeat")
def _repeat(op: Any, x: AnyPart, counts: Sequence[int]) -> Any:
    axis = x.axis + len(counts) - x.ndim
    return AnyPart(op(x.piece, counts), axis, x.cut) if counts[axis] == 1 else NotImplemented


@rule_for("constant_pad_nd")
def _pad(op: Any, x: AnyPart, pads: Sequence[int], *args: Any) -> Any:
    own = 2 * (x.ndim - 1 - x.axis)
    return NotImplemented if any(pads[own : own + 2]) else AnyPart(op(x.piece, pads, *args), x.axis, x.cut)


@rule_for("tril triu tril_ triu_")
def _triangle(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(x, TokenPart) and (x.axis, x.cut.repeats) == (x.ndim - 2, 1) and "out" not in kwargs:
        return pointwise(op, x, torch_compat.arguments_of(op, (x, *args), kwargs)["diagonal"] + x.cut.start)
    return pointwise(op, x, *args, **kwargs) if isinstance(x, AnyPart) and x.axis < x.ndim - 2 else NotImplemented


@rule_for("select_backward slice_backward unfold_backward")
def _into_zeros(op: Any, grad: AnyPart, shape: Sequence[int], dim: int, *args: Any) -> Any:
    dim %= len(shape)
    axis = grad.axis + (op.overloadpacket is aten.select_backward and dim <= grad.axis)
    if axis == dim and op.overloadpacket is aten.slice_backward and list(shape) == list(grad.shape):
        return AnyPart(grad.piece.clone(), axis, grad.cut)
    if axis == dim and op.overloadpacket is aten.slice_backward:
        return along_tokens.slice_backward(grad, shape[dim], *args)
    if axis == dim or axis >= len(shape):
        return NotImplemented
    return AnyPart(op(grad.piece, _replaced(shape, axis, grad.cut.size), dim, *args), axis, grad.cut)


@rule_for("stack")
def _stack(op: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lead = any_parts_in(tensors)[0]
    result = _on_pieces(op, (tensors, dim), {}, lambda _: lead.axis, lead.cut)
    return _wrap(result, lead.axis + (dim % (lead.ndim + 1) <= lead.axis), lead.cut)


# Operators along some dimensions

_MOVING = """slice select unbind split split_with_sizes unsafe_split unfold cat flip roll gather scatter scatter_
    scatter_add scatter_add_ scatter_reduce index_select index_add index_add_ index_copy index_copy_ index_fill
    index_fill_ slice_scatter"""
_COMPUTING = """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumsum_
    cumprod cummax cummin logcumsumexp sort topk kthvalue median mode argmax argmin logsumexp prod aminmax glu
    glu_backward linalg_cross linalg_vector_norm var_mean std_mean"""
COUPLING.update(getattr(aten, name) for name in f"{_COMPUTING} var std max min mm bmm addmm equal allclose".split())


@rule_for(f"{_MOVING} {_COMPUTING}")
def _along(op: Any, *args: Any, **kwargs: Any) -> Any:
    named = torch_compat.arguments_of(op, args, kwargs)
    lead = any_parts_in((args, kwargs))[0]
    axis, cut = lead.axis, lead.cut
    dims = _dims(lead, named.get("dim", named.get("dims", named.get("dimension"))))
    if op.overloadpacket is aten.slice and dims == [axis] and _takes_all(named, cut.total):
        return AnyPart(lead.piece[...], axis, cut)
    if dims == [axis] and cut.peers.by_tokens and cut.repeats == 1 and op.overloadpacket in along_tokens.RULES:
        return along_tokens.RULES[op.overloadpacket](lead, named)
    vectors = [named["index"]] if op.overloadpacket.__name__.startswith("index_") else []
    others = [tensor for tensor in tensors_in((args, kwargs)) if all(tensor is not vector for vector in vectors)]
    spanning = [tensor for tensor in others if tensor.ndim == lead.ndim]
    if axis in dims or any_parts_in(vectors) or any(tensor.shape[axis] != cut.total for tensor in spanning):
        return NotImplemented
    ids = set(map(id, spanning))
    result = _on_pieces(op, args, kwargs, lambda tensor: axis if id(tensor) in ids else None, cut)
    if result is NotImplemented or not tensors_in(result):
        return result
    dropped = tensors_in(result)[0].ndim < lead.ndim
    return _wrap(result, axis - dropped * sum(dim < axis for dim in dims), cut)


def _takes_all(named: dict[str, Any], length: int) -> bool:
    return slice(named["start"], named["end"], named["step"]).indices(length) == (0, length, 1)


# Operators that reduce the cut dimension


@rule_for("sum nansum mean count_nonzero")
def _sum(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    named = torch_compat.arguments_of(op, (x, *args), kwargs)
    if not isinstance(x, AnyPart) or "out" in named:
        return NotImplemented
    dims = _dims(x, named.get("dim"))
    if x.axis not in dims:
        return _along(op, x, *args, **kwargs)
    name = op.overloadpacket.__name__
    x.note(Crossing.COUPLES if x.is_floating_point() or x.is_complex() else Crossing.COUNTS, name)
    if op.overloadpacket is aten.count_nonzero:
        return x.cut.peers.add_up(op(x.piece, *args, **kwargs), name)
    dtype = named.get("dtype") or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    add = torch.nansum if op.overloadpacket is aten.nansum else torch.sum
    term = add(x.piece, dims, named.get("keepdim", False), dtype=precise(dtype))
    total = x.cut.peers.add_up(term, name)
    if op.overloadpacket is aten.mean:
        total = total / math.prod(x.shape[dim] for dim in dims)
    return total.to(dtype)


@rule_for("amax amin max min any all")
def _extreme(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """The extreme of the pieces' extremes."""
    named = torch_compat.arguments_of(op, (x, *args), kwargs)
    if "other" in named:
        return pointwise(op, x, *args, **kwargs)
    if not isinstance(x, AnyPart) or torch_compat.written_by(op, (x, *args), kwargs):
        return NotImplemented
    dims = _dims(x, named.get("dim"))
    if x.axis not in dims:
        return _along(op, x, *args, **kwargs)
    if (op.overloadpacket in (aten.max, aten.min) and "dim" in named) or not x.numel():  # those have indices too
        return NotImplemented
    name = op.overloadpacket.__name__
    x.note(Crossing.COUPLES if x.is_floating_point() else Crossing.COUNTS, name)
    reduce = {"max": torch.amax, "min": torch.amin}.get(name) or getattr(torch, name)
    piece = x.piece if x.cut.size else x.piece.new_zeros(_replaced(x.shape, x.axis, 1))
    own = reduce(piece, dims, keepdim=True).narrow(x.axis, 0, min(x.cut.size, 1))
    extremes = x.cut.peers.join(own, x.axis, tuple(min(size, 1) for size in x.cut.sizes), name)
    return op(extremes, *args, **kwargs)


@rule_for("var std")
def _variance(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    named = torch_compat.arguments_of(op, (x, *args), kwargs)
    if not isinstance(x, AnyPart) or "correction" not in named or "out" in named or x.is_complex():
        return NotImplemented
    dims = _dims(x, named["dim"])
    if x.axis not in dims:
        return _along(op, x, *args, **kwargs)
    wide = x.to(precise(x.dtype))
    squares = (wide - wide.mean(dims, keepdim=True)).square().sum(dims, named["keepdim"])
    correction = 1 if named["correction"] is None else named["correction"]
    variance = squares / max(math.prod(x.shape[dim] for dim in dims) - correction, 0)
    return (variance.sqrt() if op.overloadpacket is aten.std else variance).to(x.dtype)


def precise(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the pieces' terms are added up."""
    return torch.float32 if dtype in (torch.bfloat16, torch.float16) else dtype


def _dims(x: Tensor, dims: Any) -> list[int]:
    """None, and an empty list, stand for all."""
    given = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % x.ndim for dim in given]


def _replaced(shape: Sequence[int], axis: int, size: int) -> list[int]:
    return [*shape[:axis], size, *shape[axis + 1 :]]
