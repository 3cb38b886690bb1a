import re
import runpy
from pathlib import Path

import pytest

from tomlm.compiler.layers.equations import functions  # noqa: F401 - Importing it registers the built-ins.
from tomlm.compiler.layers.equations.terms import BUILTINS

ROOT = Path(__file__).parents[2]
INTERNALS = [ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/internals/*.md"))]
SOURCE_PATH = re.compile(r"[\w.-]+/[\w./-]*|[\w-]+\.(py|cc|h|toml|txt)")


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


@pytest.mark.parametrize("page", INTERNALS, ids=lambda page: page.name)
def test_source_paths_exist(page):
    """A path starts at the repository's root, or in a folder that the page names or names a file in."""
    spans = re.findall(r"`([^`\n]+)`", page.read_text("utf-8"))
    paths = [word for span in spans for word in span.split() if SOURCE_PATH.fullmatch(word)]
    assert paths
    starts = [ROOT, *(ROOT / path for path in paths if path.endswith("/"))]
    folders = {start / path.rpartition("/")[0] for start in starts for path in paths}
    assert [path for path in paths if not any((each / path).exists() for each in (*starts, *folders))] == []


def test_the_examples_of_extending_are_quoted_from_the_source():
    """Each begins with a comment that names its file, and may leave lines out."""
    page = (ROOT / "docs/internals/extending.md").read_text("utf-8")
    quotations = re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL)
    assert len(quotations) == page.count("```python")
    for path, quoted in quotations:
        source = {line.strip() for line in (ROOT / path).read_text("utf-8").splitlines()}
        assert [line for line in quoted.splitlines() if line.strip() not in source] == [], path


def test_every_built_in_is_documented():
    documented = re.findall(r"`(\w+)[(`]", (ROOT / "docs/reference/equations.md").read_text("utf-8"))
    assert sorted(BUILTINS.keys() - set(documented)) == []
