"""Artifacts and goldens that the release wrote."""

import json

import jax
import numpy as np
import pytest

import tomlm
from tomlm.authoring import Golden
from tomlm.authoring.compare import TOLERANCE


def complete(source, recipe, **options):
    with tomlm.load(source, kv_memory="4MiB", **options) as model:
        request = {"max_new_tokens": len(recipe.greedy_ids), "temperature": 0, "ignore_eos": True, "logprobs": True}
        return model.generate([list(recipe.prompt_ids)], **request)[0]


@pytest.mark.parametrize("relower", [False, True], ids=["stored_functions", "from_the_plan"])
@pytest.mark.parametrize(("name", "golden"), [("side_input", "gemma4_text"), ("delta_rule", "qwen3_next")])
def test_an_artifact_gives_its_goldens_log_probs(release, caplog, name, golden, relower):
    folder, recipe = release / "artifacts" / name, Golden.read(release / "goldens" / f"{golden}.json")
    with caplog.at_level("INFO", "tomlm"):
        completion = complete(folder, recipe, relower=relower)
    assert tuple(completion.token_ids) == recipe.greedy_ids
    np.testing.assert_allclose(completion.prompt_logprobs, recipe.prompt_logprobs, atol=TOLERANCE)
    np.testing.assert_allclose(completion.token_logprobs, recipe.greedy_logprobs, atol=TOLERANCE)
    # An installation with no compiler relies on the stored functions.
    same_jax = json.loads((folder / "build.json").read_text())["jax"] == jax.__version__
    assert ("lowered again" in caplog.text) == (relower or not same_jax)


@pytest.mark.parametrize("name", ["int4", "int8", "fp8_adapters"])
def test_a_quantised_artifact_equals_its_checkpoint_quantised_today(release, tmp_path, name):
    folder, recipe = release / "artifacts" / name, Golden.read(release / "goldens" / "llama.json")
    options = json.loads((folder / "build.json").read_text())["options"]
    stored, fresh = complete(folder, recipe), complete(recipe.write_checkpoint(tmp_path), recipe, **options)
    assert stored.token_ids == fresh.token_ids
    np.testing.assert_allclose(stored.prompt_logprobs, fresh.prompt_logprobs, atol=TOLERANCE)


@pytest.mark.full
def test_a_recurrent_artifact_gains_rollback_for_a_drafter(release):
    folder, request = release / "artifacts" / "delta_rule", {"logit_bias": {5: 9, 7: 9}, "seed": 0, "temperature": 1}

    def generate(**options):
        with tomlm.load(folder, kv_memory="4MiB", **options) as model:
            return model.generate([[5, 7, 7, 5] * 3], max_new_tokens=40, ignore_eos=True, **request)[0]

    drafted = generate(draft="ngram", max_sequences=4)
    assert drafted.timings.accepted_tokens > 0
    assert drafted.token_ids == generate().token_ids
