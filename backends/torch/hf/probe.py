"""Decides by behaviour what a causal language model can do: on a stand-in, the chunked run must equal the whole one."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.checks.stand_in import Trace, differs, first_difference, gradients, make_stand_in
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.causal_lm import CausalLM, ModelTraits, splits_tokens
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.empty_cache import takes_empty_cache
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.errors import EquishardError
from equishard.plan import FPDT, Plan

_TOKENS, _CHUNK = 7, 4


def probe_causal_lm(model: Any, plan: Plan, world: World) -> ModelTraits:
    name = type(model).__name__
    try:
        stand_in = make_stand_in(model)
        hooks.drop_users_hooks(stand_in.get_input_embeddings())  # they will see all tokens at once
        ids = torch.arange(2 * _TOKENS, device="cpu").view(2, -1) * 5 % len(stand_in.get_input_embeddings().weight)
        traits = _probe_head(stand_in, ids)
        with ModuleState(stand_in).restored():  # a term of the loss may exist only in training
            traits = traits if _probe_head(stand_in.train(), ids).plain_loss else ModelTraits()
    except Exception as error:  # it may need a GPU, say; its own loss still serves where the tokens stay together
        if splits_tokens(plan):
            raise _refusal(
                name, f"a copy of it does not run on the CPU, so it cannot be checked ({error!r})"
            ) from error
        return ModelTraits()
    if not traits.plain_loss and splits_tokens(plan):
        raise _refusal(name, "its loss is not the mean cross-entropy of its next tokens")
    if not splits_tokens(plan):
        return dataclasses.replace(
            traits, takes_empty_cache=world.device.type == "cuda" and takes_empty_cache(stand_in, ids)
        )
    if not traits.known_head:
        raise _refusal(name, "it changes the logits after its head in a way other than a scale or a soft cap")
    if getattr(model.config, "layerdrop", 0):
        raise _refusal(name, "it drops layers at random (config.layerdrop), which would differ from chunk to chunk")
    if getattr(stand_in.config.get_text_config(), "attn_temperature_tuning", False):  # it begins at thousands of tokens
        raise _refusal(name, "it scales queries by their place in the call (config.attn_temperature_tuning)")
    traits = dataclasses.replace(traits, takes_embeddings=_takes_embeddings(stand_in, ids))
    with torch.enable_grad():
        return _probe_chunks(name, stand_in, ids, traits)


@torch.no_grad()
def _probe_head(stand_in: Any, ids: Tensor) -> ModelTraits:
    """Feeds known values through the end of the model."""
    decoder, config = Decoder(stand_in), stand_in.config.get_text_config()
    shape = (*ids.shape, len(decoder.head.weight))
    raw = 20 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    labels = ids.clone()
    labels[0, 2:5] = -100  # so that a mean of the rows' means differs
    with decoder.head_replaced(lambda _: raw.clone()):
        result = stand_in(input_ids=ids, labels=labels, use_cache=False)
    expected = F.cross_entropy(result.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    plain_loss = bool(torch.isclose(expected, result.loss, rtol=1e-5))
    scales = (1.0, getattr(config, "logit_scale", None), 1 / (getattr(config, "logits_scaling", None) or 1))
    caps = (None, getattr(config, "final_logit_softcapping", None), getattr(config, "logits_soft_cap", None))
    for scale, cap in itertools.product(filter(None, scales), caps):
        logits = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
        if plain_loss and logits.shape == result.logits.shape and torch.allclose(logits, result.logits, 1e-5, 1e-6):
            return ModelTraits(plain_loss=True, known_head=True, scale=scale, softcap=cap)
    return ModelTraits(plain_loss=plain_loss)


@torch.no_grad()
def _takes_embeddings(stand_in: Any, ids: Tensor) -> bool:
    try:
        embedded = stand_in(inputs_embeds=stand_in.get_input_embeddings()(ids), use_cache=False).logits
    except (RuntimeError, ValueError, TypeError, AttributeError):
        return False
    return not differs(stand_in(input_ids=ids, use_cache=False).logits, embedded)


def _probe_chunks(name: str, stand_in: Any, ids: Tensor, traits: ModelTraits) -> ModelTraits:
    """Tries a padded and a packed batch, each under the conventions that models have for it."""
    mask = torch.ones_like(ids)
    mask[1, 1:3] = 0
    packed = torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]], device="cpu")
    trials = (
        ({"attention_mask": mask}, "counts_positions", (False, True)),
        ({"position_ids": packed}, "reads_documents", (True, False)),
    )
    for extra, convention, choices in trials:
        inputs, whole, why = {"input_ids": ids, "use_cache": False, **extra}, Trace(), []
        with whole.watching(stand_in):
            expected = stand_in(**inputs).logits
        expected_grads = gradients(stand_in, expected) if "position_ids" in extra else None
        for choice in choices:
            traits = dataclasses.replace(traits, **{convention: choice})
            why.append(_compare(stand_in, inputs, traits, whole, expected, expected_grads))
            if why[-1] is None:
                break
        else:
            raise _refusal(name, str(why[0]))
    return traits


def _compare(
    stand_in: Any, inputs: dict[str, Any], traits: ModelTraits, whole: Trace, expected: Tensor, grads: Any
) -> str | None:
    """Why the chunked stand-in is not the whole one; None if it is."""

    def same(name: str, result: Tensor, pieces: list[Tensor]) -> bool:
        if result.shape[:2] != expected.shape[:2] or len(pieces) < 2 or pieces[0].shape[:2] != (2, _CHUNK):
            return True
        return not differs(result[real], torch.cat(pieces[:2], 1)[real])

    # Under a short window a padding token sees no key, and what eager attention then gives it means nothing.
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    patches, chunked = Patches(), Trace()
    try:
        CausalLM(stand_in, Plan(fpdt=FPDT(chunk=_CHUNK, offload=False)), World.alone(), patches, traits, None)
        with chunked.watching(stand_in), torch.set_grad_enabled(grads is not None):
            got = stand_in(**inputs).logits
        if differs(expected[real], got[real]):
            return f"{whole.culprit(chunked, same)} mixes tokens, or reads positions, outside transformers' attention"
        name = None if grads is None else first_difference(grads, gradients(stand_in, got))
        return name and f"{name} gets another gradient in chunks"
    except EquishardError as error:
        return f"{error}, in {chunked.failed_in()}"
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        return f"{chunked.failed_in()} does not run on a chunk ({error!r})"
    finally:
        patches.undo()


def _refusal(name: str, why: str) -> EquishardError:
    return EquishardError(f"{name}'s tokens cannot be split: {why}. Use a plan with sequence=1 and no fpdt.")
