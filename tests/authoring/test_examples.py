import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SPEC_ONLY = ROOT / "examples" / "spec_only"


def test_a_model_is_added_by_a_spec_alone(spec_command):
    spec, golden = SPEC_ONLY / "bart.toml", SPEC_ONLY / "bart.json"
    assert "No shipped spec serves" in spec_command("verify", golden).err
    checked = spec_command("check", spec, golden)
    assert (checked.status, checked.err) == (0, "")
    assert spec_command("verify", golden, "--spec", spec).status == 0


def test_a_flax_model_runs_from_a_pytree_and_from_orbax(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "flax_model" / "train.py"), run_name="__main__")
    assert capsys.readouterr().out.count(example["TEXT"].decode()) == 2


def test_the_tutorial_ends_with_the_example_spec():
    shown = "".join(re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "add-a-model.md").read_text(), re.DOTALL))
    written = [line for line in (SPEC_ONLY / "bart.toml").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in written if line not in shown] == []


@pytest.mark.parametrize("page", ["spec-reference.md", "models.md"])
def test_generated_docs_are_current(page):
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    path = ROOT / "docs" / page
    assert path.read_text("utf-8") == generator["render"](path), "Run `python docs/generate.py`."
