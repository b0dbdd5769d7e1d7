"""Everything private to transformers and peft that the backend reads or sets. Neither is imported with it."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from packaging.version import Version
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat

ATTENTION_SETTING = "_attn_implementation_internal"
"""Where a config keeps the name of its attention. Setting it there leaves the sub-configs alone."""

PROCESSORS = "_get_logits_processor"
"""The method that lists what `generate` does to the scores before it samples."""

CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")


_PIECEWISE_HOOKS = {
    "transformers": ("output_capturing_hook", "make_inputs_require_grads"),
    "peft": ("make_inputs_require_grad", "_adapter_names_pre_forward_hook"),
}


def is_pretrained_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def is_diffusers_model(module: nn.Module) -> bool:
    return any((kind.__name__, kind.__module__[:10]) == ("ModelMixin", "diffusers.") for kind in type(module).__mro__)


def is_causal_lm(module: nn.Module) -> bool:
    names = [kind.__name__ for kind in type(module).__mro__]
    plain = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)
    return "PreTrainedModel" in names and (plain or is_multimodal_lm(module))


def is_multimodal_lm(module: Any) -> bool:
    """Whether `module` is a causal language model with towers for images or sound in front, as LLaVA is."""
    if not is_pretrained_model(module) or not any(
        k.__name__.endswith("ForConditionalGeneration") for k in type(module).__mro__
    ):
        return False
    config, takes = module.config, inspect.signature(type(module).forward).parameters
    composite = config.get_text_config(decoder=True) is not config and not config.is_encoder_decoder
    return composite and module.main_input_name == "input_ids" and {"logits_to_keep", "labels"} <= takes.keys()


def is_peft_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(module).__mro__)


def outermost_models(module: nn.Module) -> Iterator[Any]:
    """The transformers and peft models in `module` that are inside no other."""
    if is_pretrained_model(module) or is_peft_model(module):
        yield module
    else:
        for child in module.children():
            yield from outermost_models(child)


def unwrap_adapters(module: Any) -> nn.Module:
    """The model inside peft's wrapper, unless that adds tokens and labels of its own, as prompt tuning does."""
    transparent = is_peft_model(module) and not module.active_peft_config.is_prompt_learning
    return module.get_base_model() if transparent else module


def is_stock(model: nn.Module) -> bool:
    """Whether `model` is one of transformers', with no modules but its own, torch's and peft's."""
    homes = {type(module).__module__.partition(".")[0] for module in model.modules()}
    return "transformers" in homes and homes <= {"torch", "transformers", "peft"}


def initialise(model: Any, module: nn.Module) -> None:
    """Initialise `module` as `model`, which holds it, would."""
    model._init_weights(module)


def from_config(model_class: Any, config: Any, dtype: Any) -> Any:
    """For an auto class or a model's own."""
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, dtype=dtype)


def fp32_patterns(model: Any, fp16: bool) -> list[str]:
    """The names of the weights that stay in fp32 when the model is loaded in 16 bits."""
    return [*(model._keep_in_fp32_modules_strict or ()), *(model._keep_in_fp32_modules or () if fp16 else ())]


def fp32_modules(model: Any) -> list[str]:
    """The names of the modules that are not quantised, because they need fp32."""
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def forget_quantization(module: Any) -> None:
    """Remove the marks of a model that was loaded quantised."""
    if (quantizer := vars(module).get("hf_quantizer")) is not None and is_pretrained_model(module):
        quantizer.remove_quantization_config(module)
    for name in ("hf_quantizer", "quantization_method", "is_quantized", "is_loaded_in_4bit"):
        vars(module).pop(name, None)


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether an adapter was added to a model of transformers or diffusers itself, without peft's wrapper."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def may_be_missing(model: Any) -> Iterable[str]:
    return getattr(model, "_keys_to_ignore_on_load_missing", None) or ()


def may_be_unexpected(model: Any) -> Iterable[str]:
    return model._keys_to_ignore_on_load_unexpected or ()


def attention_name(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def make_eager(config: Any) -> None:
    """Attention and experts in plain torch, which runs anywhere."""
    config._attn_implementation = config._experts_implementation = "eager"


def keep_to_plain_torch(model: nn.Module) -> None:
    """Make a stand-in's recurrent layers call transformers' plain functions.

    Up to 5.24 those call the GPU kernels of an installed `fla`, `mamba_ssm` or `causal_conv1d`, on CPU tensors too. So
    each such layer, known by its convolution, gets its methods anew, over a copy of its file's names.
    """
    transformers = sys.modules.get("transformers")
    if transformers is None or Version(transformers.__version__) >= Version("5.25.0.dev0"):
        return
    for module in model.modules():
        home = type(module).__module__
        convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
        if not convolves or not home.startswith("transformers.models.") or is_pretrained_model(module):
            continue
        names = vars(sys.modules[home])
        plain = names | {name: inspect.unwrap(value) for name, value in names.items() if inspect.isfunction(value)}
        for name, method in vars(type(module)).items():
            if inspect.isfunction(method) and not name.startswith("__") and name not in vars(module):
                bare = inspect.unwrap(method)
                own = types.FunctionType(bare.__code__, plain, name, bare.__defaults__, bare.__closure__)
                own.__kwdefaults__ = bare.__kwdefaults__
                vars(module)[name] = types.MethodType(own, module)


def eager_attention(module: nn.Module) -> Callable[..., Any] | None:
    """Each model's file defines its own."""
    homes = (sys.modules[kind.__module__] for kind in type(module).__mro__)
    return next((home.eager_attention_forward for home in homes if hasattr(home, "eager_attention_forward")), None)


def custom_loss_function(model: nn.Module) -> Any:
    """What the user assigned to `model.loss_function`, or None."""
    return vars(model).get("_loss_function")


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' linear layer with a transposed weight, as in GPT-2."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")


def is_lora_layer(module: nn.Module) -> bool:
    return {"lora_A", "base_layer"} <= torch_compat.children(module).keys()


def is_piecewise_hook(hook: Any) -> bool:
    """Whether this is one of the libraries' own hooks that are known to treat each token alone."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    library = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return getattr(hook, "__name__", None) in _PIECEWISE_HOOKS.get(library, ())


def is_recording_hook(hook: Any) -> bool:
    """Whether this is transformers' hook that collects outputs, or ours for the routers' logits."""
    return getattr(hook, "__name__", None) in ("output_capturing_hook", "record_router")


def is_row_hook(hook: Any) -> bool:
    """Whether this is peft's hook that gives each row an adapter of its own."""
    return getattr(getattr(hook, "func", hook), "__name__", None) == "_adapter_names_pre_forward_hook"


def uses_hub_kernels(model: nn.Module) -> bool:
    """Then `train()` and `eval()` replace its modules' `forward`s."""
    return bool(vars(model).get("_use_kernels"))


def is_set_by_hub_kernels(module: nn.Module, forward: Any) -> bool:
    """Whether this `forward` of a module is a hub kernel's, or its class's own that stands in for one."""
    function = getattr(forward, "__func__", None)
    loaded: Any = getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)
    homes = {kernel.module.__name__ for kernel in loaded()}
    return function is type(module).forward or getattr(function, "__module__", "").partition(".")[0] in homes


_MASK_PARTS = {
    "chunked_overlay": "chunked",
    "blockwise_overlay": "blockwise",
    "packed_sequence_mask_function": "packed",
}
_MASK_COMBINERS = ("and_masks", "or_masks", "remap_positions_for_packed_sequence")


def mask_overlays(function: Callable[..., Any]) -> set[str] | None:
    """The parts of one of transformers' mask functions that read tensors. None if one of them is unknown."""
    held = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    held = [item for value in held for item in (value if isinstance(value, tuple | list) else [value])]
    maker = getattr(function, "__qualname__", "").partition(".")[0]
    found: set[str] = set()
    if any(isinstance(value, Tensor) for value in held) and maker not in _MASK_COMBINERS:
        if maker not in _MASK_PARTS:
            return None
        found.add(_MASK_PARTS[maker])
    for inner in filter(inspect.isfunction, held):
        if (more := mask_overlays(inner)) is None:
            return None
        found |= more
    return found


def cache_parameter(module: nn.Module) -> str | None:
    """The name under which the module's forward takes transformers' cache."""
    names = inspect.signature(type(module).forward).parameters
    return next((name for name in CACHE_PARAMETERS if name in names), None)


def is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def has_grouped_form(experts: Any) -> bool:
    """Whether these are transformers' own gated experts, whose weights are plain parameters."""
    weights = [torch_compat.own_parameters(experts).get(name) for name in ("gate_up_proj", "down_proj")]
    is_theirs = type(experts).__module__.startswith("transformers.") and "forward" not in vars(experts)
    is_usual = getattr(experts, "has_gate", False) and not getattr(experts, "has_post_expert_norm", False)
    return bool(is_theirs and is_usual) and all(weight is not None for weight in weights)


def runs_grouped(experts: Any) -> bool:
    """Whether such experts are set to use grouped matrix products on many tokens."""
    return experts.config._experts_implementation in ("grouped_mm", "auto")


def grouped_experts(experts: Any, rows: Tensor, index: Tensor, ends: Tensor, swiglu: Callable[..., Tensor]) -> Tensor:
    """What such experts give for `rows` that are sorted by their expert `index`. Each expert's rows stop at its end."""
    moe = sys.modules["transformers.integrations.moe"]

    def project(x: Tensor, name: str) -> Tensor:
        bias = getattr(experts, f"{name}_bias")[index] if experts.has_bias else None
        return moe._grouped_linear(x, getattr(experts, name), ends, bias=bias, is_transposed=experts.is_transposed)

    is_swiglu = type(experts)._apply_gate is moe._default_apply_gate and type(experts.act_fn).__name__[:4] == "SiLU"
    return project((swiglu if is_swiglu else experts._apply_gate)(project(rows, "gate_up_proj")), "down_proj")
