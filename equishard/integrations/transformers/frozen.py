"""Restores the frozen weights that a trainer's folder holds in its model's or its adapters' files.

Our own checkpoint in that folder leaves them out, so that they are stored once.
"""

import re
from pathlib import Path
from typing import Any

import torch

from equishard.backends.torch.api.access import named_state
from equishard.backends.torch.checkpoint.model_state import check_shapes, fill_weights
from equishard.backends.torch.checkpoint.pickles import read_weights
from equishard.backends.torch.hf.weight_names import rename
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.zero.parameter import whole_shape
from equishard.checkpoint import Lazy
from equishard.checkpoint.files import read_safetensors
from equishard.checkpoint.hub import PICKLES, SAFETENSORS, weight_files
from equishard.checkpoint.reader import peek_checkpoint

_PREFIX = "base_model.model."


def restore_frozen(folder: Path, checkpoint: Path, state: Sharded) -> None:
    """Set the weights that `checkpoint` omits and `folder` has. Others, such as a LoRA base, stay. Collective."""
    tensors: dict[str, Lazy] = {}
    with state.world.together():
        omitted = set(peek_checkpoint(checkpoint).omitted)
        if params := [param for param in state.engine.params.values() if omitted.intersection(param.names)]:
            has_adapters = getattr(state.model, "peft_config", None)
            stored = _adapter_weights(folder, state.model) if has_adapters else _model_weights(folder, state)
            tensors = {param.name: stored[name] for param in params for name in param.names if name in stored}
            check_shapes(folder, tensors, {param.name: param.shape for param in params if param.name in tensors})
    fill_weights(tensors, state.engine)


def _read(folder: Path, prefix: str = "") -> dict[str, Lazy]:
    files, read = weight_files(folder, prefix + SAFETENSORS), read_safetensors
    if not files:
        files, read = weight_files(folder, "adapter_model.bin" if prefix else PICKLES), read_weights
    return {name: tensor for file in files for name, tensor in read(file).items()}


def _model_weights(folder: Path, state: Sharded) -> dict[str, Lazy]:
    stored = _read(folder)
    own = {name: torch.empty(whole_shape(tensor), device="meta") for name, tensor in named_state(state).items()}
    if hf_compat.is_pretrained_model(state.model) and stored.keys() - own.keys():  # such as a tensor for each expert
        with temporarily([(state.model, "state_dict", lambda: own)]):  # only names and shapes are needed
            return rename(state.model, stored)[0]
    return stored


def _adapter_weights(folder: Path, model: Any) -> dict[str, Lazy]:
    """peft leaves an adapter's name out of its keys. It adds the embeddings, if they were resized or adapted."""
    found = {}
    for adapter in model.peft_config:
        stored = _read(folder / adapter if (folder / adapter).is_dir() else folder, "adapter_")
        stored = {key.removeprefix(_PREFIX): tensor for key, tensor in stored.items()}
        own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
        for name, _ in model.named_parameters(remove_duplicate=False):
            key = own.sub("", name.removeprefix(_PREFIX))
            for spelling in key, key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector"):
                if spelling in stored:
                    found[name] = stored[spelling]
    return found
