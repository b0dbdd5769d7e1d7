"""Long records give the tokens and labels that short ones would, at a cost in proportion. Files cost no memory."""

import json
import random
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest

from equishard.research.data import Encoder, byte_tokenizer, long_text, reply_spans
from equishard.research.data.records import Chat, Completion, Text
from tests.research import conversations

PROSE = topics["types"][:6000]
TEXTS = {
    "prose": PROSE,
    "no spaces": "".join(random.Random(0).choices("日本語の文章。😀", k=3000)),
    "runs": PROSE[:500] + "a" * 1501 + " " * 700 + "1234567890" * 130 + "<s>" * 200 + PROSE[:500],
}
_CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TEMPLATES = {
    "chatml": "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}" + _CALLS + "<end>\n{% endfor %}",
    "trimmed": "{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}" + _CALLS + " {% endfor %}</s>",
    "last differs": "{% for m in messages %}<{{ m.role }}>{{ '<t/>' if loop.last }}{{ m.content }}"
    + _CALLS
    + "|{% endfor %}",
    "numbered": "{% for m in messages %}{{ m.content }}" + _CALLS + "<{{ loop.index }}>{% endfor %}",
    "counts letters": "{% for m in messages %}{{ m.content | length }}:{{ m.content }}" + _CALLS + ";{% endfor %}",
}


def trained_tokenizer(kind):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE())
    if kind == "ByteLevel":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # as Llama 2: a space before any text, and no cuts between words
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.train_from_iterator(
        " ".join(TEXTS.values()).split("e"),
        trainers.BpeTrainer(vocab_size=330, special_tokens=["<s>"], max_token_length=8),
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("kind", ["ByteLevel", "Prepend"])
def test_a_long_record_is_tokenised_as_if_whole(monkeypatch, kind):
    monkeypatch.setattr(long_text, "WINDOW", 1024)
    encoder = Encoder(tokenizer := trained_tokenizer(kind))
    for text in TEXTS.values():
        whole = tokenizer(text, return_offsets_mapping=True)
        assert encoder(Text(text)).ids.tolist() == whole["input_ids"]
        tokens = encoder(Completion(text[:1700], text[1700:]))
        assert tokens.ids.tolist() == whole["input_ids"]
        assert tokens.learnt.tolist() == [stop > 1700 for _, stop in whole["offset_mapping"]]


def test_an_endless_word_loses_no_letter(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 1024)
    tokenizer = trained_tokenizer("Prepend")
    ids = Encoder(tokenizer)(Text("a" * 50_001)).ids
    assert "".join(tokenizer.convert_ids_to_tokens(ids.tolist())).replace("▁", "") == "a" * 50_001


def chat(turns, seed=0, odd=False):
    rng, messages = random.Random(seed), []
    for _ in range(turns):
        words = ["yes", " no ", "<b>bold</b>", "<end>", "", "line\n"] if odd else ["yes", "no"]
        call = {"function": {"name": "lamp", "arguments": {"level": rng.randrange(9), "on": True}}}
        messages += [{"role": "user", "content": rng.choice(words)}] * (not odd or rng.random() < 0.7)
        extra = rng.choice([{}, {"tool_calls": [call]}, {"weight": 0}])
        messages.append({"role": "assistant", "content": rng.choice(words)} | extra)
    return Chat(messages)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_long_chat_is_labelled_as_reply_by_reply(monkeypatch, template):
    encoder = Encoder(byte_tokenizer())
    encoder.tokenizer.chat_template = TEMPLATES[template]
    for seed in range(4):
        record, found = chat(14, seed, odd=True), []
        found.append(encoder(record).learnt.tolist())
        with monkeypatch.context() as patch:
            patch.setattr(reply_spans, "_groups", lambda replies: [{index} for index in replies])
            found.append(encoder(record).learnt.tolist())
        assert found[0] == found[1] and any(found[0])


@pytest.mark.parametrize("template", ["chatml", "trimmed", "last differs"])
def test_a_chat_ten_times_as_long_is_rendered_no_more_often(template):
    encoder, counts = Encoder(byte_tokenizer()), []
    encoder.tokenizer.chat_template = TEMPLATES[template]
    encoder(chat(3))  # the first chat also tries the template out
    for turns in 60, 600:
        with mock.patch.object(
            encoder.tokenizer, "apply_chat_template", wraps=encoder.tokenizer.apply_chat_template
        ) as render:
            encoder(chat(turns))
        counts.append(render.call_count)
    assert counts[0] == counts[1] < 10


MEASURE = """
import sys
from equishard.research.data import Dataset, Encoder, byte_tokenizer, reading
from equishard.research.data.files import find_files
from pathlib import Path

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) * 1024

encoder = Encoder(byte_tokenizer()) if sys.argv[1] == "tokens" else None
for path in map(Path, sys.argv[2:]):
    count = sum(len(encoder(r).ids) if encoder else 1 for r in reading.read_records(find_files(path)[0]))
    print(count, peak())
"""


def peaks(what, *paths):
    """For each file in turn, the records or tokens in it and a new process's peak memory so far."""
    command = [sys.executable, "-c", MEASURE, what, *paths]
    out = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    print(what, paths[-1].name, *(f"{int(line.split()[1]) / 2**20:.0f} MiB" for line in out.splitlines()))
    return np.array(out.split(), dtype=np.int64).reshape(-1, 2).T


def one_row_group(path, records):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(records), path, write_batch_size=100)


WRITERS = {
    "a.jsonl": conversations.json_lines,
    "a.json": conversations.FORMATS["one-line.json"][0],
    "a.csv": conversations.table,
    "a.arrow": conversations.arrow,
    "a.parquet": one_row_group,
    "saved": conversations.saved_dataset,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_memory_is_flat_at_ten_times_the_file(tmp_path, name):
    rng, paths = random.Random(0), [tmp_path / f"{size}{name}" for size in ("small", "large")]
    for path, count in zip(paths, (2_000, 20_000), strict=True):  # 20 and 200 MB
        WRITERS[name](path, [{"instruction": "Q", "output": rng.randbytes(5000).hex()} for _ in range(count)])
    counts, (small, large) = peaks("records", *paths)
    assert counts.tolist() == [2_000, 20_000] and large - small < 2**24


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "completion", "output"])
def test_a_record_takes_a_few_words_of_memory_for_each_token(tmp_path, form):
    paths = [tmp_path / f"{form}-{size}.jsonl" for size in (2**10, 2**23 // 10, 2**23)]
    for path, size in zip(paths, (2**10, 2**23 // 10, 2**23), strict=True):
        path.write_text(json.dumps({"prompt": "Q", "instruction": "Q", form: (PROSE * 1400)[:size]}))
    counts, (base, _, large) = peaks("tokens", *paths)
    assert counts[-1] > 2**23 and large - base < 40 * counts[-1]
