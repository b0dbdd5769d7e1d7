"""Quantises with bitsandbytes, and takes over the layers that it has quantised."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.quantized.modules import pack
from equishard.backends.torch.quantized.weight import untrainable
from equishard.backends.torch.utils import torch_compat
from equishard.checkpoint.lazy import Lazy, in_memory
from equishard.checkpoint.quantized import Quantized, from_bitsandbytes
from equishard.errors import EquishardError
from equishard.quantization import BITSANDBYTES_BLOCK, Packing, unknown_format


def require() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise EquishardError('Quantising needs bitsandbytes. Install it with: pip install "equishard[quantize]"')


def quantize(weight: Tensor, packing: Packing) -> Quantized:
    """A whole weight. Quantising a rank's slice would give other blocks, and so other values."""
    from bitsandbytes.functional import quantize_4bit

    matrix = (weight.T if packing.transposed else weight).detach().contiguous()
    matrix = matrix.float() if matrix.dtype == torch.float64 else matrix
    settings = {"blocksize": BITSANDBYTES_BLOCK, "compress_statistics": packing.double, "quant_type": packing.format}
    return _read(*quantize_4bit(matrix, **settings))


def _read(data: Tensor, state: Any) -> Quantized:
    def on_host(tensor: Tensor) -> Lazy:
        return in_memory(tensor.detach().cpu().numpy())

    entries = {key: on_host(tensor) for key, tensor in state.as_dict(packed=True).items()}
    description = entries.pop(f"quant_state.bitsandbytes__{state.quant_type}")
    return from_bitsandbytes(on_host(data.view(torch.uint8)), description, entries)


def _is_from_bitsandbytes(kind: type) -> bool:
    return any(base.__module__.startswith("bitsandbytes.") for base in kind.__mro__)


def find_layers(model: nn.Module) -> list[Any]:
    """Its `Linear4bit` layers. Any other that bitsandbytes has quantised is refused."""
    layers = []
    for name, module in model.named_modules():
        weight = torch_compat.own_parameters(module).get("weight")
        if weight is None or not _is_from_bitsandbytes(type(weight)):
            continue
        if type(weight).__name__ != "Params4bit":
            raise unknown_format("bitsandbytes' LLM.int8")
        if not isinstance(module, nn.Linear) or not type(module).__module__.startswith("bitsandbytes."):
            raise unknown_format(f"bitsandbytes' 4 bits in {name} ({type(module).__name__}, not Linear4bit)")
        if weight.requires_grad:
            raise untrainable(f"{name}.weight")
        if weight.is_meta:
            raise EquishardError(
                f"{name}.weight is quantised and on the meta device. Load the model whole, or with "
                "backend.from_pretrained(..., quantization_config=...)."
            )
        layers.append(module)
    return layers


@contextlib.contextmanager
def taken_over(layer: Any, device: torch.device) -> Iterator[None]:
    """From here on a `Linear4bit` is a packed module, unless the body raises.

    Its weight becomes the codes, so that an optimizer that was given all parameters still has the model's.
    """
    weight = layer.weight
    if getattr(weight.quant_state, "packing_format_for_cpu", False):
        layer.state_dict()  # it undoes the layout that an evaluation on some CPUs leaves
    if weight.quant_state is None:
        weight.to(device)  # it quantises in place, as when the plain script moves the model
    quantized, dtype = _read(weight.data, weight.quant_state), weight.quant_state.dtype
    before = [(one, type(one), dict(vars(one))) for one in (layer, weight)]
    data, parameters = weight.data, dict(torch_compat.own_parameters(layer))
    packing, compute_dtype = quantized.packing, layer.compute_dtype
    codes = weight.data.view(torch.uint8).view(packing.codes_shape) if packing.shape[1] % 2 == 0 else None
    vars(weight).clear()
    weight.__class__ = nn.Parameter
    weight.data = torch.from_numpy(quantized.codes.read()).to(data.device) if codes is None else codes
    for name in ("quant_state", "quant_storage", "compute_type_is_set", "support_avx512bf16_for_cpu"):
        vars(layer).pop(name, None)
    layer.__class__ = vars(layer).pop("source_cls", nn.Linear)
    if type(layer) is not nn.Linear:  # transformers' Conv1D
        layer.nf, layer.nx = packing.shape
        packing = packing.transpose()
    pack(layer, "weight", packing, weight, torch.from_numpy(quantized.scales.read()))
    layer.decoded_dtype, layer.compute_dtype = dtype, compute_dtype
    del quantized
    try:
        yield
    except BaseException:
        weight.data = data
        for one, kind, attributes in before:
            one.__class__ = kind
            vars(one).clear()
            vars(one).update(attributes)
        torch_compat.own_parameters(layer).clear()
        torch_compat.own_parameters(layer).update(parameters)
        raise
