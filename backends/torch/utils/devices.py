"""Moving tensors to the GPU, and reading a batch's on the host."""

import torch
from torch import Tensor

from equishard.backends.torch.utils import torch_compat

_SOURCE = "_equishard_source"


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for the device. Integers remember their values on the host, for `on_host`."""
    if not (tensor.is_cpu and device.type == "cuda" and not tensor.requires_grad):
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    moved = pinned.to(device, non_blocking=True)
    if not moved.is_floating_point() and not moved.is_inference():
        vars(moved)[_SOURCE] = pinned, torch_compat.version(moved)
    return moved


def on_host(tensor: Tensor) -> Tensor:
    """The values of `tensor`, for reading. The host waits for the device unless `to_device` has just put them there."""
    source, version = vars(tensor).get(_SOURCE, (None, None))
    if source is not None and version == torch_compat.version(tensor):
        return source
    return tensor.detach().cpu()


def take_rows(tensor: Tensor, rows: range) -> Tensor:
    """`tensor[rows]`, which remembers its values on the host if `tensor` does."""
    taken = tensor[rows.start : rows.stop]
    source, version = vars(tensor).get(_SOURCE, (None, None))
    if source is not None:
        vars(taken)[_SOURCE] = source[rows.start : rows.stop], version
    return taken
