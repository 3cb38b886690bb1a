"""Which stages run, and in what order. This process imports no JAX, so it holds no GPU and outlives any fault."""

import importlib.util
import json
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.card.stages import ROOT, Result, Stage, StageRunner

GRAPH_MODES = ("off", "all", "no-loops")
"""The reference comes first, and then the default, in case time runs out."""
GOLDENS = ("llama", "gpt2", "gpt_neox", "deepseek_v3", "gpt_oss", "qwen3_next")
MEAN_GAP = 2**-4
"""How far log-probs may differ on average. Logits of about 4 come from bfloat16, whose step there is 2**-5."""

ATTENTION = {
    "Llama": {"heads": 32, "kv_heads": 8, "key_dim": 128},
    "window and sinks": {"heads": 64, "kv_heads": 8, "key_dim": 64, "window": 128, "sinks": True},
    "cap and ALiBi": {"heads": 16, "kv_heads": 8, "key_dim": 256, "cap": 50.0, "alibi": True},
    "latent": {"heads": 16, "kv_heads": 1, "key_dim": 576, "value_dim": 512, "latent": True},
    "8-bit cache": {"heads": 32, "kv_heads": 8, "key_dim": 96, "cache_dtype": "int8"},
}
MATRICES = [
    ((28672, 4096), "int4", 32),
    ((4096, 14336), "int8", 32),
    ((6144, 4096), "fp8", 4096),
    ((4, 5760, 2880), "fp4", 32),
    ((4, 4096, 2048), "fp8", 128),
    ((4, 4096, 2048), "plain", 0),
]
TOY = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
TOY |= {"num_attention_heads": 2, "num_key_value_heads": 1}
DEVICE = Stage("device", "benchmarks.card.checks:device", seconds=90)


def check(runner: StageRunner, backends: Sequence[str], toy: bool) -> None:
    """Plain XLA goes first, so that there are results before any kernel of ours can hang the card."""
    if toy:
        models, modes = {"toy": (_config("llama-3.2-1b", **TOY), None)}, GRAPH_MODES[:1]
    else:
        models, modes = cut_models(), GRAPH_MODES
    goldens = Stage("float32", "benchmarks.card.checks:float32", {"goldens": GOLDENS[: 1 if toy else None]}, 240)
    references = _check_models(runner, models, ["xla"], modes, {}, also=[goldens])
    if not toy:
        runner.run_together([stage for backend in backends for stage in _kernel_stages(backend)])
        if not runner.run(DEVICE):
            return
    _check_models(runner, models, backends, modes, references)


def speed(runner: StageRunner, engines: Sequence[str], batches: list[int], toy: bool) -> None:
    """One stage at a time, the most wanted first."""
    measured = runner.run(Stage("bandwidth", "benchmarks.card.speed:bandwidth", {"size": 2**24 if toy else 2**31}))
    if not measured:
        return
    name, config = ("toy", _config("llama-3.2-1b", **TOY)) if toy else ("llama-3.1-8b", _config("llama-3.1-8b"))
    common = {"config": config, "batches": batches, "new_tokens": 16 if toy else 256}
    ours = common | {"long_prompt": 64 if toy else 8192, "bytes_per_second": measured[0]["bytes_per_second"]}
    if "tomlm" in engines:
        runner.run(Stage(f"{name} tomlm bfloat16", "benchmarks.card.speed:tomlm", ours | {"quantize": None}, 330))
        runner.run(Stage(f"{name} tomlm int4", "benchmarks.card.speed:tomlm", ours | {"quantize": "int4"}, 330))
    for engine in engines:
        if engine == "tomlm":
            continue
        label = f"{name} {engine} bfloat16"
        if importlib.util.find_spec(engine):
            runner.run(
                Stage(label, "benchmarks.card.peers:decode", common | {"engine": engine}, 300, is_required=False)
            )
        else:
            runner.note({"stage": label, "text": "not installed", "status": "not installed"})


def compare(result: Result, reference: Result) -> Result:
    """Judge one run of `checks.whole_model` against the run with plain XLA and no graphs."""
    prefill = _mean_gap(result["prompt"], reference["prompt"])
    decode = _mean_gap(result["decoded"], result["prefilled"])
    return {
        "stage": result["stage"],
        "text": f"log-probs are off by {prefill:.2g} in prefill and {decode:.2g} in decode; {MEAN_GAP:.2g} is allowed",
        "failed": not (prefill <= MEAN_GAP and decode <= MEAN_GAP),
        "fallbacks": result["fallbacks"],
    }


def _check_models(
    runner: StageRunner,
    models: dict[str, tuple[dict[str, Any], str | None]],
    backends: Sequence[str],
    modes: Sequence[str],
    references: dict[str, Result],
    also: Sequence[Stage] = (),
) -> dict[str, Result]:
    """Run each model with each backend in each graph mode. Its first result with plain XLA is its reference."""
    variants = [(name, backend, mode) for mode in modes for name in models for backend in backends]
    stages = [
        Stage(
            f"{name}, {backend} kernels, graphs {mode}",
            "benchmarks.card.checks:whole_model",
            {"config": models[name][0], "quantize": models[name][1]},
            seconds=240,
            variables={"TOMLM_KERNELS": backend, "TOMLM_CUDA_GRAPHS": mode},
        )
        for name, backend, mode in variants
    ]
    references = dict(references)
    for (name, backend, _), results in zip(variants, runner.run_together([*stages, *also]), strict=False):
        for result in results:
            if backend == "xla":
                references.setdefault(name, result)
            if name in references:
                runner.note(compare(result, references[name]))
    return references


def cut_models() -> dict[str, tuple[dict[str, Any], str | None]]:
    """Two layers at real widths: dense in bfloat16, experts with packed weights, and recurrent."""
    cut = {"num_hidden_layers": 2, "vocab_size": 32768}
    return {
        "llama-3.2-1b": (_config("llama-3.2-1b", **cut), None),
        "gpt-oss-20b in int4": (_config("gpt-oss-20b", **cut), "int4"),
        "qwen3.5-9b": (_config("qwen3.5-9b", **cut, full_attention_interval=2), None),
    }


def _kernel_stages(backend: str) -> list[Stage]:
    variables, stages = {"TOMLM_KERNELS": backend}, []
    for name, traits in ATTENTION.items():
        shape = {"value_dim": traits["key_dim"], "scale": traits["key_dim"] ** -0.5, "cache_dtype": "bfloat16"} | traits
        stages.append(Stage(f"{backend}, {name}", "benchmarks.card.checks:attention", {"shape": shape}, 90, variables))
    for shape, encoding, group in MATRICES:
        arguments = {"shape": shape, "encoding": encoding, "group": group}
        stages.append(Stage(f"{backend}, {shape}", "benchmarks.card.checks:matmul", arguments, 90, variables))
    return stages


def _config(name: str, **changes: Any) -> dict[str, Any]:
    return json.loads((ROOT / "benchmarks/configs" / name / "config.json").read_text()) | changes


def _mean_gap(left: Sequence[float], right: Sequence[float]) -> float:
    return statistics.fmean(abs(one - other) for one, other in zip(left, right, strict=True))
