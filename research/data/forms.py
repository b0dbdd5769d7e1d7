"""From a JSON object or a table's row to a record. Its keys decide the form. Faults are raised as `ValueError`."""

import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from equishard.errors import suggest
from equishard.research.data.cells import MESSAGE, MESSAGES, parse_cell
from equishard.research.data.records import IGNORED, Chat, Completion, Record, Text, Tokenised
from equishard.text import nests_deeper

MAX_DEPTH = 100
"""Levels of lists and objects in a record's messages and tools."""
ROLES = ("system", "developer", "user", "assistant", "tool")

FORMS = (
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    ("chosen", "rejected"),
    ("conversations",),
    ("instruction", "input", "output"),
    ("input_ids", "labels"),
)
"""The keys of each form. A record that has several forms is read as the first."""
_MASKS = ("completion_mask", "assistant_masks")
CONTENT = tuple(key for form in FORMS for key in form)
FIELDS = (*CONTENT, "system", "history", "tools", "attention_mask", *_MASKS, "label")
"""Every key that is read."""

_SPEAKERS = {role: role for role in ROLES} | {"human": "user", "observation": "tool", "function_response": "tool"}
_SPEAKERS |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_PAIR_PROMPTS = ("prompt", "messages", "conversations", "instruction", "question", "input")
_TEXT_PARTS = ("text", "input_text", "output_text")
_SURROGATE = re.compile("[\ud800-\udfff]")

Columns = Mapping[str, str]
"""Maps a field, such as "prompt", to the column that holds it."""


def wanted(names: Collection[str], columns: Columns) -> list[str]:
    """Those of a table's columns that `to_record` reads. All of them if none has content, so that it can name them."""
    content = {*columns.values(), *CONTENT}
    if content.isdisjoint(names) or not set(columns.values()) <= set(names):
        return list(names)
    if "chosen" in names and not columns:  # the advice for a preference pair names its prompt
        content.update(_PAIR_PROMPTS)
    return [name for name in names if name in content or name in FIELDS]


def passed_over(data: Mapping[str, Any], columns: Columns) -> str | None:
    """The key of a form that says what to learn, if the record is read by its "text" instead."""
    data = _renamed(data, columns)
    if "text" not in data or any(data.get(key) is not None for key in ("messages", "completion")):
        return None
    return next((key for key in ("conversations", "instruction", "labels") if data.get(key) is not None), None)


def to_record(data: object, columns: Columns, where: str, every_system: bool = True) -> Record:
    """Without `every_system`, "system" counts only for ShareGPT and Alpaca records, as in version 1 of the data."""
    if not isinstance(data, dict):
        raise ValueError(f"each record must be one JSON object, not {_show(data)}.")
    if columns and data.keys().isdisjoint(columns.values()):
        raise ValueError(f"--columns names {_show(next(iter(columns.values())))}, but this record has {_keys(data)}.")
    fields = {key: None if _is_nan(value) else value for key, value in _renamed(data, columns).items()}
    record = _form(fields, data)
    if every_system and fields.get("system"):
        record = _with_system(record, _message(_system(fields)[0]))
    learnt = record.learnt and fields.get("label") is not False  # 0 is a class, as in sentiment data
    return dataclasses.replace(record, where=where, learnt=learnt)


def _is_nan(value: object) -> bool:
    """pandas writes NaN for a missing value."""
    return isinstance(value, float) and math.isnan(value)


def _with_system(record: Record, system: dict[str, Any]) -> Record:
    """With the record's "system" at its start, unless it is there already."""
    if isinstance(record, Completion) and not record.prompt.startswith(system["content"]):
        return dataclasses.replace(record, prompt=f"{system['content']}\n\n{record.prompt}")
    if not isinstance(record, Chat):
        return record
    instructions = (message["content"] for message in record.messages if message["role"] in ("system", "developer"))
    if system["content"] in instructions:
        return record
    return dataclasses.replace(record, messages=[system, *record.messages], first=record.first + bool(record.first))


def _renamed(data: Mapping[str, Any], columns: Columns) -> Mapping[str, Any]:
    """With the fields that `columns` names, and without the keys of the forms that it does not name."""
    if not columns:
        return data
    others = [form for form in FORMS if columns.keys().isdisjoint(form)]
    dropped = {*columns, *columns.values(), *(key for form in others if len(others) < len(FORMS) for key in form)}
    kept = {key: value for key, value in data.items() if key not in dropped}
    return kept | {field: data[column] for field, column in columns.items() if column in data}


def _form(data: Mapping[str, Any], original: Mapping[str, Any]) -> Record:
    prompt, completion = data.get("prompt"), data.get("completion")
    is_pair = data.get("chosen") is not None and data.get("rejected") is not None
    if data.get("messages") is not None:
        turns = _turns(data["messages"], "messages")
        if not is_pair or (turns and _message(turns[-1])["role"] == "assistant"):  # else they are the pair's prompt
            return _chat(turns, 0, data)
    if completion is not None and (isinstance(prompt, list) or isinstance(completion, list | dict)):
        before = _as_turns(prompt, "prompt", "user")
        return _chat(before + _as_turns(completion, "completion", "assistant"), len(before), data)
    if completion is not None:
        return Completion(_string(prompt, '"prompt"'), _string(completion, '"completion"'))
    if data.get("text") is not None:
        return Text(_string(data["text"], '"text"'))
    if is_pair:
        raise ValueError(
            'this is a preference pair ("chosen" and "rejected"), which needs another loss: see the DPO example in '
            "docs/optimizers.md. To fine-tune on the chosen replies alone, add --columns "
            f"{_chosen_columns(data)}."
        )
    if data.get("conversations") is not None:
        turns = _turns(data["conversations"], "conversations")
        has_system = any(isinstance(turn, dict) and turn.get("from", turn.get("role")) == "system" for turn in turns)
        return _chat(turns if has_system else _system(data) + turns, 0, data)
    if data.get("output") is not None and (data.get("instruction") is not None or data.get("input") is not None):
        return _chat(_alpaca(data), 0, data)
    if data.get("input_ids") is not None:
        return _tokenised(data)
    if "text" in data:
        _string(data["text"], '"text"')
    raise ValueError(
        'a record needs "text", "prompt" and "completion", "messages", "conversations", "instruction" and "output", '
        f'or "input_ids"; this one has {_keys(original)}. --columns maps other names, as in '
        "--columns instruction=question,output=answer."
    )


def _chosen_columns(data: Mapping[str, Any]) -> str:
    """The --columns under which a preference pair is its prompt and its chosen reply."""
    chosen = data["chosen"]
    if isinstance(chosen, str) and MESSAGES.match(chosen):
        chosen = parse_cell(chosen, "chosen")
    if isinstance(chosen, list) and any(_message(turn)["role"] == "user" for turn in chosen):
        return "messages=chosen"
    prompt = next((key for key in _PAIR_PROMPTS if data.get(key) is not None), None)
    if prompt is None:
        return "text=chosen" if isinstance(chosen, str) else "messages=chosen"
    if prompt == "prompt":
        return "completion=chosen"
    if prompt in ("messages", "conversations") or not isinstance(chosen, str):
        return f"prompt={prompt},completion=chosen"
    return "instruction=question,output=chosen" if prompt == "question" else "output=chosen"


def _show(value: object) -> str:
    return json.dumps(value, default=repr)[:40]


def _keys(data: Mapping[str, Any]) -> str:
    return ", ".join(map(_show, list(data)[:10])) or "no keys"


def _string(value: object, name: str) -> str:
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):  # an answer such as 4 or true
        return json.dumps(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {_show(value)}.")
    if _SURROGATE.search(value):
        raise ValueError(f"{name} holds half of a \\u surrogate pair, or bytes that are not UTF-8.")
    return value


def _list(value: object, key: str) -> list[Any]:
    """Tables often hold a list as text."""
    if isinstance(value, str):
        value = parse_cell(value, key)
    if not isinstance(value, list):
        raise ValueError(f'"{key}" must be a list.')
    return value


def _turns(value: object, key: str) -> list[Any]:
    """Older `datasets` stored a list of objects as an object of lists."""
    if isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values()):
        return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=True)]
    return _list(value, key)


def _as_turns(value: object, key: str, role: str) -> list[Any]:
    """A prompt or a completion as messages. It may be one message, or only the text of one from `role`."""
    if isinstance(value, str) and MESSAGE.match(value) and re.search("""["'](role|from)["']""", value):
        value = parse_cell(value, key)
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else [{"role": role, "content": _string(value, f'"{key}"')}]


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = str(turn["from"]).lower()
    if speaker not in _SPEAKERS:
        raise ValueError(f"a message is from {_show(turn['from'])}. {suggest(speaker, _SPEAKERS)}")
    message = {"role": _SPEAKERS[speaker], "content": turn.get("value")}
    if speaker == "function_call":
        value = _string(turn.get("value"), "a function_call's value").strip()
        calls = _list(value if value.startswith("[") else f"[{value}]", "function_call")
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return message | {key: value for key, value in turn.items() if key not in ("from", "value", "text", "markdown")}


def _part(part: object, index: int) -> str:
    if isinstance(part, dict) and part.get("type", "text" if "text" in part else None) in _TEXT_PARTS:
        part = next((part[key] for key in ("text", "content", "value") if key in part), None)
    elif not isinstance(part, str):
        raise ValueError(
            f"a message's content[{index}] is {_show(part)}, and only text can be learnt. "
            'Write it as {"type": "text", "text": ...}, or leave it out.'
        )
    return _string(part, "a message's text")


def _message(message: object) -> dict[str, Any]:
    if isinstance(message, dict) and "from" in message and "role" not in message:
        message = _from_sharegpt(message)
    if not isinstance(message, dict) or "role" not in message:
        raise ValueError(f'each message must be {{"role": ..., "content": ...}}, not {_show(message)}.')
    if message["role"] not in ROLES:
        raise ValueError(f"a message has the role {message['role']!r}. {suggest(message['role'], ROLES)}")
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_part(part, index) for index, part in enumerate(content))
    elif content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, dict) and message["role"] == "tool":
        content = json.dumps(content, ensure_ascii=False)
    return message | {"content": _string(content, "a message's content")}


def _chat(messages: list[Any], first: int, data: Mapping[str, Any]) -> Chat:
    if isinstance(tools := data.get("tools"), str) and tools:
        tools = _list(tools, "tools")
    chat = Chat([_message(message) for message in messages], first, tools)
    if nests_deeper(chat.messages, MAX_DEPTH) or nests_deeper(tools, MAX_DEPTH):
        raise RecursionError
    if not any(message["role"] == "assistant" for message in chat.messages[first:]):
        raise ValueError('no message has the role "assistant", so there is nothing to learn.')
    return dataclasses.replace(chat, learnt=bool(chat.replies()))


def _system(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"role": "system", "content": data["system"]}] if data.get("system") else []


def _alpaca(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    parts = [_string(data[key], f'"{key}"') for key in ("instruction", "input") if data.get(key) is not None]
    last = ["\n\n".join(part for part in parts if part.strip()), _string(data["output"], '"output"')]
    messages = _system(data)
    for pair in [*_list(data.get("history") or [], "history"), last]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError(f'each entry of "history" must be [question, reply], not {_show(pair)}.')
        messages += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return messages


def _integers(data: Mapping[str, Any], key: str, count: int | None = None) -> list[int]:
    values = _list(data[key], key)
    if not all(isinstance(value, int) and abs(value) < 2**31 for value in values):
        raise ValueError(f'"{key}" must be a flat list of whole numbers, not {_show(values)}.')
    if count is not None and len(values) != count:
        raise ValueError(f'"{key}" has {len(values)} entries, and "input_ids" has {count}.')
    return values


def _tokenised(data: Mapping[str, Any]) -> Tokenised:
    ids = _integers(data, "input_ids")
    given = {
        key: _integers(data, key, len(ids))
        for key in ("labels", "attention_mask", *_MASKS)
        if data.get(key) is not None
    }
    if min(ids, default=0) < 0:
        raise ValueError(f'"input_ids" holds {min(ids)}, which is no token.')
    labels, attended = given.pop("labels", ids), given.pop("attention_mask", [1] * len(ids))
    kept = [index for index in range(len(ids)) if attended[index]]
    if (odd := next((index for index in kept if labels[index] not in (ids[index], IGNORED)), None)) is not None:
        raise ValueError(
            f"labels[{odd}] is {labels[odd]}, but input_ids[{odd}] is {ids[odd]}. Each label must be its own token or "
            f"{IGNORED}, as in transformers: the model shifts them."
        )
    mask = [labels[index] != IGNORED and all(other[index] for other in given.values()) for index in kept]
    return Tokenised([ids[index] for index in kept], None if all(mask[1:]) else mask, learnt=any(mask))
