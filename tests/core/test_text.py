import gzip

import pytest

from equishard import EquishardError
from equishard.checkpoint.files import read_json
from equishard.settings_file import read_settings
from equishard.text import read_lines, read_text


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["no mark", "mark"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_reads_the_same(tmp_path, encoding, mark, pack):
    path = tmp_path / "a.json"
    path.write_bytes(pack(f'{mark}{{"a":\r\n"naïve 日本 😀"}}'.encode(encoding)))
    assert list(read_lines(path, 100)) == [(1, '{"a":\n'), (2, '"naïve 日本 😀"}')]
    assert read_json(path) == read_settings(path) == {"a": "naïve 日本 😀"}


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("café\n".encode("cp1252"), id="cp1252"),
        pytest.param("日本語\n".encode("shift-jis"), id="shift-jis"),
        pytest.param("Привет\n".encode("utf-16-le"), id="utf-16 that is also valid ASCII"),
        pytest.param("一二三\n".encode("utf-16-le"), id="utf-16 that looks big-endian"),
        pytest.param("一二三\n".encode("utf-16-be"), id="utf-16 that looks little-endian"),
        pytest.param("日本\n".encode("utf-32-le"), id="utf-32 without a mark or ASCII"),
        pytest.param("text".encode("utf-16")[:-1], id="half a character"),
        pytest.param(b"PK\x03\x04\x14\x00\x00\x00", id="zip"),
    ],
)
def test_anything_else_names_the_file_and_a_remedy(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(EquishardError, match=r"a\.txt, line .* as UTF-8"):
        read_text(tmp_path / "a.txt", 1)


def test_the_size_limit_holds_after_decompression(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"a" * 2**21))
    with pytest.raises(EquishardError, match="larger than 1 MiB"):
        read_text(tmp_path / "a.gz", 1)


def test_a_nul_in_utf8_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("first\nsecond\0")
    with pytest.raises(EquishardError, match=r"line 2: .*NUL character"):
        read_text(tmp_path / "a.txt", 1)
