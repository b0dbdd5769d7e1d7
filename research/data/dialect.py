"""Writes messages as a chat template expects them. Small trial chats show what that is."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from equishard.research.data.forms import MAX_DEPTH
from equishard.research.data.reply_parts import MARK, Messages, Render, mark, try_render
from equishard.text import nests_deeper

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_INSTRUCTING = ("system", "developer")
QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}


def trial_call(arguments: dict[str, Any]) -> dict[str, Any]:
    """A reply that calls a tool. Some templates insist on ids of nine characters."""
    call = {"id": "123456789", "type": "function", "function": {"name": "function", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@dataclass(frozen=True)
class Dialect:
    """How one template's messages differ from those of a record. By default they do not.

    Attributes:
        text_parts: content is a list of parts, and not a string.
        string_arguments: a call's arguments are a string of JSON, and not an object.
        null_content: a call that says nothing has the content None, and not "".
        developer: the role that stands for "developer".
        instructions: how many system and developer messages may open a chat. None for any number.
        reasoning: the key of a reply's reasoning. None if the template reads none.
    """

    text_parts: bool = False
    string_arguments: bool = False
    null_content: bool = False
    developer: str = "developer"
    instructions: int | None = None
    reasoning: str | None = None

    def arrange(self, messages: Messages) -> Messages:
        """The same chat with the template's roles and keys. Only messages before the first reply are ever joined."""
        messages = [self._message(message) for message in messages]
        count = next((index for index, each in enumerate(messages) if each["role"] not in _INSTRUCTING), 0)
        if self.instructions is None or count <= self.instructions:
            return messages
        if not self.instructions and messages[count]["role"] == "user":
            return [messages[count] | {"content": _joined(messages[: count + 1])}, *messages[count + 1 :]]
        return [{"role": "system", "content": _joined(messages[:count])}, *messages[count:]]

    def spell(self, messages: Messages) -> Messages:
        """Arranged messages, with content and arguments of the types that the template takes."""
        spelt = []
        for message in messages:
            if self.null_content and "tool_calls" in message and not message["content"]:
                message = message | {"content": None}
            elif self.text_parts:
                message = message | {"content": [{"type": "text", "text": message["content"]}]}
            if self.string_arguments and "tool_calls" in message:
                message = message | {"tool_calls": [_with_string_arguments(call) for call in message["tool_calls"]]}
            spelt.append(message)
        return spelt

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        """Some templates take a key that is present for one that has a value."""
        message = {key: value for key, value in message.items() if value is not None}
        if message["role"] == "developer":
            message["role"] = self.developer
        if calls := message.pop("tool_calls", None):
            calls = _parsed(calls, "tool_calls")
            message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        given = [key for key in _REASONING_KEYS if message.get(key)]
        if self.reasoning and given and all(message[key] == message[given[0]] for key in given):
            reasoning = message[given[0]]
            message = {key: value for key, value in message.items() if key not in given} | {self.reasoning: reasoning}
        return message


def _joined(messages: Messages) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value, strict=False)
        if nests_deeper(parsed, MAX_DEPTH):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is a string, but not valid JSON ({error}). Fix or remove the call.") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply; {MAX_DEPTH} levels are allowed.") from None
    return parsed


def _call(call: Any) -> dict[str, Any]:
    """In OpenAI's shape, but with the arguments as an object."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise ValueError('each tool call must be {"function": {"name": ..., "arguments": ...}}.')
    if function is call:
        call = {key: value for key, value in function.items() if key in ("id", "type")}
        function = {key: value for key, value in function.items() if key not in call}
    arguments = _parsed(function.get("arguments") or {}, '"arguments" of a tool call')
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _written(render: Render, dialect: Dialect, messages: Messages) -> str | None:
    """The text, if it has all the marks in `messages`, and none of their values as Python prints them."""
    text = try_render(render, dialect.spell(dialect.arrange(messages))) or ""
    has_marks = set(MARK.findall(repr(messages))) <= set(MARK.findall(text))
    return text if has_marks and "{'key': " not in text else None


def _choose(render: Render, dialect: Dialect, messages: Messages, field: str, values: tuple[Any, ...]) -> Dialect:
    """With the first of the values for `field` under which the template writes `messages`."""
    candidates = (dataclasses.replace(dialect, **{field: value}) for value in values)
    return next((candidate for candidate in candidates if _written(render, candidate, messages)), dialect)


def find_dialect(render: Render) -> Dialect:
    marked = [QUESTION | {"content": mark(1)}, _ANSWER | {"content": mark(2)}]
    dialect = _choose(render, Dialect(), marked, "text_parts", (False, True))

    call = [QUESTION, trial_call({"key": mark(1)})]
    dialect = _choose(render, dialect, call, "string_arguments", (False, True))
    with_null = dataclasses.replace(dialect, null_content=True)
    plain, null = ((_written(render, each, call) or "").partition(mark(1)) for each in (dialect, with_null))
    if null[1:] == plain[1:] and len(null[0]) < len(plain[0]):
        dialect = with_null  # the template writes an empty message for ""

    system = {"role": "system", "content": mark(1)}
    developer = {"role": "developer", "content": mark(2)}
    dialect = _choose(render, dialect, [developer, QUESTION, _ANSWER], "developer", ("developer", "system"))
    dialect = _choose(render, dialect, [system, developer, QUESTION, _ANSWER], "instructions", (None, 1, 0))

    for reply in trial_call({}), _ANSWER:  # some write reasoning only before a call
        dialect = _choose(render, dialect, [QUESTION, reply | {"reasoning": mark(1)}], "reasoning", _REASONING_KEYS)
    return dialect
