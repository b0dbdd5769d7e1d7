"""A stock causal language model, run in parts: up to its blocks, from its blocks on, and up to its head.

Each part is the model's own `forward`, with stand-ins for the modules that are not wanted. So whatever a model does
around its blocks (scaling, position tables, projections) happens as written, with no code here for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.hf.attention import NAME
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import first_tensor
from equishard.errors import EquishardError


def find_causal_lm(model: nn.Module) -> Any:
    """The transformers causal language model that `model` is or wraps; None if there is none."""
    for module in model.modules():
        names = [kind.__name__ for kind in type(module).__mro__]
        if "PreTrainedModel" in names and any(n.endswith(("ForCausalLM", "LMHeadModel")) for n in names):
            return module
    return None


class _Reached(Exception):
    pass


class _StandIn(nn.Module):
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
        self.head = model.get_output_embeddings()
        lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
        self.blocks = max(lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=nn.ModuleList())
        kinds = {module: str(vars(module).get("rope_type")) for module in model.modules()}
        self.scaled_ropes = [module for module, kind in kinds.items() if "dynamic" in kind or "longrope" in kind]

    def before(self, inputs: dict[str, Any], last_position: int) -> tuple[Tensor, list[tuple[Any, Any]]]:
        """The first block's input, and each block's arguments with None in its place."""
        given: list[Tensor] = []
        calls: list[tuple[Any, Any]] = []

        def record(args: Any, kwargs: Any) -> Tensor:
            calls.append(first_tensor(given.append, args, kwargs))  # type: ignore[arg-type]
            if len(calls) == len(self.blocks):
                raise _Reached
            return given[-1]

        with (
            self._standing_in(record),
            self.routed(),
            self.positions_up_to(last_position),
            contextlib.suppress(_Reached),
        ):
            self.stock(**inputs)
        if len(calls) != len(self.blocks) or any(hidden is not given[0] for hidden in given):
            raise EquishardError("it does not simply pass the hidden states from each block to the next")
        return given[0], calls

    @contextlib.contextmanager
    def after(self, hidden: Tensor, inputs: dict[str, Any], last_position: int) -> Iterator[dict[str, Any]]:
        """Inside, the model takes the yielded arguments and goes on as if its last block had returned `hidden`."""
        width = self.model.get_input_embeddings().weight.shape[1]
        blank = {"inputs_embeds": hidden.new_zeros(()).expand(*hidden.shape[:2], width)}
        with self._standing_in(lambda *_: hidden), self.routed(), self.positions_up_to(last_position):
            yield {key: value for key, value in inputs.items() if key != "input_ids"} | blank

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

    def routed(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the model builds `Causal` records instead of masks."""
        return temporarily([(self.config.get_text_config(), "_attn_implementation_internal", NAME)])

    def positions_up_to(self, last: int | None) -> contextlib.AbstractContextManager[None]:
        """Dynamic and long RoPE read the largest position they are given: show them the whole batch's."""

        def forward(inner: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
            extra = torch.full_like(position_ids[..., :1], last or 0)
            return tuple(t[:, :-1] for t in inner(x, torch.cat([position_ids, extra], -1), *args, **kwargs))

        ropes = self.scaled_ropes if last is not None else []
        return temporarily([(rope, "forward", functools.partial(forward, rope.forward)) for rope in ropes])

    def not_checkpointing(self, block: nn.Module) -> contextlib.AbstractContextManager[None]:
        """FPDT reruns blocks itself."""
        return temporarily([(block, "gradient_checkpointing", False)])

    def state(self) -> tuple[ModuleState, list[int]]:
        """What a rerun must find as it is now."""
        return ModuleState(self.model), self._versions()

    def restored(self, state: tuple[ModuleState, list[int]]) -> contextlib.AbstractContextManager[None]:
        if state[1] != self._versions():
            raise EquishardError("The weights changed between forward and backward. Call backward() before step().")
        return state[0].restored()

    def _versions(self) -> list[int]:
        return [torch_compat.version(p) for p in self.model.parameters()]

    def _standing_in(self, call: Callable[[Any, Any], Any]) -> contextlib.AbstractContextManager[None]:
        stand_ins = {key: _StandIn(block, call) for key, block in self.blocks.named_children()}
        return temporarily([(self.blocks, "_modules", stand_ins)])
