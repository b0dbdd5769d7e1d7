"""The manual's code runs, its links lead somewhere, and its tables say what the code does."""

import ast
import dataclasses
import importlib
import inspect
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from equishard import Plan, rules

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "papers" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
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
    "page", ["optimizers", "batches", "idioms", "checkpoints", "checkpoint-format", "deepspeed", "kernels"]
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


@pytest.mark.parametrize("page", ["fine-tune", "own-model", "new-technique"])
def test_a_tutorial_shows_its_whole_file(page):
    _docstring, *statements = ast.parse(text(f"examples/{page.replace('-', '_')}.py")).body
    assert list(map(ast.dump, statements)) == list(map(ast.dump, ast.parse("".join(blocks(f"docs/{page}.md"))).body))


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


@pytest.mark.parametrize("module", re.findall(r"^::: (\S+)", "".join(map(text, ROOT.glob("docs/api/*.md"))), re.M))
def test_every_public_function_has_its_arguments_and_an_example(module):
    loaded = importlib.import_module(module)
    for function in filter(inspect.isfunction, (getattr(loaded, name) for name in loaded.__all__)):
        arguments, _, example = inspect.getdoc(function).partition("Args:")[2].partition("Example:")
        example = example or inspect.getdoc(function).partition("Example:")[2]
        named = re.findall(r"\w+", " ".join(re.findall(r"^    (\S[^:\n]*):", arguments, re.M)))
        assert {name for name in inspect.signature(function).parameters if name[0] != "_"} <= set(named), function
        assert function.__name__ in ast.unparse(ast.parse(textwrap.dedent(example))), function


def test_every_field_of_a_plan_and_every_style_is_documented():
    assert [field.name for field in dataclasses.fields(Plan) if f" {field.name}: " not in Plan.__doc__] == []
    assert [style for style in rules.STYLES if f"`{style}`" not in text("docs/models.md")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", text(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []
