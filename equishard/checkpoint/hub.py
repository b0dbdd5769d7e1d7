"""Hugging Face folders and hub names, as lazy tensors."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from equishard.checkpoint.contents import Contents, ModelInfo
from equishard.checkpoint.files import inside, read_json, read_safetensors
from equishard.checkpoint.lazy import Lazy
from equishard.errors import EquishardError

SAFETENSORS, PICKLES = "model.safetensors", "pytorch_model.bin"
DIFFUSERS_SAFETENSORS, DIFFUSERS_PICKLES = "diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"
_CONFIGS = ("config.json", "generation_config.json")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".msgpack", ".gguf", ".onnx", ".ckpt")


def locate(name_or_path: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """The folder itself, or the cached copy of a hub model with the files that match `patterns`."""
    name = os.fspath(name_or_path)
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise EquishardError(f"{name} is not a folder. Give a Hugging Face model's folder, or its name on the hub.")
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the system's
        cause = str(error).strip().partition("\n")[0]
        raise EquishardError(f"{name} is not a folder, and the hub did not provide it: {cause}") from error


def source_name(name_or_path: str | os.PathLike[str]) -> str:
    """An absolute path for a folder, or the hub name unchanged."""
    folder = Path(name_or_path).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(name_or_path)


def weight_files(folder: Path, name: str) -> list[Path]:
    if (folder / name).is_file():
        return [folder / name]
    index = f"{name}.index.json"
    if not (folder / index).is_file():
        return []
    listed = read_json(folder / index).get("weight_map")
    if not listed or not isinstance(listed, dict):
        raise EquishardError(f"{folder / index} has no weight_map. Copy or download it again.")
    return [inside(folder, file, index) for file in dict.fromkeys(map(str, listed.values()))]


def _info(folder: Path, name_or_path: str | os.PathLike[str]) -> ModelInfo:
    config, generation = (read_json(folder / name) if (folder / name).is_file() else None for name in _CONFIGS)
    return ModelInfo(config, generation, source_name(name_or_path))


def read_model_info(name_or_path: str | os.PathLike[str]) -> ModelInfo:
    """A model's configs, where it has them."""
    return _info(locate(name_or_path, _CONFIGS), name_or_path)


def is_from_diffusers(config: dict[str, Any] | None) -> bool:
    return "_class_name" in (config or {}) and "model_type" not in (config or {})


def read_pretrained(
    name_or_path: str | os.PathLike[str],
    read_pickle: Callable[[Path], dict[str, Lazy]] | None = None,
    subfolder: str = "",
) -> Contents[Lazy]:
    """Open a model of transformers or diffusers: its config, and lazy tensors under the names that its files use.

    Args:
        name_or_path: a hub name or a folder. A folder with only a config gives no weights.
        read_pickle: opens a .bin file, for models without safetensors. The caller provides it because it needs torch.
        subfolder: the model's place in it, such as a diffusers pipeline's "transformer".
    """

    def fetch(*names: str) -> tuple[Path, list[Path]]:
        """The folder, and the files of the first of `names` that it has."""
        patterns = [*_CONFIGS, *(f"{name}*" for name in names), *(name.replace(".", "-*.") for name in names)]
        folder = locate(name_or_path, [str(PurePosixPath(subfolder, pattern)) for pattern in patterns]) / subfolder
        return folder, next(filter(None, (weight_files(folder, name) for name in names)), [])

    read: Callable[[Path], dict[str, Lazy]] | None = read_safetensors
    folder, files = fetch(SAFETENSORS, DIFFUSERS_SAFETENSORS)
    if not files:
        folder, files = fetch(PICKLES, DIFFUSERS_PICKLES)
        read = read_pickle
    if not (folder / "config.json").is_file():
        remedy = "`equishard export` makes one from a checkpoint; an adapter needs --merge."
        if (folder / "model_index.json").is_file():
            remedy = 'It is a diffusers pipeline: name one of its models, as with subfolder="transformer".'
        where = f"{subfolder} in {name_or_path}" if subfolder else name_or_path
        raise EquishardError(f"{where} has no config.json, so it is not a whole Hugging Face model. {remedy}")
    if not files:
        _check_has_no_weights(name_or_path, folder)
    weights: dict[str, Lazy] = {}
    origins: dict[str, Path] = {}
    for file in files:
        if read is None:
            raise EquishardError(f"{name_or_path} has only .bin files, which need torch. Convert them to safetensors.")
        for name, tensor in read(file).items():
            if name in weights:
                raise EquishardError(f"{name} is doubled: both {origins[name]} and {file} hold it. Remove one copy.")
            weights[name], origins[name] = tensor, file
    return Contents(weights, model=_info(folder, name_or_path))


def _check_has_no_weights(name_or_path: str | os.PathLike[str], folder: Path) -> None:
    """Raise if the folder has weights in a format that we cannot read, so that it is not taken as config-only."""
    if not Path(name_or_path).expanduser().is_dir():
        raise EquishardError(f"{name_or_path} has neither {SAFETENSORS} nor {PICKLES}, on the hub or in the cache.")
    if found := sorted(file.name for file in folder.iterdir() if file.suffix in _OTHER_WEIGHTS):
        raise EquishardError(
            f"{folder} holds {found[0]}, but neither {SAFETENSORS}, {PICKLES} nor an index of their parts. "
            "Copy the whole folder, or keep only config.json to start from random weights."
        )
