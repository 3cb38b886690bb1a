"""Write a Llama checkpoint as GGUF, and have llama.cpp quantise it."""

import ctypes
import json
from pathlib import Path
from typing import Any

import gguf
import lazy_loader
import numpy as np

from benchmarks.cpu.checkpoints import tensors_of

llama_cpp = lazy_loader.load("llama_cpp")  # Writing BF16 does not need it.
KINDS = {
    "int8": gguf.LlamaFileType.MOSTLY_Q8_0,
    "int4": gguf.LlamaFileType.MOSTLY_Q4_0,
    "Q4_K_M": gguf.LlamaFileType.MOSTLY_Q4_K_M,
}


def gguf_file(checkpoint: Path, format: str, folder: Path) -> Path:
    """BF16 or one of `KINDS`, made on first use."""
    path, partial = folder / f"{format}.gguf", folder / f"{format}.partial"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    if format == "bf16":
        _write(checkpoint, partial)
    else:
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = KINDS[format]
        source = gguf_file(checkpoint, "bf16", folder)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(params)):
            raise RuntimeError(f"llama.cpp could not write {path}")
    return partial.rename(path)


def _write(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    _add_vocabulary(writer, checkpoint / "tokenizer.json")
    _add_tensors(writer, checkpoint, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer: gguf.GGUFWriter, file: Path) -> None:
    tokenizer = json.loads(file.read_text())
    ids, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if id in special else kinds.NORMAL for id in range(len(ids))])
    gguf.SpecialVocab(file.parent, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_tensors(writer: gguf.GGUFWriter, checkpoint: Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for key, array in tensors_of(checkpoint):
        name = names.get_name(key, try_suffixes=(".weight",))
        if heads := rotated.get(key.split(".")[-2]):  # llama.cpp rotates neighbouring pairs.
            array = array.reshape(heads, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        if array.ndim == 1:
            writer.add_tensor(name, array.astype(np.float32))
        else:
            writer.add_tensor(name, array.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
