"""The same conversations in every format and form."""

import csv
import json
import random
from pydoc_data.topics import topics


def _triples():
    rng, words = random.Random(0), [*topics["types"].split()[:200], "naïve", "日本", 'a "quote",', "two\nlines", "a;b"]

    def text(most):
        return " ".join(rng.choices(words[-20:], k=2))[:most].strip()

    return [(text(9), text(5) if index % 3 else "", text(12)) for index in range(40)]


TRIPLES = _triples()
PAIRS = [(f"{task}\n\n{extra}" if extra else task, reply) for task, extra, reply in TRIPLES]
CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
SHAREGPT = [
    {"id": "x", "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
]
ALPACA = [dict(zip(("instruction", "input", "output"), triple, strict=True)) for triple in TRIPLES]
PARTS = [
    {
        "messages": [
            message
            | {"content": [{"type": "text", "text": message["content"][cut]} for cut in (slice(2), slice(2, None))]}
            for message in chat["messages"]
        ]
    }
    for chat in CHATS
]


def json_lines(path, records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def json_array(path, records):
    path.write_text(json.dumps(records, indent=2))


def table(path, records, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, **dialect)
        writer.writerow(records[0])
        writer.writerows([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in records)


def parquet(path, records):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.Table.from_pylist(records), path, row_group_size=7)


def arrow(path, records):
    import pyarrow as pa

    rows = pa.Table.from_pylist(records)
    with pa.ipc.new_file(path, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=9)


def saved_dataset(path, records):
    import datasets

    splits = {"test": records[:3], "train": records}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(path)
    datasets.load_from_disk(path)["train"].map(lambda row: {"text": "a cache file, and not data"})


FORMATS = {
    "chats.jsonl": (json_lines, CHATS),
    "chats.json": (json_array, CHATS),
    "one-line.json": (lambda path, records: path.write_text(json.dumps(records)), CHATS),
    "array.txt": (json_array, CHATS),
    "indented": (lambda path, records: path.write_text("\n".join(json.dumps(r, indent=1) for r in records)), CHATS),
    "parts.jsonl": (json_lines, PARTS),
    "chats.csv": (table, CHATS),
    "chats.arrow": (arrow, CHATS),
    "chats.parquet": (parquet, CHATS),
    "saved": (saved_dataset, CHATS),
    "sharegpt.json": (json_array, SHAREGPT),
    "sharegpt": (json_lines, SHAREGPT),
    "sharegpt.parquet": (parquet, SHAREGPT),
    "alpaca.json": (json_array, ALPACA),
    "alpaca.csv": (table, ALPACA),
}


def write_format(folder, name):
    write, records = FORMATS[name]
    write(folder / name, records)
    return folder / name
