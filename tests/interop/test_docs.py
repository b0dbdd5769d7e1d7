import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "interop.md").read_text("utf-8")


@pytest.mark.slow
def test_the_examples_run_in_a_new_process():
    subprocess.run([sys.executable, "-c", "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))], check=True)
