"""Check a model that embeds or scores, against a golden or beside its reference. Only the second needs torch."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from tomlm.authoring.golden import PoolingGolden
from tomlm.compiler.layers.stages import block_state_names
from tomlm.compiler.lower.ports import ExtraPorts
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.sentence_files import MODULES
from tomlm.compiler.source import Source
from tomlm.compiler.stored_plan import read_plan
from tomlm.core.contract.programs import Counts
from tomlm.core.errors import TomlmError
from tomlm.core.options import CompileOptions
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions
from tomlm.options.pooling import EmbedOptions, ScoreOptions
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.pooling import PoolingEngine, PoolInput

TOLERANCE = 1e-4
SMALL_PROGRAMS: dict[str, Any] = {"dtype": "float32", "max_step_tokens": 200, "max_sequences": 6}
"""One step holds all the inputs, with rows and tokens to spare."""
TEXTS = (
    "How often did the lighthouse keeper miss an entry in her log?",
    "She wrote down the wind, the ships that had passed, and whether the lamp needed oil. " * 8,
    "Zürich, 1998: 42 naïve CAFÉS!",
)


def golden_gap(golden: PoolingGolden, **compile_options: Any) -> float:
    """The largest difference from the golden's results, when all its inputs are packed into a step."""
    inputs = [PoolInput(ids, types) for ids, types in zip(golden.input_ids, golden.token_types, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        options = LoadOptions.parse(**SMALL_PROGRAMS | compile_options)
        with Frontend.open(golden.write_checkpoint(folder), options) as frontend:
            return _gap(_engine_of(frontend).submit(inputs).result(), np.array(golden.pooled))


def verify_pooling(
    folder: Path, options: CompileOptions, say: Callable[[str], None], prompt: str | None, tolerance: float
) -> bool:
    """Compare packed inputs with the reference's results for each alone. If they differ, name the first sublayer."""
    from tomlm.authoring import reference  # First, since it explains a missing torch.
    from tomlm.authoring.pooling_reference import (
        first_divergence,
        random_inputs,
        results_of,
        sentence_transformers_results,
    )

    options = CompileOptions.parse(**SMALL_PROGRAMS | options.given())
    with Frontend.open(folder, LoadOptions.parse(**options.given())) as frontend:
        engine = _engine_of(frontend)
        plan, info = read_plan(engine.plan), engine.info
        assert plan.pooler is not None
        inputs = random_inputs(plan.model.vocab, engine.max_context, 0, plan.model.token_types > 1, None)
        texts = list(TEXTS) if prompt is None else [prompt]
        if (folder / MODULES).exists():
            name, given = "sentence-transformers", [(texts[0], text) for text in texts] if info.labels else texts
            if info.labels:
                result = frontend.pooling("classify").classify(given, ScoreOptions(raw_scores=True, crop_prompt=True))
            else:
                result = frontend.pooling("embed").embed(given, EmbedOptions(crop_prompt=True))
            ours, expected = result.result().values, sentence_transformers_results(folder, given, bool(info.labels))
        else:
            if prompt is not None:
                inputs = [PoolInput(frontend.tokenizer.encode(prompt))]
            name, ours = reference.NAME, engine.submit(inputs).result()
            expected = results_of(reference.load(folder, pools=True), inputs, plan.pooler.poolings[0])
            if info.is_normalized:
                expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    gap = _gap(ours, expected)
    say(f"{len(ours)} inputs in one step, against {name} on each alone: largest gap {gap:.1e}.")
    if gap <= tolerance:
        say(f"They agree to within {tolerance:.2g}.")
        return True
    say(f"The limit is {tolerance:.2g}.")
    ids = list(inputs[0].ids)
    say(str(first_divergence(reference.load(folder, pools=True), ids, _stages(folder, options, plan, ids))))
    return False


def _engine_of(frontend: Frontend) -> PoolingEngine:
    if frontend.pooler is None:
        raise TomlmError('The spec generates text, and the reference does not. Set attention.mask = "full" in it.')
    return frontend.pooler.engine


def _gap(ours: Float[np.ndarray, "inputs _ours"], expected: Float[np.ndarray, "inputs _theirs"]) -> float:
    if ours.shape != expected.shape:
        raise TomlmError(f"The reference gives {expected.shape[1]} values for an input, and the spec {ours.shape[1]}.")
    return float(np.abs(ours - expected).max())


def _stages(folder: Path, options: CompileOptions, plan: Plan, ids: list[int]) -> dict[str, np.ndarray]:
    """The residual stream of one input, after the embedding and after each block."""
    names = ("embedding", *(name for layer in range(len(plan.layers)) for name in block_state_names(plan, layer)))
    compiled = compile_model(Source.of(folder), options, ExtraPorts(hidden_states=names))
    ports = compiled.manifest.programs["pool"].abstract_inputs(Counts(tokens=len(ids), sequences=1))
    inputs = {name: np.zeros(port.shape, port.dtype) for name, port in ports.items()}
    inputs |= {"tokens": np.array(ids, np.int32), "offsets": np.array([0, len(ids)], np.int32)}
    weights = Placement(compiled.manifest).weights(compiled.read_weight, lambda stage, done, total: None)
    states, _ = jax.jit(compiled.functions["pool"])(weights, {}, (), inputs)
    return {name: np.asarray(states[name]) for name in names}
