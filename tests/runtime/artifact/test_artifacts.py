import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import tomlm
from tests.support import golden, tiny_checkpoint, tiny_compiled
from tests.support_text import open_frontend, tiny_text_checkpoint
from tomlm import TomlmError
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.runtime.artifact import Artifact, folder, weights

FIXTURES = Path(__file__).parent / "fixtures" / "format1"
SMALL = {"max_step_tokens": 8, "max_sequences": 1}
HELLO = [{"role": "user", "content": "Hello"}]


def save(source, destination, **options):
    save_artifact(source, destination, LoadOptions.parse(**SMALL | options), lambda *stage: None)
    return destination


def run(source, prompt=HELLO, **options):
    with tomlm.load(source, **{"kv_memory": "1MiB"} | options) as model:
        return model.generate(prompt, max_new_tokens=12, ignore_eos=True, logprobs=True)[0]


def rewrite(artifact, name, change):
    """Edit a file, and mend its hash, as another release or a stranger could."""
    old = (artifact / name).read_bytes()
    (artifact / name).write_bytes(new := change(old))
    sums = artifact / "SHA256SUMS"
    before, after = (f"{hashlib.sha256(data).hexdigest()}  {name}\n" for data in (old, new))
    sums.write_text(sums.read_text().replace(before, after))


def assert_same(one, other):
    assert (one.prompt_ids, one.token_ids, one.text) == (other.prompt_ids, other.token_ids, other.text)
    assert one.prompt_logprobs == pytest.approx(other.prompt_logprobs, abs=1e-4)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(tiny_text_checkpoint(), tmp_path_factory.mktemp("artifacts") / "mödel one")


@pytest.fixture(scope="module")
def expected():
    return run(tiny_text_checkpoint(), **SMALL)


@pytest.fixture
def artifact(original, tmp_path):
    return shutil.copytree(original, tmp_path / "artifact")


def test_an_artifact_runs_in_a_new_process_without_compiler_specs_or_checkpoint(tmp_path, expected):
    checkpoint = shutil.copytree(tiny_text_checkpoint(), tmp_path / "checkpoint")
    save(checkpoint, tmp_path / "artifact")
    shutil.rmtree(checkpoint)
    left_out = shutil.ignore_patterns("compiler", "model_specs", "__pycache__")
    for part in reversed(list(tomlm.__path__)):
        shutil.copytree(part, tmp_path / "site" / "tomlm", ignore=left_out, dirs_exist_ok=True)
    script = """
import json, sys
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
import tomlm
model = tomlm.load("artifact", kv_memory="3MiB")
print(json.dumps(model.chat(json.loads(sys.argv[1]), max_new_tokens=12, ignore_eos=True, logprobs=True).to_dict()))
assert "flax" not in sys.modules
tomlm.load("artifact", relower=True)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    command = [sys.executable, "-c", script, json.dumps(HELLO)]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert "this installation has no compiler" in result.stderr, result.stderr
    assert_same(tomlm.Completion(**json.loads(result.stdout)), expected)


@pytest.mark.parametrize(
    "name", ["gpt_oss", *(pytest.param(name, marks=pytest.mark.full) for name in ("deepseek_v3", "qwen3_next", "gpt2"))]
)
def test_stored_functions_match_transformers(name, tmp_path, caplog):
    reference = golden(name)
    with caplog.at_level("INFO", "tomlm"):
        completion = run(save(tiny_checkpoint(name), tmp_path / name), reference.prompt_ids)
    assert "lowered again" not in caplog.text
    assert completion.token_ids == list(reference.greedy_ids)
    assert completion.prompt_logprobs == pytest.approx(reference.prompt_logprobs, abs=1e-3)


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"quantize": "fp8", "dtype": "bfloat16"}])
def test_weights_come_back_bit_for_bit_and_orbax_reads_them(options, tmp_path, monkeypatch):
    compiled = tiny_compiled(**options)
    monkeypatch.setattr(weights, "PART_BYTES", compiled.manifest.weight_bytes // 2)
    with folder.writing(tmp_path / "artifact") as draft:
        weights.write_weights(draft, compiled, lambda done, total: None)
    stored = weights.StoredWeights(
        tmp_path / "artifact", folder.verified_files(tmp_path / "artifact"), compiled.manifest.weights
    )
    for name in compiled.manifest.weights:
        back, written = (
            jax.tree.map(lambda a: (a.dtype, a.tobytes()), read(name)) for read in (stored, compiled.read_weight)
        )
        assert back == written
    parts = sorted((tmp_path / "artifact" / "weights").iterdir())
    assert len(parts) > 1
    assert {name for part in parts for name in ocp.PyTreeCheckpointer().restore(part)} == set(compiled.manifest.weights)


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("build.json", jax.__version__, "0.1.0", "compiled with jax 0.1.0"),
        ("manifest.json", '"platform": "cpu"', '"platform": "cuda"', "compiled for cuda"),
        ("manifest.json", '"version": ', '"version": 9', "kernels, which can't run here"),
    ],
)
def test_an_artifact_from_elsewhere_is_lowered_again(artifact, expected, caplog, name, old, new, reason):
    rewrite(artifact, name, lambda data: data.replace(old.encode(), new.encode()))
    for program in (artifact / "functions").iterdir():
        rewrite(artifact, f"functions/{program.name}", lambda data: data[::-1])
    with caplog.at_level("INFO", "tomlm"):
        assert_same(run(artifact), expected)
    assert reason in caplog.text


def test_only_a_changed_option_lowers_again(original, caplog):
    with caplog.at_level("INFO", "tomlm"):
        tomlm.load(original, dtype="float32", tp=1, kv_memory="1MiB", **SMALL)
        assert "lowered again" not in caplog.text
        assert open_frontend(original, max_context=48, kv_memory="1MiB").manifest.max_context == 48
    with pytest.raises(TomlmError, match="Leave out spec"):
        tomlm.load(original, spec="llama")


def test_no_file_tells_a_path_of_this_machine(original):
    everything = b"".join(path.read_bytes() for path in original.rglob("*") if path.is_file())
    assert not any(
        os.fsencode(path) in everything for path in (Path(tomlm.__file__).parent, original.parent, sys.prefix)
    )


def test_relower_never_opens_the_functions(artifact, expected):
    shutil.rmtree(artifact / "functions")
    with pytest.raises(TomlmError, match=r"stablehlo is missing"):
        run(artifact)
    assert_same(run(artifact, relower=True), expected)


def test_every_file_is_checked(artifact):
    names = [path for path in artifact.rglob("*") if path.is_file()]
    for path in {path.parent.parent.parent.name + path.suffix + path.name[:4]: path for path in names}.values():
        whole = path.read_bytes()
        path.write_bytes(whole + b" " if path.name != "SHA256SUMS" else b"x" + whole)
        with pytest.raises(TomlmError, match=f"{path.name} (was changed|is damaged)"):
            Artifact(artifact)
        path.unlink()
        with pytest.raises(TomlmError, match=f"{path.name} is missing"):
            tomlm.load(artifact)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "in format 3"),
        ("manifest.json", lambda data: data.replace(b'"vocab_size"', b'"words"'), "manifest.json: "),
        ("manifest.json", lambda data: data.replace(b'"encoding": "plain"', b'"encoding": "int8"'), "no valid form"),
        ("build.json", lambda data: data.replace(b'"kv_memory": null', b'"kv_memory": -1'), "kv_memory"),
        ("build.json", lambda data: data.replace(b'"max_sequences"', b'"turbo"'), "turbo"),
        ("plan.json", lambda data: b"{}", "plan is not valid"),
        ("SHA256SUMS", lambda data: data + b"0" * 64 + b"  ../outside\n", "leads outside"),
        ("SHA256SUMS", lambda data: data.replace(b"  weights/", b"  functions/"), "was added after"),
    ],
)
def test_a_strangers_edits_are_named(artifact, name, change, message):
    rewrite(artifact, name, change)
    with pytest.raises(TomlmError, match=message):
        tomlm.load(artifact, relower=True)


def test_a_kill_leaves_the_old_artifact_and_the_next_run_clears_up(artifact):
    script = """
import os, pathlib, runpy, signal, sys
with runpy.run_path(sys.argv[1])["writing"](pathlib.Path(sys.argv[2])) as draft:
    (draft / "manifest.json").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
    killed = subprocess.run([sys.executable, "-P", "-c", script, folder.__file__, artifact], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert Artifact(artifact).manifest.vocab_size == 256
    with folder.writing(artifact) as draft:
        (draft / "manifest.json").write_text("whole")
        with pytest.raises(TomlmError, match="Another process"), folder.writing(artifact):
            pass
    assert list(artifact.parent.iterdir()) == [artifact]
    assert folder.verified_files(artifact) == ["manifest.json"]


def test_a_full_disk_leaves_the_old_artifact(artifact):
    with pytest.raises(TomlmError, match="disk filled up"), folder.writing(artifact):
        Path("/dev/full").write_text("no room")
    assert list(artifact.parent.iterdir()) == [artifact]
    assert Artifact(artifact).manifest.vocab_size == 256


def test_a_disk_too_small_for_the_weights_is_foreseen(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=tiny_compiled().manifest.weight_bytes - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(TomlmError, match=r"weights need .* 0\.5 MB is free"):
        save(tiny_checkpoint(), tmp_path / "artifact")
    assert list(tmp_path.iterdir()) == []


def test_a_text_file_that_was_added_is_named(artifact):
    (artifact / "README.md").write_text("Changes nothing.")
    Artifact(artifact)
    (artifact / "chat_template.jinja").write_text("Changes every prompt.")
    with pytest.raises(TomlmError, match=r"chat_template\.jinja was added"):
        tomlm.load(artifact)


def test_only_an_artifact_is_ever_replaced(artifact):
    (artifact / "notes.txt").write_text("mine")
    for destination in (artifact, artifact.parent, artifact / "notes.txt"):
        with pytest.raises(TomlmError, match="Name a new folder"):
            save(tiny_checkpoint(), destination)
    assert (artifact / "notes.txt").read_text() == "mine"


def test_a_file_of_the_users_deep_in_an_artifact_or_under_their_own_checksums_is_kept(tmp_path):
    artifact = shutil.copytree(FIXTURES / "artifact", tmp_path / "artifact")
    (artifact / "weights" / "notes.txt").write_text("mine")
    (dataset := tmp_path / "dataset").mkdir()
    (dataset / "manifest.json").write_text("mine")
    (dataset / "SHA256SUMS").write_text(f"{hashlib.sha256(b'mine').hexdigest()}  manifest.json\n")
    for destination in (artifact, dataset):
        with pytest.raises(TomlmError, match="Name a new folder"), folder.writing(destination):
            pass


def test_programs_hidden_in_a_checkpoint_are_never_opened(tmp_path, monkeypatch):
    for part in ("artifact", "checkpoint"):
        shutil.copytree(FIXTURES / part, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(Artifact, "__init__", lambda *arguments, **options: pytest.fail("Opened as an artifact."))
    assert open_frontend(tmp_path, kv_memory="1MiB").manifest.weights


def test_compressed_weights_are_refused_since_they_could_unpack_to_any_size(tmp_path):
    artifact = shutil.copytree(FIXTURES / "artifact", tmp_path / "artifact")
    gain = "weights/0000/final_norm.gain"
    rewrite(artifact, f"{gain}/.zarray", lambda data: data.replace(b'"compressor":null', b'"compressor":{"id":"zlib"}'))
    rewrite(artifact, f"{gain}/0", zlib.compress)
    with pytest.raises(TomlmError, match="compressor"):
        tomlm.load(artifact, relower=True, kv_memory="1MiB")


def test_an_artifact_for_a_mesh_runs_its_own_functions(tmp_path, expected, caplog):
    with caplog.at_level("INFO", "tomlm"):
        assert_same(run(save(tiny_text_checkpoint(), tmp_path / "artifact", tp=2, kv_memory="1MiB")), expected)
    assert "lowered again" not in caplog.text


def test_an_artifact_for_a_gpu_holds_cuda_programs_and_runs_here_from_its_plan(tmp_path, expected):
    artifact = save(tiny_text_checkpoint(), tmp_path / "artifact", target="h100", kv_memory="1MiB")
    program = jax.export.deserialize(bytearray((artifact / "functions" / "decode-1x1.stablehlo").read_bytes()))
    assert program.platforms == ("cuda",)
    assert_same(run(artifact), expected)


@pytest.mark.cuda
def test_an_artifact_for_a_hopper_card_holds_its_kernels(tmp_path):
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config |= {"vocab_size": 256, "num_hidden_layers": 1, "max_position_embeddings": 256}
    options = {
        "random_weights": True,
        "dtype": "bfloat16",
        "target": "h100",
        "kv_memory": "1MiB",
        "max_step_tokens": 16,
    }
    artifact = save({}, tmp_path / "artifact", config=config, **options)
    assert Artifact(artifact).manifest.kernels.name == "mosaic+triton"
    for path in (*artifact.glob("functions/prefill-*"), *artifact.glob("functions/decode-*")):
        assert "mosaic_gpu" in jax.export.deserialize(bytearray(path.read_bytes())).mlir_module()
    assert len(run(artifact, [1, 2]).token_ids) == 12


def test_the_format_1_fixtures_still_open():
    """They stand for what users have on disk, so never remake them after a release. transformers gave the values."""
    reference = json.loads((FIXTURES / "expected.json").read_text())
    for source, options in [
        ("artifact", {}),
        ("artifact", {"relower": True}),
        ("checkpoint", {"spec": FIXTURES / "spec.toml", **SMALL}),
    ]:
        completion = run(FIXTURES / source, reference["prompt_ids"], **options)
        assert completion.token_ids == reference["greedy_ids"]
        np.testing.assert_allclose(completion.prompt_logprobs, reference["prompt_logprobs"], atol=1e-3)
