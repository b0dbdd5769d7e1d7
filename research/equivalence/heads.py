"""The kinds of head that a check can make inputs for, and which of them a model or a config has."""

from typing import Any

from torch import nn

HEADS = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "token-classification": "AutoModelForTokenClassification",
    "sequence-classification": "AutoModelForSequenceClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "multiple-choice": "AutoModelForMultipleChoice",
    "speech": "AutoModelForSpeechSeq2Seq",
    "vision-language": "AutoModelForImageTextToText",
}
"""Each head's class in transformers."""

# Some classes have several heads. The one with the most inputs comes first.
_ORDER = ("vision-language", "speech", "seq2seq", *HEADS)


def auto_class(head: str) -> Any:
    import transformers

    return getattr(transformers, HEADS[head])


def base_of(model: Any) -> Any:
    """The model inside a peft wrapper."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def heads_of(model: nn.Module) -> list[str]:
    """The heads that transformers lists the model's class under, the likeliest first."""
    return _heads_named([cls.__name__ for cls in type(base_of(model)).__mro__])


def heads_for(config: Any) -> list[str]:
    """The heads that `config` can be built with. First come those of its `architectures`, then language models."""
    encoder = config.model_type in _classes("masked-lm") and not getattr(config, "is_decoder", False)
    usual = ("seq2seq", "speech") if config.is_encoder_decoder else ("masked-lm" if encoder else "causal-lm",)
    likely = (*_heads_named(config.architectures or []), *usual, *_ORDER)
    return [head for head in dict.fromkeys(likely) if config.model_type in _classes(head)]


def _heads_named(names: list[str]) -> list[str]:
    return [head for head in dict.fromkeys(_ORDER) if any(name in names for name in _classes(head).values())]


def _classes(head: str) -> dict[str, str]:
    """Class names by `model_type`. Unlike the classes, they need no import."""
    return auto_class(head)._model_mapping._model_mapping
