"""Makes a model's modules compute with their slices: Megatron's f and g, or their sequence-split forms."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard import rules
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.parts import local
from equishard.backends.torch.quantized.modules import PackedLinear
from equishard.backends.torch.tensor import layers
from equishard.backends.torch.tensor.features import Features
from equishard.backends.torch.tensor.overlap import Overlap
from equishard.backends.torch.tensor.own_heads import HeadLayout, OwnHeads
from equishard.backends.torch.tensor.placing import Attention, Linear, Placing
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import SideStream, side_stream
from equishard.backends.torch.utils.trees import first_tensor, map_tensors
from equishard.errors import EquishardError
from equishard.layout import Placement
from equishard.plan import Plan

Forward = Callable[..., Any]


@dataclass
class _Region:
    """One call of a module that holds column layers."""

    stream: SideStream | None  # for dropout between the column and the row layers, which must differ by rank
    module: nn.Module | None = None
    entered: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # so that q, k and v share one collective
    inside: bool = False  # True if all that it computes on has been entered
    split_by: str | None = None  # the column layer that ran last, until a row layer has

    def split(self, layer: str | None) -> None:
        self.split_by = layer
        if self.stream is not None:
            self.stream.switch(layer is not None)


class TensorSplit:
    """`blocks` are the decoder's blocks if norms and residuals are to be split by token."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        group: Group,
        patches: Patches,
        device: torch.device,
        blocks: list[nn.Module],
        replicated: Mapping[str, str],
    ) -> None:
        self.model, self.group, self.patches, self.device = model, group, patches, device
        self.placing = placing = Placing(model, plan, group.size, replicated, tolerant=True)
        self.placements = placing.placements
        self.by_token = bool(blocks)
        self.lay_out_heads(HeadLayout.GUESSED)
        self.overlap = Overlap(group)
        self._regions: list[_Region] = []
        self._columns: dict[nn.Module | None, list[nn.Module]] = {}  # of the regions that overlap
        parents = {}
        overlapping = self._find_overlapping() if device.type == "cuda" and not blocks else {}
        styled = {placing.modules[name]: (name, style) for name, style in placing.styles.items()}
        for module, (name, style) in styled.items():
            if style in rules.COLUMN_STYLES:
                self._column(module, name)
                parents[placing.modules[name.rpartition(".")[0]]] = placing.attention.get(name)
            elif style in rules.ROW_STYLES:
                self._row(module, name)
            elif style == "vocabulary":
                self._vocabulary(module)
            elif style == "experts":
                patches.wrap(module, functools.partial(self._experts, module))
            elif style == "across":
                self._across(module, name)
            elif style == "mixer":
                for attribute, length in placing.mixers[name].attributes(group.rank).items():
                    patches.set(module, attribute, length)
                for convolution in (child for child in module.children() if isinstance(child, nn.Conv1d)):
                    channels = self.placements[id(convolution.weight)].local_shape(
                        convolution.weight.shape, group.rank
                    )[0]
                    for attribute in ("groups", "in_channels", "out_channels"):
                        patches.set(convolution, attribute, channels)
        for parent, attention in parents.items():
            whole_counts = self._count_heads(attention) if attention and not attention.keeps_all_heads else []
            if attention is not None and attention.may_keep_all_heads:
                patches.wrap(parent, functools.partial(self._with_own_heads, attention, whole_counts))
            if not hasattr(type(parent), "gradient_checkpointing"):
                # A block's own checkpointing would replay its forward without this wrapper.
                latent = any(
                    styled.get(child, ("", ""))[1] == "partial" and Linear.of(child) for child in parent.children()
                )
                patches.wrap(parent, functools.partial(self._region, parent, attention is not None, latent))
        for block, (feed_forward, rows) in overlapping.items():
            patches.wrap(feed_forward, self.overlap.feed_forward)
            patches.wrap(block, functools.partial(self.overlap.block, rows))
        for block in blocks:
            for name, parameter in block.named_parameters():
                if id(parameter) not in self.placements:
                    if not parameter.ndim:
                        raise EquishardError(
                            f"sequence_split cannot sum the gradient of the scalar {name}. Turn it off."
                        )
                    placing.whole_but_partial(name, parameter)
            patches.wrap(block, functools.partial(self._token_block, block is blocks[0], block is blocks[-1]))

    def lay_out_heads(self, layout: HeadLayout) -> None:
        """The weights are cut alike under each layout, so a later one can still be taken."""
        placing, self.head_layout = self.placing, layout
        for attention in placing.attention.values():
            attention.keeps_all_heads |= attention.may_keep_all_heads and layout is not HeadLayout.GUESSED

        def features(layer: str) -> Features:
            return Features(placing, layer, self.group, self.device)

        layers = [name for name in placing.attention if name in placing.ranges]
        orders = {name: placing.expansion(name, self.group.rank) for name in layers}
        norms = [name for name, style in placing.styles.items() if style == "across"]
        self._expansions = {name: torch.tensor(order, device=self.device) for name, order in orders.items() if order}
        self._among_zeros = {name: features(name) for name in layers if placing.attention[name].keeps_all_heads}
        self._of_norms = {name: features(placing.layer_of_norm(name)) for name in norms}

    @property
    def joins_heads(self) -> bool:
        return self.head_layout is HeadLayout.JOINED

    def _find_overlapping(self) -> dict[nn.Module, tuple[nn.Module, list[nn.Module]]]:
        """The stock blocks of one attention, one fused feed-forward and norms. Each has the second, and its rows."""
        placing, found = self.placing, {}
        for path, block in find_blocks(self.model):
            holders = {name: child for name, child in block.named_children() if next(child.children(), None)}
            gated = [child for child in holders.values() if hasattr(child.forward, "projections")]
            layers = {
                f"{path}.{name}.{key}": (holder, child)
                for name, holder in holders.items()
                for key, child in holder.named_children()
                if Linear.of(child)
            }
            rows = [name for name in layers if placing.styles.get(name) in rules.ROW_STYLES]
            columns = [name for name in layers if placing.styles.get(name) in rules.COLUMN_STYLES]
            is_usual = (len(holders), len(gated), len(rows), len(columns)) == (2, 1, 2, len(layers) - 2)
            if not (is_usual and hf_compat.is_stock(block)) or not self._among_zeros.keys().isdisjoint(layers):
                continue
            found[block] = gated[0], [layers[name][1] for name in rows]
            for name, (holder, layer) in layers.items():
                self._columns.setdefault(holder, []).extend([layer] if name in columns else [])
                if type(layer) is nn.Linear:
                    self.patches.set(layer, "forward", functools.partial(self.overlap.linear, layer, name in columns))
        return found

    def sum_copies(self) -> None:
        """Add up the gradients of what several ranks hold and use differently. Call it once parameters are cut."""
        placing = self.placing
        modules = [one.module for one in placing.attention.values() if one.may_keep_all_heads]
        in_layers = {id(p) for name in placing.ranges for p in placing.modules[name].parameters()}
        between_layers = {id(p) for module in modules for p in module.parameters()} - in_layers
        for parameter in self.model.parameters():
            placement = self.placements.get(id(parameter))
            if placement and (shared := _shared_runs(placement)):
                hook = functools.partial(sum_shared, placement, shared, self.group)
                if id(parameter) in between_layers:
                    hook = functools.partial(_unless_heads_are_joined, weakref.ref(self), hook)
                self.patches.hook_gradient(parameter, Tensor.register_hook, hook)

    def rows(self, module: Any) -> range | None:
        """This rank's token ids, if `module` is split by vocabulary."""
        placement = self.placements.get(id(module.weight))
        return placement.ranges[self.group.rank][0] if placement else None

    def _region(
        self, module: nn.Module, attends: bool, latent: bool, inner: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A `latent` module has whole layers before its column layers, as MLA does. It is entered before those."""
        own = module.training and not self.by_token
        self._regions.append(_Region(SideStream(self.device, self.group.rank) if own else None, module))
        try:
            if latent or (attends and self.by_token):  # attention reads its number of tokens from its input
                args, kwargs = first_tensor(self._enter, args, kwargs)
                self._regions[-1].inside = latent
            return inner(*args, **kwargs)
        finally:
            if (stream := self._regions.pop().stream) is not None:
                stream.close()

    def _with_own_heads(
        self,
        attention: Attention,
        whole_counts: list[tuple[Any, str, Any]],
        inner: Forward,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not attention.keeps_all_heads:
            return inner(*args, **kwargs)
        skipping = contextlib.nullcontext() if self.joins_heads else OwnHeads(attention.heads, self.group.rank)
        with temporarily(whole_counts), skipping:
            return inner(*args, **kwargs)

    @property
    def split_by(self) -> str | None:
        """The column layer whose features the running code holds. None while its activations are whole."""
        return self._current().split_by

    def _current(self) -> _Region:
        return self._regions[-1] if self._regions else _Region(None)

    def _enter(self, x: Tensor) -> Tensor:
        region = self._current()
        if region.inside:
            return x
        for given, entered in region.entered:
            if x is given or x is entered:
                return entered
        if self.overlap.active:
            entered = self.overlap.enter(x, self._columns.get(region.module, ()))
        elif self.by_token:
            entered = collectives.all_gather(x, -2, self.group)
        else:
            entered = collectives.replicate(x, self.group)
        region.entered.append((x, entered))
        return entered

    def _leave(self, x: Tensor) -> Tensor:
        return collectives.reduce_scatter(x, -2, self.group) if self.by_token else collectives.all_reduce(x, self.group)

    def _column(self, module: nn.Module, name: str) -> None:
        layer = Linear.of(module)
        assert layer is not None
        if layer.transposed:
            self.patches.set(layer.base, "nf", sum(map(len, self.placing.ranges[name][self.group.rank])))

        def forward(inner: Forward, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            features, padding = self._expansions.get(name), self._among_zeros.get(name)
            self._current().split(None)
            y = inner(self._enter(x), *args, **kwargs)
            self._current().split(None if padding is not None and self.joins_heads else name)
            y = y if features is None else y.index_select(-1, features)
            if padding is None:
                return y
            return padding.join(padding.spread(y)) if self.joins_heads else padding.spread(y)

        self.patches.wrap(module, forward)

    def _across(self, norm: nn.Module, name: str) -> None:
        def forward(inner: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
            features = self._of_norms[name]
            if features.among_zeros and self.joins_heads:
                return inner(*args, **kwargs)
            args, kwargs = map_tensors(lambda x: collectives.replicate(features.join(x), self.group), (args, kwargs))
            whole = inner(*args, **kwargs)
            return whole if features.among_zeros else whole.index_select(-1, features.own)

        self.patches.wrap(norm, forward)

    def _row(self, module: nn.Module, name: str) -> None:
        layer = Linear.of(module)
        assert layer is not None
        base = layer.base
        if isinstance(base, PackedLinear):
            self.patches.set(base, "forward", base.product)
        elif base.bias is not None and not self.patches.is_outermost(base, "forward"):
            self.patches.set(base, "forward", lambda x: F.linear(x, base.weight.T if layer.transposed else base.weight))

        def forward(inner: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
            if (padding := self._among_zeros.get(name)) is not None:
                if self.joins_heads:
                    args, kwargs = map_tensors(lambda x: collectives.replicate(x, self.group), (args, kwargs))
                args, kwargs = map_tensors(lambda x: x.index_select(-1, padding.own), (args, kwargs))
            y = inner(*args, **kwargs)
            self._current().split(None)
            if self.overlap.active:
                return self.overlap.leave(y, base.bias)
            return layers.add_bias(self._leave(y), base.bias)

        self.patches.wrap(module, forward)

    def _vocabulary(self, module: Any) -> None:
        ranges = [held[0] for held in self.placements[id(module.weight)].ranges]
        rows, size = ranges[self.group.rank], ranges[-1].stop

        def embed(inner: Forward, ids: Tensor) -> Tensor:
            own = local(ids)
            torch_compat.require(((own >= 0) & (own < size)).all(), f"A token id is outside the vocabulary of {size}.")
            return layers.look_up(inner, ids, rows, self.group)

        def head(inner: Forward, x: Tensor) -> Tensor:
            logits = inner(collectives.replicate(x, self.group))
            return collectives.gather(logits, -1, self.group, [len(run) for run in ranges])

        if isinstance(module, nn.Embedding):
            padding = module.padding_idx
            self.patches.set(
                module, "padding_idx", rows.index(padding) if padding is not None and padding in rows else None
            )
        self.patches.wrap(module, embed if isinstance(module, nn.Embedding) else head)

    def _experts(self, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
        def enter(x: Tensor) -> Tensor:
            if x.is_floating_point():
                return self._enter(x)
            return collectives.gather(x, -2, self.group) if self.by_token else x

        args, kwargs = map_tensors(enter, (args, kwargs))
        bias = getattr(module, "down_proj_bias", None)  # every rank adds it, and their results are summed
        with temporarily([] if bias is None else [(module, "down_proj_bias", bias / self.group.size)]):
            return self._leave(inner(*args, **kwargs))

    def _count_heads(self, attention: Attention) -> list[tuple[Any, str, Any]]:
        """Makes its attributes count this rank's heads. Returns their old values, as `temporarily` takes them."""
        own, module = attention.heads[self.group.rank], attention.module
        before = dict(vars(module))
        heads, key_value = len(own.query), len(own.expand)
        counts = {
            "heads": heads,
            "key_value_heads": key_value,
            "groups": heads // key_value,
            "width": heads * attention.size,
        }
        config = copy.copy(vars(module).get("config"))
        if config is not None:
            self.patches.set(module, "config", config)
        for kind, names in rules.ATTENTION_ATTRIBUTES.items():
            for name in names:
                if name in vars(module):
                    self.patches.set(module, name, counts[kind])
                if config is not None and name in vars(config):
                    vars(config)[name] = counts[kind]
        return [(module, name, value) for name, value in before.items() if vars(module)[name] is not value]

    def _token_block(self, first: bool, last: bool, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        def scatter(hidden: Tensor) -> Tensor:
            if hidden.shape[1] % self.group.size:
                raise EquishardError("With sequence_split, call the whole model: it pads the tokens to an even split.")
            return collectives.scatter(hidden, 1, self.group)

        if not self.by_token:
            return inner(*args, **kwargs)
        if first:
            args, kwargs = first_tensor(scatter, args, kwargs)
        with side_stream(self.device, self.group.rank):
            hidden = inner(*args, **kwargs)
        if last and isinstance(hidden, tuple):
            return collectives.gather(hidden[0], 1, self.group), *hidden[1:]
        return collectives.gather(hidden, 1, self.group) if last else hidden


def _unless_heads_are_joined(split: weakref.ref[TensorSplit], hook: Forward, grad: Tensor | None) -> Tensor | None:
    """Every rank then has the whole gradient already."""
    return grad if getattr(split(), "joins_heads", False) else hook(grad)


def _shared_runs(placement: Placement) -> list[range]:
    runs = {run for rank in range(len(placement.ranges)) for _, run, holders in placement.segments(rank) if holders[1:]}
    return sorted(runs, key=lambda run: run.start)


def sum_shared(placement: Placement, shared: list[range], group: Group, grad: Tensor | None) -> Tensor | None:
    """`grad` with each run of indices that several ranks hold summed over them."""
    if grad is None:
        return None
    grad = grad.clone()
    moved = grad.movedim(placement.dim, 0)
    total = moved.new_zeros(
        sum(map(len, shared)), *moved.shape[1:], dtype=torch.promote_types(grad.dtype, torch.float32)
    )
    places = dict(zip(shared, total.split([len(run) for run in shared]), strict=True))
    held = [(moved[at : at + len(run)], places[run]) for at, run, _ in placement.segments(group.rank) if run in places]
    for own, place in held:
        place.copy_(own)
    group.all_reduce(total).wait()
    for own, place in held:
        own.copy_(place)
    return grad
