"""Finds the calls of a stock decoder that cannot run in pieces of the tokens."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.attention import own_attention
from equishard.backends.torch.hf.attention_kinds import attention_kind
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.traits import ModelTraits
from equishard.backends.torch.loss.targets import targets_of
from equishard.backends.torch.sequence.row_mask import blind_queries
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.utils.devices import on_host
from equishard.errors import EquishardError

_FROM_EVERY_BLOCK = ("output_hidden_states", "output_attentions")
FOR_THE_LOSS = ("labels", "shift_labels")


@dataclass
class Fallbacks:
    """The ranks agree on each answer if the call has labels or `has_parts`, since all of them then make it."""

    decoder: Decoder
    traits: ModelTraits
    world: World
    tensor: TensorSplit | None

    def draws_noise(self, module: nn.Module) -> bool:
        """Only parts can give such a module the plain model's."""
        is_noisy = module.training and type(module).__name__ in self.traits.noisy
        return is_noisy and getattr(module, "piecewise", False) is not True

    def needs_its_own_forward(self, inputs: dict[str, Any], has_parts: bool) -> bool:
        """Whether the call has an attention, a mask or a result that `Pieces` does not compute."""
        config = self.decoder.text_config
        shows = any(inputs.get(name, getattr(config, name, False)) for name in _FROM_EVERY_BLOCK)
        unknown = attention_kind(own_attention(config)) is None or getattr(inputs.get("attention_mask"), "ndim", 2) > 2
        unknown |= bool(self.traits.noisy) and any(map(self.draws_noise, self.decoder.model.modules()))
        why = "this call's attention, mask, noise or hidden states"
        if not (shows or unknown) and self.decoder.multimodal and "gemma" in config.model_type:
            kinds = [inputs[name] for name in ("token_type_ids", "mm_token_type_ids") if name in inputs]
            unknown = any(on_host(kind).any() for kind in kinds)
            why = "image tokens that attend in both directions"
            if has_parts or inputs.keys() & set(FOR_THE_LOSS):
                unknown = "True" in self.world.control.meet("the images of a batch", str(unknown))
        if (shows or unknown) and self.tensor is not None and self.tensor.by_token and torch.is_grad_enabled():
            raise EquishardError(f"sequence_split cannot take {why}. Turn it off; Mesh(sequence=n) and fpdt can.")
        return shows or unknown

    def needs_whole_rows(self, inputs: dict[str, Any], has_parts: bool, makes_logits: bool) -> bool:
        """Under eager attention, a padding token that sees no key averages its whole row, which no chunk has."""
        config, mask = self.decoder.text_config, inputs.get("attention_mask")
        if attention_kind(own_attention(config)) != "eager" or getattr(mask, "ndim", 0) != 2:
            return False
        valid = (on_host(inputs["attention_mask"]) != 0).numpy()
        blind = blind_queries(valid, getattr(config, "sliding_window", None))
        needed = bool(blind.any()) and (makes_logits or bool((blind & labelled_tokens(inputs).numpy()).any()))
        if has_parts or inputs.keys() & set(FOR_THE_LOSS):
            needed = "True" in self.world.control.meet("the padding of a batch", str(needed))
        if not needed:
            return False
        why = (
            "under eager attention a padding token that sees no key averages its whole row, and this call needs its "
            'logits. Load the model with attn_implementation="sdpa", or pad on the right.'
        )
        if self.tensor is not None and self.tensor.by_token and torch.is_grad_enabled():
            raise EquishardError(f"sequence_split cannot run this call, because {why}")
        warnings.warn(f"This call runs on whole tokens, because {why}", stacklevel=2)
        return True


def labelled_tokens(inputs: dict[str, Any]) -> Tensor:
    """On the host."""
    labels = {key: on_host(inputs[key]) for key in ("labels", "shift_labels") if key in inputs}
    targets = targets_of(inputs | labels)
    assert targets is not None
    return targets != -100
