"""The manual's code runs, its links lead somewhere, and its tables say what the code does."""

import dataclasses
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from equishard import Plan, rules
from equishard.backends import torch as backend

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "papers" / "README.md",
    *sorted((ROOT / "docs").glob("*.md")),
]


def text(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.DOTALL)


def execute(code, folder):
    previous = os.getcwd()
    os.chdir(folder)
    try:
        exec(code, {"__name__": "__main__"})
    finally:
        os.chdir(previous)


@pytest.mark.parametrize(
    "page", ["interface", "batches", "idioms", "checkpoints", "checkpoint-format", "deepspeed", "kernels"]
)
def test_examples_run(page, tmp_path):
    assert blocks(f"docs/{page}.md")
    for code in blocks(f"docs/{page}.md"):
        execute(code, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["trainers", "experts", "pipelines", "long-context"])
def test_examples_run_on_two_ranks(ranks, tmp_path, page):
    for code in blocks(f"docs/{page}.md"):
        ranks.run(2, execute, code, tmp_path)


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_example_trains_and_saves(ranks, tmp_path):
    ranks.run(2, execute, *blocks("README.md"), tmp_path)
    assert len(list((tmp_path / "runs" / "step-1").rglob("*.safetensors"))) == 2


@pytest.mark.hub
@pytest.mark.slow
def test_the_qlora_example_trains_and_merges(ranks, tmp_path):
    ranks.run(2, execute, *blocks("docs/quantized.md"), tmp_path)
    assert (tmp_path / "runs/merged/model.safetensors").stat().st_size < 2.1 * 135e6


@pytest.mark.hub
@pytest.mark.slow
def test_the_t5_example_translates(ranks, tmp_path):
    (code,) = blocks("docs/models.md")
    assert "assert answer ==" in code
    ranks.run(2, execute, code, tmp_path)


@pytest.mark.hub
@pytest.mark.slow
def test_the_readmes_commands(tmp_path):
    (tmp_path / "README.md").write_text(text("README.md"), "utf-8")
    for command in blocks("README.md", "sh")[1].splitlines():
        subprocess.run([sys.executable, "-m", *shlex.split(command)], cwd=tmp_path, check=True)


def test_every_public_name_is_documented():
    names = [*backend.__all__, *backend.collectives.__all__, *(field.name for field in dataclasses.fields(Plan))]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", text("docs/interface.md"))] == []
    assert [style for style in rules.STYLES if f"`{style}`" not in text("docs/models.md")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []
