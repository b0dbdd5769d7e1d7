"""Rules for torch's layers and products, above autograd. Each runs its function on the bare piece."""

import collections
import contextlib
import inspect
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from equishard.backends.torch.comm.collectives import LinearMap
from equishard.backends.torch.parts.edges import Rows, add_up, any_parts_in
from equishard.backends.torch.parts.operators import precise
from equishard.backends.torch.parts.part import FUNCTION_RULES, AnyPart, Rule
from equishard.backends.torch.parts.watch import Crossing, Length
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.randomness import side_stream
from equishard.backends.torch.utils.trees import map_tensors


def rule_for(names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the functions of these names in torch, in torch.nn.functional, and of a tensor."""

    def register(rule: Rule) -> Rule:
        for name in names.split():
            functions = [getattr(home, name) for home in (torch, F, Tensor) if hasattr(home, name)]
            FUNCTION_RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def dropout_stream(x: AnyPart, rate: float) -> contextlib.AbstractContextManager[Any]:
    """Each piece draws its masks from a stream of its own."""
    return side_stream(x.device, x.cut.peers.index) if rate else contextlib.nullcontext()


# The length of the cut dimension


def _shape(func: Any, x: AnyPart, dim: int | None = None) -> Any:
    if x.watch is None or not x.watch.frames:
        return NotImplemented
    x.watch.frames[-1].read_length = True
    pieces = tuple(sorted(set(x.cut.sizes) - {0}))
    shape = torch.Size([*x.shape[: x.axis], Length(x.cut.total, pieces, x.watch), *x.shape[x.axis + 1 :]])
    if func.__name__ in ("numel", "nelement"):
        return math.prod(shape)
    return shape if dim is None else shape[dim]


FUNCTION_RULES[Tensor.shape.__get__] = _shape  # type: ignore[attr-defined]
rule_for("size numel nelement")(_shape)


@rule_for("__len__")
def _len(func: Any, x: AnyPart) -> Any:
    if x.axis == 0 and x.watch is not None:
        x.watch.note(Crossing.MOVES, "len()")
    return NotImplemented


# Autograd


@rule_for("register_hook retain_grad")
def _hook(func: Any, x: AnyPart, hook: Any = None) -> Any:
    """A micro-batch's backward cannot show a hook the other rows' gradients."""
    if (getattr(hook, "__module__", None) or "").startswith("equishard.backends."):
        return NotImplemented
    if getattr(hook, "piecewise", False):
        if x.cut.peers.in_turns and not torch.is_grad_enabled():  # a pass that only counts
            return RemovableHandle(collections.OrderedDict())
    else:
        x.cut.peers.require_ranks("a tensor hook")
    if x.watch is not None:
        x.watch.note(Crossing.COUPLES, "a tensor hook")
    return NotImplemented


def _differentiate(func: Any, *args: Any, **kwargs: Any) -> Any:
    """With edges in the place of the parts, torch does not come back here."""
    given = inspect.signature(func).bind(*args, **kwargs).arguments
    if func is Tensor.backward:
        func = torch.autograd.backward
        given |= {"tensors": given.pop("self"), "grad_tensors": given.pop("gradient", None)}
    roots, seeds = ("outputs", "grad_outputs") if func is torch.autograd.grad else ("tensors", "grad_tensors")
    for part in any_parts_in(given):
        part.note(Crossing.COUPLES, "a gradient")
        if torch_compat.backward_pass() is None:
            part.cut.peers.require_ranks("a gradient")
    starts = _as_tuple(given[roots])
    gradients = _as_tuple(given.get(seeds)) if given.get(seeds) is not None else [None] * len(starts)
    for start, gradient in zip(starts, gradients, strict=True):
        if gradient is None and isinstance(start, AnyPart) and start.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
    given[seeds] = [
        torch.ones_like(start) if gradient is None and isinstance(start, AnyPart) else gradient
        for start, gradient in zip(starts, gradients, strict=True)
    ]
    given[roots] = map_tensors(torch_compat.gradient_edge, starts, AnyPart)
    inputs = () if given.get("inputs") is None else _as_tuple(given["inputs"])
    if inputs:
        given["inputs"] = map_tensors(torch_compat.gradient_edge, inputs, AnyPart)
    if not given.pop("materialize_grads", False):
        return func(**given)
    found = func(**(given | {"allow_unused": True}))
    return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found, strict=True))


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return (values,) if isinstance(values, Tensor | torch.autograd.graph.GradientEdge) else tuple(values)


FUNCTION_RULES.update(dict.fromkeys((Tensor.backward, torch.autograd.backward, torch.autograd.grad), _differentiate))


# Sums


@rule_for("sum mean")
def total(func: Any, input: Any, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    """Below autograd, the backward of a mean would make a gradient with all rows."""
    x = input
    if not isinstance(x, AnyPart) or not x.is_floating_point() or named.keys() - {"dtype"}:
        return NotImplemented
    dims = [one % x.ndim for one in ([dim] if isinstance(dim, int) else dim or range(x.ndim))]
    if x.axis not in dims:
        return NotImplemented
    dtype = named.get("dtype") or x.dtype
    peers = x.cut.peers
    piece = x.bare()
    result = add_up(piece.sum(dims, keepdim, dtype=precise(dtype)), peers, x.watch)
    if func.__name__ == "mean":
        count: Any = math.prod(x.shape[one] for one in dims)
        if peers.own_shapes:
            count = sum(peers.exchange(math.prod(piece.shape[one] for one in dims), "mean"))
        result = result / count
    return result.to(dtype)


# Products


def _by_labels(run: Callable[..., Tensor], operands: Sequence[Tensor], labels: Sequence[str], out: str) -> Any:
    """A product whose operands' dimensions have `labels`, as in einsum. The first part decides the cut."""
    lead, letter = next(
        (tensor, label[tensor.axis])
        for tensor, label in zip(operands, labels, strict=True)
        if isinstance(tensor, AnyPart)
    )
    places = [label.find(letter) for label in labels]
    spread = any(at >= 0 and tensor.shape[at] > lead.cut.total for tensor, at in zip(operands, places, strict=True))
    if spread or any(label.count(letter) > 1 for label in labels):
        return NotImplemented
    rows = Rows(lead, operands)
    pieces = [rows.share(x) if at < 0 else rows.take(x, at) for x, at in zip(operands, places, strict=True)]
    result = rows.run(run, *pieces)
    if letter in out:
        return rows.give(result, out.index(letter))
    return add_up(result.to(precise(result.dtype)), lead.cut.peers, rows.watch).to(result.dtype)


@rule_for("matmul __matmul__ mm bmm mv")
def _matmul(func: Any, *operands: Tensor, **named: Any) -> Any:
    if named or len(operands) != 2:
        return NotImplemented
    a, b = operands
    batch = string.ascii_uppercase[: max(a.ndim, b.ndim, 2) - 2]
    left = "k" if a.ndim == 1 else batch[len(batch) - (a.ndim - 2) :] + "mk"
    right = "k" if b.ndim == 1 else batch[len(batch) - (b.ndim - 2) :] + "kn"
    return _by_labels(func, operands, [left, right], batch + "m" * (a.ndim > 1) + "n" * (b.ndim > 1))


@rule_for("addmm baddbmm")
def _add_product(func: Any, *operands: Tensor, **named: Any) -> Any:
    if len(operands) != 3 or "out" in named or not isinstance(operands[1], AnyPart):
        return NotImplemented
    bias, a, _ = operands
    labels = ["bmk", "bkn", "bmn"] if a.ndim == 3 else ["mk", "kn", "mn"]
    if isinstance(a, AnyPart) and a.axis == a.ndim - 1:
        return NotImplemented
    labels, out = [labels[0], labels[1], labels[2][a.ndim - bias.ndim :]], labels[2]
    return _by_labels(lambda x, y, z: func(z, x, y, **named), [*operands[1:], bias], labels, out)


@rule_for("einsum")
def _einsum(func: Any, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and not isinstance(operands[0], Tensor) else operands
    if not isinstance(equation, str) or "->" not in equation:
        return NotImplemented
    given, _, out = equation.replace(" ", "").partition("->")
    labels = given.split(",")
    widths = [tensor.ndim - len(label.replace("...", "")) for tensor, label in zip(operands, labels, strict=True)]
    dots = string.digits[: max(widths)]
    labels = [label.replace("...", dots[len(dots) - width :]) for label, width in zip(labels, widths, strict=True)]
    return _by_labels(lambda *pieces: func(equation, *pieces), operands, labels, out.replace("...", dots))


# Layers


def _layer(func: Any, args: Any, kwargs: dict[str, Any], keeps: Callable[[AnyPart], bool], rate: float = 0) -> Any:
    """A function of one tensor with rows, and of weights. `keeps` says whether it leaves that part's cut alone."""
    x, *others = args or (kwargs.pop("input", None),)
    if not isinstance(x, AnyPart) or not keeps(x) or any_parts_in((others, kwargs)):
        return NotImplemented
    rows = Rows(x, ())
    others, kwargs = rows.share((others, kwargs))
    with dropout_stream(x, rate):
        return rows.give(rows.run(func, rows.take(x, x.axis), *others, **kwargs), x.axis)


def _argument(args: Sequence[Any], kwargs: dict[str, Any], place: int, name: str, default: Any = None) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


@rule_for("linear")
def _linear(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda x: x.axis < x.ndim - 1)


@rule_for("layer_norm rms_norm")
def _norm(func: Any, *args: Any, **kwargs: Any) -> Any:
    shape = _argument(args, kwargs, 1, "normalized_shape")
    return _layer(func, args, kwargs, lambda x: x.axis < x.ndim - len(shape))


@rule_for("embedding")
def _embedding(func: Any, *args: Any, **kwargs: Any) -> Any:
    alone = kwargs.get("max_norm") is None and not kwargs.get("scale_grad_by_freq")
    return _layer(func, args, kwargs, lambda _: func is F.embedding and alone)


@rule_for("one_hot")
def _one_hot(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda _: _argument(args, kwargs, 1, "num_classes", -1) > 0)


@rule_for("pad")
def _pad(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda x: x.axis < x.ndim - len(_argument(args, kwargs, 1, "pad")) // 2)


@rule_for("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda x: x.axis == 0 and x.ndim == _argument(args, kwargs, 1, "weight").ndim)


@rule_for(" ".join(f"{kind}_pool{n}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for n in (1, 2, 3)))
@rule_for("interpolate group_norm local_response_norm prelu")
def _first_dimension_is_rows(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda x: x.axis == 0 and x.ndim > 1)


@rule_for("pixel_shuffle pixel_unshuffle")
def _shuffle(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _layer(func, args, kwargs, lambda x: x.axis < x.ndim - 3)


@rule_for("instance_norm")
def _instance_norm(func: Any, *args: Any, **kwargs: Any) -> Any:
    alone = func is F.instance_norm and _argument(args, kwargs, 1, "running_mean") is None
    return _layer(func, args, kwargs, lambda x: x.axis == 0 and alone)


@rule_for("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def _dropout(func: Any, *args: Any, **kwargs: Any) -> Any:
    if func is not getattr(F, func.__name__, None):
        return NotImplemented
    x = args[0]
    rate = kwargs["p"] * kwargs["training"]
    if not rate:
        return x
    result = _layer(func, args, kwargs | {"inplace": False}, lambda x: x.axis == 0 or func is F.dropout, rate)
    return x.copy_(result) if kwargs["inplace"] and result is not NotImplemented else result


@rule_for("scaled_dot_product_attention")
def _attention(
    func: Any, query: Any, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **named: Any
) -> Any:
    if not isinstance(query, AnyPart) or query.axis or query.ndim < 3 or not query.ndim == key.ndim == value.ndim:
        return NotImplemented
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        return NotImplemented
    rows = Rows(query, (key, value, attn_mask))
    has_rows = attn_mask is not None and attn_mask.ndim == query.ndim
    mask = rows.take(attn_mask, 0) if has_rows else rows.share(attn_mask)
    with dropout_stream(query, _argument(args, named, 0, "dropout_p", 0)):
        return rows.give(rows.run(func, *rows.take([query, key, value], 0), mask, *args, **named), 0)


@rule_for("multi_head_attention_forward")
def _multi_head(func: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(func).bind(*args, **kwargs).arguments
    query, mask = given["query"], given.get("attn_mask")
    if not isinstance(query, AnyPart) or (query.ndim, query.axis) != (3, 1) or given.get("static_k") is not None:
        return NotImplemented
    rows = Rows(query, given)
    taken = {id(given[name]): rows.take(given[name], 1) for name in ("query", "key", "value")}
    pieces = {name: taken[id(given[name])] for name in ("query", "key", "value")}
    pieces["key_padding_mask"] = rows.take(given.get("key_padding_mask"), 0)
    if mask is not None and mask.ndim == 3:
        pieces["attn_mask"] = rows.take(mask, 0)
    others = rows.share({name: value for name, value in given.items() if name not in pieces})
    with dropout_stream(query, given["dropout_p"]):
        result, weights = func(**pieces, **others)
    return rows.give(result, 1), rows.give(weights, 0)


@rule_for("lstm gru rnn_tanh rnn_relu")
def _recurrent(func: Any, x: Any, state: Any, weights: Any, *settings: Any) -> Any:
    packed = not isinstance(settings[0], bool)
    if packed or not isinstance(x, AnyPart) or x.axis != (0 if settings[-1] else 1):  # the last setting is batch_first
        return NotImplemented
    rows = Rows(x, state)
    with dropout_stream(x, settings[2]):
        result, *states = func(rows.take(x, x.axis), rows.take(state, 1), rows.share(weights), *settings)
    return rows.give(result, x.axis), *rows.give(states, 1)


@rule_for("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(func: Any, x: Any, state: Any, *weights: Any) -> Any:
    if not isinstance(x, AnyPart) or x.axis:
        return NotImplemented
    rows = Rows(x, state)
    return rows.give(func(rows.take(x, 0), rows.take(state, 0), *rows.share(weights)), 0)


@rule_for("batch_norm")
def _batch_norm(func: Any, *args: Any, **kwargs: Any) -> Any:
    if func is not F.batch_norm or not isinstance(x := args[0], AnyPart) or x.axis == 1 or x.ndim < 2:
        return NotImplemented
    if not kwargs["training"]:
        return _layer(func, args, kwargs, lambda _: True)
    x.note(Crossing.COUPLES, "batch norm")
    peers = x.cut.peers
    peers.require_ranks("batch norm")
    rows = Rows(x, ())

    def over_ranks(term: Tensor) -> Tensor:
        """Each rank goes on with its own rows, so the backward is a sum too."""
        add = lambda tensor: peers.add_up(tensor, "batch norm")  # noqa: E731
        return LinearMap.apply(term, add, add)

    others = [0, *range(2, x.ndim)]
    channel = [-1] + [1] * (x.ndim - 2)
    piece = x.bare().to(precise(x.dtype))
    sums = over_ranks(torch.cat([piece.sum(others), piece.new_full((1,), piece.numel() // piece.shape[1])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = piece - mean.view(channel)
    variance = over_ranks(centred.square().sum(others)) / count
    running_mean, running_var = args[1:3]
    if running_mean is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), kwargs["momentum"])
            running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), kwargs["momentum"])
    result = centred * torch.rsqrt(variance + kwargs["eps"]).view(channel)
    weight, bias = rows.share((kwargs["weight"], kwargs["bias"]))
    if weight is not None:
        result = result * weight.view(channel)
    if bias is not None:
        result = result + bias.view(channel)
    return rows.give(result.to(x.dtype), x.axis)
