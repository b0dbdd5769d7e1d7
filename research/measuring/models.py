"""Builds a config's model on the meta device as training would, and asks the backend what it can do with it."""

import contextlib
import copy
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import nn

from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.probes.fallbacks import whole_modules, whole_tokens
from equishard.backends.torch.probes.head import probe_causal_lm
from equishard.backends.torch.tensor.apply import TensorSplit
from equishard.backends.torch.tensor.placing import Placing
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.backends.torch.zero.initial import Initialiser
from equishard.cost.architecture import MAX_COUNT, MAX_SIZE
from equishard.errors import EquishardError
from equishard.plan import FPDT, Plan
from equishard.records import check_integer
from equishard.research.measuring.shapes import LoneGroup

_CPU = torch.device("cpu")
_EXPERT_WIDTHS = ("moe_intermediate_size", "intermediate_size")
_NARROW = 64


def read(settings: Mapping[str, Any]) -> Any:
    """The transformers config with these `settings`."""
    if not isinstance(family := settings.get("model_type"), str) or family not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(str(family).lower(), transformers.CONFIG_MAPPING.keys(), n=1, cutoff=0.8)
        raise EquishardError(
            f"transformers does not know the model type {family!r}, and a model's own code is never run. "
            + (f"Did you mean {near[0]!r}?" if near else "Check config.json, or upgrade transformers.")
        )
    _check_sizes(settings)
    return transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(dict(settings)))


def _check_sizes(settings: Mapping[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            _check_sizes(value)
        elif isinstance(value, int):
            counts = re.search(r"(^n_|^num_|coder_).*(layers?|blocks|experts|heads?)$|^depth$", str(key))
            limit = MAX_COUNT if counts else MAX_SIZE if re.search("(size|dim|embeddings)$", str(key)) else value
            if value > limit:
                raise EquishardError(f"The config's {key} is {value:,}, above the limit of {limit:,}.")


def is_causal(config: Any) -> bool:
    """Whether the config is that of a causal language model, alone or with towers for other inputs."""
    masked = not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size")  # BERT and similar
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder and not masked


def _model_class(config: Any) -> Any:
    if is_causal(config):
        return transformers.AutoModelForCausalLM
    for mapping, model_class in (
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
        (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModelForMaskedLM),
    ):
        if type(config) in mapping:
            return model_class
    raise EquishardError(
        f"A {config.model_type} model does not predict tokens from tokens, so it cannot be measured by rows and their "
        "length. Train a few steps and read torch.cuda.max_memory_allocated()."
    )


def build(config: Any, precision: str) -> Any:
    """The model in the dtypes that it would be loaded in. Its buffers are real."""
    with torch.device("meta"):
        model = hf_compat.from_config(_model_class(config), copy.deepcopy(config), DTYPES[precision])
    for module in model.modules():  # a few ways to make a parameter ignore the default device
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.is_meta:
                setattr(module, name, nn.Parameter(parameter.to("meta"), parameter.requires_grad))
    precise = hf_compat.fp32_patterns(model, precision == "fp16") if precision != "fp32" else []
    for name, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in precise):
            parameter.data = parameter.data.float()
    while any(buffer.is_meta for buffer in model.buffers()):
        with contextlib.suppress(EquishardError):  # a buffer that only the model's files fill; any value will do
            Initialiser(model, 0, _CPU).buffers()
    for buffer in model.buffers():
        buffer.nan_to_num_(1.0)
    hf_compat.keep_to_plain_torch(model)
    return model


def lora_config(rank: int, targets: Sequence[str] = ()) -> Any:
    """The adapter that `equishard train` adds.

    Args:
        rank: LoRA's rank.
        targets: the names of the modules that get an adapter. By default every linear layer but the head.
    """
    check_integer("The rank of LoRA", rank, 1)
    try:
        import peft
    except ImportError:
        raise EquishardError('LoRA needs peft. Install it with: pip install "equishard[lora]"') from None
    return peft.LoraConfig(r=rank, target_modules=list(targets) or "all-linear")


def adapt(model: Any, lora: Any) -> nn.Module:
    """`model` with the adapter of a `peft.LoraConfig`."""
    import peft

    try:
        with torch.device("meta"):
            return peft.get_peft_model(model, copy.deepcopy(lora))
    except ValueError as error:
        raise EquishardError(f"peft cannot add this adapter: {error}") from error


def probe(config: Any, lora: Any, has_experts: bool) -> tuple[bool, bool, str | None]:
    """Whether the backend tiles the loss, whether it takes the masks, and why split tokens are not predicted."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    # The probe computes, and wide experts would take it minutes. Their width does not change how tokens meet.
    for key in _EXPERT_WIDTHS if has_experts else ():
        if isinstance(vars(text).get(key), int):
            setattr(text, key, min(getattr(text, key), _NARROW))
    model = build(config, "fp32")
    if find_causal_lm(model) is not model:
        why = f"{type(model).__name__} is not a plain causal language model."
        return False, False, f"Plans that split the tokens run, but are not predicted. {why}"
    if lora is not None:
        adapt(model, lora)  # in place
    with seeded(0, _CPU):
        traits, _ = probe_causal_lm(model, Plan())
        found = traits.known_head, traits.masks is not None
        try:
            _, chunks = probe_causal_lm(model, Plan(fpdt=FPDT()))
        except EquishardError as error:
            return *found, str(error)
    if chunks is not None and (whole := whole_tokens(model, Plan(fpdt=FPDT()), chunks)):
        return *found, f"Plans that split the tokens run, but are not predicted. {whole[0]}"
    return *found, None


@contextlib.contextmanager
def first_tensor_rank(model: nn.Module, ranks: int) -> Iterator[tuple[LoneGroup, list[str]]]:
    """Inside, `model` is split and has the first rank's slices. It also yields what the backend leaves whole."""
    group, patches = LoneGroup("tensor", 0, ranks), Patches()
    wholes = {parameter: parameter.data for parameter in model.parameters()}
    try:
        split = TensorSplit(
            model, Plan(), group, patches, _CPU, [], Placing(model, Plan(), ranks, tolerant=True).replicated
        )
        fallbacks = whole_modules(model, split.placing)
        for parameter, whole in wholes.items():
            if placement := split.placements.get(id(parameter)):
                parameter.data = whole.new_empty(placement.local_shape(tuple(whole.shape), 0))
        split.sum_copies()
        yield group, fallbacks
    finally:
        patches.undo()
        patches.remove_hooks()
        for parameter, whole in wholes.items():
            parameter.data = whole
