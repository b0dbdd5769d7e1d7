"""Our attention for packed, padded and windowed rows, in a plan that does not split the tokens.

transformers would build a tokens × tokens mask for them, under which attention skips nothing. If only the loss is
wanted, the padding is left out of the whole pass: the rows are joined into one, in which each is a document.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equishard.backends.torch.checks import hooks, own_code
from equishard.backends.torch.hf.attention import Causal, is_attention, own_attention, own_mask, route_attention, routed
from equishard.backends.torch.hf.attention_kinds import attention_kind
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.traits import MaskTraits
from equishard.backends.torch.sequence.attention import attend_at_once
from equishard.backends.torch.sequence.chunked import BlockPlan, Options
from equishard.backends.torch.sequence.row_mask import DOCUMENT_ARGUMENTS, Reach, RowMask
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import tensors_in
from equishard.schedule import Schedule, Visibility

_TOKENS = ("input_ids", "inputs_embeds")
_TEXT = (*_TOKENS, "attention_mask", "position_ids", *DOCUMENT_ARGUMENTS)
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


class WholeTokens:
    """With `fused`, masked blocks run on the Triton kernel."""

    def __init__(
        self, decoder: Decoder, traits: MaskTraits, device: torch.device, fused: bool, patches: Patches
    ) -> None:
        self.decoder = decoder
        self.traits = traits
        self.device = device
        self.fused = fused
        inner = list(decoder.model.modules())[1:]
        self._holders_of_mask = [module for module in inner if any(map(is_attention, module.modules()))]
        route_attention(
            [decoder.model.get_decoder() if decoder.multimodal else decoder.model], decoder.text_config, patches
        )

    def shows_mask_to_user(self, kind: str) -> bool:
        """Whether a hook or a function of the user's own may read or change the mask, or the attention's weights."""
        holders = self._holders_of_mask
        functions = [self.decoder.stock, *(module.forward for module in holders)]
        if kind == "eager":
            functions += [hf_compat.eager_attention(module) for module in holders if is_attention(module)]
        hooked = any(map(hooks.has_users_hook, holders)) or torch_compat.has_global_module_hooks()
        return hooked or not all(map(own_code.is_library_function, functions))

    @torch.compiler.disable
    def arrange(self, inputs: dict[str, Any], labelled: Callable[[], Tensor] | None) -> "Arranged | None":
        """None if the call is left to the model's own attention.

        Args:
            inputs: the call's arguments.
            labelled: gives, on the host, which tokens have a target. None if more than their losses is wanted.
        """
        kind = attention_kind(own_attention(self.decoder.text_config))
        first = next((inputs[key] for key in _TOKENS if key in inputs), None)
        if kind is None or first is None or not self._is_ordinary(inputs, first.shape[:2], kind):
            return None
        # With a cache, transformers does not separate packed documents.
        reads_documents = self.traits.reads_documents and inputs.get("use_cache") is False
        mask = RowMask(inputs, first.shape[0], first.shape[1], self.traits.counts_positions, reads_documents)
        only_text = not tensors_in([value for key, value in inputs.items() if key not in (*_TEXT, *_FOR_THE_LOSS)])
        kept = None
        if labelled is not None and mask.padded and only_text and self._may_drop_padding(inputs):
            kept = _needed_tokens(mask, labelled().numpy(), kind)
        # Flash attention needs no mask either, and may be a newer one than torch's.
        if kept is None and (kind == "flash" or (mask.packed and not only_text)):
            return None
        return Arranged(self, inputs, mask, kept, kind)

    def _is_ordinary(self, inputs: dict[str, Any], shape: torch.Size, kind: str) -> bool:
        """Whether it is causal attention among the call's own tokens, and nothing asks for its weights."""
        if len(shape) < 2 or not shape.numel() or inputs.keys() & set(hf_compat.CACHE_PARAMETERS):
            return False
        if getattr(inputs.get("attention_mask"), "shape", shape) != shape:
            return False
        if torch_compat.in_torch_func() or torch_compat.in_forward_mode() or self.shows_mask_to_user(kind):
            return False
        if getattr(inputs.get("position_ids"), "shape", shape) not in (shape, (1, shape[1])):
            return False
        if not self._setting(inputs, "is_causal", True) or self._setting(inputs, "output_attentions", False):
            return False
        return kind != "eager" or not hooks.observed(self.decoder.blocks)

    def _may_drop_padding(self, inputs: dict[str, Any]) -> bool:
        shown = self._setting(inputs, "output_hidden_states", False) or inputs.get("use_cache") is not False
        if shown or not self.traits.drops_padding or hooks.observed(self.decoder.model):
            return False
        return all(map(own_code.is_library_module, list(self.decoder.model.modules())[1:]))

    def _setting(self, inputs: dict[str, Any], name: str, default: bool) -> bool:
        return inputs.get(name, getattr(self.decoder.text_config, name, default))


def _needed_tokens(mask: RowMask, labelled: NDArray[np.bool_], kind: str) -> NDArray[np.bool_] | None:
    """Each row from its first real or labelled token to its last. None if that leaves out nothing, or everything."""
    if labelled.shape != mask.valid.shape:
        return None
    if kind == "eager" and (labelled & ~mask.valid).any():  # a query that sees no key there averages its whole row
        return None
    needed = mask.valid | labelled
    kept = np.maximum.accumulate(needed, 1) & np.maximum.accumulate(needed[:, ::-1], 1)[:, ::-1]
    return kept if 0 < kept.sum() < kept.size else None


def _is_view(mask: Tensor | None, whole: Tensor) -> bool:
    """Whether `mask` is all of `whole`. GPT-2 passes its mask on as a view."""
    return mask is not None and (mask.data_ptr(), mask.shape) == (whole.data_ptr(), whole.shape)


class Arranged:
    """One call. Its tokens are all of the batch's, or those that are `kept`, in one row.

    Attributes:
        inputs: the model's arguments. They always have a mask, so that transformers does not look for documents.
        attended: how often our attention has run.
    """

    def __init__(
        self, owner: WholeTokens, inputs: dict[str, Any], mask: RowMask, kept: NDArray[np.bool_] | None, kind: str
    ) -> None:
        self.owner = owner
        self.mask = mask
        self.kept = kept
        self.kind = kind
        self.attended = 0
        self._plans: dict[Reach, BlockPlan] = {}
        if kept is None:
            valid = np.ones((mask.rows, mask.tokens), bool) if mask.valid is None else mask.valid
            self.inputs = inputs | {"attention_mask": self._on_device(valid)}
            return
        self._index = self._on_device(np.flatnonzero(kept))
        self.inputs = {key: value for key, value in inputs.items() if key not in _TEXT}
        self.inputs |= {key: self.take(inputs[key]) for key in _TOKENS if key in inputs}
        self.inputs["attention_mask"] = self._on_device(mask.valid[kept][None])
        self.inputs["position_ids"] = self._on_device(np.broadcast_to(mask.positions, kept.shape)[kept][None])

    def routed(self) -> contextlib.AbstractContextManager[None]:
        return routed(self.owner.decoder.text_config, self._make_mask)

    def take(self, whole: Tensor) -> Tensor:
        """[rows, tokens, ...] → the same for the call's tokens."""
        if self.kept is None:
            return whole
        return to_device(whole, self.owner.device).flatten(0, 1).index_select(0, self._index)[None]

    def put_back(self, taken: Tensor) -> Tensor:
        """The inverse of `take`, with zeros for what was left out."""
        if self.kept is None:
            return taken
        whole = taken.new_zeros(self.kept.size, *taken.shape[2:])
        return whole.index_copy(0, self._index, taken[0]).unflatten(0, self.kept.shape)

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), self.owner.device)

    def _make_mask(self, causal: Causal, arguments: dict[str, Any]) -> Any:
        """Fused attention stays the model's own where it is plainly causal, as does a mask that we do not know."""
        assert causal.build is not None
        ours = self.inputs["attention_mask"]
        if isinstance(causal.reach, str) or not _is_view(arguments["attention_mask"], ours):
            if self.kept is not None or self.mask.packed:
                raise NotImplementedError("The model has changed its attention mask since shard(). Shard it again.")
            return causal.build()
        seen = self._plan(causal.reach).mask
        tokens = range(ours.shape[1])
        if self.kind in ("sdpa", "flex") and seen.kind(tokens, tokens) == "causal":
            return own_mask(causal.own, arguments | {"attention_mask": None})
        if self.kind == "eager" and self.kept is None and seen.has_blind_query():
            return causal.build()
        rows_as_given = self.kept is None and not self.mask.packed
        return Causal(causal.reach, causal.own, causal.build if rows_as_given else None, self._attend)

    def _plan(self, reach: Reach) -> BlockPlan:
        if reach not in self._plans:
            seen: Visibility = self.mask.visibility(reach)
            seen = seen if self.kept is None else seen.joined(self.kept)
            tokens = seen.start.shape[1]
            self._plans[reach] = BlockPlan(Schedule(tokens, tokens), seen, self.owner.device)
        return self._plans[reach]

    @torch.compiler.disable
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, reach: Reach, options: Options, sinks: Any, kept: Any = None
    ) -> Tensor:
        self.attended += 1
        options = dataclasses.replace(options, fused=self.owner.fused)
        return attend_at_once(q, k, v, self._plan(reach), options, sinks, kept)
