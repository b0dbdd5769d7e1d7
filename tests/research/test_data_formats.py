"""Every format and form of the same records gives the same batches."""

import csv
import dataclasses
import gzip
import itertools
import json
import random

import numpy as np
import pytest

from equishard import EquishardError
from equishard.research.data import IGNORED, Dataset, Encoder, Position, byte_tokenizer, reading, text_files
from tests.research import conversations
from tests.research.conversations import ALPACA, CHATS, FORMATS, PAIRS, json_lines, parquet, table, write_format
from tests.sampling import slow

pytestmark = pytest.mark.filterwarnings("ignore:.*more than a row")

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {"name": "lamp", "arguments": {"on": True}}


@pytest.fixture(scope="module")
def encoder():
    return Encoder(byte_tokenizer())


def rows(path, encoder, length=96, seed=None, **settings):
    batches = Dataset(path, encoder, length, seed, **settings).batches(4, repeat=False)
    return np.concatenate([batch.rows for batch, _ in batches]).tolist()


def learnt(path, encoder, **settings):
    """Each run of labels, as text."""
    runs = (itertools.groupby(row[1], lambda label: label != IGNORED) for row in rows(path, encoder, 4096, **settings))
    return [encoder.tokenizer.decode(list(run)) for labelled, run in itertools.chain.from_iterable(runs) if labelled]


def records(path, **settings):
    return list(reading.read_records([path], **settings))


@pytest.fixture
def write(tmp_path):
    def written(*lines, name="a.jsonl", writer=json_lines):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        writer(tmp_path / name, list(lines))
        return tmp_path / name

    return written


@pytest.mark.parametrize("name", [slow(name) if name == "saved" else name for name in FORMATS])
def test_each_format_gives_the_same_batches_and_resumes_in_mid_file(tmp_path, write, encoder, name, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE", 37)  # so that JSON is cut at all sorts of places
    path = write_format(tmp_path, name)
    assert learnt(path, encoder) == [f"{reply}<|end|>" for _, reply in PAIRS]
    expected = list(Dataset(write(*CHATS), encoder, 96, seed=1).batches(5, repeat=False))
    for start in None, expected[1][1]:
        got = list(Dataset(path, encoder, 96, seed=1).batches(5, start, repeat=False))
        assert [(b.rows.tolist(), p) for b, p in got] == [(b.rows.tolist(), p) for b, p in expected[2 * bool(start) :]]


SAVED = {
    "Excel's CSV UTF-8": {"encoding": "utf-8-sig"},
    "semicolons": {"delimiter": ";"},
    "Excel's Unicode text": {"encoding": "utf-16", "delimiter": "\t"},
    "all quoted": {"quoting": csv.QUOTE_ALL, "lineterminator": "\n"},
    "old Mac": {"lineterminator": "\r"},
}
EDITED = {
    "a delimiter line": lambda text: "sep=,\n" + text,
    "empty rows": lambda text: f",,\n\n{text},,\n,,\n",
    "a typed header": lambda text: " Instruction , INPUT,Output " + text[text.index("\n") :],
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("variant", [*SAVED, *EDITED])
def test_a_spreadsheets_csv_reads_like_a_clean_one(tmp_path, write, variant):
    path = tmp_path / "a.csv"
    table(
        path,
        [{key: text.replace("\n", "\r\n") for key, text in row.items()} for row in ALPACA],
        **SAVED.get(variant, {}),
    )
    if variant in EDITED:
        path.write_text(EDITED[variant](path.read_text("utf-8")), "utf-8")
    assert records(path) == records(write(*CHATS))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "My data\nprompt,completion\na,b", 'line 1: the first row must name the columns.*"My data"'),
        ("a.csv", "question,answer\na,b", "--columns"),
        ("a.csv", 'prompt,completion\na,b\nc,"open\ne,f', "line 3: not valid CSV"),
        ("a.csv", 'prompt,completion\n"two\nlines",b\nc,d,e', "line 4: the row has 3 cells"),
        ("a.csv", "prompt,completion\nonly", "line 2: the row has 1 cells"),
        ("a.csv", "text,Text\na,b", "two columns named"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "messages\n\"[{'role': user}]\"", "written as JSON"),
        ("a.json", '[{"text": "a"},\n {"text": "b"}', "no closing"),
        ("a.json", '[{"text": "a"},\n {"text" "b"}]', "line 2: not valid JSON"),
        ("a.json", '[{"text": "a"},\n {"txt": "b"}]', r"record 2 \(line 2\)"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", '{\n"data": [{"text": "a"}]}', 'this one has "data"'),
        ("a.txt", '{"question": "a", "answer": "b"}', "--columns.*read as JSON"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.parquet", "PAR1 and then cut short", "not a whole Parquet"),
        ("a.parquet.gz", gzip.compress(b"PAR1", mtime=0), "Unpack it"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "DPO example.*completion=chosen"),
        ("a.jsonl", '{"conversations": [{"from": "humen", "value": "a"}]}', "Did you mean 'human'"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}', r"labels\[0\] is 2.*shifts"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [1]}', "has 1 entries"),
        ("a.jsonl", '{"input_ids": [[1, 2]]}', "flat list"),
        ("a.jsonl", '{"input_ids": [1, 999]}', "token 999"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, encoder, name, content, cause):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(EquishardError, match=cause):
        Dataset(tmp_path / name, encoder, 2).check(2)


def test_a_space_after_the_delimiter_is_text_unless_the_header_has_one_too(tmp_path):
    for header, completion in ("prompt,completion", " b"), ("prompt, completion", "b"):
        (tmp_path / "a.csv").write_text(f"{header}\na, b")
        assert records(tmp_path / "a.csv")[0].completion == completion


def test_what_is_marked_as_not_to_be_learnt_is_not(write, encoder):
    turns = [
        {"from": "human", "value": "Q"},
        {"from": "gpt", "value": "bad", "weight": 0},
        {"from": "gpt", "value": "2"},
    ]
    path = write(
        {"messages": [USER, REPLY | {"content": "bad", "weight": 0}, USER, REPLY | {"content": "1", "weight": 1}]},
        {"messages": [USER, REPLY | {"content": "bad", "weight": 0.0}]},
        {"conversations": turns},
        {"prompt": "Q", "completion": "bad", "label": False},
        {"prompt": [USER], "completion": [REPLY], "label": False},
        {"prompt": "Q", "completion": "3", "label": True},
        {"text": "bad", "label": False},
        {"text": "-4", "label": 0},
    )
    assert learnt(path, encoder) == [f"{number}<|end|>" for number in range(1, 5)]
    flagged = [{"prompt": "Q", "completion": text, "label": label} for text, label in (("bad", "FALSE"), ("1", "TRUE"))]
    assert learnt(write(*flagged, name="a.csv", writer=table), encoder) == ["1<|end|>"]


def test_tokens_are_learnt_as_their_labels_say(write, encoder):
    given = [
        {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [8, 9]},
        {"input_ids": [1, 2, 3], "completion_mask": [0, 0, 1]},
    ]
    expected = [[[5, 6, 7, 8, 9, 1, 2, 3], [-100, -100, 7, -100, 9, -100, -100, 3], [0, 1, 2, 0, 1, 0, 1, 2]]]
    assert rows(write(*given), encoder, 8) == expected
    keys = dict.fromkeys(key for record in given for key in record)
    assert rows(write(*(keys | record for record in given), name="a.parquet", writer=parquet), encoder, 8) == expected


def test_system_history_and_calls_become_messages(write):
    system = {"role": "system", "content": "S"}
    call = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    turns = [("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "lit"), ("gpt", "A")]
    alpaca, sharegpt = records(
        write(
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]},
            {
                "conversations": [{"from": a, "value": b} for a, b in turns],
                "system": "S",
                "tools": '[{"name": "lamp"}]',
            },
        )
    )
    assert alpaca.messages == [system, USER, REPLY, USER, REPLY]
    assert sharegpt.messages == [system, USER, call, {"role": "tool", "content": "lit"}, REPLY]
    assert sharegpt.tools == [{"name": "lamp"}]


def test_a_table_adds_no_keys_to_messages(write):
    import pyarrow as pa
    import pyarrow.parquet as pq

    calls = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in (CALL, {"arguments": {"to": 3}})]
    chats = [{"messages": [USER, call]} for call in calls]
    assert records(write(*chats, name="a.parquet", writer=parquet)) == records(write(*chats))
    texts = pa.array([[json.dumps(message) for message in chat["messages"]] for chat in chats])
    path = write(name="json.parquet")
    pq.write_table(pa.table({"messages": texts.cast(pa.list_(pa.json_()))}), path)
    assert records(path) == records(write(*chats))


@pytest.mark.parametrize(("name", "writer"), [("a.jsonl", json_lines), ("a.csv", table), ("a.parquet", parquet)])
def test_other_column_names_are_mapped(write, encoder, name, writer):
    renamed = [
        {"Task": task, "more": more, "text": "other", "answer": reply} for task, more, reply in conversations.TRIPLES
    ]
    path, columns = (
        write(*renamed, name=name, writer=writer),
        {"instruction": "Task", "input": "more", "output": "answer"},
    )
    assert records(path, columns=columns) == records(write(*CHATS, name="b.jsonl"))
    assert not Dataset(path, encoder, 8, columns=columns).notes()
    assert "names 'mor'" in Dataset(path, encoder, 8, columns=columns | {"input": "mor"}).notes()[0]
    with pytest.raises(EquishardError, match="no field 'Task'"):
        Dataset(path, encoder, 8, columns={"Task": "instruction"})


def test_a_likely_misreading_gets_a_note_whose_remedy_works(tmp_path, write, encoder):
    path = write({"instruction": "Q", "output": "A", "text": "Q: A"})
    assert "--columns instruction=instruction" in Dataset(path, encoder, 8).notes()[0]
    assert learnt(path, encoder, columns={"instruction": "instruction"}) == ["A<|end|>"]
    table(tmp_path / "sheet.txt", ALPACA, "utf-16", delimiter="\t")
    assert "starts like a table" in Dataset(tmp_path / "sheet.txt", encoder, 8).notes()[0]
    assert "such as a.csv" in Dataset(write(*ALPACA, name="a.csv", writer=table).parent, encoder, 8).notes()[-1]


def test_a_folder_of_tables_is_read_by_split(tmp_path, write, encoder):
    for name in "train-0", "train-1", "test-0", "constraint":
        write({"text": f"-{name}"}, name=f"data/{name}.parquet", writer=parquet)
    write({}, name="dataset_infos.json")
    assert learnt(tmp_path, encoder) == ["train-0<|end|>", "train-1<|end|>"]
    assert learnt(tmp_path, encoder, split="test") == learnt(tmp_path, encoder, held_out=True) == ["test-0<|end|>"]
    with pytest.raises(EquishardError, match="no split 'dev'"):
        Dataset(tmp_path, encoder, 8, split="dev")


def test_linked_subfolders_are_read_once(tmp_path, write, encoder):
    write({"text": "-own"}, name="data/b/a.jsonl")
    write({"text": "-linked"}, name="elsewhere/a.jsonl")
    links = {
        "data/a": "data/b",
        "data/c": "elsewhere",
        "data/d": "elsewhere",
        "data/e": ".",
        "elsewhere/loop": "elsewhere",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert learnt(tmp_path / "data", encoder) == ["own<|end|>", "linked<|end|>"]


def test_broken_records_are_skipped_only_if_asked(write, encoder):
    path = write({"text": "-1"}, {"txt": "bad"}, {"input_ids": [999]}, {"text": "-2"})
    with pytest.warns(UserWarning, match="Skipped .*line [23]") as caught:
        assert learnt(path, encoder, skip_broken=True) == ["1<|end|>", "2<|end|>"]
    assert len(caught) == 2


def continued(path, encoder, position, seed=None):
    """The tokens that are left in the position's epoch, without padding."""
    data = Dataset(path, encoder, 8, seed)
    data.check_earlier_epochs(position)
    return [token for batch, _ in data.batches(1, position, repeat=False) for token in batch.rows[0, 0] if token]


@pytest.mark.parametrize("seed", [None, 3])
def test_a_text_file_that_has_grown_goes_on_where_it_was(tmp_path, encoder, monkeypatch, seed):
    monkeypatch.setattr(text_files, "PIECE", 16)
    text = " ".join(random.Random(0).choices(["a", "bc", "def"], k=60))
    path, old = tmp_path / "a.txt", text[:100].strip()
    path.write_text(old + "\n")
    positions = [position for _, position in Dataset(path, encoder, 8, seed).batches(1, epochs=2)]
    path.write_text(f"{old}\n{text}\n")
    per_epoch = len(positions) // 2
    for index, position in enumerate(positions):
        assert (
            continued(path, encoder, position, seed) == [*f"{old}\n{text}".encode(), 256][(index + 1) % per_epoch * 8 :]
        )
    path.write_text(f"?{old[1:]}\n{text}\n")
    for position in positions:
        with pytest.raises(EquishardError, match="no longer begins"):
            continued(path, encoder, position, seed)


def test_records_of_an_earlier_epoch_may_be_added_to_but_not_changed(write, encoder):
    texts = [{"text": f"text {number}"} for number in range(9)]
    *_, (_, position) = itertools.islice(Dataset(write(*texts), encoder, 8).batches(1), 10)
    assert position.epoch == 1 and position.records < 4
    assert (
        len(continued(write(*texts, texts[0]), encoder, position))
        == len(continued(write(*texts), encoder, position)) + 7
    )
    for changed in texts[:8], [*texts[:7], texts[8], texts[7]], [*texts[:8], texts[8] | {"label": False}]:
        with pytest.raises(EquishardError, match="no longer begins"):
            continued(write(*changed), encoder, position)
    released = Position(*dataclasses.astuple(position)[:4])
    assert continued(write(*texts), encoder, released) == continued(write(*texts), encoder, position)
