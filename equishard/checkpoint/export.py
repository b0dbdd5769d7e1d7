"""Stream a checkpoint into a folder that transformers, diffusers or PEFT opens."""

import os
import re
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from equishard.checkpoint import lora, quantized
from equishard.checkpoint.contents import Contents
from equishard.checkpoint.files import DTYPES, reporting, sync_folder, write_json, write_safetensors
from equishard.checkpoint.hub import DIFFUSERS_SAFETENSORS, SAFETENSORS, is_from_diffusers, locate
from equishard.checkpoint.lazy import Lazy
from equishard.errors import EquishardError, suggest
from equishard.layout import Box

FILE_SIZE = 5 * 10**9
FLOATS = {"fp32": DTYPES["F32"], "bf16": DTYPES["BF16"], "fp16": DTYPES["F16"], "fp64": DTYPES["F64"]}
TOKENIZER_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "*processor_config.json"),
)
EXPERT_NAMES = {
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
    **dict.fromkeys(("qwen2_moe", "qwen3_moe", "olmoe"), ("mlp", "gate_proj", "up_proj", "down_proj")),
}
"""For models whose files store each expert separately: the files' names for the MoE block, gate, up and down."""
_ADAPTER = "adapter_model.safetensors"
_DRAFT = ".export-"
_MODEL_FILE = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export_folder(
    path: str | os.PathLike[str],
    contents: Contents[Lazy],
    *,
    dtype: str | None = None,
    merge: bool = False,
    file_size: int = FILE_SIZE,
) -> None:
    """Write config, tokenizer and safetensors. An earlier export stays until the new files are all on disk.

    Args:
        path: the folder.
        contents: from `read_checkpoint`, or any lazy tensors.
        dtype: "fp32", "bf16", "fp16" or "fp64" for the weights. By default fp32, except that fp64 stays, and that a
            quantised model is decoded to 16 bits.
        merge: add a LoRA adapter to the base weights, rather than write it alone.
        file_size: the maximum bytes per file. A larger tensor gets a file of its own.
    """
    folder, adapter = Path(path), contents.model.adapter
    if dtype is not None and dtype not in FLOATS:
        raise EquishardError(f"Cannot export as {dtype!r}. {suggest(dtype, FLOATS)}")
    if merge and not adapter:
        raise EquishardError("There is no LoRA adapter to merge. Export without merging.")
    alone = bool(adapter) and not merge
    if contents.omitted and not alone:
        raise EquishardError(
            f"This checkpoint was saved with frozen=False and lacks {contents.omitted[0]}. "
            "Load it into the model and call export on that."
        )
    if contents.model.quantized and not alone:
        was_fp16 = (contents.model.config or {}).get("dtype") == "float16"
        contents = quantized.decoded(contents)
        dtype = dtype or ("fp16" if was_fp16 else "bf16")
    if adapter and alone:
        tensors = {name: _cast(name, t, dtype) for name, t in lora.adapter_tensors(contents, adapter).items()}
        files, documents = {_ADAPTER: tensors}, {"adapter_config.json": adapter["config"]}
    else:
        files, documents = _model_files(lora.merged(contents, adapter) if adapter else contents, dtype, file_size)
    with reporting(f"export to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        old = {name for name in os.listdir(folder) if name == _ADAPTER or _MODEL_FILE.fullmatch(name)}
        if other := sorted(name for name in old if (name == _ADAPTER) != alone):
            raise EquishardError(f"{folder} holds {other[0]}; a model and an adapter need a folder each.")
        for stale in folder.glob(f"{_DRAFT}*"):  # of an export that was killed
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as scratch:
            draft = Path(scratch)
            for name, tensors in files.items():
                write_safetensors(draft / name, tensors, {"format": "pt"})
            for name, document in documents.items():
                write_json(draft / name, document)
            if contents.model.source:
                _copy_tokenizer(contents.model.source, draft)
            for name in old:  # first, so that old and new parts are never mixed
                (folder / name).unlink()
            for file in sorted(draft.iterdir()):
                file.replace(folder / file.name)
    sync_folder(folder)


def _cast(name: str, tensor: Lazy, dtype: str | None) -> Lazy:
    if tensor.dtype not in FLOATS.values() or (dtype is None and tensor.dtype == np.float64):
        return tensor

    def checked(box: Box, out: np.ndarray) -> None:
        exact = tensor.read(box)
        with np.errstate(over="ignore"):
            np.copyto(out, exact, casting="unsafe")
        if np.any(np.isinf(out) & np.isfinite(exact)):
            raise EquishardError(f"{name} has values too large for fp16. Export as bf16 or fp32.")

    return Lazy(tensor.shape, FLOATS[dtype or "fp32"], checked if dtype == "fp16" else tensor.fill)


def _split_experts(tensors: dict[str, Lazy], names: tuple[str, ...]) -> dict[str, Lazy]:
    """Unstack the experts and separate gate from up. transformers fuses them in memory, but not in its files."""
    block, gate, up, down = names
    found = {}
    for stacked, tensor in tensors.items():
        name = stacked.replace(".mlp.", f".{block}.")
        parent, _, last = name.rpartition(".")
        if not parent.endswith(".experts") or last not in ("gate_up_proj", "down_proj"):
            found[name] = tensor
            continue
        layers = (gate, up) if last == "gate_up_proj" else (down,)
        rows = tensor.shape[1] // len(layers)
        for expert in range(tensor.shape[0]):
            for index, layer in enumerate(layers):
                box = Box.whole(tensor.shape).along(0, expert, 1).along(1, index * rows, rows)
                found[f"{parent}.{expert}.{layer}.weight"] = tensor.view(box, drop=1)
    return found


def _model_files(
    contents: Contents[Lazy], dtype: str | None, file_size: int
) -> tuple[dict[str, dict[str, Lazy]], dict[str, Any]]:
    """The tensors of each safetensors file, and the contents of each JSON file."""
    info = contents.model
    tensors = {name: _cast(name, tensor, dtype) for name, tensor in contents.weights.items()}
    stored = next((tensor.dtype for tensor in tensors.values() if tensor.dtype in FLOATS.values()), FLOATS["fp32"])
    tensors |= {name: tensor if dtype else _cast(name, tensor, None) for name, tensor in contents.buffers.items()}
    if info.tied is not None or not info.config:  # a loader must find every name that it does not tie itself
        tensors |= {alias: tensors[name] for alias, name in contents.aliases.items() if alias not in (info.tied or ())}
    documents: dict[str, Any] = {}
    single = DIFFUSERS_SAFETENSORS if is_from_diffusers(info.config) else SAFETENSORS
    if is_from_diffusers(info.config):
        documents["config.json"] = info.config
    elif info.config:
        documents["config.json"] = {k: v for k, v in info.config.items() if k != "torch_dtype"} | {"dtype": stored.name}
        if names := EXPERT_NAMES.get(info.config.get("model_type", "")):
            tensors = _split_experts(tensors, names)
    if info.generation_config:
        documents["generation_config.json"] = info.generation_config
    parts: list[dict[str, Lazy]] = [{}]
    used = 0
    for name, tensor in tensors.items():
        if used and used + tensor.nbytes > file_size:
            parts.append({})
            used = 0
        parts[-1][name] = tensor
        used += tensor.nbytes
    if len(parts) == 1:
        return {single: tensors}, documents
    stem = single.removesuffix(".safetensors")
    files = {f"{stem}-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}
    documents[f"{single}.index.json"] = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, part in files.items() for name in part},
    }
    return files, documents


def _copy_tokenizer(source: str, folder: Path) -> None:
    try:
        origin = locate(source, TOKENIZER_FILES)
    except EquishardError as error:
        warnings.warn(f"The export has no tokenizer; copy its files in. {error}", stacklevel=3)
        return
    for pattern in TOKENIZER_FILES:
        for file in filter(Path.is_file, origin.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
