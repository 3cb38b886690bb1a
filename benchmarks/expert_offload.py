"""Peak memory and throughput of a batch job, with the experts resident and with a sixth of them in memory.

Usage: python -m benchmarks.expert_offload FOLDER. A random checkpoint of 1.6 GB is written there, once.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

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


def run(model: Path, *flags: str) -> tuple[float, float, list[str]]:
    """The job's own seconds, which leave out loading; the process's peak MB; and the texts."""
    random = np.random.default_rng(1)
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "requests.jsonl"), Path(folder, "results.jsonl")
        with source.open("w") as file:
            for number in range(REQUESTS):
                prompt = random.integers(10, 250, PROMPT_TOKENS).tolist()
                body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
                print(json.dumps({"custom_id": str(number), "url": "/v1/completions", "body": body}), file=file)
        command = [sys.executable, "-m", "tomlm", "batch", model, "-i", source, "-o", output, *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            log = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or not (summary := re.search(r" 0 errors.*took\s+([\d.]+)", log, re.DOTALL)):
            sys.exit(log)
        records = sorted(map(json.loads, output.read_text().splitlines()), key=lambda record: record["line"])
    texts = [record["response"]["body"]["choices"][0]["text"] for record in records]
    return float(summary[1]), usage.ru_maxrss * 1024 / 1e6, texts


def main() -> None:
    os.environ["TOMLM_WARM_START"] = "0"  # It would keep a copy of the checkpoint.
    model, budget = Path(sys.argv[1]), EXPERT_BYTES // 6
    if not (model / "config.json").exists():
        write_checkpoint(model)
        sys.exit("The checkpoint is written. Run this twice more: the first run fills the compilation cache.")
    print(f"The experts take {EXPERT_BYTES / 1e6:,.0f} MB, and the budget is {budget / 1e6:,.0f} MB.")
    settings = {
        "resident": (),
        "resident, with steps as large": ("--max-sequences", "256", "--max-step-tokens", "2048"),
        "offloaded": ("--expert-memory", str(budget)),
    }
    texts = {}
    for name, flags in settings.items():
        seconds, peak, texts[name] = run(model, *flags)
        print(f"{name}: {REQUESTS * NEW_TOKENS / seconds:,.0f} tok/s, peak {peak:,.0f} MB")
    same = sum(map(str.__eq__, texts["offloaded"], texts["resident, with steps as large"]))
    print(f"With equal steps, {same} of {REQUESTS} texts are the same.")


if __name__ == "__main__":
    main()
