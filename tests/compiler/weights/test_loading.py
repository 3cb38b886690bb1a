import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import tiny_checkpoint, tiny_compiled
from tomlm import TomlmError
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.weights.sources import unpacked
from tomlm.core.options import CompileOptions

QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint(), tmp_path / "model")


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: each for name, each in change(tensors).items() if each is not None}, folder / "model.safetensors")


def write_index(folder, weight_map):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def assert_same_weights(compiled, expected):
    for name in expected.manifest.weights:
        np.testing.assert_array_equal(unpacked(compiled.read_weight(name)), unpacked(expected.read_weight(name)))


def test_only_the_indexed_shards_are_opened(folder):
    tensors = load_file(folder / "model.safetensors")
    shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    write_index(folder, shards)
    (folder / "model.safetensors").unlink()
    (folder / "consolidated.safetensors").write_text("not to be opened")
    compiled = compile_model(folder)
    assert_same_weights(compiled, tiny_compiled())
    assert compiled.manifest.identity == tiny_compiled().manifest.identity


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
            "LFS pointer.*git lfs pull",
        ),
        (lambda data: b"", "is empty. Download"),
        (lambda data: data[:-1], "is truncated: it has .* Download"),
        (lambda data: data[:100], "is truncated. Download"),
        (lambda data: b"<html>Not found</html>", "not a valid safetensors file"),
        (lambda data: data.replace(b'"F32"', b'"F64"', 1), "offsets disagree"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, damage, message):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(TomlmError, match=f"model.safetensors .*{message}"):
        compile_model(folder)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_an_index_cannot_reach_outside_its_folder(folder, way):
    outside = shutil.move(folder / "model.safetensors", folder.parent / "outside.safetensors")
    (folder / "link.safetensors").symlink_to(outside)
    write_index(
        folder, {QUERY: {"relative": "../outside.safetensors", "absolute": str(outside)}.get(way, "link.safetensors")}
    )
    with pytest.raises(TomlmError, match="leads outside"):
        compile_model(folder)


def test_the_hub_caches_links_work(tmp_path):
    blobs = shutil.copytree(tiny_checkpoint(), tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots" / "abc").mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert_same_weights(compile_model(snapshot), tiny_compiled())


def test_missing_unused_and_misshapen_tensors_are_all_reported(folder):
    rewrite(folder, lambda old: old | {"model.norm.weight": None, "extra": old[QUERY], QUERY: old[QUERY].T.copy()})
    with pytest.raises(TomlmError) as raised:
        compile_model(folder)
    missing, misshapen, unused = str(raised.value).split("\n")
    assert "weights.final_norm: the checkpoint has no 'model.norm'" in missing
    assert "has the shape [64, 128], but [128, 64] is needed. Set transposed = true" in misshapen
    assert unused.startswith("extra: the spec does not use this tensor")


def test_a_misshapen_head_is_named_as_such_although_it_is_tied(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    rewrite(folder, lambda old: old | {"lm_head.weight": old[QUERY]})
    with pytest.raises(TomlmError, match=r"weights\.head: 'lm_head\.weight' has the shape"):
        compile_model(folder)


def test_stacked_experts_equal_separate_ones(tmp_path):
    def stack(tensors):
        for prefix in (f"model.layers.{layer}.mlp.experts" for layer in (1, 2, 3)):
            gate, up, down = (
                np.stack([tensors.pop(f"{prefix}.{expert}.{role}_proj.weight") for expert in range(8)])
                for role in ("gate", "up", "down")
            )
            tensors |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
        return tensors

    rewrite(folder := shutil.copytree(tiny_checkpoint("deepseek_v3"), tmp_path / "model"), stack)
    assert_same_weights(compile_model(folder), tiny_compiled("deepseek_v3"))


def test_float16_runs_as_float32_on_a_cpu_and_bfloat16_on_a_gpu(folder, caplog):
    rewrite(folder, lambda old: {name: each.astype(np.float16) for name, each in old.items()})
    with caplog.at_level("INFO", "tomlm"):
        assert compile_model(folder).manifest.kernels.dtype == "float32"
    assert "stored as float16, and run as float32" in caplog.text
    assert compile_model(folder, CompileOptions(target="a100")).manifest.kernels.dtype == "bfloat16"


def test_int4_keeps_tables_at_int8_and_routers_exact():
    weights = tiny_compiled("gpt_oss", quantize="int4").manifest.weights
    encodings = [
        weights[name].encoding
        for name in ("head.matrix", "layers.0.moe.experts.up", "layers.0.moe.router.logits.matrix")
    ]
    assert encodings == ["int8", "int4", "plain"]


def test_a_tensor_of_nans_cannot_be_quantised(folder):
    rewrite(folder, lambda old: old | {QUERY: old[QUERY] * np.nan})
    with pytest.raises(TomlmError, match=r"Cannot quantise layers\.0\.attention\.qkv"):
        compile_model(folder, CompileOptions(quantize="int8")).read_weight("layers.0.attention.qkv.matrix")


def test_unequal_shards_of_a_table_are_refused(tmp_path):
    def move_a_row(tensors):
        first, second = sorted(name for name in tensors if ".shard_" in name)
        return tensors | {first: np.concatenate([tensors[first], tensors[second][:1]]), second: tensors[second][1:]}

    folder = shutil.copytree(tiny_checkpoint("qwen4_moe_text"), tmp_path / "model")
    rewrite(folder, move_a_row)
    with pytest.raises(TomlmError, match=r"shard_1.weight' has the shape .*shard_0.* must be equal in size"):
        compile_model(folder)
