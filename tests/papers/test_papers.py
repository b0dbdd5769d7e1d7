"""The scripts run in full. All but one share the test run's ranks, which spares them their start."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from equishard.papers import claims, zero
from tests.sampling import slow_except

README = Path(claims.__file__).with_name("README.md")


def rows(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def check(name, output, folder):
    table = rows(output)[1:]
    assert sum(row[3:] == ["measured", "holds"] for row in table) >= 3
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    shown = [[row[0], *row[3:]] for row in rows(README.read_text(encoding="utf-8"))]
    assert [row[0] for row in table if [row[0], *row[3:]] not in shown] == [], "papers/README.md is out of date"


@pytest.mark.parametrize(
    "name", slow_except(["zero", "mics", "megatron", "fpdt", "gshard", "pipelines", "ring", "qlora"], "zero")
)
def test_claims_hold(name, ranks, tmp_path, capsys):
    script = importlib.import_module(f"equishard.papers.{name}")
    status, output = claims.run(name, script.reproduce, ["--out", str(tmp_path)], ranks), capsys.readouterr().out
    assert status == 0, output
    check(name, output, tmp_path)


@pytest.mark.slow
def test_ulysses_as_a_command(tmp_path):
    command = [sys.executable, "-m", "equishard.papers.ulysses"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    check("ulysses", done.stdout, tmp_path / "runs" / "papers")


def never_free_gathered_weights():
    from equishard.backends.torch.zero.bucket import Bucket

    Bucket.free = lambda self: None


@pytest.mark.slow
def test_a_broken_stage_3_fails_its_claim(ranks, tmp_path, capsys):
    try:
        ranks.run(2, never_free_gathered_weights)
        status = claims.run("zero", zero.reproduce, ["--out", str(tmp_path)], ranks)
    finally:
        ranks.close(2)
    failed = [row[0] for row in rows(capsys.readouterr().out) if row[4] == "FAILS"]
    assert status == 1
    assert failed == ["Stage 3: bytes per parameter, N = 2 / 4", "The cost model gives these bytes exactly"]


def test_a_folder_that_cannot_be_made_is_refused_before_any_work(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert claims.run("zero", zero.reproduce, ["--out", str(tmp_path / "file")]) == 2
    assert "Cannot make the folder" in capsys.readouterr().err
