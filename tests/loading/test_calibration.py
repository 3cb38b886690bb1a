import dataclasses
import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special
from typer.testing import CliRunner

import tomlm
from tests.support import scratch_folder, tiny_checkpoint
from tests.support_pooling import tiny_embedder_folder
from tests.support_text import BOS, tiny_text_checkpoint
from tomlm import TomlmError
from tomlm.cli import app
from tomlm.compiler.calibration.calibrator import calibrate
from tomlm.compiler.calibration.host_products import Host, run_on_host
from tomlm.compiler.lower.trace import trace
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.options import CompileOptions
from tomlm.frontend import Frontend
from tomlm.loading.calibration import with_calibration
from tomlm.loading.calibration.texts import pieces_of_file
from tomlm.loading.models import save_artifact
from tomlm.loading.sources import open_model
from tomlm.options import LoadOptions
from tomlm.serve.jobs.identity import model_identity
from tomlm.text.assets import TextAssets

TEXT = Path(__file__).parents[2].joinpath("LICENSE").read_text()
HELD_OUT = list(b"The text that follows is not the one on which the model was calibrated, though it is English too.")
SMALL = {"max_step_tokens": 8, "max_sequences": 1, "kv_memory": "16MiB"}
KINDS = ["mixtral", "deepseek_v3", "qwen3_next", "mamba", "gemma3n_text", "hrm_text", "zamba2", "deepseek_v4", "xlstm"]


def written(name, contents):
    file = scratch_folder() / name
    file.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return file


def opened(model, **options):
    options = LoadOptions.parse(**options)
    return with_calibration(open_model(model, options.for_compiler()), TextAssets.read(model), options, None).compiled


@functools.cache
def calibrated(name="llama"):
    return opened(tiny_text_checkpoint(name), quantize="int4", calibrate=written("text.txt", TEXT))


def packed_weights(compiled):
    weights = compiled.manifest.weights
    return {name: compiled.read_weight(name).to_numpy() for name in weights if weights[name].encoding == "int4"}


def share_of_plain_divergence(name):
    folder = tiny_text_checkpoint(name)
    models = opened(folder), opened(folder, quantize="int4"), calibrated(name)
    truth, plain, ours = (scipy.special.log_softmax(trace(each, HELD_OUT)["logits"], axis=-1) for each in models)
    return (np.exp(truth) * (truth - ours)).sum() / (np.exp(truth) * (truth - plain)).sum()


def test_calibrated_int4_is_nearer_the_model_on_other_text_and_has_the_same_form():
    assert share_of_plain_divergence("llama") < 0.8
    assert calibrated().manifest.weights == opened(tiny_text_checkpoint(), quantize="int4").manifest.weights


@pytest.mark.full
@pytest.mark.parametrize("name", KINDS)
def test_every_kind_of_layer_is_calibrated(name):
    plain = packed_weights(opened(tiny_text_checkpoint(name), quantize="int4"))
    assert [key for key, ours in packed_weights(calibrated(name)).items() if (ours == plain[key]).all()] == []


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", *KINDS])
def test_the_host_sees_each_text_as_the_model_alone_would(name):
    compiled = compile_model(tiny_checkpoint(name), CompileOptions(dtype="float32"))

    class Plain(Host):
        def look_up(self, name, ids):
            return unpacked(compiled.read_weight(name))[ids]

        def multiply(self, name, expert, x, out):
            weight = unpacked(compiled.read_weight(name))
            out[:] = x @ weight.reshape(-1, *weight.shape[-2:])[expert].T

    hidden = run_on_host(read_plan(compiled.plan), compiled.read_weight, Plain(), [HELD_OUT[:19], HELD_OUT[19:60]])
    np.testing.assert_allclose(hidden[19:], trace(compiled, HELD_OUT[19:60])["final_norm"], atol=2e-3)


def test_experts_that_see_no_token_stay_plain_and_a_layer_is_rounded_before_the_next_is_read():
    compiled, events, kept = compile_model(tiny_checkpoint("mixtral"), CompileOptions(quantize="int4")), [], {}

    def read(name, selection):
        events.append(int(name.split(".")[1]))
        return compiled.unrounded[name](selection)

    names = list(packed_weights(compiled))
    watched = dataclasses.replace(compiled, unrounded={name: functools.partial(read, name) for name in names})
    calibrate(watched, names, [[5]], lambda name, expert, matrix: kept.update({(name, expert): matrix}), max)
    assert events == sorted(events)
    stack = next(name for name in names if len(compiled.manifest.weights[name].shape) == 3)
    plain = compiled.read_weight(stack).to_numpy()
    is_changed = [(kept[stack, expert].to_numpy() != own).any() for expert, own in enumerate(plain)]
    assert sum(is_changed) == 2 < len(plain)  # The one token chose two experts.


def test_the_model_writes_its_own_text_and_the_same_each_time():
    first, second = (packed_weights(opened(tiny_checkpoint(), quantize="int4", calibrate=True)) for _ in range(2))
    plain = packed_weights(opened(tiny_checkpoint(), quantize="int4"))
    assert all((first[name] == second[name]).all() and (first[name] != plain[name]).any() for name in plain)


def test_the_text_enters_the_identity_and_how_it_was_saved_does_not():
    def identity(calibrate):
        compiled = opened(tiny_text_checkpoint(), quantize="int4", calibrate=calibrate)
        return json.dumps(model_identity(compiled.manifest))

    clean = identity(written("a.txt", TEXT))
    for encoding in ("utf-8-sig", "utf-16"):
        assert identity(written("b.txt", TEXT.replace("\n", "\r\n").encode(encoding))) == clean
    assert len({clean, identity(written("a.txt", TEXT.upper())), identity(True), identity(None)}) == 4
    assert "calibration" not in identity(None)  # Jobs that the release began have no such key.


def test_pieces_come_from_all_over_a_file_and_start_as_any_text_does(caplog):
    assets = TextAssets.read(tiny_text_checkpoint(add_bos=True))
    pieces = pieces_of_file(written("long.txt", "".join(letter * 64_000 for letter in "abcd")), assets, 4, 5)
    assert pieces == [[BOS, *[ord(letter)] * 4] for letter in "abcd"]
    lines = '{"text": "a"}\n\n{"prompt": "b"}\n{"messages": [{"role": "user", "content": "c"}]}\n'
    (piece,) = pieces_of_file(written("lines.jsonl", lines), assets, 4, 64)
    assert assets.tokenizer.decode(piece, keep_special_tokens=True) == "<s>a\n\nb\n\n<|im_start|>user\nc<|im_end|>\n"
    assert "More text, or no file" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": None}, "quantize is not given. Use --quantize int4"),
        ({"quantize": "int8"}, "serves only int4, and quantize is int8"),
        ({"quantize": "fp8"}, "serves only int4, and quantize is fp8"),
        ({"calibrate": 3}, "calibrate is a file of text, or True"),
        ({"calibrate": ""}, "calibrate is a file of text, or True"),
        ({"calibrate": "owner/model"}, "There is no file 'owner/model'.*put it before --calibrate"),
        ({"calibrate": ("a.txt", " \n")}, "holds no text"),
        ({"calibrate": ("a.parquet", b"PAR1\xff\xfe\x80")}, "is not UTF-8 text"),
        ({"calibrate": ("a.jsonl", '"a"\n{"text": ')}, "line 2 is not JSON"),
        ({"calibrate": ("a.jsonl", '{"body": "a"}')}, "line 1 has no text"),
    ],
)
def test_bad_options_and_files_are_refused(options, message):
    options = {name: written(*value) if isinstance(value, tuple) else value for name, value in options.items()}
    with pytest.raises(TomlmError, match=message):
        tomlm.load(tiny_text_checkpoint(), **{"quantize": "int4", "calibrate": True} | options)


def test_a_file_whose_every_character_the_tokenizer_drops_is_refused(tmp_path):
    folder = shutil.copytree(tiny_text_checkpoint(), tmp_path / "model")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": "\0"}, "content": ""}  # As BERT's does.
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(TomlmError, match=r"finds no token in .*zeros\.txt"):
        pieces_of_file(written("zeros.txt", "\0" * 100), TextAssets.read(folder), 4, 32)


def test_what_cannot_be_calibrated_is_refused(monkeypatch):
    with pytest.raises(TomlmError, match="has no tokenizer to read"):
        tomlm.load(tiny_checkpoint(), quantize="int4", calibrate=written("a.txt", TEXT))
    with pytest.raises(TomlmError, match="cannot write its own text"):
        tomlm.load(tiny_embedder_folder(), quantize="int4", calibrate=True)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(TomlmError, match=r"several hosts.*tomlm compile"):
        opened(tiny_checkpoint(), quantize="int4", calibrate=True)


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        (["--calibrate"], True),
        (["--calibrate", "--tp", "1"], True),
        (["--calibrate", "a.txt"], Path("a.txt")),
        (["--calibrate=a.txt"], Path("a.txt")),
        (["--output", "--calibrate"], False),
    ],
)
def test_the_flag_may_go_without_a_file(arguments, value, monkeypatch):
    given = []
    monkeypatch.setattr("tomlm.loading.models.save_artifact", lambda *call: given.append(call[2].calibrate))
    result = CliRunner().invoke(app, ["compile", "model", "-o", "out", "--quantize", "int4", *arguments])
    assert given == [value], result.output


@pytest.mark.full
def test_an_artifact_keeps_it_and_packed_weights_are_not_calibrated_again(tmp_path):
    for name, calibrate_on in {"plain": None, "calibrated": written("a.txt", TEXT)}.items():
        options = LoadOptions.parse(quantize="int4", calibrate=calibrate_on, **SMALL)
        save_artifact(tiny_text_checkpoint(), tmp_path / name, options, lambda *progress: None)
    stored = opened(tmp_path / "calibrated", max_context=32)
    assert stored.manifest.identity == calibrated().manifest.identity
    np.testing.assert_equal(packed_weights(stored), packed_weights(calibrated()))
    for name, message in {"plain": "packed already", "calibrated": "calibrated already"}.items():
        with pytest.raises(TomlmError, match=message):
            tomlm.load(tmp_path / name, quantize="int4", calibrate=True)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"tp": 2}),
        ("llama", {"max_adapters": 1}),
        ("mixtral", {"ep": 2}),
        ("mixtral", {"expert_memory": 2**14}),
    ],
    ids=str,
)
def test_it_is_the_same_model_however_it_is_placed(name, options):
    expected = trace(calibrated(name), HELD_OUT[:8])["logits"][-1]
    file, folder = written("a.txt", TEXT), tiny_text_checkpoint(name)
    with tomlm.load(folder, quantize="int4", calibrate=file, **SMALL, **options) as model:
        (done,) = model.generate([HELD_OUT[:8]], max_new_tokens=1, temperature=0, logprobs=True)
    assert done.token_logprobs == pytest.approx([scipy.special.log_softmax(expected).max()], abs=1e-4)


@pytest.mark.full
def test_a_second_start_does_not_calibrate_and_the_weights_cannot_be_updated(tmp_path, monkeypatch):
    monkeypatch.delenv("TOMLM_WARM_START")
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path))

    def start(calibrate):
        stages, options = set(), LoadOptions.parse(quantize="int4", calibrate=calibrate, **SMALL)
        with tomlm.Model(Frontend.open(tiny_text_checkpoint(), options, lambda stage, *_: stages.add(stage))) as model:
            if calibrate:
                with pytest.raises(TomlmError, match="is calibrated, and an update"):
                    model.update_weights(tiny_text_checkpoint())
            (done,) = model.generate([HELD_OUT[:8]], max_new_tokens=0, logprobs=True)
        return "Calibrating" in stages, tuple(done.prompt_logprobs)

    file = written("a.txt", TEXT)
    calibrates, results = zip(*map(start, [None, True, True, file, file, None]), strict=True)
    assert calibrates == (False, True, False, True, False, False)
    assert (results[0], results[1], results[3]) == (results[5], results[2], results[4])
    assert len(set(results)) == 3


@pytest.mark.full
def test_a_drafter_changes_none_of_the_calibrated_weights():
    def target_weights(**options):
        options |= {"quantize": "int4", "calibrate": True, "random_weights": True, "max_context": 32}
        with Frontend.open(
            tiny_checkpoint("deepseek_v3", num_nextn_predict_layers=1), LoadOptions.parse(**options)
        ) as frontend:
            return jax.tree.map(np.array, frontend.engine.weights)

    alone, drafted = target_weights(), target_weights(draft="mtp", draft_quantize="int4")
    assert len(drafted) > len(alone)
    jax.tree.map(np.testing.assert_array_equal, alone, {name: drafted[name] for name in alone})


@pytest.mark.full
def test_an_embedder_is_calibrated_on_a_file():
    def vectors(**options):
        with tomlm.load(tiny_embedder_folder(), **options) as model:
            return model.embed(TEXT.split(".")[:8], crop_prompt=True)

    truth, plain = vectors(), vectors(quantize="int4")
    ours = vectors(quantize="int4", calibrate=written("a.txt", TEXT))
    assert np.square(ours - truth).sum() < np.square(plain - truth).sum()


@pytest.mark.full
def test_a_weight_with_nan_is_refused_by_name(tmp_path):
    folder = shutil.copytree(tiny_text_checkpoint(), tmp_path / "model")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight"][0, 0] = np.nan
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(TomlmError, match=r"Cannot quantise layers\.1\.ffn\.mlp\.down.*NaN"):
        tomlm.load(folder, quantize="int4", calibrate=written("a.txt", TEXT))
