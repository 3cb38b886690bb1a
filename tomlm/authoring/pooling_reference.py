"""transformers and sentence-transformers as the outside references of models that embed or score."""

import tempfile
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from tomlm.authoring import reference
from tomlm.authoring.divergence import Divergence, Stream, run_beside
from tomlm.authoring.golden import FORMAT, PoolingGolden, checksum, compress, draw, save_checkpoint
from tomlm.authoring.record import FIRST_ORDINARY_ID
from tomlm.compiler.plan.output import Pooling
from tomlm.core.errors import TomlmError
from tomlm.runtime.pooling import PoolInput

Results = Float[np.ndarray, "inputs width"]

INPUT_LENGTHS = (150, 37, 9, 1)  # The first is past the usual windows and distance buckets.


def random_inputs(vocab: int, context: int, seed: int, has_types: bool, pad_id: int | None) -> list[PoolInput]:
    """Inputs of several lengths. One holds the padding id inside it and at its end, since some families skip that."""
    random, inputs = np.random.RandomState(seed), []
    for number, length in enumerate(INPUT_LENGTHS):
        ids = random.randint(FIRST_ORDINARY_ID, vocab, min(length, context))
        if number == 2 and pad_id is not None:
            ids[[len(ids) // 2, -1]] = pad_id
        types = (np.arange(len(ids)) > len(ids) // 3).astype(int).tolist() if has_types else []
        inputs.append(PoolInput(ids.tolist(), types))
    return inputs


def record(config: Mapping[str, Any], seed: int) -> PoolingGolden:
    """Record a classifier's logits, or an encoder's mean state, for a few inputs of different lengths."""
    reference.check_is_small(config)
    recipes = compress(reference.stored_tensors(config))
    weights, text = draw(recipes, seed), reference.parse_config(config).get_text_config()
    context = getattr(text, "max_position_embeddings", 2**31) - 2  # Some families keep the first two positions.
    inputs = random_inputs(text.vocab_size, context, seed, getattr(text, "type_vocab_size", 0) > 1, text.pad_token_id)
    with tempfile.TemporaryDirectory() as folder:
        outputs = results_of(reference.load(save_checkpoint(Path(folder), config, weights)), inputs, "mean")
    if not np.isfinite(outputs).all():
        raise TomlmError("The reference's results are not finite. Choose multipliers that keep them near unit size.")
    recipe = {"config": config, "tensors": recipes, "seed": seed, "checksum": checksum(weights)}
    results = {
        "input_ids": [each.ids for each in inputs],
        "token_types": [each.types for each in inputs],
        "pooled": outputs.astype(float).round(6).tolist(),
    }
    return PoolingGolden.model_validate({"format": FORMAT, "reference": reference.NAME, **recipe, **results})


def results_of(model: Any, inputs: Sequence[PoolInput], pooling: Pooling) -> Results:
    """Run each input alone. A classifier gives its logits, and any other model its states, pooled."""
    rows = []
    for each in inputs:
        marks = {"token_type_ids": torch.tensor([each.types])} if each.types else {}
        output = model(input_ids=torch.tensor([each.ids]), **marks)
        rows.append(output.logits[0].numpy() if "logits" in output else _pooled(output[0][0].numpy(), pooling))
    return np.stack(rows)


def sentence_transformers_results(folder: Path, inputs: Sequence[Any], gives_scores: bool) -> Results:
    """Embed texts, or give the logits of pairs, with all that the checkpoint's modules.json lists."""
    try:
        import sentence_transformers
    except ImportError:
        raise TomlmError("This checkpoint's reference is sentence-transformers. Install 'tomlm[reference]'.") from None
    settings = {"device": "cpu", "local_files_only": True, "model_kwargs": {"dtype": torch.float32}}
    if gives_scores:
        scorer = sentence_transformers.CrossEncoder(str(folder), **settings)
        results = scorer.predict(inputs, batch_size=1, activation_fn=torch.nn.Identity())
    else:
        results = sentence_transformers.SentenceTransformer(str(folder), **settings).encode(inputs, batch_size=1)
    return np.asarray(results, np.float32).reshape(len(inputs), -1)


def first_divergence(model: Any, ids: list[int], stages: Mapping[str, Stream]) -> Divergence:
    def first_output(input_ids: Any, **_: Any) -> Any:
        return types.SimpleNamespace(logits=model(input_ids=input_ids)[0])

    return run_beside(first_output, ids, stages)[1]


def _pooled(states: Float[np.ndarray, "tokens width"], pooling: Pooling) -> Float[np.ndarray, " width"]:
    poolings = {
        "first": states[0],
        "last": states[-1],
        "max": states.max(axis=0),
        "mean": states.mean(axis=0),
        "sqrt_mean": states.sum(axis=0) / len(states) ** 0.5,
        "weighted_mean": np.average(states, axis=0, weights=np.arange(1, len(states) + 1)),
    }
    return np.asarray(poolings[pooling])
