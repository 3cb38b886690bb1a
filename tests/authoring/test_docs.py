import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("example", ["spec_only/bart.toml", "new_mathematics/echo.toml"])
def test_the_tutorial_ends_with_the_example_spec(example):
    shown = "".join(re.findall(r"```toml\n(.*?)```", (ROOT / "docs/guides/add-a-model.md").read_text(), re.DOTALL))
    written = [line for line in (ROOT / "examples" / example).read_text().splitlines() if not line.startswith("#")]
    assert [line for line in written if line not in shown] == []


@pytest.mark.parametrize("page", ["spec-reference.md", "models.md"])
def test_generated_docs_are_current(page):
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    path = ROOT / "docs/reference" / page
    assert path.read_text("utf-8") == generator["render"](path), "Run `python docs/generate.py`."
