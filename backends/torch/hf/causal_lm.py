"""A causal language model's `forward` under a plan: the same arguments, and the loss of the whole batch."""

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad, hooks, own_code
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.attention import own_attention
from equishard.backends.torch.hf.attention_kinds import attention_kind
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.decoder_call import DecoderCall
from equishard.backends.torch.hf.fallbacks import FOR_THE_LOSS, Fallbacks, labelled_tokens
from equishard.backends.torch.hf.pieces import Pieces, with_fillers
from equishard.backends.torch.hf.routers import Routers, Tokens
from equishard.backends.torch.hf.rows import join_own_rows
from equishard.backends.torch.hf.traits import ChunkTraits, ModelTraits
from equishard.backends.torch.hf.whole_tokens import WholeTokens
from equishard.backends.torch.loss.global_sum import sum_over_ranks, unless_filler
from equishard.backends.torch.loss.head import PER_TOKEN, FusedHead, InPlaceOf, PerToken
from equishard.backends.torch.loss.targets import targets_of
from equishard.backends.torch.loss.tiled import GradientSums, Head, check_labels
from equishard.backends.torch.parts import Part, Peers, add_up
from equishard.backends.torch.sequence.batch import PADDING, REAL
from equishard.backends.torch.sequence.row_mask import EDGES
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.devices import on_host, to_device
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError
from equishard.plan import Plan


def splits_tokens(plan: Plan) -> bool:
    return plan.fpdt is not None or plan.mesh.sequence > 1 or (plan.sequence_split and plan.mesh.tensor > 1)


class CausalLM:
    """`chunks` is None unless the plan splits the tokens.

    Attributes:
        keeps_own_loss: True for a multimodal model on whole tokens. Unless `return_logits=False` is passed, it computes
            its own logits and loss, which may treat images in a way that the probe has not seen.
        has_own_forward: True if the user has written or wrapped the model's `forward`.
        last_position: while a batch runs in micro-batches, its largest position, on which dynamic and long RoPE depend.
        has_other_microbatches: True meanwhile.
        in_place_of: as `ModuleHooks.in_place_of`.
        on_token_parts: inside it, the blocks get parts of the tokens, as any model's do.
    """

    def __init__(
        self,
        model: Any,
        plan: Plan,
        world: World,
        patches: Patches,
        traits: ModelTraits,
        chunks: ChunkTraits | None,
        tensor: TensorSplit | None,
        offset: int = 0,
    ) -> None:
        self.decoder = decoder = Decoder(model)
        self.plan, self.world, self.traits, self.tensor = plan, world, traits, tensor
        self.names = list(inspect.signature(decoder.stock).parameters)
        self.keeps_own_loss = decoder.multimodal and chunks is None
        self.last_position: int | None = None
        self.has_other_microbatches = False
        self.has_own_forward = not own_code.is_library_function(decoder.stock)
        self.call = DecoderCall()
        self.fallbacks = Fallbacks(decoder, traits, world, tensor)
        self.on_token_parts: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
        self.in_place_of: InPlaceOf = lambda _, function, __: function()
        self.by_pieces = False  # True during a call that splits the tokens
        self.routers = Routers(model, traits.balancing, world)
        self.pieces = Pieces(decoder, plan, world, patches, chunks, self.routers, offset) if chunks else None
        if chunks is not None and model.base_model is not model:
            patches.wrap(model.base_model, self._announce_whole_tokens)
        if traits.known_head:
            rows, size = tensor.rows(decoder.head) if tensor else None, len(decoder.head.weight)
            group, start = (world.tensor, rows.start) if rows else (Group(), 0)
            self.head = Head(traits.scale, traits.softcap, group, start, size, plan.kernels)
        self._probed_loss = hf_compat.custom_loss_function(model)
        self.has_unknown_balancing({})
        self.whole = WholeTokens(decoder, traits.masks, world.device, plan.kernels, patches) if traits.masks else None
        patches.wrap(model, self.forward)

    def forward(self, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = {k: v for k, v in (dict(zip(self.names, args, strict=False)) | kwargs).items() if v is not None}
        request, as_tuple = inputs.pop(PER_TOKEN, None), inputs.pop("return_dict", True) is False
        hooked_head = hooks.has_users_hook(self.decoder.head, before=False)
        made_anyway = self.keeps_own_loss or hooked_head or not self.traits.known_head
        with_logits = inputs.pop("return_logits", made_anyway and request is None)
        labelled = "labels" in inputs or "shift_labels" in inputs
        cached = "cache" in inputs or "past_key_values" in inputs
        # With a cache, transformers does not separate packed documents. Nor does it under a mask.
        if labelled and inputs.get("use_cache") and "position_ids" in inputs and "attention_mask" not in inputs:
            inputs["attention_mask"] = torch.ones_like(inputs["labels" if "labels" in inputs else "shift_labels"])
        if not cached and (labelled or "position_ids" in inputs or splits_tokens(self.plan)):
            inputs["use_cache"] = not labelled and inputs.get("use_cache", False)
        if not cached:
            inputs |= self._edges_of_lone_row(inputs)
        if labelled:
            inputs.pop("logits_to_keep", None)
            self._refuse_another_loss(request is not None)
        unknown, balancing = self.has_unknown_balancing(inputs), self.has_balancing(inputs)
        # A loss that is not ours is left to the model, which then runs on parts.
        own_loss = request is None and (
            unknown or not self.traits.plain_loss or (self.keeps_own_loss and with_logits and not balancing)
        )
        decoding = not labelled and (cached or inputs.get("use_cache") or "logits_to_keep" in inputs)
        tallies = list[Tensor]() if balancing and (torch.is_grad_enabled() or not decoding) else None
        given = dict(inputs)
        targets, count = (None, None) if own_loss else self._take_targets(inputs)
        from_logits = targets is not None and (with_logits or hooked_head or not self.traits.known_head)
        with self.routers.over_stages(tallies):
            makes_logits = targets is None or from_logits
            splits = self.pieces is not None and not (cached or inputs["use_cache"])
            has_parts = self.call.lead is not None
            by_parts = splits and self.fallbacks.needs_its_own_forward(given, has_parts)
            in_pieces = splits and not by_parts and not self.fallbacks.needs_whole_rows(given, has_parts, makes_logits)
            if self.pieces and in_pieces:
                with temporarily([(self, "by_pieces", True)]):
                    result = self._by_pieces(inputs, targets, count, request, from_logits, tallies)
                by_token = self.pieces.by_token
                if result.logits is not None and self.world.sequence.size > 1:
                    autograd_grad.refuse_through(result.logits, self.decoder.model)
            else:
                only_loss = targets is not None and not (
                    from_logits or self.routers.wanted(inputs) or self.traits.noisy
                )
                with_labels = functools.partial(labelled_tokens, given) if only_loss else None
                with self._by_parts() if by_parts else contextlib.nullcontext():
                    result = self._unsplit(inputs, targets, count, request, from_logits, tallies, with_labels)
                by_token = Group()
        if from_logits and targets is not None:
            result = self._from_logits(result, targets, count, request)
        if tallies:  # a caller that asks for the tokens' statistics adds the balancing loss itself
            loss = None if request else result.get("loss")
            result = _with(result, **self.routers.finish(tallies[0], loss, by_token, self._turn))
        elif balancing and self.world.batch.size > 1:  # ranks decode on their own, so it would be of this rank's rows
            result = _with(result, aux_loss=None)
        if labelled and not (request or with_logits or (self.call.keeps_hidden and targets is not None)):
            result = _with(result, logits=None)
        return result.to_tuple() if as_tuple else result

    def separate_tables(self) -> tuple[nn.Module, nn.Module] | None:
        """The embedding and the head, if ZeRO gains by sending each on its own: then compute can hide most of that."""
        world, decoder = self.world, self.decoder
        if world.tokens.size == 1 or world.pipeline.size > 1 or decoder.multimodal or self.has_own_forward:
            return None
        embedding, head = decoder.model.get_input_embeddings(), decoder.head
        if not (self.traits.known_head and isinstance(embedding, nn.Embedding) and type(head) is nn.Linear):
            return None
        names = Counter(id(p) for _, p in decoder.model.named_parameters(remove_duplicate=False))
        tied = any(names[id(p)] > 1 for table in (embedding, head) for p in table.parameters())
        return None if tied or len(list(embedding.parameters())) > 1 else (embedding, head)

    @contextlib.contextmanager
    def _by_parts(self) -> Iterator[None]:
        """The user's code inside a stock decoder can get parts of the rows or of the tokens, but not both."""
        parts = contextlib.nullcontext() if self.call.has_users_code else self.on_token_parts()
        with parts, temporarily([(self, "by_pieces", not self.call.has_users_code)]):
            yield

    @property
    def can_keep_hidden(self) -> bool:
        """Whether a call with labels has the head's input for all tokens, on every rank."""
        plain_head = self.traits.known_head and not hooks.has_users_hook(self.decoder.head, before=False)
        return plain_head and self.pieces is None and self.world.pipeline.size == 1

    def logits_of(self, hidden: Tensor) -> Tensor:
        return FusedHead(self.decoder.head, self.head, None, self.in_place_of).logits(hidden)

    @property
    def _turn(self) -> Peers | None:
        """The peers of a call whose loss also has terms in other micro-batches."""
        lead = self.call.lead
        return lead.cut.peers if lead is not None and lead.cut.peers.in_turns else None

    def _unsplit(
        self,
        inputs: dict[str, Any],
        targets: Tensor | None,
        count: Any,
        request: PerToken | None,
        only_logits: bool,
        tallies: list[Tensor] | None,
        with_labels: Callable[[], Tensor] | None,
    ) -> Any:
        """`with_labels` gives the labelled tokens, as `WholeTokens.arrange` takes them."""
        positions = self.decoder.positions_up_to(self._last_position(inputs, targets))
        targets = None if only_logits else targets
        remade = targets is None and self.call.lead is not None and 0 in self.call.lead.cut.sizes  # see `_on_parts`
        if arranged := not remade and self.whole and self.whole.arrange(inputs, with_labels):
            inputs = arranged.inputs
            targets = None if targets is None else arranged.take(targets)
        inputs = map_tensors(lambda tensor: to_device(tensor, self.world.device), inputs)
        tokens = Tokens(functools.partial(_kinds, inputs), self.world.sequence.size, Group())
        staged = self.world.pipeline.size > 1 and self.routers.wanted(inputs)
        if staged:  # transformers would see this stage's routers only
            inputs["output_router_logits"] = False
        tallying = self.routers.tallying(tallies if staged else None, tokens)
        attention = arranged.routed() if arranged else contextlib.nullcontext()
        with self._whole_tokens(), attention, positions, temporarily([(self.routers, "tokens", tokens)]), tallying:
            result = self._at_once(inputs, targets, count, request)
        if arranged and request and targets is not None and result.logits is not None:
            result = _with(result, logits=arranged.put_back(result.logits))
        if tallies is not None and (tally := self.routers.tally(result.get("router_logits") or (), tokens)) is not None:
            tallies.append(tally)
        return result

    def _take_targets(self, inputs: dict[str, Any]) -> tuple[Any, Any]:
        """Removes the loss's arguments from `inputs`. Returns each token's target, and the caller's count of them."""
        targets = targets_of(inputs)
        count, *_ = (inputs.pop(key, None) for key in ("num_items_in_batch", "labels", "shift_labels", "ignore_index"))
        return None if targets is None else to_device(targets, self.world.device), count

    def _announce_whole_tokens(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and not self.by_pieces and torch_compat.backward_pass() is None:
            warnings.warn(
                "This call runs on whole tokens, so sequence and fpdt save no memory in it. Tokens are split only in a "
                f"call of the {type(self.decoder.model).__name__} itself, without a cache or a tuned prefix. If the "
                "rows are divided too, a module that draws noise needs `piecewise = True`, and so does your own code "
                "in a call with hidden states or with an attention of your own.",
                stacklevel=2,
            )
        return inner(*args, **kwargs)

    def has_balancing(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call with these arguments has a balancing loss of the known formula."""
        return self.traits.balancing is not None and self.routers.wanted(inputs)

    def has_unknown_balancing(self, inputs: Mapping[str, Any]) -> bool:
        """The same for another formula, which is refused if the batch is split."""
        unknown = self.routers.wanted(inputs) and self.traits.balancing is None and not self.traits.ignores_routers
        if unknown and (self.world.batch.size * self.world.pipeline.size > 1 or splits_tokens(self.plan)):
            raise EquishardError(
                f"With output_router_logits, {type(self.decoder.model).__name__} adds a balancing loss that is not the "
                "Switch Transformer's, so it would change with this plan. Set output_router_logits=False, or split "
                "with tensor parallelism alone."
            )
        return unknown

    def _refuse_another_loss(self, log_probs: bool) -> None:
        if (
            self.traits.plain_loss
            and not log_probs
            and hf_compat.custom_loss_function(self.decoder.model) is not self._probed_loss
        ):
            raise EquishardError("loss_function was changed after shard(), which checks it. Set it before.")

    def _at_once(self, inputs: dict[str, Any], targets: Tensor | None, count: Any, request: PerToken | None) -> Any:
        if targets is None:
            return self._on_parts(lambda given: self.decoder.stock(**given), inputs)
        result, hidden = self._on_parts(self.decoder.up_to_head, inputs)
        head, reports = FusedHead(self.decoder.head, self.head, request, self.in_place_of), list[Tensor]()
        if request and not request.with_loss:
            return _with(result, logits=head.per_token(hidden, targets))
        loss = self._mean(lambda factor: head.total(hidden, targets, factor, reports.append), targets, count)
        return _with(result, loss=loss, logits=reports[0] if reports else hidden if self.call.keeps_hidden else None)

    def _on_parts(self, run: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """`run(inputs)`. A loss of the model's own, or a forward of the user's, gets parts, and so the whole batch."""
        world, lead = self.world, self.call.lead
        labelled = "labels" in inputs or "shift_labels" in inputs or self.has_unknown_balancing(inputs)
        if lead is None and labelled and world.batch.size > 1:
            given = join_own_rows(self.decoder.model, inputs, world, own_shapes=True)
        elif lead is not None and (labelled or self.has_own_forward):
            given = {key: value for key, value in self.call.given.items() if type(value) is Part and not value.cut.size}
            given = {key: value for key, value in given.items() if key not in FOR_THE_LOSS}
            given |= {key: self.call.as_given(key, value, lead) for key, value in inputs.items()}
        else:
            return run(inputs)
        with world.splitting_rows(False), temporarily([(world, "on_pieces", False)]):
            result = run(given)
        return map_tensors(functools.partial(self.call.as_bare, inputs), result, Part)

    def _from_logits(self, result: Any, targets: Tensor, count: Any, request: PerToken | None) -> Any:
        values = (request or PerToken()).of_logits(result.logits, targets)
        if request and not request.with_loss:
            return _with(result, logits=values)
        log_probs = values[..., 0] if request and request.statistics else values
        loss = self._mean(lambda factor: -log_probs.sum() * factor, targets, count)
        return _with(result, loss=loss, logits=values.detach() if request else result.logits)

    def _by_pieces(
        self,
        inputs: dict[str, Any],
        targets: Tensor | None,
        count: Any,
        request: PerToken | None,
        only_logits: bool,
        tallies: list[Tensor] | None,
    ) -> Any:
        from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

        output: Any = CausalLMOutputWithPast if tallies is None else MoeCausalLMOutputWithPast
        # A hook on the embedding, such as NEFTune's noise, may depend on the length. It gets all tokens at once.
        embedding = self.decoder.model.get_input_embeddings() if self.traits.takes_embeddings else None
        hooks.refuse_hooks_on_tokens(self.decoder.model, whole=embedding)
        if embedding is not None and "input_ids" in inputs and hooks.needs_whole_tokens(embedding):
            inputs["inputs_embeds"] = embedding(to_device(inputs.pop("input_ids"), self.world.device))
        keep = inputs.pop("logits_to_keep", 0)
        assert self.pieces is not None
        if self.routers.wanted(inputs):  # transformers would keep every token's router logits
            inputs["output_router_logits"] = False
        batch = self.pieces.batch(inputs)
        if targets is not None and targets.shape != (batch.rows, batch.tokens):
            raise EquishardError(f"The labels have the shape {list(targets.shape)}, not {[batch.rows, batch.tokens]}.")
        if missing := self.pieces.missing_tokens(batch.tokens):
            inputs, given = with_fillers(inputs, missing), batch
            batch, targets = (
                self.pieces.batch(inputs),
                None if targets is None else F.pad(targets, (0, missing), value=-100),
            )
            batch.mask.given, batch.last_position = given.tokens, given.last_position
        pieces = functools.partial(self.pieces.run, batch, inputs, tallies)
        if targets is not None:
            check_labels(targets, self.head.size)  # on whole rows, so that every rank sees a bad one
        if self.last_position is None and (targets is not None or self.call.lead is not None):
            batch.last_position = self._largest(batch.last_position)
        batch.last_position = self.last_position or batch.last_position

        if targets is None or only_logits:
            logits = batch.join(pieces(lambda arguments, _: self.decoder.stock(**arguments).logits))
            return output(logits=logits[:, slice(-keep, None) if isinstance(keep, int) else keep])

        head, reports = FusedHead(self.decoder.head, self.head, request, self.in_place_of), dict[int, Tensor]()

        def run(end: Callable[[Tensor, Tensor, int], Tensor]) -> list[Tensor]:
            def on_piece(hidden: Tensor, index: int) -> Tensor:
                return end(hidden, batch.piece(targets, index, fill=-100), index)

            if head.is_linear:
                return pieces(lambda arguments, _: self.decoder.up_to_head(arguments)[1], on_piece)
            return pieces(lambda arguments, index: on_piece(self.decoder.up_to_head(arguments)[1], index))

        def total(factor: Tensor) -> Tensor:
            sums = GradientSums(len(batch.schedule))

            def term(hidden: Tensor, own: Tensor, index: int) -> Tensor:
                return head.total(hidden, own, factor, functools.partial(reports.__setitem__, index), sums)

            return torch.stack(run(term)).sum()

        if request and not request.with_loss:
            return output(logits=batch.join(run(lambda hidden, own, _: head.per_token(hidden, own))))
        loss = self._mean(total, targets, count, self.world.tokens)
        return output(loss=loss, logits=batch.join(list(reports.values())) if reports else None)

    def _mean(
        self, part: Callable[[Tensor], Tensor], targets: Tensor, count: Any, group: Group | None = None
    ) -> Tensor:
        """Σ losses / Σ labels over all ranks: one division, by the global count. `part` gives this rank's term."""
        world = self.world
        group = group or world.batch
        precise = torch.promote_types(self.decoder.model.get_input_embeddings().weight.dtype, torch.float32)
        labels = (targets != -100).sum() * (not world.filler)
        if count is not None:
            count = to_device(count, targets.device) if isinstance(count, Tensor) else targets.new_full((), count)
        if (turn := self._turn) is not None:
            own = unless_filler(part(targets.new_ones((), dtype=precise)), world.filler)
            own = own if group is world.batch else sum_over_ranks(own, world.sequence)
            return add_up(own, turn) / (add_up(labels, turn) if count is None else count.reshape(())).clamp(min=1)
        world.control.meet("the loss of a batch")
        if count is None:
            count = labels
            world.batch.all_reduce(count).wait()
        own = unless_filler(part(1 / count.reshape(()).clamp(min=1).to(precise)), world.filler)
        if self.pieces is not None and self.pieces.fpdt.offload:  # another rank's disk may have failed
            world.control.meet("the end of a forward")
        total = sum_over_ranks(own, group)
        if group.size > 1:
            autograd_grad.refuse_through(total, self.decoder.model)
        return total

    def _edges_of_lone_row(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Flash attention finds documents in the positions of a batch of one row. One row of several has none."""
        positions = inputs.get("position_ids")
        if positions is None or positions.shape[:-1] != (1,) or EDGES[0] in inputs:
            return {}
        tokens = next((inputs[key] for key in ("input_ids", "inputs_embeds") if key in inputs), ())
        lead = self.call.lead
        among_others = lead is not None and lead.axis == 0 and lead.cut.total > 1
        if len(tokens) != 1 or not (self.has_other_microbatches or among_others):
            return {}
        if attention_kind(own_attention(self.decoder.text_config)) != "flash":
            return {}
        length = positions.shape[-1]
        edges = to_device(torch.tensor([0, length], dtype=torch.int32, device="cpu"), self.world.device)
        return dict(zip(EDGES, (edges, edges, length, length), strict=True))

    def _last_position(self, inputs: dict[str, Any], targets: Tensor | None) -> int | None:
        """Ranks that call the model on their own rows, without labels, may do so at different times."""
        if self.last_position is not None or not self.decoder.scaled_ropes:
            return self.last_position
        positions = inputs.get("position_ids")
        if targets is None and (positions is None or (self.call.lead is None and "labels" not in inputs)):
            return None
        return self._largest(targets.shape[-1] - 1 if positions is None else int(on_host(positions).max()))  # type: ignore[union-attr]

    def _largest(self, position: int) -> int:
        if not self.decoder.scaled_ropes:
            return position
        self.world.control.meet("the positions of a batch")
        return max(self.world.batch.exchange(position))

    def _whole_tokens(self) -> AbstractContextManager[Any]:
        """Decoding with a cache runs on whole tokens, also under `sequence_split`."""
        context = contextlib.ExitStack()
        if self.tensor is not None and self.tensor.by_token:
            if torch.is_grad_enabled():
                raise EquishardError("With sequence_split, a call with a cache must run under torch.no_grad().")
            self.tensor.by_token = False
            context.callback(setattr, self.tensor, "by_token", True)
        return context


def _kinds(inputs: dict[str, Any]) -> Tensor:
    """Of the tokens of a call that is not split. With a cache, its mask begins with the earlier tokens."""
    given = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"][..., 0]
    kinds, mask = torch.full_like(given, REAL, dtype=torch.int8), inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return kinds.masked_fill(mask[:, -given.shape[1] :] == 0, PADDING)
    return kinds


def _with(result: Any, **changes: Any) -> Any:
    return type(result)(**(dict(result.items()) | changes))
