"""What the manual quotes from the source is still there, word for word."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_readmes_specs_are_shipped_ones():
    blocks = re.findall(r"^```toml\n(.*?)^```$", (ROOT / "README.md").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    spec, equations = blocks
    assert spec == (ROOT / "model_specs/qwen3.toml").read_text("utf-8")
    assert equations in (ROOT / "model_specs/parts/mamba_mixer.toml").read_text("utf-8")


def test_troubleshooting_quotes_real_messages():
    page = (ROOT / "docs/guides/troubleshooting.md").read_text("utf-8")
    quotes = re.findall(r"^\| (?:\d{3}, )?`([^`]* [^`]*)`", page, re.MULTILINE)
    files = (file for folder in ("tomlm", "core", "compiler", "runtime") for file in (ROOT / folder).rglob("*.py"))
    # Parsing joins a message that is written over several lines.
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    assert quotes
    assert [quote for quote in quotes if not all(part.strip() in strings for part in quote.split("…"))] == []
