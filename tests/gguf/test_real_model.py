"""SmolLM2-135M, as llama.cpp quantises it."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tomlm
from tests.gguf import llama_cpp
from tests.support_text import AWKWARD_TEXTS, open_frontend
from tomlm.compiler.source import Source
from tomlm.loading.locating import locate
from tomlm.options import DEFAULT_MODEL
from tomlm.text.assets import TextAssets

pytestmark = [pytest.mark.full, llama_cpp.needed, pytest.mark.filterwarnings("ignore")]


def smollm(kind):
    from benchmarks.cpu.gguf_files import gguf_file

    source = gguf_file(locate(DEFAULT_MODEL, weights=True), "bf16", Path(tempfile.gettempdir(), "tomlm-test-gguf"))
    path, partial = source.with_name(f"{kind}.gguf"), source.with_name(f"{kind}.partial")
    if not path.exists():
        subprocess.run([llama_cpp.QUANTIZE, source, partial, kind], check=True, capture_output=True)
        partial.rename(path)
    return path


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_logprobs_equal_transformers_for_the_same_file(kind):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    path = smollm(kind)
    with tomlm.Model(frontend := open_frontend(path, dtype="float32", kv_memory="64MiB")) as model:
        assert frontend.manifest.weight_bytes <= 1.2 * path.stat().st_size
        ours = model.chat([{"role": "user", "content": "Why is the sky blue?"}], max_new_tokens=12, logprobs=True)
    ids = torch.tensor(ours.prompt_ids + ours.token_ids)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(ids[None]).logits[0, :-1].double().log_softmax(-1).gather(-1, ids[1:, None])[:, 0].numpy()
    gap = np.abs(np.array(ours.prompt_logprobs + ours.token_logprobs) - expected).max()
    assert gap < 1e-3


def test_ids_equal_llama_cpps_and_the_original_may_draft():
    path, texts = smollm("Q8_0"), [*AWKWARD_TEXTS, "<|im_start|>user\n hi<|im_end|> \n", "\x00\x04\x06\x1b[0m\x7f"]
    tokenizer = TextAssets.read(path).tokenizer
    assert [tokenizer.encode(text) for text in texts] == llama_cpp.tokenize(path, texts)
    original = Source.of(locate(DEFAULT_MODEL, weights=False))
    assert Source.of(path).tokenizer_identity() == original.tokenizer_identity()
