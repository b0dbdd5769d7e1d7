"""Answers TRL's `model(..., fused_lm_head=True)` from our own head and loss.

TRL's `add_fused_lm_head` gives the model a `forward` that calls its backbone on whole tokens and reads the head's
weight, which would bypass FPDT. We take that `forward` away, and learn its settings by running it on a toy.
"""

import inspect
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.training import TokenStatistics
from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.loss.head import PER_TOKEN, PerToken
from equishard.backends.torch.loss.targets import targets_of
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError

_ATTRIBUTE = "_equishard_fused_head"


@dataclass
class FusedHeadCalls:
    """With `only_summed`, the caller promises to use the log-probabilities' gradient through their sum alone."""

    temperature: float
    outputs: tuple[str, ...]
    only_summed: bool

    @classmethod
    def take_over(cls, model: nn.Module, trainer: Any, before: dict[nn.Module, Any]) -> "FusedHeadCalls | None":
        """None if TRL has not patched `model`. `before` has the modules' own `forward`s from before it did."""
        for module in model.modules():
            if _is_fused_forward(forward := vars(module).get("forward")):
                settings = _settings(forward, module.config, getattr(trainer, "temperature", 1.0))
                vars(model)[_ATTRIBUTE] = cls(*settings, trainer._sums_log_probs)
                del vars(module)["forward"]
                vars(module).update({"forward": before[module]} if module in before else {})
        return vars(model).get(_ATTRIBUTE)  # the model may be sharded anew, after a `gathered` that changed its modules

    def answer_for(self, state: Sharded) -> None:
        if state.lm is None:
            raise EquishardError(f"TRL's trainers need a causal language model, not {type(state.model).__name__}.")
        config = state.lm.decoder.config.get_text_config()

        def forward(inner: Callable[..., Any], /, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
            return self._answer(config, inner, args, kwargs) if fused_lm_head else inner(*args, **kwargs)

        state.patches.wrap(state.model, forward)

    def _answer(self, config: Any, inner: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        from trl.trainer.utils import FusedCausalLMOutput

        for name in ("support_ids", "score_ids"):
            if kwargs.pop(name, None) is not None:
                raise EquishardError(f"TRL's {name} is not supported under a plan.")
        count, coefficient = kwargs.pop("num_items_in_batch", None), kwargs.pop("router_aux_loss_coef", None)
        summed = self.only_summed and torch.is_grad_enabled()
        request = PerToken(self.temperature, statistics=summed or self.outputs != ("log_probs",), with_loss=summed)
        extra = {PER_TOKEN: request, "use_cache": False} | ({"num_items_in_batch": 1} if summed else {})
        result = inner(*args, **kwargs | extra)

        tokens = slice(None) if kwargs.get("shift_labels") is not None else slice(-1)
        table = result.logits[:, tokens]
        fields = TokenStatistics.of(table)._asdict() if request.statistics else {"log_probs": table.contiguous()}
        if summed:
            fields["log_probs"] = _with_gradient_of_sum(fields["log_probs"], -result.loss)
        # Prompt tuning puts tokens of its own in front.
        mask = targets_of(kwargs)[:, tokens] != -100  # type: ignore[index]
        mask = torch.nn.functional.pad(mask, (table.shape[1] - mask.shape[1], 0)).to(table.device)
        loss = -fields["log_probs"].sum() / (mask.sum().clamp(min=1) if count is None else count)
        aux_loss = None
        if kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            aux_loss = loss.new_zeros(()) + (0 if result.get("aux_loss") is None else result.aux_loss)
            loss = loss + aux_loss * (
                getattr(config, "router_aux_loss_coef", 0) if coefficient is None else coefficient
            )
        wanted = {name: value for name, value in fields.items() if name in ("log_probs", *self.outputs)}
        return FusedCausalLMOutput(loss=loss, label_mask=mask, aux_loss=aux_loss, **wanted)


def own_forwards(models: Iterable[nn.Module]) -> dict[nn.Module, Any]:
    found = {module: vars(module).get("forward") for model in models for module in model.modules()}
    return {module: forward for module, forward in found.items() if forward and not _is_fused_forward(forward)}


def _is_fused_forward(forward: Any) -> bool:
    is_method = isinstance(forward, types.MethodType)
    return is_method and "fused_lm_head" in inspect.signature(forward, follow_wrapped=False).parameters


class _Toy(nn.Module):
    """A model of two tokens, with the real one's config."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.head = nn.Module()
        self.head.weight, self.head.bias = torch.eye(2, device="cpu"), None  # type: ignore[assignment]

    def base_model(self, *args: Any, **kwargs: Any) -> Any:
        return types.SimpleNamespace(last_hidden_state=cast(Any, self.head).weight[None])

    def get_output_embeddings(self) -> nn.Module:
        return self.head


def _settings(forward: Any, config: Any, temperature: float) -> tuple[float, tuple[str, ...]]:
    """The temperature and the outputs of a fused `forward`."""
    from trl.trainer.utils import add_fused_lm_head

    ids = torch.zeros(1, 2, dtype=torch.long, device="cpu")
    call = {"input_ids": ids, "labels": ids, "fused_lm_head": True, "output_router_logits": False}
    result = forward.__func__(_Toy(config), **call)
    outputs = tuple(name for name in TokenStatistics._fields if result.get(name) is not None)
    for candidate in (temperature, 1.0):
        toy: Any = _Toy(config)
        add_fused_lm_head(toy, temperature=candidate)
        if torch.equal(toy.forward(**call).log_probs, result.log_probs):
            return candidate, outputs
    raise EquishardError(
        "TRL's fused head has another temperature than the trainer's. Set `trainer.temperature` to the same."
    )


def _with_gradient_of_sum(values: Tensor, total: Tensor) -> Tensor:
    """`values`, whose gradient goes to `total`, their differentiable sum. So it must be the same for all of them."""

    def adjoint(grad: Tensor) -> Tensor:
        first = grad.flatten()[0]
        torch_compat.require(((grad == first) | first.isnan()).all(), "The tokens' log-probabilities were weighted.")
        return first.to(total.dtype)

    return linear_map(total, lambda _: values, adjoint)
