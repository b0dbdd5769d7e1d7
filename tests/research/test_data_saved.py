"""Files as pandas, pyarrow and other programs save them read like clean JSON Lines."""

import bz2
import json
import lzma
import math
import re
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from equishard import EquishardError
from equishard.research.data.reading import read_records
from equishard.research.data.records import Chat, Completion, Text
from tests.research.conversations import CHATS, json_lines, table

USER = {"role": "user", "content": "Q"}
REPLY = {"role": "assistant", "content": "A"}
SYSTEM = {"role": "system", "content": "S"}


def records(path, **settings):
    return list(read_records([path], **settings))


@pytest.fixture
def clean(tmp_path):
    def read(*rows):
        json_lines(tmp_path / "clean.jsonl", rows)
        return records(tmp_path / "clean.jsonl")

    return read


def calling(**arguments):
    call = {"function": {"name": "lamp", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "content": "it's } {'here'\\", "tool_calls": [call]}]}


@pytest.mark.parametrize("through_arrow", [False, True], ids=["lists", "arrays"])
@pytest.mark.parametrize(
    "rows",
    [
        CHATS,
        [calling(on=True), calling(rooms=["a", "b"])],
        [{"prompt": [SYSTEM, USER], "completion": [REPLY]}],
        [{"input_ids": list(range(100)), "labels": [-100] * 50 + list(range(50, 100))}],
    ],
    ids=["chats", "calls", "completions", "tokens"],
)
def test_lists_saved_by_pandas_to_csv(tmp_path, clean, rows, through_arrow):
    frame = pa.Table.from_pylist(rows).to_pandas() if through_arrow else pd.DataFrame(rows)
    frame.to_csv(tmp_path / "a.csv")
    assert records(tmp_path / "a.csv") == clean(*rows)


@pytest.mark.parametrize("cell", ["[1 2 ... 8 9]", "[print(1)]", "[{1, 2}]", "[" * 300 + "'a'" + "]" * 300])
def test_a_cell_that_is_no_whole_list_is_refused(tmp_path, cell):
    table(tmp_path / "a.csv", [{"input_ids": cell}])
    with pytest.raises(EquishardError, match=r"line 2: .*json\.dumps"):
        records(tmp_path / "a.csv")


@pytest.mark.parametrize("compression", ["gzip", "snappy", "zstd"])
def test_parquet_named_after_its_compression(tmp_path, clean, compression):
    pd.DataFrame(CHATS).to_parquet(path := tmp_path / f"df.parquet.{compression}", compression=compression)
    assert records(path) == clean(*CHATS)


@pytest.mark.parametrize(("ending", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress), ("gz", bytes)])
def test_compression_is_known_from_the_content(tmp_path, ending, compress):
    (path := tmp_path / f"a.csv.{ending}").write_bytes(compress(b"text\nnaive\n"))
    assert records(path) == [Text("naive")]


def test_text_typed_as_binary(tmp_path, clean):
    messages = [{key: text.encode() for key, text in each.items()} for each in (USER, REPLY | {"content": "é"})]
    pq.write_table(pa.table({"messages": [messages, None], "text": [None, b"\xff"]}), tmp_path / "a.parquet")
    found = read_records([tmp_path / "a.parquet"])
    assert [next(found)] == clean({"messages": [USER, REPLY | {"content": "é"}]})
    with pytest.raises(EquishardError, match=r'row 2: "text" .*not UTF-8'):
        next(found)


@pytest.mark.parametrize(("value", "text"), [(4, "4"), (0, "0"), (-0.5, "-0.5"), (False, "false")])
def test_a_number_is_its_text(clean, value, text):
    def forms(answer):
        chat = {"messages": [USER, REPLY | {"content": answer}]}
        return {"instruction": answer, "output": answer}, {"prompt": "Q", "completion": answer}, {"text": answer}, chat

    assert clean(*forms(value)) == clean(*forms(text))


def test_nan_is_a_missing_value(clean):
    assert clean({"instruction": "Q", "input": math.nan, "output": "A"}) == [Chat([USER, REPLY])]
    with pytest.raises(EquishardError, match="line 1"):
        clean({"instruction": "Q", "output": math.nan})


@pytest.mark.parametrize(
    ("rows", "prompts"),
    [
        ('"Hello" he said\tok\n"Whole"\tok\n', ['"Hello" he said', '"Whole"']),
        ('"Open\tok\nclosed"\tok\n', ['"Open', 'closed"']),
        ('"Never closed\tok\n', ['"Never closed']),
        ('"""Hello"" he said"\tok\n"Whole"\tok\n', ['"Hello" he said', "Whole"]),
        ('"two\nlines"\tok\n', ["two\nlines"]),
    ],
)
def test_tsv_with_and_without_quoting(tmp_path, rows, prompts):
    (tmp_path / "a.tsv").write_text(f"prompt\tcompletion\n{rows}")
    assert records(tmp_path / "a.tsv") == [Completion(prompt, "ok") for prompt in prompts]


def test_tsv_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"Yes," he said, twice\n')
    assert records(tmp_path / "a.tsv") == [Text('"Yes," he said, twice')]


@pytest.mark.parametrize(
    "content",
    [
        '[{"text": "a\tb", "score": NaN, "id": 123456789012345678901234567890},\n]',
        '{\n"text": "a\\tb"\n},\n',
        '[]\n["a\\tb"]',
    ],
)
def test_json_as_python_and_people_write_it(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert records(tmp_path / "a.json") == [Text("a\tb")]


def test_an_array_keeps_long_text_of_wide_characters_and_names_a_wrong_encoding(tmp_path):
    text = "😀é日a" * 5000
    start = json.dumps([{"text": text}], ensure_ascii=False)[:-1].encode()
    (tmp_path / "a.json").write_bytes(start + b',\n{"text": "caf\xe9"}]')
    found = read_records([tmp_path / "a.json"])
    assert next(found) == Text(text)
    with pytest.raises(EquishardError, match="line 2: this is not UTF-8"):
        next(found)


HUMAN = {"from": "human", "value": "Q"}
PAIRS = {
    "LLaMA-Factory": {"conversations": [HUMAN], "chosen": {"from": "gpt", "value": "A"}},
    "messages": {"messages": [USER], "chosen": REPLY},
    "messages and text": {"messages": [USER], "chosen": "A"},
    "Alpaca": {"instruction": "Q", "input": "", "chosen": "A"},
    "Orca": {"question": "Q", "chosen": "A"},
    "whole chats": {"prompt": "Q", "chosen": [USER, REPLY]},
    "whole ShareGPT chats": {"chosen": [HUMAN, {"from": "gpt", "value": "A"}]},
    "replies": {"prompt": [USER], "chosen": [REPLY]},
    "a prompt of text": {"prompt": "Q", "chosen": [REPLY]},
}


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", json_lines), ("a.csv", table)])
@pytest.mark.parametrize("form", PAIRS)
def test_the_advice_for_a_preference_pair_works(tmp_path, form, name, write):
    write(tmp_path / name, [PAIRS[form] | {"rejected": "bad", "system": "S"}])
    with pytest.raises(EquishardError, match="preference pair") as refusal:
        records(tmp_path / name)
    columns = dict(re.findall(r"(\w+)=(\w+)", str(refusal.value).rpartition("--columns")[2]))
    (chat,) = records(tmp_path / name, columns=columns)
    assert chat.messages == [SYSTEM, USER, REPLY] and chat.replies() == [2]


def test_system_opens_any_record_with_a_prompt_once(clean):
    chats = clean(*({"system": "S", "messages": each} for each in ([USER, REPLY], [SYSTEM, USER, REPLY])))
    assert chats == [Chat([SYSTEM, USER, REPLY])] * 2
    assert clean({"system": "S", "prompt": "Q", "completion": "A"}) == [Completion("S\n\nQ", "A")]


WITHOUT_PACKAGES = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["xopen", "json_stream", "pyarrow", "datasets", "pandas"]))
from equishard.research.data.reading import read_records
print([record.text for record in read_records(list(map(Path, sys.argv[1:])))])
"""


def test_prose_and_json_lines_need_no_package_of_their_own(tmp_path):
    (tmp_path / "a.txt").write_text("prose", "utf-16")
    (tmp_path / "b.jsonl").write_text('{"text": "record"}')
    command = [sys.executable, "-c", WITHOUT_PACKAGES, tmp_path / "a.txt", tmp_path / "b.jsonl"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "['prose', 'record']\n"
