"""The models that are timed: SmolLM2 as it is published, and a larger shape with random weights."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

from tomlm.loading.hub import fetch

MODELS = ["135M", "360M", "1B"]
LLAMA_1B_LAYERS = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def checkpoint_of(model: str, folder: Path) -> Path:
    """The 1B shape has Llama 3.2 1B's layers and SmolLM2's vocabulary. It is written into `folder`, with no weights."""
    if model != "1B":
        return fetch(f"HuggingFaceTB/SmolLM2-{model}-Instruct")
    small = checkpoint_of("135M", folder)
    folder.mkdir(parents=True, exist_ok=True)
    for file in small.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((small / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | LLAMA_1B_LAYERS))
    return folder


def has_weights(checkpoint: Path) -> bool:
    return (checkpoint / "model.safetensors").exists()


def tensors_of(checkpoint: Path) -> Iterator[tuple[str, np.ndarray]]:
    """A Llama checkpoint's tensors by name. If it has no weights they are random."""
    if has_weights(checkpoint):
        with safe_open(checkpoint / "model.safetensors", "np") as tensors:
            yield from ((key, tensors.get_tensor(key)) for key in tensors.offset_keys())
        return
    config = json.loads((checkpoint / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    random, gain = np.random.default_rng(0), np.ones(hidden, np.float32)

    def draw(outputs: int, inputs: int) -> np.ndarray:
        return (random.standard_normal((outputs, inputs), np.float32) * inputs**-0.5).astype(ml_dtypes.bfloat16)

    layer = {
        "input_layernorm": gain,
        "self_attn.q_proj": draw(hidden, hidden),
        "self_attn.k_proj": draw(kv_width, hidden),
        "self_attn.v_proj": draw(kv_width, hidden),
        "self_attn.o_proj": draw(hidden, hidden),
        "post_attention_layernorm": gain,
        "mlp.gate_proj": draw(inner, hidden),
        "mlp.up_proj": draw(inner, hidden),
        "mlp.down_proj": draw(hidden, inner),
    }
    yield "model.embed_tokens.weight", draw(config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        for name, array in layer.items():  # Rolled, since OpenVINO would store equal layers only once.
            yield f"model.layers.{index}.{name}.weight", np.roll(array, index, axis=0)
    yield "model.norm.weight", gain
