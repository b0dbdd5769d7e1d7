"""Runs that version 1 of the data reader started go on from the record where they were."""

import json

import pytest

from equishard import EquishardError
from equishard.research.data import Dataset, Encoder, Position, byte_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*more than a row")

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
# Version 1 saved these for `chats`, with or without "system", in rows of 40 tokens. Never regenerate them.
SAVED = {
    "after a record": (None, Position(0, 2, 21, 944306487, 222, 412233100830360), "A2"),
    "after a long record": (None, Position(0, 3, 79, 2417490851, 391, 1794281893240431079), "A3"),
    "between epochs": (None, Position(1, 0, 0, 0, 0, 0, 502, 150152494101730102), "A0"),
    "in the second epoch": (None, Position(1, 1, 21, 412228804, 111, 412228804, 502, 150152494101730102), "A1"),
    "shuffled": (1, Position(1, 2, 21, 3201427558, 222, 1234248417, 502, 7909855642), "A1"),
}
INSIDE_A_RECORD = Position(0, 3, 40, 2417490851, 391, 1794281893240431079)


@pytest.fixture
def chats(tmp_path):
    def dataset(system, seed=None, question="Q"):
        lines = []
        for number in range(4):
            reply = {"role": "assistant", "content": f"A{number}" * (30 if number == 2 else 1)}
            lines.append({"messages": [{"role": "user", "content": f"{question}{number}"}, reply], "system": system})
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
        encoder = Encoder(byte_tokenizer())
        encoder.tokenizer.chat_template = TEMPLATE
        return Dataset(tmp_path / "a.jsonl", encoder, 40, seed)

    return dataset


def rest_of_epoch(data, start):
    data.check_earlier_epochs(start)
    ids = [token for batch, _ in data.batches(1, start, repeat=False) for token in batch.rows[0, 0] if token]
    return data.encoder.tokenizer.decode(ids)


@pytest.mark.parametrize("system", ["", "S"])
@pytest.mark.parametrize("name", SAVED)
def test_a_run_goes_on_with_the_next_chat_as_it_is_written_now(chats, name, system):
    seed, saved, next_reply = SAVED[name]
    data = chats(system, seed)
    rest = rest_of_epoch(data, data.upgrade(saved))
    assert rest_of_epoch(data, Position(saved.epoch)).endswith(rest)
    opening = f"{'<system>S' if system else ''}<user>Q{next_reply[1]}<assistant>{next_reply}"
    assert rest.startswith(opening)
    with pytest.raises(EquishardError, match="no longer begins"):
        chats(system, seed, question="?").upgrade(saved)


@pytest.mark.parametrize(("system", "token"), [("", 40), ("S", 0)])
def test_a_chat_that_was_begun_starts_again_only_if_its_used_tokens_differ(chats, system, token):
    upgraded = chats(system).upgrade(INSIDE_A_RECORD)
    assert (upgraded.records, upgraded.token) == (3, token)


@pytest.mark.parametrize(
    ("names", "read"),
    [
        ("LICENSE.txt README.md a.csv test.jsonl train.jsonl z.txt.xz", "LICENSE.txt test.jsonl train.jsonl"),
        ("a.parquet test.csv train.csv train.parquet", "train.csv train.parquet"),
        ("a.parquet test.csv", "a.parquet test.csv"),
    ],
)
def test_a_run_keeps_its_files(tmp_path, names, read):
    for name in names.split():
        (tmp_path / name).touch()
    data = Dataset(tmp_path, Encoder(byte_tokenizer()), 8, files_version=1)
    assert [file.name for file in data.files] == read.split()
