"""Which of a folder's files are read."""

import pytest

from equishard import EquishardError
from equishard.research.data.files import find_files

BESIDE = "README.md LICENSE.txt LICENSE-MIT.md requirements.txt requirements-dev.txt config.json __MACOSX/train.txt"
LAYOUTS = {  # the files of "train", those that are evaluated on, and any others
    "names": ("train.{}", "validation.{}", "test.{}"),
    "other words": ("my_training_1.{} my_training_2.{}", "my-dev.{}", "evaluation.{} constraint.{}"),
    "only test": ("train0.{}", "test0.{}", "contest.{}"),
    "subfolders": ("train/a.{} train/test_cases.{}", "val/a.{}", "test/a.{}"),
    "shards": ("data/train-00000-of-00001.{}", "data/test-00000-of-00001.{}", "data/train_more-00000-of-00001.{}"),
}


def chosen(folder, names, **settings):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("text")
    return " ".join(file.relative_to(folder).as_posix() for file in find_files(folder, **settings)[0])


@pytest.mark.parametrize("ending", ["jsonl", "json.gz", "txt", "md", "csv", "tsv.xz", "parquet.gzip", "arrow"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_is_read_by_split(tmp_path, layout, ending):
    train, held_out, others = (names.replace("{}", ending) for names in LAYOUTS[layout])
    assert chosen(tmp_path, f"{train} {held_out} {others} {BESIDE}") == train
    assert chosen(tmp_path, "", held_out=True) == held_out
    assert set(chosen(tmp_path, "", split="all").split()) == set(f"{train} {held_out} {others}".split())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["names", "other words", "only test", "subfolders", "shards"])
def test_splits_are_those_of_datasets(tmp_path, layout):
    from datasets.data_files import DataFilesDict, get_data_patterns

    chosen(tmp_path, " ".join(LAYOUTS[layout]).replace("{}", "jsonl"))
    for split, files in DataFilesDict.from_patterns(get_data_patterns(str(tmp_path)), str(tmp_path)).items():
        assert list(map(str, find_files(tmp_path, str(split))[0])) == sorted(files)


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (f"a.txt license_plates.txt {BESIDE}", "a.txt license_plates.txt"),
        ("chats.jsonl test.jsonl", "chats.jsonl"),
        ("test.jsonl", "test.jsonl"),
        ("a.parquet b.parquet notes.txt", "a.parquet b.parquet"),
        ("train.csv train.jsonl train.parquet", "train.parquet"),
        ("a.txt metadata.csv", "a.txt"),
    ],
)
def test_only_the_data_is_read(tmp_path, names, read):
    assert chosen(tmp_path, names) == read


@pytest.mark.parametrize(
    ("names", "split"),
    [("validation.txt test.txt", "test"), ("data/a-00000-of-00001.pq data/b_c-00000-of-00001.pq", "b_c")],
)
def test_several_splits_without_train_need_a_name(tmp_path, names, split):
    with pytest.raises(EquishardError, match=f"no split 'train'. Name one with --split: .*{split}"):
        chosen(tmp_path, names)
    assert chosen(tmp_path, "", split=split) == names.split()[1]
