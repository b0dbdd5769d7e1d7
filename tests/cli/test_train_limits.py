"""Files and flags that are too large are refused quickly, under a memory cap."""

import gzip

import pytest


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data newlines.txt.gz", "blank characters in a row"),
        ("--data empty.jsonl.gz", "nothing to learn"),
        ("--data endless.jsonl.gz", "at most 67,108,864 characters"),
        ("--data endless.json.gz", "at most 67,108,864 characters"),
        ("--data endless.csv.gz", "at most 67,108,864 characters"),
        ("--data commas.csv.gz", "empty rows in a row"),
        ("--data commas.json.gz", "without a record"),
        ("--data deep.jsonl", "nested too deeply"),
        ("--data chat.jsonl --tokenizer raises", "ZeroDivisionError"),
        ("--plan dots.toml", "at most 32 dotted parts"),
        ("--timeout 1e300 --mesh data=2", "seconds, at most 1e9"),
        ("--lora 2000000000", "from 1 to 16384"),
        ("--seq-len 2000000000", "too large"),
        ("--batch 2000000000", "too large"),
    ],
)
@pytest.mark.sample(1)
def test_each_limit_is_a_refusal_under_a_memory_cap(train, tmp_path, flags, message):
    from equishard.research.data import byte_tokenizer

    def bomb(start, unit):
        """8 GiB when unpacked."""
        return gzip.compress(start) + gzip.compress(unit * (2**23 // len(unit))) * 2**10

    reply = '{"messages": [{"role": "assistant", "content": "a", "note": %s}]}'
    contents = {
        "newlines.txt.gz": lambda: bomb(b"", b"\n"),
        "empty.jsonl.gz": lambda: bomb(b"", b'{"text": ""}   \n'),
        "endless.jsonl.gz": lambda: bomb(b'{"text": "', b"a"),
        "endless.json.gz": lambda: bomb(b'[{"text": "', b"a"),
        "endless.csv.gz": lambda: bomb(b"text\n", b"a"),
        "commas.csv.gz": lambda: bomb(b"text\n", b",\n"),
        "commas.json.gz": lambda: bomb(b"[", b","),
        "deep.jsonl": lambda: (reply % ("[" * 900 + "]" * 900)).encode(),
        "chat.jsonl": lambda: (reply % 1).encode(),
        "dots.toml": lambda: b"a." * 20_000 + b"a = 1",
    }
    if (name := flags.split()[1]) in contents:
        (tmp_path / name).write_bytes(contents[name]())
    if "raises" in flags:
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = "{{ 1 // 0 }}"
        tokenizer.save_pretrained(tmp_path / "raises")
    assert message in train.refuse(*flags.split(), memory=2**30)


@pytest.mark.slow
def test_the_longest_timeout_works(train):
    assert "Finished" in train("--timeout", 1e9, "--mesh", "data=2", "--steps", 1, "--seq-len", 8).out
