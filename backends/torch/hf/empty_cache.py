"""Spares a forward on whole tokens its one wait for the GPU.

Without a cache, transformers looks for packed documents in the positions, even those it has just made, and reads the
answer back to the host. With a cache it does not look. So the model is given an empty one, which its blocks never see.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.utils.patches import Patches


class EmptyCache:
    def __init__(self, decoder: Decoder, patches: Patches) -> None:
        from transformers import DynamicCache

        self.blocks, self.cache = decoder.blocks, DynamicCache(config=decoder.config)
        self.keyword = "cache" if "cache" in inspect.signature(decoder.stock).parameters else "past_key_values"
        for block in decoder.blocks:
            patches.wrap(block, self._hidden)

    def call(self, forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        """`forward(**inputs)`. A mask or positions need the look, and transformers' checkpointing takes no cache."""
        plain = not inputs.keys() & {"attention_mask", "position_ids", "cache", "past_key_values"}
        checkpointed = any(getattr(block, "gradient_checkpointing", False) for block in self.blocks)
        if not plain or checkpointed or inputs.get("use_cache") is not False:
            return forward(**inputs)
        result = forward(**inputs, **{self.keyword: self.cache})
        return type(result)(**{key: value for key, value in result.items() if value is not self.cache})

    def _hidden(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(None if value is self.cache else value for value in args)
        return inner(*args, **{key: None if value is self.cache else value for key, value in kwargs.items()})


@torch.no_grad()
def takes_empty_cache(stand_in: Any, ids: Tensor) -> bool:
    """Whether the model gives the same logits with one, twice over, and leaves it empty."""
    patches, inputs = Patches(), {"input_ids": ids, "use_cache": False}
    expected = stand_in(**inputs).logits
    try:
        empty = EmptyCache(Decoder(stand_in), patches)
        same = all(torch.equal(empty.call(stand_in, inputs).logits, expected) for _ in range(2))
        return same and not empty.cache.get_seq_length()
    except Exception:  # it wants a cache of its own kind
        return False
    finally:
        patches.undo()
