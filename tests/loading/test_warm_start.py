import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import tomlm
from tests.support import golden, tiny_checkpoint
from tomlm.authoring.compare import SMALL_PROGRAMS, TOLERANCE
from tomlm.core import warm
from tomlm.core.options import CompileOptions
from tomlm.core.warm import WarmCache
from tomlm.loading.warm_start import open_warm

PROMPT = list(golden("llama").prompt_ids)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """The folder of the warm caches."""
    monkeypatch.delenv("TOMLM_WARM_START")
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "warm-starts"


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(tiny_checkpoint(llamas_fed=3), tmp_path / "model")


def logprobs(model, tokens=2):
    (completion,) = model.generate([PROMPT], max_new_tokens=tokens, temperature=0, ignore_eos=True, logprobs=True)
    return completion.prompt_logprobs + completion.token_logprobs


def start(checkpoint, tokens=2, **options):
    with tomlm.load(checkpoint, **SMALL_PROGRAMS, **options) as model:
        return logprobs(model, tokens)


def test_a_second_start_calls_no_compiler_and_says_the_same(kept, checkpoint, monkeypatch, caplog):
    first = start(checkpoint)
    np.testing.assert_allclose(first[:-2], golden("llama").prompt_logprobs, atol=TOLERANCE)
    assert "llamas_fed" in caplog.text
    caplog.clear()
    monkeypatch.delattr("tomlm.compiler.pipeline.lower")
    assert start(checkpoint) == first
    assert [record.levelno for record in caplog.records if "llamas_fed" in record.message] == [logging.WARNING]


def test_changed_weights_of_the_same_size_and_date_are_read_again(kept, checkpoint):
    first, file = start(checkpoint, 0), checkpoint / "model.safetensors"
    weights, before = load_file(file), file.stat()
    save_file({name: -weight for name, weight in weights.items()}, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(checkpoint, 0) != first


@pytest.mark.full
def test_a_size_that_was_not_kept_needs_no_checkpoint(kept, checkpoint):
    start(checkpoint, 0)
    with tomlm.load(checkpoint, **SMALL_PROGRAMS) as model:
        shutil.rmtree(checkpoint)
        np.testing.assert_allclose(logprobs(model)[-2:], golden("llama").greedy_logprobs[:2], atol=TOLERANCE)


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}])
def test_files_that_were_cut_short_are_made_again(kept, checkpoint, options):
    first = start(checkpoint, **options)
    assert start(checkpoint, **options) == first
    sizes = {file: file.stat().st_size for file in kept.glob("*/*")}
    assert sizes
    for file, size in sizes.items():
        os.truncate(file, size // 2)
    assert start(checkpoint, **options) == first
    assert all(file.stat().st_size > size // 2 for file, size in sizes.items())


@pytest.mark.full
def test_options_have_caches_of_their_own(kept, checkpoint):
    assert start(checkpoint, 0) != start(checkpoint, 0, quantize="int4")


def test_starts_share_weights_unless_an_option_changes_them(kept, checkpoint):
    for options, copies in [({}, 1), ({"max_context": 32}, 1), ({"quantize": "int8"}, 2), ({"dtype": "bfloat16"}, 3)]:
        tomlm.load(checkpoint, **SMALL_PROGRAMS | options).close()
        assert len(list(kept.glob("*/weights-*"))) == copies


def test_weights_with_no_room_get_a_notice(kept, checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(warm, "MAX_BYTES", 1000)
    with caplog.at_level(logging.INFO, "tomlm"):
        tomlm.load(checkpoint, **SMALL_PROGRAMS).close()
    assert "no room for the weights" in caplog.text


def test_what_a_killed_writer_left_does_not_use_up_the_room(tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "MAX_BYTES", 15)
    (left := tmp_path / "model" / "scratch" / "result").parent.mkdir(parents=True)
    left.write_bytes(bytes(9))
    assert not WarmCache(tmp_path / "model").write("result", bytes(10)), "its writer may still be at work"
    os.utime(left, (0, 0))
    assert WarmCache(tmp_path / "model").write("result", bytes(10))


@pytest.mark.full
def test_weights_updated_after_a_warm_start_are_not_kept(kept, checkpoint):
    first = start(checkpoint, 0)
    with tomlm.load(checkpoint, **SMALL_PROGRAMS) as model:
        model.update_weights({name: -weight for name, weight in load_file(checkpoint / "model.safetensors").items()})
        assert logprobs(model, 0) != first
    assert start(checkpoint, 0) == first


@pytest.mark.full
def test_the_second_run_of_a_command_imports_no_compiler(kept, checkpoint):
    command = [sys.executable, "-X", "importtime", "-m", "tomlm", "run", checkpoint, "--prompt-ids", "1,2,3"]
    command += ["--temperature", "0", "--max-new-tokens", "4"]
    cold, again = (subprocess.run(command, check=True, capture_output=True, text=True) for _ in range(2))
    assert again.stdout == cold.stdout
    assert ["tomlm.compiler" in run.stderr for run in (cold, again)] == [True, False]


def test_a_start_that_must_read_the_checkpoint_says_each_notice_once(kept, checkpoint, caplog):
    tomlm.load(checkpoint, **SMALL_PROGRAMS).close()
    (weights,) = kept.glob("*/weights-*")
    weights.unlink()
    caplog.clear()
    tomlm.load(checkpoint, **SMALL_PROGRAMS).close()
    assert (caplog.text.count("llamas_fed"), weights.exists()) == (1, True)


def test_a_process_whose_specs_were_edited_under_it_has_no_warm_start(kept, checkpoint, tmp_path, monkeypatch):
    (package := tmp_path / "package").mkdir()
    monkeypatch.setattr(tomlm, "__path__", [*tomlm.__path__, str(package)])
    assert open_warm(checkpoint, CompileOptions(), None, relower=False).compiled.warm is not None
    (package / "edited.toml").touch()
    assert open_warm(checkpoint, CompileOptions(), None, relower=False).compiled.warm is None


def test_machines_share_the_limit_and_no_results(kept, checkpoint, monkeypatch):
    open_warm(checkpoint, CompileOptions(), None, relower=False)
    monkeypatch.setattr("platform.machine", lambda: "another")
    open_warm(checkpoint, CompileOptions(), None, relower=False)
    assert len(list(kept.glob("*/model"))) == 2


def test_the_model_used_longest_ago_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "MAX_BYTES", 25)
    caches = {name: WarmCache(tmp_path / name) for name in ("used", "unused", "new", "huge")}
    for age, name in enumerate(["used", "unused"]):
        caches[name].write("result", bytes(10))
        os.utime(tmp_path / name, (age, age))
    assert caches["used"].read("result", lambda file: file.read()) == bytes(10)
    caches["new"].write("result", bytes(10))
    caches["huge"].write("result", bytes(26))
    caches["new"].write("one too many", bytes(16))
    assert sorted(file.parent.name for file in tmp_path.glob("*/*")) == ["new", "used"]
