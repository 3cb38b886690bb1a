"""Experts that stay off the device: on disk as on a CPU, and in pinned host memory as on a GPU."""

import dataclasses
import gc
import json
import shutil
import sys

import gguf
import psutil
import pytest
from gguf import GGMLQuantizationType

import tomlm
from tests.core.formats import packers
from tests.core.formats.test_published import GPTQ, checkpoints, write_checkpoints
from tests.gguf import files
from tests.support import golden, tiny_checkpoint, tiny_compiled
from tomlm import TomlmError
from tomlm.compiler.lower.offload import Offload
from tomlm.compiler.pipeline import compile_model
from tomlm.core.formats.orbax import OrbaxStore
from tomlm.core.kernels import profile
from tomlm.core.options import CompileOptions
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.runtime.execute import sharding
from tomlm.runtime.execute.memory import size_pools
from tomlm.runtime.execute.placement import Placement

MIB = 2**20
PROMPT = list(range(3, 33))


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOMLM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A CPU has pinned host memory too, so the GPU's way runs here, on the XLA kernels."""
    monkeypatch.setenv("TOMLM_KERNELS", "xla")
    monkeypatch.setattr(profile, "CPU", dataclasses.replace(profile.CPU, offloads_to="host"))
    monkeypatch.setattr("tomlm.runtime.execute.placement.OVERLAP_COPIES", {})


def generated(model, **options):
    with tomlm.load(model, kv_memory="8MiB", **options) as loaded:
        (completion,) = loaded.generate([PROMPT], max_new_tokens=6, temperature=0, logprobs=True, ignore_eos=True)
    assert len(completion.token_logprobs) == 6
    return completion.token_ids, completion.token_logprobs


def wider(folder, **changes):
    """A config alone, for random weights."""
    (folder / "config.json").write_text(json.dumps(golden("mixtral").config | changes))
    return folder


def all_on_the_host(weights, *_):
    """No budget would stream a model of two layers, since it has room for both."""
    stacks = {name: info for name, info in weights.items() if info.encoding and len(info.shape) == 3}
    assert stacks
    return Offload(weights | {name: info.model_copy(update={"residence": "host"}) for name, info in stacks.items()})


def layer_bytes(manifest):
    return sum(info.nbytes for name, info in manifest.weights.items() if name.startswith("layers.0.moe.experts."))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral", {}),
        full("gpt_oss", {}),
        full("deepseek_v3", {"dtype": "bfloat16"}),
        full("jetmoe", {}),
        full("mixtral", {"quantize": "int4"}),
        full("mixtral", {"tp": 2, "ep": 2}),
    ],
)
def test_experts_on_disk_give_the_same_log_probs(name, options, monkeypatch):
    monkeypatch.setattr(sharding, "RUN_WEIGHTS", 1)
    model = tiny_checkpoint(name)
    assert generated(model, expert_memory=1000, **options) == generated(model, **options)


@pytest.fixture(params=["gptq_ordered", "gguf"])
def packed_experts(request, tmp_path):
    """The GGUF file's gate and up maps are packed differently."""
    if request.param != "gguf":
        return checkpoints(request.param)[0]
    architecture, metadata, tensors = files.contents("mixtral")
    for name, tensor in tensors.items():
        if "gate_exps" in name:
            tensors[name] = (GGMLQuantizationType.Q5_1, gguf.quantize(tensor, GGMLQuantizationType.Q5_1))
    metadata = metadata | files.byte_vocabulary()
    return files.write(tmp_path / "model.gguf", architecture, metadata, tensors, GGMLQuantizationType.Q8_0)


@pytest.mark.full
def test_packed_experts_on_disk_give_the_same_log_probs(packed_experts, monkeypatch):
    monkeypatch.setattr(sharding, "RUN_WEIGHTS", 1)
    assert generated(packed_experts, expert_memory=1000) == generated(packed_experts)


@pytest.mark.full
@pytest.mark.usefixtures("as_on_a_gpu")
def test_packed_experts_on_the_host_give_the_same_log_probs(packed_experts, monkeypatch):
    expected_ids, expected_logprobs = generated(packed_experts)
    monkeypatch.setattr("tomlm.compiler.lower.programs.offload_experts", all_on_the_host)
    token_ids, logprobs = generated(packed_experts, expert_memory=1000)
    assert (token_ids, logprobs) == (expected_ids, pytest.approx(expected_logprobs, abs=1e-4))


@pytest.mark.full
def test_an_artifact_offloads_whether_or_not_it_was_compiled_to(tmp_path, monkeypatch):
    for folder, options in (("plain", {}), ("offloading", {"expert_memory": 1000, "max_sequences": 1})):
        options = LoadOptions.parse(max_step_tokens=32, **options)
        save_artifact(tiny_checkpoint("mixtral"), tmp_path / folder, options, lambda *_: None)
    expected = generated(tmp_path / "plain")
    read_whole, read = [], OrbaxStore.read
    monkeypatch.setattr(OrbaxStore, "read", lambda store, name: read_whole.append(name) or read(store, name))
    assert generated(tmp_path / "plain", expert_memory=1000) == generated(tmp_path / "offloading") == expected
    assert read_whole
    assert [name for name in read_whole if ".experts." in name] == []


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}, {"tp": 2}])
@pytest.mark.usefixtures("as_on_a_gpu")
def test_experts_on_the_host_give_the_same_tokens(tmp_path, options):
    """The prompt's step streams whole layers, and each decode step fetches the chosen experts."""
    model, options = wider(tmp_path, num_hidden_layers=4), options | {"random_weights": True}
    budget = 3 * layer_bytes(compile_model(model, CompileOptions(**options)).manifest) // options.get("tp", 1)
    manifest = compile_model(model, CompileOptions(expert_memory=budget, **options)).manifest
    residences = [manifest.weights[f"layers.{layer}.moe.experts.up"].residence for layer in range(4)]
    assert residences == ["device", "host", "host", "host"]
    assert generated(model, expert_memory=budget, **options)[0] == generated(model, **options)[0]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's account of a mapping")
def test_no_more_of_the_file_is_in_memory_than_the_budget(tmp_path):
    model = wider(tmp_path, num_hidden_layers=1, num_local_experts=16, hidden_size=128, intermediate_size=2048)

    def mappings():
        return [each for each in psutil.Process().memory_maps(grouped=False) if str(tmp_path / "cache") in each.path]

    loaded = tomlm.load(model, random_weights=True, dtype="float32", expert_memory="8MiB", kv_memory="8MiB")
    loaded.generate([PROMPT], max_new_tokens=1)
    (mapping,) = mappings()
    assert mapping.size == 48 * MIB
    assert 0 < mapping.rss <= 8 * MIB
    assert list((tmp_path / "cache").glob("tmp*")) == []

    loaded.close()
    del loaded
    gc.collect()
    assert mappings() == []


def test_steps_grow_only_if_experts_are_offloaded():
    def largest(**options):
        return tiny_compiled("mixtral", **options).manifest.buckets[-1].sequences

    assert (largest(), largest(expert_memory=2**30), largest(expert_memory=1000)) == (32, 32, 256)
    assert largest(expert_memory=1000, max_sequences=8) == 8


def test_a_model_with_experts_that_does_not_fit_is_told_of_the_option():
    with pytest.raises(TomlmError, match="--expert-memory"):
        size_pools([tiny_compiled("mixtral").manifest], free=1000)
    with pytest.raises(TomlmError, match="Free some memory, or use --quantize"):
        size_pools([tiny_compiled("llama").manifest], free=1000)


def test_experts_that_only_xla_can_multiply_by_are_refused_since_it_keeps_to_no_budget():
    packed, _ = write_checkpoints("mixtral", GPTQ | {"group_size": 8}, packers.gptq(4, 8))
    with pytest.raises(TomlmError, match=r"experts\.\w+' runs on .*not a multiple of 16"):
        compile_model(packed, CompileOptions(expert_memory=1000))


def test_a_model_with_no_experts_is_refused():
    with pytest.raises(TomlmError, match="this model has none"):
        tiny_compiled("llama", expert_memory=1000)


@pytest.mark.usefixtures("as_on_a_gpu")
def test_streaming_needs_room_for_two_layers(tmp_path):
    with pytest.raises(TomlmError, match=r"two layers' experts, which is [\d,]+\. Raise it"):
        compile_model(wider(tmp_path, num_hidden_layers=4), CompileOptions(random_weights=True, expert_memory=1000))


def test_a_full_disk_is_found_before_anything_is_written(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    compiled = tiny_compiled("mixtral", expert_memory=1000)
    with pytest.raises(TomlmError, match=r"10 are free\. Set TOMLM_CACHE"):
        Placement(compiled.manifest).weights(compiled.read_weight, lambda *_: None)
