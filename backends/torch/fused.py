"""`apply_kernels` under its public name. `hf/kernels.py` defines it."""

from equishard.backends.torch.hf.kernels import apply_kernels

__all__ = ["apply_kernels"]
