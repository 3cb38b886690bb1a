"""Generate the files that follow from the public API. Run `python -m docs.generate_api`; a test says when to."""

from pathlib import Path

from docs.generate_api.keywords import keywords_module
from docs.generate_api.option_tables import with_flag_tables
from docs.generate_api.python_reference import python_reference

ROOT = Path(__file__).parents[2]


def generated_files() -> dict[Path, str]:
    keywords, cli = ROOT / "tomlm/options/keywords.py", ROOT / "docs/reference/cli.md"
    return {
        keywords: keywords_module(keywords),
        cli: with_flag_tables(cli.read_text("utf-8")),
        ROOT / "docs/reference/python.md": python_reference(),
    }
