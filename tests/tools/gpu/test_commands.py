"""The commands that take --target, run as a user runs them: with the CUDA build, no card, and no variable set."""

import json
import os
import subprocess
import sys

import pytest

from tests.tools.gpu.programs import LAUNCHES_OUTSIDE_LAYERS, full, real_config
from tomlm.core.kernels.cuda.targets import TARGETS

pytestmark = pytest.mark.cuda
MIB = 2**20


@pytest.fixture
def tomlm(tmp_path):
    """Runs a command that must succeed with no traceback, and gives its output."""
    settings = ("JAX_", "XLA_", "TOMLM_", "CUDA_", "TRITON_", "TF_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    environment["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def run(*arguments):
        command = [sys.executable, "-m", "tomlm", *map(str, arguments)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        assert "falls back to xla" not in done.stderr
        assert "plain XLA" not in done.stderr
        return done.stdout

    return run


def written(folder, name, **changes):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(real_config(name, **changes)))
    return folder


def explained(tomlm, model, target, *options):
    return json.loads(tomlm("spec", "explain", model, *options, "--target", target, "--json"))["target"]


def assert_one_graph(step):
    assert (step["graphs"], step["launches_outside_graphs"]) == (1, 0)
    assert step["aliased_bytes"] >= step["cache_bytes"]


@pytest.mark.parametrize(
    ("target", "layers"), [("h100", 1), full("l4", 36), full("rtx3090", 2), full("rtx5090", 2), full("b200", 2)]
)
def test_qwen3_8b_in_int4_is_one_graph_with_nothing_unpacked(tomlm, tmp_path, target, layers):
    model = written(tmp_path / "model", "qwen3-8b", num_hidden_layers=layers)
    report = explained(tomlm, model, target, "--quantize", "int4", "--max-step-tokens", 32)
    assert report["fits"]
    assert_one_graph(report["decode"])
    assert report["decode"]["launches"] <= 16 * layers + LAUNCHES_OUTSIDE_LAYERS
    assert report["decode"]["scratch_bytes"] < 32 * MIB, "the smallest matrix would take that much unpacked"


@pytest.mark.full
@pytest.mark.parametrize("target", ["rtx3090", "l4", "rtx5090", "b200"])
def test_gpt_oss_20b_is_one_graph(tomlm, tmp_path, target):
    model = written(tmp_path / "model", "gpt-oss-20b", num_hidden_layers=2)
    report = explained(tomlm, model, target, "--max-step-tokens", 32)
    assert report["fits"]
    assert_one_graph(report["decode"])
    assert report["decode"]["scratch_bytes"] < 64 * MIB


@pytest.mark.full
def test_a_qwen3_5_prefill_is_one_graph(tomlm, tmp_path):
    model = written(tmp_path / "model", "qwen3.5-9b", num_hidden_layers=2, full_attention_interval=2)
    assert_one_graph(explained(tomlm, model, "rtx3090")["prefill"])


def test_an_artifact_records_its_card_and_its_checks(tomlm, tmp_path):
    target = "rtx5090"
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 256}
    model = written(tmp_path / "model", "qwen3-8b", **sizes, num_attention_heads=2, num_key_value_heads=1)
    options = ["--random-weights", "--quantize", "int4", "--max-step-tokens", 32, "--max-sequences", 8]
    tomlm("compile", model, *options, "--target", target, "-o", tmp_path / "artifact")
    kernels = json.loads((tmp_path / "artifact/manifest.json").read_text())["kernels"]
    assert "triton" in kernels["name"]
    assert kernels["card"]["device_kind"] == TARGETS[target].device_kind
    assert kernels["trials"]
