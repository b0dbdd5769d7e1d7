"""`Plan.compile`: the blocks are compiled one by one, inside the hooks that gather and free their weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError


def compile_blocks(model: nn.Module, choice: bool | str, patches: Patches) -> None:
    backend, _, mode = ("inductor" if choice is True else str(choice)).partition(":")
    if backend not in torch.compiler.list_backends(exclude_tags=()):
        raise EquishardError(f'Plan.compile names the backend "{backend}", which torch lacks. True takes "inductor".')
    # A CUDA graph holds the addresses of the weights, which change with each gather.
    mode = {"reduce-overhead": "", "max-autotune": "max-autotune-no-cudagraphs"}.get(mode, mode)
    for _, block in find_blocks(model):
        compiled = torch.compile(block.forward, backend=backend, mode=mode if backend == "inductor" and mode else None)
        patches.wrap(block, functools.partial(_run, compiled))


def _run(compiled: Callable[..., Any], inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A block that needs other ranks' rows or tokens gets parts, whose operators run eagerly."""
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors_in((args, kwargs)))
    return (compiled if is_plain and not torch_compat.in_torch_func() else inner)(*args, **kwargs)
