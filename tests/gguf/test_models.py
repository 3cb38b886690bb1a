"""Each architecture against llama.cpp's log-probs for the same file, and GGUF together with the other features."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy
from gguf import GGMLQuantizationType as Type

import tomlm
from tests.gguf import files
from tests.gguf.files import CASES, PROMPT, tiny_gguf
from tests.support_text import EOS, SPECIAL_IDS
from tomlm import TomlmError
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.text.assets import TextAssets

RECORDED = json.loads(files.RECORDED.read_text())
EXACT = {"dtype": "float32", "kv_memory": "4MiB"}


def logprobs(path, adapter=None, **options):
    with tomlm.load(path, **EXACT | options) as model:
        (completion,) = model.generate([PROMPT], max_new_tokens=0, logprobs=True, adapter=adapter)
    return np.array(completion.prompt_logprobs)


def unpacked_copy(path, case, packed):
    """A float32 file with the weights that the packed one stands for, by the gguf package's own arithmetic."""
    architecture, metadata, _ = files.contents(case)
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(packed).tensors}
    return files.write(path, architecture, metadata, tensors)


def quick_if(*quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.full) for case in CASES]


@pytest.mark.parametrize("case", quick_if("llama3", "qwen35"))
def test_logprobs_equal_llama_cpps(case):
    # llama.cpp looks GELU up in a table of float16s.
    np.testing.assert_allclose(logprobs(tiny_gguf(case)), RECORDED[case], atol=5e-3 if "gemma" in case else 1e-4)


@pytest.mark.parametrize("case", CASES)
def test_every_key_is_read_and_every_tensor_matched(case, caplog):
    compile_model(Source.of(tiny_gguf(case, Type.Q8_0)), CompileOptions())
    assert not [record.message for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("mixtral", Type.Q4_0, {"ep": 2}),
        ("mistral", Type.Q5_1, {"tp": 2}),
        ("qwen35moe", Type.Q5_0, {}),
        ("gpt-oss", Type.MXFP4, {}),
        ("deepseek2_whole", Type.Q4_1, {}),
        ("deepseek2_split", Type.Q8_0, {}),
        ("phi3", Type.BF16, {}),
    ],
)
def test_a_packed_file_runs_as_its_unpacked_weights_do(tmp_path, case, kind, options):
    expected = logprobs(unpacked_copy(tmp_path / "plain.gguf", case, tiny_gguf(case, kind)))
    np.testing.assert_allclose(logprobs(tiny_gguf(case, kind), **options), expected, atol=1e-4)


def test_packed_matrices_stay_packed():
    weights = compile_model(Source.of(tiny_gguf("mixtral", Type.Q4_0))).manifest.weights
    large = {name: info.encoding for name, info in weights.items() if len(info.shape) > 1 and "router" not in name}
    assert set(large.values()) == {"int4"}


@pytest.mark.full
def test_an_adapter_has_pefts_names_and_row_order(tmp_path):
    """The adapter's update is also added to the file's own weights, in the converter's order of rows."""
    down, up = files.draw("down", (2, files.HIDDEN)), files.draw("up", (files.HIDDEN, 2))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    architecture, metadata, tensors = files.contents("llama")
    update = (up @ down).reshape(files.HEADS, 2, -1, files.HIDDEN).swapaxes(1, 2)
    tensors["blk.0.attn_q.weight"] += update.reshape(-1, files.HIDDEN)
    merged = logprobs(files.write(tmp_path / "merged.gguf", architecture, metadata, tensors))
    assert np.abs(merged - RECORDED["llama"]).max() > 0.05
    np.testing.assert_allclose(logprobs(tiny_gguf(), adapter=tmp_path), merged, atol=1e-4)


@pytest.mark.full
def test_an_artifact_keeps_the_tokenizer_the_template_and_the_stop_ids(tmp_path):
    path = tiny_gguf("llama", Type.Q5_0)
    save_artifact(path, tmp_path / "artifact", LoadOptions.parse(), lambda *_: None)
    replies = []
    for name in (path, tmp_path / "artifact"):
        assert TextAssets.read(name).stop_ids == {EOS, SPECIAL_IDS["<|endoftext|>"]}
        with tomlm.load(name, kv_memory="4MiB") as model:
            replies.append(model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=6, regex="[a-z]{4}"))
    assert len(replies[0].text) == 4
    assert replies[0].token_ids == replies[1].token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"llama.block_count": None}, "does not state its block_count"),
        ({"llama.attention.causal": False}, "sets attention_causal to False"),
        ({"llama.attention.head_count": 0}, "metadata or tensors that make no model"),
        ({"llama.attention.head_count_kv": 8, "llama.attention.key_length": 16}, "which the file's metadata rules out"),
        ({"llama.block_count": 3}, "no 'blk.2.attn_norm'"),
        ({"general.type": "adapter"}, "is an adapter, not a model"),
    ],
)
def test_metadata_that_cannot_run_is_refused(tmp_path, changes, message):
    with pytest.raises(TomlmError, match=message):
        tomlm.load(files.write_case(tmp_path / "model.gguf", changes=changes))


def test_an_unknown_architecture_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(TomlmError, match=r"'rwkv7', and GGUF is read only for .*gemma3"):
        tomlm.load(files.write(tmp_path / "model.gguf", "rwkv7", {}, {}))


def test_a_key_that_is_not_read_is_named(tmp_path, caplog):
    Source.of(files.write_case(tmp_path / "model.gguf", changes={"llama.attention.clamp_kqv": 8.0}))
    assert "sets attention_clamp_kqv, which tomlm does not read" in caplog.text


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_their_scores_by_the_hidden_size(tmp_path, case, layers):
    path = files.write_case(tmp_path / "model.gguf", case, changes={f"{case}.block_count": layers})
    assert Source.of(path).config["query_pre_attn_scalar"] == files.HIDDEN / files.HEADS
