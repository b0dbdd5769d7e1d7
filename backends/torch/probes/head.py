"""Decides by behaviour, on a stand-in, what a causal language model's head and loss are."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.expert.layers import find_experts
from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.traits import ChunkTraits, ModelTraits
from equishard.backends.torch.probes.chunks import probe_chunks, probe_ids, refusal
from equishard.backends.torch.probes.masks import probe_masks
from equishard.backends.torch.probes.noise import find_noisy
from equishard.backends.torch.probes.routers import probe_balancing
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.stand_in import differs, make_stand_in, passing_through
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.plan import Plan


def probe_causal_lm(model: Any, plan: Plan) -> tuple[ModelTraits, ChunkTraits | None]:
    """The second is None unless the plan splits the tokens."""
    try:
        stand_in = make_stand_in(model)
        hooks.drop_users_hooks(stand_in.get_input_embeddings())  # they will see all tokens at once
        ids = probe_ids(stand_in)
        # What experts compute has no bearing on the loss's form, and large ones would take a CPU minutes.
        light = [(layer.module, "forward", passing_through) for layer in find_experts(stand_in)]
        with temporarily(light):
            traits = _probe_head(stand_in, ids)
            with ModuleState(stand_in).restored():  # a term of the loss may exist only in training
                traits = traits if _probe_head(stand_in.train(), ids).plain_loss else ModelTraits()
            traits = probe_balancing(stand_in, ids, traits)
            traits = dataclasses.replace(traits, noisy=find_noisy(stand_in, ids))
    except Exception as error:  # it may need a GPU, say; its own loss still serves where the tokens stay together
        why = f"a copy of it does not run on the CPU, so it cannot be checked ({error!r})"
        if splits_tokens(plan):
            raise refusal(model, why) from error
        return ModelTraits(why_unchecked=why), None
    if not splits_tokens(plan):
        with temporarily(light):
            masks = probe_masks(stand_in, ids)
        if isinstance(masks, str):
            return dataclasses.replace(traits, why_own_attention=masks), None
        return dataclasses.replace(traits, masks=masks), None
    if not traits.plain_loss:
        raise refusal(model, "its loss is not the mean cross-entropy of its next tokens")
    if not traits.known_head:
        raise refusal(model, "it changes the logits after its head in a way other than a scale or a soft cap")
    if getattr(model.config, "layerdrop", 0):
        raise refusal(model, "it drops layers at random (config.layerdrop), which would differ from chunk to chunk")
    traits = dataclasses.replace(traits, takes_embeddings=_takes_embeddings(stand_in, ids))
    with torch.enable_grad():
        return traits, probe_chunks(model, stand_in, plan, traits)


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
    factors = (getattr(config, name, None) for name in ("logit_scale", "lm_head_multiplier", "output_multiplier"))
    scales = (1.0, *factors, 1 / (getattr(config, "logits_scaling", None) or 1))
    caps = (
        None,
        getattr(config, "final_logit_softcapping", None),
        getattr(config, "logits_soft_cap", None),
        getattr(config, "output_logit_soft_cap", None),
    )
    for scale, cap in itertools.product(filter(None, scales), caps):
        logits = raw * scale if cap is None else cap * torch.tanh(raw * scale / cap)
        if plain_loss and logits.shape == result.logits.shape and torch.allclose(logits, result.logits, 1e-5, 1e-6):
            return ModelTraits(plain_loss=True, known_head=True, scale=scale, softcap=cap)
    return ModelTraits(plain_loss=plain_loss)


@torch.no_grad()
def _takes_embeddings(stand_in: Any, ids: Tensor) -> bool:
    embeddings = stand_in.get_input_embeddings()(ids)
    embedded = attempt("a call with inputs_embeds", lambda: stand_in(inputs_embeds=embeddings, use_cache=False).logits)
    if isinstance(embedded, Failure):
        return False
    return not differs(stand_in(input_ids=ids, use_cache=False).logits, embedded)
