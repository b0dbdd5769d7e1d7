"""Logits that are not computed until their values are needed. A cross-entropy of them never needs all at once.

    hidden ─► `linear` ─► Logits ─► views, slices, casts ─► F.cross_entropy     forward
    hidden ◄─ in tiles ◄─ Slopes ◄─ their backward       ◄─ each token's weight  backward

Both are ordinary tensors to autograd. Any operator without a rule here gets their values.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.loss.tiled import Head, check_labels
from equishard.backends.torch.parts import AnyPart, Cut, shared, whole
from equishard.backends.torch.parts.part import Edge, Wrapper
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors
from equishard.layout import split

aten = torch.ops.aten

_TILE = 16384  # tokens whose hidden states are copied at a time
_WEIGHT, _LABEL, _TOKEN = range(3)
_RESHAPING = (aten.view, aten._unsafe_view, aten.reshape, aten._reshape_alias)
_SIGNATURE = inspect.signature(F.cross_entropy)


@dataclass(eq=False)
class _Product:
    """Copies of a head's operands, which outlast ZeRO's gather and the next update. `hidden` has all tokens."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    world: World
    head: Head

    def rows(self, tokens: Tensor) -> Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return F.linear(self.hidden[tokens], self.weight, self.bias)


@dataclass(eq=False)
class _Memory:
    """What a tensor of logits shares with its views: a row for each of `tokens`. `values` exist once they were read."""

    product: _Product
    tokens: Tensor
    values: Tensor | None = None


def linear(x: AnyPart, weight: Tensor, bias: Tensor | None, fused: bool) -> Tensor:
    """`F.linear` of a part of the tokens, as `Logits` with all tokens. Call it with subclasses unguarded."""
    peers = x.cut.peers
    operands = [x.bare(), *(tensor if tensor is None else shared(tensor, peers, False) for tensor in (weight, bias))]
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(x.device.type)
        operands = map_tensors(lambda tensor: tensor.to(dtype), operands)
    return _Linear.apply(x.cut, x.axis, Head(1.0, None, Group(), 0, len(weight), fused), *operands)


class Logits(Wrapper):
    """`form` is a meta tensor with its shape, strides and offset in `memory`."""

    memory: _Memory
    form: Tensor

    def __new__(cls, memory: _Memory, form: Tensor) -> "Logits":
        like = memory.product.hidden.new_empty(0, dtype=form.dtype)
        logits = torch_compat.make_wrapper(cls, like, form.shape, form.stride())
        logits.memory = memory
        logits.form = form
        return logits

    def tokens(self) -> tuple[Tensor, int] | None:
        """The token of each row, and the dimension of the vocabulary. None unless it has whole, unread rows."""
        size = len(self.memory.product.weight)
        dims = list(zip(self.form.shape, self.form.stride(), strict=True))
        if self.memory.values is not None or (size, 1) not in dims:
            return None
        axis = dims.index((size, 1))
        others = [(length, stride * (length > 1)) for length, stride in dims[:axis] + dims[axis + 1 :]]
        offset = int(self.form.storage_offset())
        if offset % size or any(stride % size for _, stride in others):
            return None
        shape, strides = [length for length, _ in others], [stride // size for _, stride in others]
        return self.memory.tokens.as_strided(shape, strides, offset // size), axis

    def values_of_whole(self) -> Tensor:
        """A few rows, such as the last token's, are computed alone."""
        found = self.tokens()
        if found is not None and 2 * found[0].numel() < len(self.memory.tokens):
            return self.memory.product.rows(found[0]).to(self.form.dtype).movedim(-1, found[1])
        return self.in_memory()

    def as_plain(self, operation: str) -> Tensor:
        return Edge.apply(self, lambda logits: _values(logits).clone(), _values)

    def in_memory(self) -> Tensor:
        memory, form = self.memory, self.form
        if memory.values is None:
            memory.values = memory.product.rows(memory.tokens).to(form.dtype)
        return memory.values.as_strided(form.shape, form.stride(), form.storage_offset())

    @classmethod
    def read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An array or an address shares the memory."""
        if func.__name__ in ("data_ptr", "untyped_storage", "storage", "__dlpack__"):
            return func(args[0].in_memory(), *args[1:], **kwargs)
        return super().read(func, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and set(types) <= {Logits, Tensor}:
            call = _SIGNATURE.bind(*args, **(kwargs or {}))
            call.apply_defaults()
            with torch_compat.unguarded():
                if (loss := _cross_entropy(call.arguments)) is not None:
                    return loss
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        x = args[0]
        with torch_compat.unguarded():
            if torch_compat.is_composite(op):
                return op.decompose(*args, **kwargs)
            if type(x) is Logits and (op.is_view or op is aten._unsafe_view.default) and op is not aten.view.dtype:
                return map_tensors(lambda form: Logits(x.memory, form), op(x.form, *args[1:], **kwargs))
            if type(x) is Logits and _is_plain_copy(op, x, kwargs) and (found := x.tokens()) is not None:
                form = op(x.form, **{key: kwargs[key] for key in kwargs.keys() & {"dtype", "memory_format"}})
                if form.is_contiguous() and found[1] == x.ndim - 1:
                    return Logits(_Memory(x.memory.product, found[0].flatten().clone()), form)
            written = torch_compat.written_by(op, args, kwargs)
            read = Logits.in_memory if written else Logits.values_of_whole
            given, named = map_tensors(read, (args, kwargs), Logits)
            result = op(*given, **named)
            return written[0] if written and isinstance(result, Tensor) else result


def _is_plain_copy(op: Any, x: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether it keeps the device, and every value."""
    dtype = kwargs.get("dtype") or x.dtype
    keeps = dtype.is_floating_point and (dtype == x.dtype or dtype.itemsize > x.dtype.itemsize)
    return op in (aten.clone.default, aten._to_copy.default) and keeps and kwargs.get("device") in (None, x.device)


def _values(tensor: Tensor) -> Tensor:
    return tensor.values_of_whole() if isinstance(tensor, Wrapper) else tensor


class Slopes(Wrapper):
    """A gradient of logits in which each row is weight × (softmax − the label's one-hot).

    `table` has the shape of the logits, but along `axis` a weight, a label and a token in the place of the vocabulary.
    """

    product: _Product
    table: Tensor
    axis: int

    def __new__(cls, product: _Product, table: Tensor, axis: int, dtype: torch.dtype) -> "Slopes":
        shape = (*table.shape[:axis], len(product.weight), *table.shape[axis + 1 :])
        strides = torch.empty(shape, device="meta").stride()
        slopes = torch_compat.make_wrapper(cls, table.new_empty(0, dtype=dtype), shape, strides)
        slopes.product = product
        slopes.table = table
        slopes.axis = axis
        return slopes

    def values_of_whole(self) -> Tensor:
        weights, labels, tokens = self.table.unbind(self.axis)
        logits = self.product.rows(tokens.long())
        slopes = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        slopes.scatter_add_(-1, labels.long()[..., None], slopes.new_full((*labels.shape, 1), -1))
        return slopes.mul_(weights[..., None]).to(self.dtype).movedim(-1, self.axis).contiguous()

    def as_plain(self, operation: str) -> Tensor:
        return self.values_of_whole()

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_compat.unguarded():
            x = args[0]
            if type(x) is Slopes and (moved := x.moved(op, args[1:], kwargs)) is not None:
                return Slopes(x.product, *moved, kwargs.get("dtype") or x.dtype)
            if any(type(tensor) is Slopes for tensor in torch_compat.written_by(op, args, kwargs)):
                raise RuntimeError("The gradient of tiled logits cannot be changed in place. Return a new one.")
            given, named = map_tensors(Slopes.values_of_whole, (args, kwargs), Slopes)
            return op(*given, **named)

    def moved(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, int] | None:
        """The table and the axis after `op`. None if its result has another form."""
        table, axis, kind = self.table, self.axis, op.overloadpacket
        is_last = axis == table.ndim - 1
        if kind in (aten.detach, aten.alias) or (kind is aten._to_copy and kwargs.get("device") in (None, self.device)):
            return table, axis
        if kind in (aten.mul, aten.div) and not kwargs and not getattr(args[0], "ndim", 0):
            scaled = table.clone()
            scaled.select(axis, _WEIGHT).copy_(op(table.select(axis, _WEIGHT), args[0]))
            return scaled, axis
        if kind in _RESHAPING and is_last and args[0][-1] == self.shape[-1]:
            return table.reshape(*args[0][:-1], 3), len(args[0]) - 1
        if kind in (aten.t, aten.transpose, aten.permute):
            marks = torch.empty([1 + (dim == axis) for dim in range(table.ndim)], device="meta")
            return op(table, *args), op(marks, *args).shape.index(2)
        if kind in (aten.slice_backward, aten.select_backward) and is_last:
            shape, dim, *where = args
            if dim % len(shape) < len(shape) - 1:
                return op(table, [*shape[:-1], 3], dim, *where), len(shape) - 1
            if list(shape) == list(self.shape):
                return table, axis
        return None


class _Linear(torch.autograd.Function):
    """Each sequence rank computes the gradients for its own tokens."""

    @staticmethod
    def forward(ctx: Any, cut: Cut, axis: int, head: Head, piece: Tensor, weight: Tensor, bias: Any) -> Tensor:
        hidden = cut.join(piece, axis, "the head")
        copies = hidden.flatten(0, -2), weight.clone(), bias if bias is None else bias.clone()
        ctx.save_for_backward(*copies)
        ctx.settings = cut, axis, head, hidden.shape[:-1]
        memory = _Memory(_Product(*copies, cut.peers.world, head), torch.arange(len(copies[0]), device=piece.device))
        return Logits(memory, torch.empty(*hidden.shape[:-1], len(weight), dtype=piece.dtype, device="meta"))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cut, axis, head, shape = ctx.settings
        hidden, weight, bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise RuntimeError("A head on split tokens has no second derivative. Use sequence=1 and no fpdt.")
        ranks = cut.peers.group.size
        tokens = cut.own(torch.arange(len(hidden), device=hidden.device).view(shape), axis)
        precise = torch.promote_types(weight.dtype, torch.float32)
        wanted = zip((weight, bias), ctx.needs_input_grad[4:], strict=True)
        sums = [torch.zeros_like(tensor, dtype=precise) if needed else None for tensor, needed in wanted]
        is_tiled = type(grad) is Slopes and grad.axis == grad.ndim - 1
        rows = (grad.table if is_tiled else _values(grad)).flatten(0, -2)  # type: ignore[attr-defined]
        grad_hidden = hidden.new_empty(tokens.numel(), hidden.shape[-1])
        for own, target in zip(tokens.flatten().split(_TILE), grad_hidden.split(_TILE), strict=True):
            if is_tiled and len(own):
                weights, labels = rows[own, _WEIGHT] * ranks, rows[own, _LABEL].long()
                operands = hidden[own], weight, bias, labels.masked_fill(weights == 0, -100)
                target.copy_(head.run(operands, weights.to(precise), sums)[1])
            elif len(own):
                target.copy_(_dense_backward(rows[own] * ranks, hidden[own], weight, sums))
        return None, None, None, grad_hidden.view(*tokens.shape, hidden.shape[-1]), *sums


def _dense_backward(grad: Tensor, hidden: Tensor, weight: Tensor, sums: list[Tensor | None]) -> Tensor:
    if sums[0] is not None:
        sums[0] += grad.T @ hidden
    if sums[1] is not None:
        sums[1] += grad.sum(0)
    return grad @ weight


def _cross_entropy(given: dict[str, Any]) -> Tensor | None:
    """None for a form that needs the values."""
    logits, target = given["input"], given["target"]
    plain = all(given[name] is None for name in ("weight", "size_average", "reduce")) and not given["label_smoothing"]
    found = logits.tokens() if plain and type(logits) is Logits and target.dtype == torch.int64 else None
    if found is None or found[1] != min(logits.ndim - 1, 1) or found[0].shape != target.shape:
        return None
    if given["reduction"] not in ("none", "sum", "mean"):
        return None
    counted = target != given["ignore_index"]
    labels = whole(target).masked_fill(~counted, -100)
    check_labels(labels, logits.shape[found[1]])
    losses = _Losses.apply(logits, found, labels, torch.is_grad_enabled() and logits.requires_grad)
    if given["reduction"] != "none":
        losses = losses.sum() / (counted.sum() if given["reduction"] == "mean" else 1)
    return losses if torch.is_autocast_enabled(logits.device.type) else losses.to(logits.dtype)


class _Losses(torch.autograd.Function):
    """With `together` the sequence ranks divide the rows. A loss without a gradient may be one rank's alone."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, found: tuple[Tensor, int], labels: Tensor, together: bool) -> Tensor:
        product = logits.memory.product
        tokens, ctx.axis = found
        ctx.save_for_backward(tokens, labels, product.hidden, product.weight, product.bias)
        ctx.settings = product.world, product.head
        ctx.dtype = logits.dtype
        group = product.world.sequence if together else Group()
        if group.size > 1:
            product.world.control.meet("a cross-entropy of the model's logits (on one rank alone, detach them)")
        runs = split(labels.numel(), group.size)
        own = slice(runs[group.rank].start, runs[group.rank].stop)
        precise = torch.promote_types(product.weight.dtype, torch.float32)
        terms = [
            product.head.run((product.hidden[some], product.weight, product.bias, targets))[0]
            for some, targets in zip(
                tokens.flatten()[own].split(_TILE), labels.flatten()[own].split(_TILE), strict=True
            )
            if len(some)
        ]
        losses = torch.cat(terms) if terms else product.weight.new_empty(0, dtype=precise)
        if group.size > 1 and labels.numel():
            losses = collectives.join(losses, 0, group, list(map(len, runs)))
        return losses.view(labels.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        tokens, labels, hidden, weight, bias = ctx.saved_tensors
        columns = _values(grad).masked_fill(labels < 0, 0), labels.clamp(min=0), tokens
        table = torch.stack([column.double() for column in columns], ctx.axis)
        return Slopes(_Product(hidden, weight, bias, *ctx.settings), table, ctx.axis, ctx.dtype), None, None, None
