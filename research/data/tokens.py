"""Turns records into tokens, and marks the tokens that count in the loss."""

import functools
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from equishard.errors import EquishardError
from equishard.research.data.records import Chat, Completion, Record, Text
from equishard.research.data.reply_parts import refuse_lost_parts

BYTE_VOCABULARY = 257
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""The chat template for tokenizers that have none."""

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds


def byte_tokenizer() -> Any:
    """A Hugging Face tokenizer that needs no files: ids 0 to 255 are UTF-8 bytes, and 256 ends a document."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    # ByteLevel spells a printable byte as itself, and the others, in order, as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def _common_prefix_length(text: str, other: str) -> int:
    """The number of leading characters that the two strings share."""
    if text.startswith(other):
        return len(other)
    return next((index for index, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(text))


@dataclass(frozen=True)
class Tokens:
    """A record's token ids. `learnt` is True for those that count in the loss."""

    ids: NDArray[np.int64]
    learnt: NDArray[np.bool_]


class Encoder:
    """Turns records into tokens.

    Args:
        tokenizer: a Hugging Face tokenizer.
        vocabulary: the model's vocabulary size. Defaults to the tokenizer's.
        fold: take token ids modulo `vocabulary`. Otherwise an id outside it is an error.
    """

    def __init__(self, tokenizer: Any, vocabulary: int | None = None, fold: bool = False) -> None:
        self.tokenizer, self.vocabulary, self.fold = tokenizer, vocabulary or len(tokenizer), fold
        marked, plain = tokenizer.encode("a"), self._plain("a")
        self._begin = marked[: marked.index(plain[0])] if plain else []
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @property
    def has_plain_template(self) -> bool:
        return self.tokenizer.chat_template == PLAIN_TEMPLATE

    def __call__(self, record: Record) -> Tokens:
        if isinstance(record, Text):
            ids = self._text(record)
            trained = [True] * len(ids)
        elif isinstance(record, Completion):
            text = record.prompt + record.completion
            ids, trained = self._with_spans(text, [(len(record.prompt), len(text))], record.where)
            ids, trained = self._begin + ids + self._end, [False] * len(self._begin) + trained + [True] * len(self._end)
        else:
            ids, trained = self._with_spans(*self._chat(record), record.where)
        array = np.array(ids, dtype=np.int64)
        if not self.fold and (largest := array.max(initial=0)) >= self.vocabulary:
            raise EquishardError(
                f"The tokenizer gave token {largest}, and the model has only {self.vocabulary}. "
                "Pass the model's own --tokenizer."
            )
        return Tokens(array % self.vocabulary, np.array(trained, dtype=np.bool_))

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, record: Text) -> list[int]:
        if record.context:  # some tokenizers put a space before any text, so a piece is read after its context
            before, ids = self._plain(record.context), self._plain(record.context + record.text)
            ids = ids[len(before) :] if ids[: len(before)] == before else self._plain(record.text)
        else:
            ids = self._begin + self._plain(record.text)
        return ids + self._end if record.last else ids

    def _with_spans(self, text: str, spans: list[tuple[int, int]], where: str) -> tuple[list[int], list[bool]]:
        """Tokenise `text` in one piece, as at inference. Tokens that overlap a span count in the loss."""
        if not self.tokenizer.is_fast:
            raise EquishardError(
                f"{where}: {type(self.tokenizer).__name__} cannot say where its tokens lie, so replies cannot be told "
                'from prompts. Use a tokenizer with a tokenizer.json, or records with "text".'
            )
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts, stops = np.array(found["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), dtype=np.bool_)
        for start, stop in spans:
            trained |= (stops > start) & (starts < stop)
        return found["input_ids"], trained.tolist()

    def _render(self, chat: Chat, messages: list[dict[str, Any]]) -> str:
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE  # kept, so that the exported model chats as it was trained
        if self.has_plain_template and any(message.get("tool_calls") for message in messages):
            raise EquishardError(
                f"{chat.where}: tool calls need a tokenizer with a chat template that writes tool_calls. "
                'Pass --tokenizer, or remove "tool_calls" and write the calls into "content".'
            )
        try:
            return self.tokenizer.apply_chat_template(messages, tools=chat.tools, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise EquishardError(
                f"{chat.where}: the tokenizer's chat template refuses this record ({error}). Fix or remove the line."
            ) from None

    def _chat(self, chat: Chat) -> tuple[str, list[tuple[int, int]]]:
        """Render the chat. Also return the character span of each reply, including its end-of-turn marker."""
        text, spans = self._render(chat, chat.messages), []
        refuse_lost_parts(chat, text, functools.partial(self._render, chat))
        for index, message in enumerate(chat.messages):
            if message["role"] != "assistant" or index < chat.first:
                continue
            # The template itself shows where a reply lies: the text changes there when the reply is replaced.
            replaced = [
                *chat.messages[:index],
                {"role": "assistant", "content": _PLACEHOLDER},
                *chat.messages[index + 1 :],
            ]
            before, found, after = self._render(chat, replaced).partition(_PLACEHOLDER)
            if not found:
                raise EquishardError(f"{chat.where}: the chat template drops a reply. Pass another --tokenizer.")
            start = _common_prefix_length(text, before)
            stop = len(text) - _common_prefix_length(text[start:][::-1], after[::-1])
            closing = self._render(chat, replaced[: index + 1]).partition(_PLACEHOLDER)[2]
            spans.append((start, stop + _common_prefix_length(text[stop:], closing)))
        return text, spans
