"""Turns records into tokens, and marks the tokens that count in the loss."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equishard.errors import EquishardError
from equishard.research.data import long_text
from equishard.research.data.chats import ChatWriter
from equishard.research.data.records import BrokenRecord, Chat, Completion, Record, Text, Tokenised
from equishard.research.data.reply_spans import Span

BYTE_VOCABULARY = 257
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' and eos_token else '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""The chat template for tokenizers that have none."""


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


@dataclass(frozen=True)
class Tokens:
    """A record's token ids. `learnt` is True for those that count in the loss."""

    ids: NDArray[np.int64]
    learnt: NDArray[np.bool_]


def _all_learnt(ids: Any) -> Tokens:
    return Tokens(np.asarray(ids, np.int64), np.ones(len(ids), np.bool_))


def _join(parts: list[Tokens]) -> Tokens:
    return Tokens(np.concatenate([part.ids for part in parts]), np.concatenate([part.learnt for part in parts]))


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
        self._writers: dict[tuple[str, bool], ChatWriter] = {}

    @property
    def has_plain_template(self) -> bool:
        return self.tokenizer.chat_template == PLAIN_TEMPLATE

    def use_plain_template(self) -> None:
        """Give the tokenizer the plain template if it has none. It stays, so that the export chats as trained."""
        if not self.tokenizer.chat_template:
            self.tokenizer.chat_template = PLAIN_TEMPLATE

    def digest(self) -> str:
        """A hash of the vocabulary, the tokens around a document and the tokenizer's own chat template."""
        template = None if self.has_plain_template else self.tokenizer.chat_template or None
        parts = [self.tokenizer.get_vocab(), self._begin, self._end, template]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def __call__(self, record: Record) -> Tokens:
        if not record.learnt:
            return _all_learnt([])
        if isinstance(record, Tokenised):
            return self._given(record)
        if isinstance(record, Text):
            tokens = self._text(record)
        elif isinstance(record, Completion):
            text = record.prompt + record.completion
            begin = Tokens(np.array(self._begin, np.int64), np.zeros(len(self._begin), np.bool_))
            body = self._with_spans(text, [(len(record.prompt), len(text))], record.where)
            tokens = _join([begin, *body, _all_learnt(self._end)])
        else:
            tokens = _join(self._with_spans(*self._write(record), record.where))
        if self.fold:
            np.remainder(tokens.ids, self.vocabulary, out=tokens.ids)
        elif (largest := tokens.ids.max(initial=0)) >= self.vocabulary:
            raise EquishardError(
                f"The tokenizer gave token {largest}, and the model has only {self.vocabulary}. "
                "Pass the model's own --tokenizer."
            )
        return tokens

    def _given(self, record: Tokenised) -> Tokens:
        tokens = _all_learnt(record.ids)
        if (largest := tokens.ids.max(initial=0)) >= self.vocabulary:
            raise BrokenRecord(
                f"{record.where}: input_ids holds token {largest}, and the model has only {self.vocabulary}. "
                "Tokenise the data with this model's tokenizer."
            )
        return tokens if record.mask is None else Tokens(tokens.ids, np.array(record.mask, np.bool_))

    def _plain(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _text(self, record: Text) -> Tokens:
        parts: list[Any]
        if record.context:  # some tokenizers put a space before any text, so a piece is read after its context
            before, ids = self._plain(record.context), self._plain(record.context + record.text)
            parts = [ids[len(before) :] if ids[: len(before)] == before else self._plain(record.text)]
        elif len(record.text) > 2 * long_text.WINDOW and self.tokenizer.is_fast:
            parts = [
                self._begin,
                *(found[:, 0].copy() for found in long_text.locate_tokens(self.tokenizer, record.text)),
            ]
        else:
            parts = [self._begin, self._plain(record.text)]
        return _join([_all_learnt(part) for part in (*parts, self._end if record.last else [])])

    def _with_spans(self, text: str, spans: list[Span], where: str) -> list[Tokens]:
        """Tokenise `text` as one piece, as at inference. Tokens that overlap a span count in the loss."""
        if not self.tokenizer.is_fast:
            raise EquishardError(
                f"{where}: {type(self.tokenizer).__name__} cannot say where its tokens lie, so replies cannot be told "
                'from prompts. Use a tokenizer with a tokenizer.json, or records with "text".'
            )
        starts, stops = np.array([(-1, -1), *sorted(spans)], dtype=np.int64).T
        reach, parts = np.maximum.accumulate(stops), []
        for found in long_text.locate_tokens(self.tokenizer, text):
            latest = np.searchsorted(starts, found[:, 2]) - 1  # the last span that starts before each token stops
            parts.append(Tokens(found[:, 0].copy(), found[:, 1] < reach[latest]))
        return parts

    def _write(self, chat: Chat) -> tuple[str, list[Span]]:
        self.use_plain_template()
        if self.has_plain_template and any(message.get("tool_calls") for message in chat.messages):
            raise BrokenRecord(
                f"{chat.where}: tool calls need a tokenizer with a chat template that writes tool_calls. "
                'Pass --tokenizer, or remove "tool_calls" and write the calls into "content".'
            )
        try:
            template = self.tokenizer.get_chat_template(tools=chat.tools)  # there may be another for tools
        except ValueError as error:
            raise EquishardError(f"The tokenizer has no default chat template: {error} Pass --tokenizer.") from None
        kind = template, bool(chat.tools)
        if kind not in self._writers:
            self._writers[kind] = ChatWriter(self.tokenizer, *kind)
        return self._writers[kind].write(chat)
