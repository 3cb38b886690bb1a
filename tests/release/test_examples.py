"""The release's examples stand in for programs that users wrote against it."""

import json
import runpy
import sys

import jax
import pytest

from tests.loading.test_lora import write_adapter
from tests.support_text import tiny_text_checkpoint
from tomlm.authoring import check_golden


@pytest.fixture
def run(release, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(release / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_python_api(run):
    output = run("python_api.py", tiny_text_checkpoint())
    assert all(heading in output for heading in ("Chat:", "Stream:", "Generate:", "Score: -", "Error:"))


def test_structured_output(run):
    assert run("structured_output.py", tiny_text_checkpoint()).endswith(("Yes\n", "No\n"))


def test_speculative(run):
    assert run("speculative.py", tiny_text_checkpoint()).endswith("The tokens are the same.\n")


def test_decide(run):
    first = run("decide.py", tiny_text_checkpoint(max_position_embeddings=2048)).splitlines()[0]
    assert json.loads(first).keys() == {"team", "refund", "products"}


def test_lora(run, tmp_path):
    write_adapter(tmp_path, tiny_text_checkpoint(), ["o_proj"], lora_alpha=64)
    base, adapted = (line.split(": ", 1)[1] for line in run("lora.py", tiny_text_checkpoint(), tmp_path).splitlines())
    assert base != adapted


def test_spec_only(release):
    folder = release / "examples" / "spec_only"
    assert check_golden(folder / "bart.json", folder / "bart.toml") < 1e-3


@pytest.mark.full
def test_flax_model(run):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # Optax and Flax rely on both.
        output = run("flax_model/train.py")
    from_pytree, from_orbax = (line.split(":", 1)[1].strip() for line in output.splitlines()[-2:])
    assert from_pytree == from_orbax
