"""What identifies a run's model, so that a resume can tell a model that has moved from one that has changed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equishard.checkpoint.files import read_json
from equishard.errors import EquishardError
from equishard.research.digests import digest_files
from equishard.research.train.job import show
from equishard.research.train.source import Source

_NO_EFFECT = {"transformers_version", "_name_or_path", "architectures", "use_cache", "auto_map"}
_SET_WHILE_LOADING = {"dtype", "is_decoder", "is_encoder_decoder"}


def weights_digest(folder: Path) -> dict[str, Any] | None:
    """None for a folder without weights."""
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return digest_files(files) if files else None


def identify(source: Source) -> dict[str, Any]:
    """Call it once the weights are downloaded."""
    on_hub = not Path(source.name).expanduser().is_dir()
    return {
        "revision": source.folder.name if on_hub else None,  # the cache names a snapshot after its commit
        "weights": weights_digest(source.folder),
        "tokenizer": source.encoder.digest(),
        "config": read_json(source.folder / "config.json"),
    }


def _flat(settings: Mapping[str, Any], ignored: set[str], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in ignored:
            is_config = isinstance(value, Mapping) and "model_type" in value
            flat |= _flat(value, ignored, f"{prefix}{key}.") if is_config else {f"{prefix}{key}": value}
    return flat


def _config_change(source: Source, saved: Mapping[str, Any], ignored: set[str]) -> str | None:
    """Both configs are read by transformers, so that one that only spells out defaults is the same."""
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[name] if (name := saved.get("model_type")) in CONFIG_MAPPING else None
    current = next((one for one in (source.config, source.config.get_text_config()) if type(one) is kind), None)
    if current is None:
        return f"its model_type was {name}, and is now {source.config.model_type}"
    before, now = (_flat(config.to_dict(), ignored) for config in (type(current).from_dict(dict(saved)), current))
    if odd := [key for key in (*before, *now) if before.get(key) != now.get(key)]:
        return f"its config had {odd[0]} {show(before.get(odd[0]))}, and now has {show(now.get(odd[0]))}"
    return None


def check_same_model(source: Source, saved: Mapping[str, Any] | None, config: Mapping[str, Any] | None) -> None:
    """Refuse another config or tokenizer.

    Args:
        source: the model at hand.
        saved: from `identify`. None for a checkpoint of version 0.1.
        config: the config that the checkpoint holds for export, which is used without `saved`.
    """
    if saved:
        change = _config_change(source, saved["config"], _NO_EFFECT)
        if not change and saved["tokenizer"] != source.encoder.digest():
            change = "its tokenizer has another vocabulary, other special tokens or another chat template"
    else:
        change = _config_change(source, config, _NO_EFFECT | _SET_WHILE_LOADING) if config else None
    if change:
        raise _changed(source.name, change, saved)


def check_same_weights(name: str, found: Mapping[str, Any] | None, saved: Mapping[str, Any]) -> None:
    """Refuse other base weights for a checkpoint that holds only an adapter. `found` is from `weights_digest`."""
    if found != saved["weights"]:
        raise _changed(name, "its weight files differ, and the checkpoint holds only the adapter", saved)


def _changed(name: str, change: str, saved: Mapping[str, Any] | None) -> EquishardError:
    revision = saved and saved.get("revision")
    where = f" The original is revision {revision} on the hub." if revision else ""
    return EquishardError(
        f"{name} is not the model that this run trained: {change}. "
        f"Restore it, or name a copy of the original with --model DIR.{where}"
    )
