"""The examples of the two pages on equivalence run as they are printed."""

import importlib
import re
from pathlib import Path

import pytest

from tests.sampling import slow

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Code as a module that new ranks can import too."""
    monkeypatch.syspath_prepend(tmp_path)

    def module(name, code):
        (tmp_path / f"{name}.py").write_text(code)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return module


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.equivalence
@pytest.mark.slow
def test_the_new_technique_passes_and_its_mistake_is_placed(load):
    code, (message,) = "".join(blocks("new-technique.md", "python")), blocks("new-technique.md", "text")
    load("technique", code).main()
    mistaken = load("mistaken_technique", code.replace("collectives.all_gather(", "collectives.gather("))
    with pytest.raises(AssertionError, match=re.escape(message.strip())):
        mistaken.main()


@pytest.mark.equivalence
@pytest.mark.parametrize("index", [0, slow(1)])
def test_equivalence_page(load, capsys, index):
    load(f"equivalence_example_{index}", blocks("equivalence.md", "python")[index]).main()
    assert re.search(r"^torch .* equal$", capsys.readouterr().out, re.MULTILINE)
