"""Every template that TRL ships is held to one property.

All of a record appears, exactly what the assistant says is learnt, and so is the token that stops it. What a record
says is in words that occur nowhere else: SAID1 is to be learnt, and GIVEN1 is not.
"""

import contextlib
import importlib.util
import itertools
import json
import re
from pathlib import Path

import jinja2
import pytest

from equishard import EquishardError
from equishard.research.data import Encoder, byte_tokenizer
from equishard.research.data.forms import to_record
from tests.sampling import slow_except

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
QUICK = ("deepseekv3", "gemma4", "glm4moe", "gptoss", "idefics3", "llama3_1", "mistral_v3", "phi3", "qwen2_5")
EOS = "<EOS>"
STOPS = (
    *(EOS, "</s>", "</assistant>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<｜end▁of▁sentence｜>"),
    *("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "<|end|>", "<|eot|>", "<|eot_id|>", "<|im_end|>"),
    *("<|return|>", "<|user|>"),
)
"""The tokens at which these models end a reply."""
CALL_STOPS = (*(stop for stop in STOPS if stop != "<|user|>"), "<|call|>", "<|observation|>", "<|tool_response>")
HEADER = re.compile(
    r"(<\|im_start\|>|<start_of_turn>|<\|turn>|<\|start_header_id\|>|<｜User｜>|<\|assistant\|>|\[INST\])"
)


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def call(*numbers, content=None, spell=json.dumps, **more):
    calls = [
        {
            "id": f"abcdefgh{number}",
            "type": "function",
            "function": {"name": f"lamp{number}", "arguments": spell({"room": f"SAID{number}", "level": 7})},
        }
        for number in numbers
    ]
    return message("assistant", content, tool_calls=calls, **more)


def result(number):
    return message("tool", f"GIVEN{number}", tool_call_id=f"abcdefgh{number}", name=f"lamp{number}")


ASK, ASK_AGAIN = message("user", "GIVEN1"), message("user", "GIVEN2")
REPLY, REPLY_AGAIN = message("assistant", "SAID1"), message("assistant", "SAID2")
SYSTEM, DEVELOPER = message("system", "GIVEN3"), message("developer", "GIVEN4")
PARAMETERS = {"type": "object", "properties": {"room": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "GIVEN9", "description": "Lights.", "parameters": PARAMETERS}}]

CHATS = {
    "one turn": {"messages": [ASK, REPLY]},
    "two turns": {"messages": [ASK, REPLY, ASK_AGAIN, REPLY_AGAIN]},
    "the user is last": {"messages": [ASK, REPLY, ASK_AGAIN]},
    "system": {"messages": [SYSTEM, ASK, REPLY]},
    "developer": {"messages": [DEVELOPER, ASK, REPLY]},
    "system and developer": {"messages": [SYSTEM, DEVELOPER, ASK, REPLY, ASK_AGAIN, REPLY_AGAIN]},
    "system beside messages": {"system": "GIVEN5", "messages": [ASK, REPLY]},
    "system beside another": {"system": "GIVEN5", "messages": [SYSTEM, ASK, REPLY]},
    "weight 0": {"messages": [ASK, message("assistant", "GIVEN6", weight=0), ASK_AGAIN, REPLY]},
    "completion": {
        "system": "GIVEN5",
        "prompt": [ASK, message("assistant", "GIVEN6"), ASK_AGAIN],
        "completion": [REPLY],
    },
    "null keys": {"messages": [ASK, REPLY | {"tool_calls": None, "reasoning_content": None}, ASK_AGAIN, REPLY_AGAIN]},
}
"""Every template must take these."""
CALLS = {
    "a call": {"messages": [ASK, call(7)]},
    "a call and its result": {"messages": [ASK, call(7), result(7), REPLY]},
    "calls in two turns": {"messages": [ASK, call(7), result(7), REPLY, ASK_AGAIN, call(8)]},
    "one call after another": {"messages": [ASK, call(7), result(7), call(8), result(8), REPLY]},
}
"""Every template that can write a call and its result must take these."""
OTHERS = {
    "tools": {"messages": [ASK, REPLY], "tools": TOOLS},
    "calls of tools": {"messages": [ASK, call(7), result(7), REPLY, ASK_AGAIN, call(8)], "tools": TOOLS},
    "two calls at once": {"messages": [ASK, call(7, 8), result(7), result(8), REPLY]},
    "words with a call": {"messages": [ASK, call(7, content="SAID3"), result(7), REPLY]},
    "words with the last call": {"messages": [ASK, call(7, content="SAID3")]},
    "a call that gets no result": {"messages": [ASK, call(7), ASK_AGAIN, REPLY]},
    "reasoning": {"messages": [ASK, REPLY | {"reasoning_content": "SAID4"}]},
    "reasoning before calls": {"messages": [ASK, call(7, thinking="SAID3"), result(7), call(8, thinking="SAID4")]},
    "a late system message": {"messages": [ASK, REPLY, SYSTEM, ASK_AGAIN, REPLY_AGAIN]},
}
"""A template may have no way to write these. Then they are refused."""


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<BOS>", "eos_token": EOS})
    return tokenizer


@pytest.fixture
def encode(tokenizer, template):
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text("utf-8")
    encoder = Encoder(tokenizer)

    def runs(record):
        """The record's text in runs, each with whether it is learnt."""
        tokens = encoder(to_record(record, {}, "record"))
        groups = itertools.groupby(zip(tokens.ids.tolist(), tokens.learnt, strict=True), lambda pair: pair[1])
        return [(tokenizer.decode([token for token, _ in group]), bool(learnt)) for learnt, group in groups]

    return runs


def check(name, record, runs):
    learnt = [text for text, is_learnt in runs if is_learnt]
    context = "".join(text for text, is_learnt in runs if not is_learnt)
    written = json.dumps(record)
    assert set(re.findall(r"SAID\d", "".join(learnt))) == set(re.findall(r"SAID\d", written)), f"{name}: {runs}"
    assert set(re.findall(r"GIVEN\d", context)) == set(re.findall(r"GIVEN\d", written)), f"{name}: {runs}"
    assert "SAID" not in context and "GIVEN" not in "".join(learnt), f"{name}: {runs}"
    for text in learnt:
        calls = re.findall(r"SAID([78])", text)
        assert all(f"lamp{number}" in text for number in calls), f"{name}: {runs}"
        assert '\\"' not in text and "{'room" not in text, f"{name}: {runs}"
        if "SAID3" in text and not calls:  # written after its call's result, and continued by the next reply
            continue
        assert text.rstrip().endswith(CALL_STOPS + STOPS * ("no result" in name) if calls else STOPS), f"{name}: {runs}"
        assert not HEADER.search(text), f"{name}: {runs}"
    if name in CHATS:
        assert all(re.fullmatch(r"SAID\d(\s*<[^<>]+>){1,2}\s*", text) for text in learnt), f"{name}: {runs}"


def can_write_calls(tokenizer):
    """Whether transformers itself renders a call, a token that stops it and its result, in any spelling."""
    for spell, content in itertools.product((json.dumps, dict), ("", None)):
        with contextlib.suppress(jinja2.TemplateError, TypeError, AttributeError):
            chat = [ASK, call(7, content=content, spell=spell), result(7), REPLY]
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            if (between := re.search("SAID7(.*)GIVEN7", text, re.DOTALL)) and any(s in between[1] for s in CALL_STOPS):
                return True
    return False


def test_trl_ships_the_templates_of_62_models():
    assert len({re.sub(r"(_v\d+)?(_training)?$", "", name) for name in TEMPLATES}) >= 62


@pytest.mark.parametrize("template", slow_except(TEMPLATES, *QUICK))
def test_all_appears_and_exactly_the_replies_are_learnt_with_their_stops(tokenizer, template, encode):
    required = CHATS | (CALLS if can_write_calls(tokenizer) else {})
    for name, record in (CHATS | CALLS | OTHERS).items():
        try:
            runs = encode(record)
        except EquishardError as error:
            assert name not in required, (name, error)
            assert re.search("template (leaves out|refuses this record).*--tokenizer|record of its own", str(error))
            continue
        check(name, record, runs)
        if name == "a call":
            assert runs == encode({"messages": [ASK, call(7, spell=dict)]})
