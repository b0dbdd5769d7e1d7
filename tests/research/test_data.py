import gzip
import itertools
import json
import random
import tracemalloc
from pydoc_data.topics import topics

import numpy as np
import pytest

from equishard import EquishardError
from equishard.research.data import IGNORED, Dataset, Encoder, byte_tokenizer, reading, records, text_files

END = 256
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": " Là. "},
]
RECORDS = [{"text": "naïve 日本\nline"}, {"prompt": "2+2=", "completion": "4"}, {"messages": CHAT}]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
PROSE = "  First, naïve 日本.\nSecond.\n\nA new paragraph.\n"


@pytest.fixture
def encoder():
    return Encoder(byte_tokenizer())


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, list):
        content = "\n".join(map(json.dumps, content))
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def one_pass(path, encoder, length, seed=None):
    return np.concatenate([batch.rows for batch, _ in Dataset(path, encoder, length, seed).batches(4, repeat=False)])


def learnt(path, encoder):
    """Each run of labels, as text."""
    (labels,) = one_pass(path, encoder, 512)[:, 1].tolist()
    runs = itertools.groupby(labels, lambda label: label != IGNORED)
    return [encoder.tokenizer.decode(list(run)) for labelled, run in runs if labelled]


def test_byte_tokens_are_utf8_bytes(encoder):
    text = "".join(map(chr, range(1, 600))) + "日本😀"
    assert encoder(records.Text(text)).ids.tolist() == [*text.encode(), END]
    assert encoder.tokenizer.decode(list(text.encode())) == text


def test_documents_pack_with_restarting_positions(tmp_path, encoder):
    path = write(tmp_path / "a.jsonl", [{"text": "abc"}, {"text": " "}, {"text": "defg"}])
    a, b, c, d, e, f, g = b"abcdefg"
    assert one_pass(path, encoder, 6).tolist() == [
        [[a, b, c, END, d, e], [-100, b, c, END, -100, e], [0, 1, 2, 3, 0, 1]],
        [[f, g, END, 0, 0, 0], [-100, g, END, -100, -100, -100], [0, 1, 2, 0, 1, 2]],
    ]


def test_without_packing_each_document_starts_a_row(tmp_path, encoder):
    data = Dataset(
        write(tmp_path / "a.jsonl", [{"text": "ab"}, {"text": "cdefg"}, {"text": "h"}]), encoder, 4, pack=False
    )
    found = list(data.batches(1, repeat=False))
    expected = [[*b"ab", END, 0], [*b"cdef"], [*b"g", END, 0, 0], [*b"h", END, 0, 0]]
    assert [batch.rows[0, 0].tolist() for batch, _ in found] == expected
    assert not any("position_ids" in batch.inputs() for batch, _ in found)
    assert [next(data.batches(1, position))[0].rows[0, 0].tolist() for _, position in found[:3]] == expected[1:]


def test_positions_are_left_out_without_a_boundary(tmp_path, encoder):
    batches = Dataset(write(tmp_path / "a.txt", "x" * 20), encoder, 8).batches(2)
    assert set(next(batches)[0].inputs()) == {"input_ids", "labels"}
    assert set(next(batches)[0].inputs()) == {"input_ids", "labels", "position_ids"}


def test_a_prompt_stays_with_its_reply(tmp_path, encoder):
    path = write(tmp_path / "a.jsonl", [{"prompt": "ab", "completion": "c"}] * 2)
    row = [[*b"abc", END, 0, 0], [-100, -100, *b"c", END, -100, -100], [0, 1, 2, 3, 0, 1]]
    assert one_pass(path, encoder, 6).tolist() == [row, row]


def test_a_record_longer_than_a_row_is_cut_with_a_warning(tmp_path, encoder):
    path = write(tmp_path / "a.jsonl", [{"prompt": "p" * 17, "completion": "reply"}])
    with pytest.warns(UserWarning, match="line 1 has 23 tokens"):
        ((_, labels, _),) = one_pass(path, encoder, 8).tolist()
    assert labels == [-100, *b"reply", END, -100]


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (None, ["yes<|end|>", " Là. <|end|>"]),
        ("{% for m in messages %}[{{ m.role }}]{{ m.content | trim }}[/]{% endfor %}", ["yes[/]", "Là.[/]"]),
        (  # earlier turns are written otherwise than the last, as by Qwen3
            "{% for m in messages %}<{{ m.role }}>{{ '<think/>' if loop.last }}{{ m.content }}</>{% endfor %}",
            ["yes</>", " Là. </>"],
        ),
    ],
)
def test_only_replies_are_learnt(tmp_path, encoder, template, replies):
    encoder.tokenizer.chat_template = template
    assert learnt(write(tmp_path / "a.jsonl", [{"messages": CHAT}]), encoder) == replies
    assert learnt(write(tmp_path / "b.jsonl", [{"prompt": CHAT[:4], "completion": CHAT[4:]}]), encoder) == replies[1:]


SAVED = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "utf-32 without a mark": lambda text: text.encode("utf-32-be"),
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(keepends=True)),
    "blank lines": lambda text: f"\n \n{text}\n\t\n".replace("}\n", "}\n\n").encode(),
    "no last newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", JSON_LINES), ("a", JSON_LINES), ("a.txt", PROSE)])
def test_files_read_as_the_clean_one(tmp_path, encoder, saved, name, text):
    clean = write(tmp_path / ("clean.txt" if text is PROSE else "clean.jsonl"), text)
    variant = write(tmp_path / name, SAVED[saved](text))
    np.testing.assert_array_equal(one_pass(variant, encoder, 128), one_pass(clean, encoder, 128))


def test_a_folder_is_its_data_files_in_name_order(tmp_path, encoder):
    files = {"b/c.jsonl.gz": gzip.compress(b'{"text": "-two"}'), "a.TXT": "-one", "README.md": "no", ".d/e.txt": "no"}
    for name, content in files.items():
        write(tmp_path / name, content)
    assert learnt(tmp_path, encoder) == ["one<|end|>", "two<|end|>"]
    assert Dataset(tmp_path, encoder, 8).left_out == [tmp_path / "README.md"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"txt": "a"}', 'this one has "txt"'),
        (b'{"text": null}', "must be a string"),
        (b'[{"text": "a"}]', "one JSON object"),
        (b'{"completion": "a"}', '"prompt" must be a string'),
        (b'{"messages": [{"role": "Assistant", "content": "a"}]}', "Did you mean 'assistant'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "nothing to learn"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_record_is_named(tmp_path, encoder, line, cause):
    path = write(tmp_path / "a.jsonl", b'{"text": "enough for a row"}\r\n\r\n' + line)
    with pytest.raises(EquishardError, match=f"a.jsonl, line 3: .*{cause}"):
        Dataset(path, encoder, 8).check(8)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"\xef\xbb\xbf\n \n", "is empty"),
        ("a.txt", b"short", "too short: it has 6 tokens"),
        ("a.txt.gz", gzip.compress(b"some text" * 500, mtime=0)[:-12], "cut short"),
        ("a.xlsx", b"PK", "CSV UTF-8"),
        ("a.txt", None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_data_is_refused(tmp_path, encoder, name, content, cause):
    if content is not None:
        write(tmp_path / name, content)
    with pytest.raises(EquishardError, match=cause):
        Dataset(tmp_path / name, encoder, 8).check(8)


@pytest.mark.filterwarnings("ignore:.*more than a row")
@pytest.mark.parametrize("seed", range(6))
def test_the_stream_goes_on_from_any_position(tmp_path, encoder, monkeypatch, seed):
    monkeypatch.setattr(text_files, "PIECE", 16)
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(["a", "bc", "def"], k=rng.randint(1, most)))

    pairs = [{"prompt": words(6), "completion": words(3)} for _ in range(5)]
    write(tmp_path / "a.jsonl", rng.sample(pairs + [{"text": words(9)} for _ in range(5)], 10))
    write(tmp_path / "b.txt", words(50))
    data, rows = Dataset(tmp_path, encoder, rng.randint(2, 20), seed if seed % 2 else None), rng.randint(1, 3)
    whole = list(itertools.takewhile(lambda found: found[1].epoch < 2, data.batches(rows)))
    assert len(whole) > 4
    for (_, position), (batch, after) in itertools.pairwise(whole):
        again, again_after = next(data.batches(rows, position))
        assert (again.rows.tolist(), again_after) == (batch.rows.tolist(), after)


def test_changed_data_does_not_resume(tmp_path, encoder):
    texts = [{"text": f"record {number}"} for number in range(9)]
    path = write(tmp_path / "a.jsonl", texts)
    (_, position), (expected, _) = itertools.islice(Dataset(path, encoder, 8).batches(2), 2)
    write(path, texts[:-1])
    assert next(Dataset(path, encoder, 8).batches(2, position))[0].rows.tolist() == expected.rows.tolist()
    for changed in texts[1:], texts[:1]:
        with pytest.raises(EquishardError, match="no longer begins"):
            next(Dataset(write(path, changed), encoder, 8).batches(2, position))


def test_shuffling_keeps_every_record(tmp_path, encoder):
    path = write(tmp_path / "a.jsonl", [{"text": f"{number:03}"} for number in range(40)])
    plain, one, again, other = (one_pass(path, encoder, 4, seed).tolist() for seed in (None, 1, 1, 2))
    assert plain != one == again != other
    assert sorted(one) == plain


@pytest.mark.parametrize("kind", ["ByteLevel", "Prepend"])
def test_a_long_text_is_tokenised_as_if_whole(tmp_path, monkeypatch, kind):
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    text, inner = topics["types"].strip()[:8000].strip(), Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "ByteLevel" else pre_tokenizers.Metaspace()
    if kind == "Prepend":  # as Llama 2
        inner.normalizer = normalizers.Prepend("▁")
    inner.train_from_iterator([text], trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>", "</s>"]))
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    encoder = Encoder(PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>"))
    monkeypatch.setattr(text_files, "PIECE", 200)
    expected = [*inner.encode(text).ids, 1]
    ((ids, _, positions),) = one_pass(write(tmp_path / "a.txt", text), encoder, len(expected)).tolist()
    assert (ids, positions) == (expected, list(range(len(expected))))


@pytest.mark.parametrize(
    "line", ["no line ever ends here ", '{"text": "' + "word " * 200 + '"}\n'], ids=["txt", "json"]
)
def test_memory_does_not_grow_with_the_file(tmp_path, line):
    path = write(tmp_path / "a.gz", gzip.compress(line.encode() * (8_000_000 // len(line)), 1))
    tracemalloc.start()
    try:
        assert sum(len(record.text) for record in reading.read_records([path])) > 7_800_000
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()
