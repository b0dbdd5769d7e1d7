"""Moving tensors to the GPU."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for the device."""
    if tensor.is_cpu and device.type == "cuda" and not tensor.requires_grad:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
