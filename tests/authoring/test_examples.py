import runpy
from pathlib import Path

import jax

ROOT = Path(__file__).parents[2]
SPEC_ONLY = ROOT / "examples" / "spec_only"


def test_a_model_is_added_by_a_spec_alone(spec_command):
    spec, golden = SPEC_ONLY / "bart.toml", SPEC_ONLY / "bart.json"
    assert "No shipped spec serves" in spec_command("verify", golden).err
    checked = spec_command("check", spec, golden)
    assert (checked.status, checked.err) == (0, "")
    assert spec_command("verify", golden, "--spec", spec).status == 0


def test_an_invented_architecture_matches_its_pytorch_code(spec_command):
    spec, golden = (ROOT / "examples" / "new_mathematics" / name for name in ("echo.toml", "echo.json"))
    checked = spec_command("check", spec, golden)
    assert (checked.status, checked.err) == (0, "")
    assert checked.out.replace(str(spec), spec.name) in (ROOT / "docs/guides/add-a-model.md").read_text()
    assert "It matches echo.py" in spec_command("verify", golden, "--spec", spec).out


def test_a_flax_model_runs_from_a_pytree_and_from_orbax(capsys):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # Optax and Flax rely on both.
        example = runpy.run_path(str(ROOT / "examples" / "flax_model" / "train.py"), run_name="__main__")
    assert capsys.readouterr().out.count(example["TEXT"].decode()) == 2
