"""A call of a stock causal language model. It is known to treat each row alone, so it runs bare without a watch."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks.autograd_grad import average_through
from equishard.backends.torch.hf.causal_lm import CausalLM
from equishard.backends.torch.hf.decoder_call import DecoderCall
from equishard.backends.torch.hf.rows import bare_entries, match_rows
from equishard.backends.torch.loss.head import PER_TOKEN
from equishard.backends.torch.parts import parts_in
from equishard.backends.torch.parts.watch import Crossing
from equishard.backends.torch.runtime.bare import Bare
from equishard.backends.torch.runtime.calls import Calls
from equishard.backends.torch.runtime.lazy_output import Later, stored_fields, with_later_fields
from equishard.backends.torch.runtime.windows import Windows
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators
from equishard.backends.torch.zero.engine import Engine
from equishard.errors import EquishardError

Forward = Callable[..., Any]

_OF_OTHER_HEADS = ("summary_", "classifier_")  # settings that a causal language model does not use
_ROWS_SECOND = ("mems",)
_BY_MEDIA = ("image_hidden_states", "audio_hidden_states", "video_hidden_states")


class DecoderCalls:
    """Wraps the decoder, the transformers models in it, and a peft wrapper that only passes its calls on.

    Attributes:
        makes_logits: False while a caller is known to read none.
    """

    def __init__(self, lm: CausalLM, calls: Calls, windows: Windows, engine: Engine) -> None:
        self.lm = lm
        self.calls = calls
        self.engine = engine
        self.world = calls.world
        self.makes_logits = True
        decoder = lm.decoder.model
        self.windows = windows
        self.outer = [module for module in calls.model.modules() if hf_compat.unwrap_adapters(module) is decoder]
        self._inside = False
        self.reads_logits: set[bool] = set()  # the modes in which the script has read logits beside a loss
        for module in dict.fromkeys([*self.outer, *filter(hf_compat.is_pretrained_model, decoder.modules())]):
            names = list(inspect.signature(type(hf_compat.unwrap_adapters(module)).forward).parameters)[1:]
            calls.patches.wrap(module, functools.partial(self._forward, module, names))

    def has_users_code(self) -> bool:
        """Whether a hook or a module of the user's own sees the batch inside the decoder."""
        return any(self.windows.find()) or self.lm.has_own_forward

    def has_dropout(self) -> bool:
        return _has_dropout(self.calls.model)

    def _forward(self, module: nn.Module, names: list[str], inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.world.on_pieces or (self._inside and not parts_in((args, kwargs))):
            return inner(*args, **kwargs)
        return self._call(module, names, inner, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _call(self, module: nn.Module, names: list[str], inner: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 and module is not hf_compat.unwrap_adapters(module):  # peft has an order of its own
            names = list(inspect.signature(type(module).forward).parameters)[1:]
        inputs = dict(zip(names, args, strict=False)) | kwargs
        result = self._with_logits(module, inner, inputs)
        lm = self.lm
        staged = lm.pieces is not None or self.world.pipeline.size > 1
        if (
            staged
            and module in self.outer
            and isinstance(result, dict)
            and result.get("router_logits") is None
            and lm.routers.wanted(inputs)
        ):
            result = with_later_fields(result, stored_fields(result))
            vars(result)["router_logits"] = Later(_refuse_router_logits)
        return result

    @torch.compiler.disable(recursive=False)
    def _with_logits(self, module: nn.Module, inner: Forward, inputs: dict[str, Any]) -> Any:
        if module not in self.outer or not self._hides_logits(inputs):
            return self.run(module, inner, inputs)
        if module.training in self.reads_logits or inputs.get("return_dict") is False:
            return self.run(module, inner, inputs | {"return_logits": True})
        # A second run would call the user's hooks again. With those, the head's input is kept instead.
        from_hidden = self.lm.can_keep_hidden and self.has_users_code()
        again = _Rerun(self, module, inner, inputs)
        result = self.run(module, inner, inputs, from_hidden)
        return self._with_later_logits(result, again, from_hidden)

    def _hides_logits(self, inputs: Mapping[str, Any]) -> bool:
        labelled = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
        ours = self.lm.traits.plain_loss and not self.lm.keeps_own_loss
        asks = inputs.get("return_logits") is not None or PER_TOKEN in inputs
        return labelled and ours and not asks and self.makes_logits and not self.world.in_stage

    @torch.compiler.disable
    def _with_later_logits(self, result: Any, again: "_Rerun", from_hidden: bool) -> Any:
        fields = stored_fields(result)
        hidden = fields.pop("logits", None)
        if hidden is not None and not from_hidden:
            return result
        again.loss = fields["loss"].detach()
        logits = Later(again.logits if hidden is None else functools.partial(again.logits_of, hidden))
        return with_later_fields(result, {"loss": fields.pop("loss"), "logits": logits, **fields})

    @torch.compiler.disable(recursive=False)
    def run(self, module: nn.Module, inner: Forward, inputs: dict[str, Any], from_hidden: bool = False) -> Any:
        with contextlib.ExitStack() as context:
            bare, pieces = self._enter(context, module, inputs, from_hidden)
            result = inner(**pieces)
        return result if bare is None else self._give(bare, result)

    @torch.compiler.disable
    def _enter(
        self, context: contextlib.ExitStack, module: nn.Module, inputs: dict[str, Any], from_hidden: bool
    ) -> tuple[Bare | None, dict[str, Any]]:
        calls = self.calls
        outermost = not self._inside
        context.enter_context(temporarily([(self, "_inside", True)]))
        if parts_in(inputs):
            if calls.watch is not None:
                calls.watch.note_operands(parts_in(inputs))
            inputs = calls.accept(inputs, calls.watch)
        if not parts_in(inputs):
            context.enter_context(self.windows.during(None))
            context.enter_context(temporarily([(self.lm, "call", DecoderCall(None, {}, from_hidden))]))
            return None, inputs
        own, hooked = self.windows.find()
        self.windows.open(own, hooked)
        watch = calls.watch
        if watch is None and (own or (hooked and parts_in(inputs)[0].cut.peers.in_turns)):
            watch = context.enter_context(calls.watching(module))
        elif watch is not None and (own or hooked or _crosses(inputs, self.lm)):
            watch.note(Crossing.COUPLES, type(module).__name__)
        with torch_compat.unguarded():
            inputs, lead = match_rows(module, inputs)
            bare = Bare(lead, self.world, watch)
            context.enter_context(self.windows.during(bare))
            pieces = bare_entries(inputs, bare.take(inputs), bare.cut, bare.start, bare.size)
        if outermost:
            context.enter_context(
                temporarily([(self.lm, "call", DecoderCall(lead, inputs, from_hidden, bool(own or hooked)))])
            )
        # Without dropout, the ranks need no streams of their own, and code in a window draws the plain model's noise.
        context.enter_context(bare.running(False if (own or hooked) and not _has_dropout(module) else None))
        return bare, pieces

    @torch.compiler.disable
    def _give(self, bare: Bare, result: Any) -> Any:
        def give(name: str, value: Any) -> Any:
            flat = bare.axis and name == "router_logits"
            return bare.give_by_shape(value, 1 if name in _ROWS_SECOND else 0 if flat else None)

        if isinstance(result, Mapping):
            result = type(result)(
                **{name: give(name, value) for name, value in result.items() if name not in _BY_MEDIA}
            )
        else:
            result = bare.give_by_shape(result)
        if self.calls.watch is None:
            average_through(parts_in(result), self.calls.model, self.world)
        return result


def _refuse_router_logits() -> NoReturn:
    raise EquishardError(
        "The routers' logits are not kept where tokens are split, or in a pipeline. Read `aux_loss`, which is the "
        "whole batch's, or backend.expert_load(model). For a loss of your own from them, use data, expert or tensor "
        "ranks."
    )


def _has_dropout(model: Any) -> bool:
    holders = [module for module in model.modules() if module.training]
    holders += [module.config for module in holders if hf_compat.is_pretrained_model(module)]
    settings = (item for holder in holders for item in vars(holder).items() if not item[0].startswith(_OF_OTHER_HEADS))
    rates = (value for name, value in settings if name == "p" or "drop" in name)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _crosses(inputs: Mapping[str, Any], lm: CausalLM) -> bool:
    """Whether the call itself needs the other pieces, so that its caller cannot run bare."""
    labelled = inputs.get("labels") is not None or inputs.get("shift_labels") is not None
    return labelled or bool(lm.decoder.scaled_ropes) or lm.routers.wanted(inputs) or lm.has_own_forward


class _Rerun:
    """Makes the logits that a call with labels has left out.

    Attributes:
        loss: of that call.
    """

    loss: Tensor

    def __init__(self, owner: DecoderCalls, module: nn.Module, inner: Forward, inputs: dict[str, Any]) -> None:
        self.owner = owner
        self.module = module
        self.inner = inner
        self.inputs = inputs
        self.training = module.training
        self.updates = owner.engine.updates
        self.generators = Generators(owner.world.device)
        device = owner.world.device.type
        self.modes = (
            torch.is_grad_enabled(),
            (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)),
        )

    def logits_of(self, hidden: Tensor) -> Tensor:
        with self._as_in_the_call():
            return self.owner.lm.logits_of(hidden)

    def logits(self) -> Tensor:
        self.owner.reads_logits.add(self.training)
        with self._as_in_the_call(), ModuleState(self.module).restored(), self.generators.restored():
            if self.module.training != self.training:
                self.module.train(self.training)
            result = self.owner.run(self.module, self.inner, self.inputs | {"return_logits": True})
        tolerance = 1e-4 if self.owner.engine.dtype.itemsize > 2 else 2**-6
        if not torch.isclose(result.loss.detach().to(self.loss), self.loss, tolerance, equal_nan=True):
            self._refuse("the model or the batch has changed")
        return result.logits

    @contextlib.contextmanager
    def _as_in_the_call(self) -> Any:
        if self.owner.engine.updates != self.updates:
            self._refuse("the weights have been updated")
        with torch.set_grad_enabled(self.modes[0]), torch.autocast(*self.modes[1]):
            yield

    def _refuse(self, why: str) -> None:
        raise EquishardError(
            f"A call with labels makes its logits when they are first read, and {why} since this one. Read them right "
            "after the call, or pass return_logits=True."
        )
