"""Compares the split model with the whole one before any training, so that no rule has to be trusted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks.module_tree import ModuleTree
from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.own_heads import HeadLayout
from equishard.backends.torch.tensor.placing import VOCABULARY, Placing
from equishard.backends.torch.utils.blocks import callable_children
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.stand_in import Trace, differs, first_difference, gradients, on_cpu
from equishard.backends.torch.utils.trees import tensors_in
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.errors import EquishardError
from equishard.layout import Placement
from equishard.plan import Plan
from equishard.rules import matches


class _Silent(Group):
    """Gives results of the right shapes, without the other ranks."""

    def all_reduce(self, tensor: Tensor, op: Any = None) -> Pending:
        return Pending()

    def reduce_scatter(self, whole: Tensor) -> Pending:
        return Pending()

    def all_gather(self, whole: Tensor) -> Pending:
        whole.zero_()
        return Pending()


def example_inputs(model: Any, tokens: int) -> dict[str, Tensor] | None:
    """Inputs for a transformers model that reads token ids; None for any other."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    ids = torch.arange(2 * tokens, device="cpu").view(2, tokens) * 7 % len(model.get_input_embeddings().weight)
    return {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)} if model.config.is_encoder_decoder else {})


@torch.no_grad()
def accepts(stand_in: nn.Module, inputs: dict[str, Tensor]) -> bool:
    """False for a head that wants more than plain rows of tokens, such as choices or end tokens."""
    return not isinstance(attempt("a call with plain rows of tokens", stand_in, **inputs), Failure)


class FirstCalls:
    """Runs `probe(model, entry, args, kwargs)` before the model's first call, or before that of each child that is
    called without it. `entry` is the name of what is called. A probe that returns False runs again on the next call.
    """

    def __init__(self, model: nn.Module, patches: Patches, probe: Callable[..., bool], group: Group) -> None:
        self.model, self.probe, self.group = model, probe, group
        self._patches = patches
        self._refusals: dict[str, str | None] = {}
        for name, module in [("", model), *callable_children(model)]:
            if type(module).forward is not nn.Module.forward:
                patches.wrap(module, functools.partial(self._call, name))

    def _call(self, entry: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check("" if "" in self._refusals else entry, args, kwargs)
        return inner(*args, **kwargs)

    @torch.compiler.disable
    def _check(self, entry: str, args: Any, kwargs: dict[str, Any]) -> None:
        if entry not in self._refusals:
            why, plain = None, {k: v for k, v in kwargs.items() if not k.startswith(("equishard_", "return_logits"))}
            try:
                # The call has passed the user's outer wrappers already. Their copies would call the real model.
                # Tensors that a probe makes are saved for backward, which inference mode forbids.
                with self._patches.without_later_wrappers(self.model.get_submodule(entry)), torch.inference_mode(False):
                    if not self.probe(self.model, entry, args, plain):
                        return
            except EquishardError as error:
                why = str(error)
            self._refusals[entry] = next(filter(None, self.group.exchange(why)), None)
        if (why := self._refusals[entry]) is not None:
            raise EquishardError(why)


def find_replicated(placing: Placing, check: Callable[[dict[str, str]], None]) -> dict[str, str]:
    """The kinds of module that must stay whole for `check` to pass, each with the reason. Each kind is tried alone."""
    kinds = [kind for kind in dict.fromkeys(placing.kinds.values()) if kind not in placing.replicated]
    replicated = dict(placing.replicated)
    try:
        check(replicated)
    except Differs as together:
        if not placing.kinds.keys() >= {
            name for name in placing.styles if name.rpartition(".")[0] not in placing.mixers
        }:
            raise  # the user's own rules are in play
        for kind in kinds:
            try:
                check(replicated | dict.fromkeys((other for other in kinds if other != kind), ""))
            except Differs as alone:
                replicated[kind] = alone.why
        if replicated == placing.replicated:
            raise together from None
        check(replicated)
    split = set(placing.kinds.values()) - {VOCABULARY, *replicated}
    if not split and replicated.keys() - {VOCABULARY} and not placing.styles.keys() - placing.kinds.keys():
        why = next(why for kind, why in replicated.items() if kind != VOCABULARY)
        raise Differs(placing.ranks, f"no block would be split, because {why}")
    return replicated


def probe_split(
    stand_in: nn.Module,
    entry: str,
    plan: Plan,
    group: Group,
    blocks: list[nn.Module],
    replicated: dict[str, str],
    args: Any,
    kwargs: Any,
    heads: HeadLayout = HeadLayout.GUESSED,
) -> bool:
    """Splits `stand_in` on every rank of `group`, and raises if that changes a gradient or the result of `entry`.

    Only what the whole model gives as finite numbers is compared: its loss is NaN on rows without labels. Returns False
    if that leaves nothing.
    """
    finite: list[Tensor] = []

    def run(trace: Trace) -> tuple[Tensor, dict[str, Tensor]]:
        given = on_cpu((args, kwargs))
        with ModuleState(stand_in).restored(), trace.watching(stand_in):  # each run starts from the same state
            results = tensors_in(stand_in.get_submodule(entry)(*given[0], **given[1]))
            results += _kept_terms(stand_in)
        results = [tensor for tensor in results if tensor.is_floating_point()]
        finite[:] = finite or [tensor.isfinite() for tensor in results]
        kept = [tensor[mask] for tensor, mask in zip(results, finite, strict=True) if mask.any()]
        result = torch.cat(kept) if kept else torch.zeros(0)
        return result.detach(), gradients(stand_in, result)

    whole, dry, split = Trace(), Trace(), Trace()
    with torch.inference_mode(False), torch.enable_grad():
        tree = ModuleTree(stand_in)
        expected, expected_grads = run(whole)
        if not expected.numel():
            return False
        if tree.changed():
            raise EquishardError(
                "This model replaces modules in its forward, and the new ones would not be split over the tensor "
                'ranks. Build it with the modules that it ends up with (for BigBird, attention_type="original_full"), '
                "or use tensor=1."
            )
        # The rules were checked on the model; here they may name blocks that the stand-in has dropped.
        rules = {k: v for k, v in (plan.tensor_rules or {}).items() if _names_a_module(stand_in, k)}
        plan = dataclasses.replace(plan, tensor_rules=rules)
        tensor = TensorSplit(stand_in, plan, group, Patches(), torch.device("cpu"), blocks, replicated)
        tensor.lay_out_heads(heads)
        for name, parameter in stand_in.named_parameters():
            if placement := tensor.placements.get(id(parameter)):
                parameter.grad, parameter.data = None, _cut(parameter.data, placement, group.rank)
                if name in expected_grads:
                    expected_grads[name] = _cut(expected_grads[name], placement, group.rank)
        # A slice may fail on one rank alone, and leave the others in a collective. So try it without any first.
        tensor.group, failure = _Silent(group.name, group.rank, group.size), None
        try:
            run(dry)
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            failure = f"{dry.failed_in()} fails on its slice ({error})"
        if failure := next(filter(None, group.exchange(failure)), None):
            raise Differs(group.size, failure)
        tensor.group = group.uncounted()
        tensor.sum_copies()
        got, grads = run(split)

    def same(name: str, result: Tensor, others: list[Tensor]) -> bool:
        partial = any(name.startswith(f"{styled}.") for styled in tensor.placing.styles)
        return partial or not others or others[0].shape != result.shape or not differs(result, others[0])

    why = None
    if differs(expected, got):
        why = f"{whole.culprit(split, same)} gives another result than when it is whole"
    elif wrong := first_difference(expected_grads, grads):
        why = f"{wrong} gets another gradient than when the model is whole"
    if why := next(filter(None, group.exchange(why)), None):
        raise Differs(group.size, why)
    return True


def _kept_terms(stand_in: nn.Module) -> list[Tensor]:
    """The single numbers that its modules keep as attributes, as they do with side losses."""
    values = (value for module in stand_in.modules() for value in vars(module).values())
    return [value for value in values if type(value) is Tensor and value.grad_fn is not None and not value.ndim]


def _names_a_module(stand_in: nn.Module, pattern: str) -> bool:
    return any(matches(name, pattern) for name, _ in stand_in.named_modules(remove_duplicate=False))


def _cut(whole: Tensor, placement: Placement, rank: int) -> Tensor:
    parts = [whole.narrow(placement.dim, run.start, len(run)) for run in placement.ranges[rank]]
    return parts[0] if len(parts) == 1 else torch.cat(parts, placement.dim)


class Differs(EquishardError):
    def __init__(self, ranks: int, why: str) -> None:
        super().__init__(
            f"This model cannot be split over {ranks} tensor ranks: {why}. "
            'Give that module the style "replicate" in Plan.tensor_rules, or its layers others, or use tensor=1.'
        )
        self.why = why
