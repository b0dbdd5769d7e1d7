"""Renders chats with a tokenizer's template, and says which characters are learnt."""

import dataclasses
import functools
from typing import Any

import jinja2

from equishard.errors import EquishardError
from equishard.research.data.dialect import find_dialect
from equishard.research.data.records import BrokenRecord, Chat
from equishard.research.data.reply_parts import Messages, refuse_lost_parts, refuse_lost_tools
from equishard.research.data.reply_spans import Span, reply_spans
from equishard.research.data.turn_ends import TurnEnds

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TRIAL_TOOL = {"type": "function", "function": {"name": "function", "description": "Tool", "parameters": _PARAMETERS}}


class ChatWriter:
    """Writes chats so that all of a record appears, and its replies are learnt with the marks that stop them.

    Args:
        tokenizer: one with a chat template.
        template: the text of that template, or of the one among several that is to be used.
        has_tools: whether the records have tools. Some templates write no chat without them.
    """

    def __init__(self, tokenizer: Any, template: str, has_tools: bool) -> None:
        self._apply = functools.partial(apply_template, tokenizer, template)
        trial = functools.partial(self._apply, Chat([], tools=[_TRIAL_TOOL] if has_tools else None))
        self._dialect = find_dialect(trial)
        self._ends = TurnEnds(lambda messages: trial(self._dialect.spell(messages)), tokenizer.eos_token or "")

    def write(self, record: Chat) -> tuple[str, list[Span]]:
        """The text, and the spans of it that are learnt."""
        try:
            messages = self._dialect.arrange(record.messages)
        except ValueError as error:
            raise BrokenRecord(f"{record.where}: {error}") from None
        joined = len(record.messages) - len(messages)
        chat = dataclasses.replace(record, messages=messages, first=max(record.first - joined, 0))
        render = functools.partial(self._render, chat)
        text = render(messages)
        refuse_lost_parts(chat, text, render, joined)
        refuse_lost_tools(chat, text, lambda tools: self._render(dataclasses.replace(chat, tools=tools), messages))
        return text, reply_spans(chat, text, render, self._ends)

    def _render(self, chat: Chat, messages: Messages) -> str:
        text = self._apply(chat, self._dialect.spell(messages))
        return text + self._ends.missing_stop(messages[-1]) if messages[-1]["role"] == "assistant" else text


def apply_template(tokenizer: Any, template: str, chat: Chat, messages: Messages) -> str:
    """`messages` as the template writes them, with the tools of `chat`."""
    try:
        text = tokenizer.apply_chat_template(messages, tools=chat.tools, chat_template=template, tokenize=False)
        text.encode()  # a tokenizer cannot take half of a surrogate pair, as from a tool call
    except jinja2.TemplateSyntaxError as error:
        raise EquishardError(
            f"The tokenizer's chat template is broken at its line {error.lineno}: {error.message} "
            "Fix it, or pass another --tokenizer."
        ) from None
    except Exception as error:  # a template is a program, and can raise anything
        raise BrokenRecord(
            f"{chat.where}: the tokenizer's chat template refuses this record ({type(error).__name__}: "
            f"{str(error)[:300]}). Fix the record, or pass another --tokenizer."
        ) from None
    return text
