"""The model to be trained: its config, its tokenizer, and what the user should know about them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equishard.checkpoint.export import TOKENIZER_FILES
from equishard.checkpoint.files import read_json
from equishard.checkpoint.hub import PICKLES, SAFETENSORS, locate
from equishard.errors import EquishardError
from equishard.research.data.tokens import BYTE_VOCABULARY, Encoder, byte_tokenizer

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm", "*.tiktoken")


@dataclass(frozen=True)
class Source:
    """The model before its weights are loaded.

    Attributes:
        name: a folder or a hub name.
        folder: holds its files.
        config: a transformers config.
        packs: whether documents may share a row.
    """

    name: str
    folder: Path
    config: Any
    encoder: Encoder
    own_tokenizer: bool
    notes: list[str]
    packs: bool = True

    @property
    def positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def has_dropout(self) -> bool:
        settings = self.config.get_text_config().to_dict().items()
        return any(value for key, value in settings if re.search("dropout|pdrop|layerdrop|jitter", key))

    def check_length(self, tokens: int) -> list[str]:
        """Refuse sequences longer than a table of learned positions. With RoPE they work, so return a warning."""
        if not self.positions or tokens <= self.positions:
            return []
        if not any(re.search("rope|rotary", key) for key in self.config.get_text_config().to_dict()):
            raise EquishardError(f"{self.name} has only {self.positions} positions. Lower --seq-len from {tokens}.")
        return [f"Rows of {tokens} tokens are longer than the {self.positions} that the model was made for."]


def _first_line(error: Exception) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300]


def _config(name: str, folder: Path) -> Any:
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    if not (folder / "config.json").is_file():
        raise EquishardError(
            f"{name} has no config.json. Give a Hugging Face model; `equishard export` makes one from a checkpoint, "
            "and with --merge from one that holds a LoRA adapter."
        )
    settings = read_json(folder / "config.json")
    if not isinstance(kind := settings.get("model_type"), str) or kind not in CONFIG_MAPPING:
        raise EquishardError(
            f"transformers cannot read the config of {name}: it does not know the model_type {kind!r}. "
            "Check config.json, or upgrade transformers."
        )
    try:
        config = CONFIG_MAPPING[kind].from_dict(settings)
    except Exception as error:  # configs validate themselves, each with errors of its own
        raise EquishardError(f"transformers cannot read the config of {name}: {_first_line(error)}") from error
    masked = not getattr(config, "is_decoder", True) and hasattr(config, "type_vocab_size")  # BERT and similar
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or masked:
        raise EquishardError(
            f"{name} is a {config.model_type} model, and `equishard train` takes causal language models. "
            "Train others in Python, with `shard`."
        )
    return config


def _tokenizer(name: str, folder: Path) -> Any:
    """None without its files: transformers would make an empty tokenizer, and say nothing."""
    from transformers import AutoTokenizer

    if not any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise EquishardError(
            f"The tokenizer of {name} does not load: {_first_line(error)} Copy it again, or pass --tokenizer."
        ) from error


def open_source(name: str, tokenizer_name: str | None) -> Source:
    """Read everything but the weights."""
    folder = locate(name, ["config.json", *TOKENIZER_FILES])
    config, notes = _config(name, folder), []
    vocabulary = config.get_text_config().vocab_size
    if Path(name).is_dir() and not any(any(folder.glob(f"{weights}*")) for weights in (SAFETENSORS, PICKLES)):
        notes.append(f"{name} has a config but no weights, so training starts from random weights.")
    tokenizer = _tokenizer(
        tokenizer_name or name, locate(tokenizer_name, TOKENIZER_FILES) if tokenizer_name else folder
    )
    if tokenizer is not None:
        return Source(name, folder, config, Encoder(tokenizer, vocabulary), not tokenizer_name, notes)
    if tokenizer_name:
        raise EquishardError(f"{tokenizer_name} has no tokenizer files. Give --tokenizer a folder with tokenizer.json.")
    fold = vocabulary < BYTE_VOCABULARY
    folded = f", modulo its vocabulary of {vocabulary}" if fold else ""
    notes.append(f"{name} has no tokenizer, so text is read as bytes{folded}. --tokenizer names another.")
    return Source(name, folder, config, Encoder(byte_tokenizer(), vocabulary, fold), False, notes)
