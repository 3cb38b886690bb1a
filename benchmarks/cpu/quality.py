"""KL divergence from transformers in float32, over the whole vocabulary, on prose and code that ship with Python."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.cpu.engines import GGUF_PEERS, Transformers, gguf_readers
from benchmarks.cpu.gguf_files import gguf_file
from benchmarks.cpu.texts import CALIBRATION, CODE, PROSE
from tomlm.core.contract.programs import block_table
from tomlm.loading.calibration import with_calibration
from tomlm.loading.sources import open_model
from tomlm.options import LoadOptions
from tomlm.runtime.execute.placement import Placement
from tomlm.text.assets import TextAssets

WINDOW = 512
VARIANTS = {
    "bf16": LoadOptions(),
    "int8": LoadOptions(quantize="int8"),
    "int4": LoadOptions(quantize="int4"),
    "fp8": LoadOptions(quantize="fp8"),
    "bf16, int8 cache": LoadOptions(kv_dtype="int8"),
}


class TomlmLogits:
    """The compiled functions themselves, since the public API gives only the likeliest tokens."""

    def __init__(self, checkpoint: Path, options: LoadOptions) -> None:
        opened = open_model(checkpoint, options.for_compiler())
        compiled = with_calibration(opened, TextAssets.read(checkpoint), options, None).compiled
        placement, groups = Placement(compiled.manifest), compiled.manifest.cache_groups
        self.weight_bytes = compiled.manifest.weight_bytes
        self._weights = placement.weights(compiled.read_weight, lambda *progress: None)
        self._cache = placement.cache(tuple(group.table_width for group in groups))
        one_window = {
            "offsets": np.array([0, WINDOW], np.int32),
            "lengths": np.array([WINDOW], np.int32),
            "total_lengths": np.array([WINDOW], np.int32),
            "adapter_slots": np.array([-1], np.int32),
        }
        for index, group in enumerate(groups):
            one_window[block_table(index)] = np.arange(group.table_width, dtype=np.int32)[None]

        def forward(weights: Any, cache: Any, ids: jax.Array) -> tuple[jax.Array, Any]:
            inputs = jax.device_put(one_window) | {"tokens": ids}
            outputs, cache = compiled.functions["prefill"](weights, {}, cache, inputs)
            rows = {"hidden": outputs["hidden"], "live": inputs["lengths"][0]}
            outputs, _ = compiled.functions["head"](weights, {}, (), rows)
            return outputs["logits"], cache

        self._forward = jax.jit(forward, donate_argnames="cache")

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        logits, self._cache = self._forward(self._weights, self._cache, np.array(ids, np.int32))
        return np.asarray(logits)

    def close(self) -> None:
        del self._weights, self._cache


def divergences(checkpoint: Path, formats: list[str], peers: list[str], work: Path) -> dict[str, Any]:
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    windows = [tokenizer.encode(text).ids[:WINDOW] for text in PROSE + CODE]
    assert all(len(ids) == WINDOW for ids in windows)
    reference = Transformers(checkpoint, exact=True)
    truths = [reference.logits(ids) for ids in windows]
    reference.close()

    def measure(engine: Any) -> dict[str, float]:
        scores = np.array([_compare(truth, engine.logits(ids)) for truth, ids in zip(truths, windows, strict=True)])
        size = engine.weight_bytes
        engine.close()
        prose, code = (float(part[:, 0].mean()) for part in np.split(scores, [len(PROSE)]))
        kl, same = map(float, scores.mean(0))
        return {"kl": kl, "kl_prose": prose, "kl_code": code, "same_top": same, "weight_bytes": size}

    def theirs(format: str, engines: list[str]) -> dict[str, Any]:
        return {name: measure(GGUF_PEERS[name](gguf_file(checkpoint, format, work))) for name in engines}

    results: dict[str, Any] = {}
    for name, options in VARIANTS.items():
        if name in formats:
            ours = measure(TomlmLogits(checkpoint, options))
            results[name] = {"tomlm": ours} | theirs(name, gguf_readers(name, peers))
        elif "bf16" in formats and name not in ("int8", "int4"):  # These have no peer.
            results[name] = {"tomlm": measure(TomlmLogits(checkpoint, options))}
    if "int4" in formats:
        results["Q4_K_M"] = theirs("Q4_K_M", gguf_readers("Q4_K_M", peers))
        file = work / "calibration.txt"
        file.write_text(CALIBRATION, "utf-8")
        for name, calibrate in {"a file": file, "its own text": True}.items():
            calibrated = TomlmLogits(checkpoint, LoadOptions(quantize="int4", calibrate=calibrate))
            results[f"int4, calibrated on {name}"] = {"tomlm": measure(calibrated)}
    return results


@jax.jit
def _compare(truth: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    expected, actual = jax.nn.log_softmax(truth), jax.nn.log_softmax(logits)
    divergence = (jax.numpy.exp(expected) * (expected - actual)).sum(-1).mean()
    return divergence, (truth.argmax(-1) == logits.argmax(-1)).mean()
