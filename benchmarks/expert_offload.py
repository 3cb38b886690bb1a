"""Peak memory and throughput of a batch job, with the experts resident and with a sixth of them in memory.

The model is a random Mixtral of 1.6 GB. Each job runs twice, and the first run only fills the compilation cache.
"""

import argparse
import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.processes import run_batch
from tests.support_text import tiny_text_checkpoint

LAYERS, EXPERTS, HIDDEN, WIDTH, VOCAB = 8, 64, 512, 1024, 4096
EXPERT_BYTES = LAYERS * EXPERTS * 3 * HIDDEN * WIDTH * 2
REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 256, 16, 16


def write_checkpoint(folder: Path) -> None:
    """A Mixtral, a layer to a file, with the tests' tokenizer."""
    random = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> np.ndarray:
        return (random.standard_normal((rows, columns), np.float32) / columns**0.5).astype(ml_dtypes.bfloat16)

    ones = np.ones(HIDDEN, ml_dtypes.bfloat16)
    ends = {"model.embed_tokens": matrix(VOCAB, HIDDEN), "lm_head": matrix(VOCAB, HIDDEN), "model.norm": ones}
    weight_map = {}

    def save(file: str, prefix: str, tensors: dict[str, np.ndarray]) -> None:
        named = {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}
        save_file(named, folder / file)
        weight_map.update(dict.fromkeys(named, file))

    folder.mkdir(parents=True, exist_ok=True)
    save("ends.safetensors", "", ends)
    for layer in range(LAYERS):
        tensors = {f"self_attn.{name}_proj": matrix(HIDDEN, HIDDEN) for name in "qo"}
        tensors |= {f"self_attn.{name}_proj": matrix(HIDDEN // 4, HIDDEN) for name in "kv"}
        tensors |= {"input_layernorm": ones, "post_attention_layernorm": ones}
        tensors["block_sparse_moe.gate"] = matrix(EXPERTS, HIDDEN)
        for expert in range(EXPERTS):
            maps = {"w1": matrix(WIDTH, HIDDEN), "w2": matrix(HIDDEN, WIDTH), "w3": matrix(WIDTH, HIDDEN)}
            tensors |= {f"block_sparse_moe.experts.{expert}.{name}": each for name, each in maps.items()}
        save(f"layer-{layer}.safetensors", f"model.layers.{layer}.", tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "tokenizer.json").write_bytes((tiny_text_checkpoint() / "tokenizer.json").read_bytes())
    config = {"model_type": "mixtral", "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": LAYERS, "num_attention_heads": 8, "num_key_value_heads": 2}
    config |= {"num_local_experts": EXPERTS, "num_experts_per_tok": 4, "max_position_embeddings": 256}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Where the checkpoint is written, once.")
    model, budget = parser.parse_args().folder, EXPERT_BYTES // 6
    if not (model / "config.json").exists():
        write_checkpoint(model)
    prompts = np.random.default_rng(1).integers(10, 250, (REQUESTS, PROMPT_TOKENS)).tolist()
    bodies = [{"prompt": ids, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True} for ids in prompts]
    print(f"The experts take {EXPERT_BYTES / 1e6:,.0f} MB, and the budget is {budget / 1e6:,.0f} MB.")
    settings = {
        "resident": (),
        "resident, with steps as large": ("--max-sequences", "256", "--max-step-tokens", "2048"),
        "offloaded": ("--expert-memory", str(budget)),
    }
    texts = {}
    for name, flags in settings.items():
        run_batch(model, bodies, *flags)
        job, texts[name] = run_batch(model, bodies, *flags)
        print(f"{name}: {REQUESTS * NEW_TOKENS / job.seconds:,.0f} tok/s, peak {job.peak_megabytes:,.0f} MB")
    same = sum(map(str.__eq__, texts["offloaded"], texts["resident, with steps as large"]))
    print(f"With equal steps, {same} of {REQUESTS} texts are the same.")


if __name__ == "__main__":
    main()
