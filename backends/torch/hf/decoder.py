"""A stock causal language model, run in parts: up to its blocks, from its blocks on, and up to its head.

Each part is the model's own `forward`, with placeholders for the modules that are not wanted. So whatever a model does
around its blocks (scaling, position tables, projections) happens as written, with no code here for it.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import largest_block_list
from equishard.backends.torch.utils.patches import temporarily


def find_causal_lm(model: nn.Module) -> Any:
    """The transformers causal language model that `model` is or wraps; None if there is none."""
    return next(filter(hf_compat.is_causal_lm, model.modules()), None)


class _Placeholder(nn.Module):
    """Takes a block's place in its list, and shows the block's attributes."""

    def __init__(self, block: nn.Module, call: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)


class Decoder:
    def __init__(self, model: Any) -> None:
        self.model, self.stock, self.config = model, model.forward, model.config
        self.text_config, self.head = model.config.get_text_config(), model.get_output_embeddings()
        self.multimodal = hf_compat.is_multimodal_lm(model)
        self.blocks = largest_block_list(model.get_decoder() if self.multimodal else model)
        kinds = {module: str(vars(module).get("rope_type")) for module in model.modules()}
        self.scaled_ropes = [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]

    def up_to_head(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """The model's result, without logits, and the head's input."""
        seen = []

        def take(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_zeros(*hidden.shape[:-1], 1)

        with self.head_replaced(take):
            result = self.stock(**inputs)
        return result, seen[0]

    def head_replaced(self, forward: Callable[[Tensor], Tensor]) -> contextlib.AbstractContextManager[None]:
        return temporarily([(self.head, "forward", forward)])

    def positions_up_to(self, last: int | None) -> contextlib.AbstractContextManager[None]:
        """Dynamic and long RoPE read the largest position they are given: show them the whole batch's."""

        def forward(inner: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            extra = torch.full_like(position_ids[..., :1], last or 0)
            return tuple(t[:, :-1] for t in inner(x, torch.cat([position_ids, extra], -1), *args, **kwargs))

        ropes = self.scaled_ropes if last is not None else []
        return temporarily([(rope, "forward", functools.partial(forward, rope.forward)) for rope in ropes])

    def blocks_replaced(self, call: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
        """Inside, `call(args, kwargs)` stands for every block."""
        placeholders = {key: _Placeholder(block, call) for key, block in self.blocks.named_children()}
        return temporarily([(self.blocks, torch_compat.CHILDREN, placeholders)])
