"""Real drafters with tiny random weights, through `tomlm.load`: whatever they guess, the output is the model's own."""

import functools
import json

import pytest
from safetensors.numpy import load_file

import tomlm
from tests.loading.test_lora import write_adapter
from tests.runtime.toy_drafter import always_drafting
from tests.support import golden, tiny_checkpoint
from tests.support_text import open_frontend
from tests.tiny_drafters import tiny_drafter, tiny_with_mtp
from tomlm.loading.models import save_artifact
from tomlm.options import LoadOptions
from tomlm.serve.jobs.identity import batch_identity

full = pytest.mark.full

SMALL = {"dtype": "float32", "max_context": 128, "max_step_tokens": 8, "max_sequences": 8, "kv_memory": "4MiB"}
# With so few tokens to choose from, a random drafter is sometimes right. So it is when noise outweighs the logits.
GREEDY = {"temperature": 0, "logit_bias": {5: 100, 7: 100}}
SEEDED = {"temperature": 3, "seed": 1}
DENSE_LATENT_WINDOWED_HYBRID = ("llama", "deepseek_v3", "gpt_oss", "qwen3_next")
TARGETS = {
    **dict.fromkeys(("eagle3", "dflash", "dspark"), DENSE_LATENT_WINDOWED_HYBRID),
    "mtp": ("mimo", "deepseek_v3", "mimo_v2_flash", "qwen3_next", "deepseek_v4"),
}


def checkpoint_and_draft(target, kind):
    return (tiny_with_mtp(target), "mtp") if kind == "mtp" else (tiny_checkpoint(target), tiny_drafter(kind, target))


def replies(model, target, **request):
    prompt = golden(target).prompt_ids
    completions = model.generate([prompt[:21], prompt[:5]], max_new_tokens=40, ignore_eos=True, **request)
    return [completion.token_ids for completion in completions]


@functools.cache
def plain_replies(target):
    with tomlm.load(tiny_checkpoint(target), **SMALL) as model:
        return replies(model, target, **GREEDY), replies(model, target, **SEEDED)


def drafted_replies(frontend, target, **request):
    """The replies, once it is checked that drafts were both accepted and rejected."""
    always_drafting(frontend.engine._loop.speculator)
    before = frontend.engine.stats()
    ids = replies(tomlm.Model(frontend), target, **request)
    after = frontend.engine.stats()
    assert after.drafted_tokens - before.drafted_tokens > after.accepted_tokens - before.accepted_tokens > 0
    return ids


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        pytest.param(target, kind, marks=() if (target, kind) == ("llama", "dspark") else full)
        for kind, targets in TARGETS.items()
        for target in targets
    ],
)
def test_greedy_and_seeded_output_are_the_same_with_and_without_a_drafter(target, kind):
    checkpoint, draft = checkpoint_and_draft(target, kind)
    with open_frontend(checkpoint, draft=draft, **SMALL) as frontend:
        drafted = drafted_replies(frontend, target, **GREEDY), drafted_replies(frontend, target, **SEEDED)
    assert drafted == plain_replies(target)


@full
@pytest.mark.parametrize(
    ("target", "kind", "options"),
    [
        ("deepseek_v3", "mtp", {"tp": 2}),
        ("llama", "dspark", {"tp": 2}),
        ("deepseek_v3", "mtp", {"expert_memory": 1000}),
        ("llama", "eagle3", {"draft_quantize": "int8", "kv_layout": "contiguous"}),
        ("gpt_oss", "dflash", {"kv_layout": "ring"}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else value,
)
def test_options_that_change_no_token_change_none_with_a_drafter(target, kind, options):
    checkpoint, draft = checkpoint_and_draft(target, kind)
    with open_frontend(checkpoint, draft=draft, **SMALL | options) as frontend:
        assert drafted_replies(frontend, target, **SEEDED) == plain_replies(target)[1]


@full
def test_a_drafters_pages_are_preempted_offloaded_and_found_again():
    options = SMALL | {"max_context": 64, "kv_memory": tight_pool(), "kv_offload": "4MiB"}
    with open_frontend(tiny_checkpoint(), draft=tiny_drafter("eagle3"), **options) as frontend:
        for _ in range(2):
            assert drafted_replies(frontend, "llama", **SEEDED) == plain_replies("llama")[1]
        assert frontend.engine.stats().preemptions > 0
        assert frontend.engine.stats().reused_tokens > 0


def tight_pool():
    """Room for five pages, where the two replies take seven."""
    with open_frontend(tiny_checkpoint(), draft=tiny_drafter("eagle3"), **SMALL) as frontend:
        return 5 * frontend.engine.manifest.cache_groups[0].page_bytes


@full
def test_a_quantised_model_drafts_with_an_adapter_and_with_new_weights(tmp_path):
    write_adapter(tmp_path, tiny_checkpoint(), ["q_proj", "v_proj"])
    name = "model.layers.0.self_attn.o_proj.weight"
    update = {name: -load_file(tiny_checkpoint() / "model.safetensors")[name]}
    request = SEEDED | {"adapter": tmp_path, "frequency_penalty": 0.5}

    def before_and_after(generate, **options):
        with open_frontend(tiny_checkpoint(), quantize="int8", **SMALL, **options) as frontend:
            before = generate(frontend, "llama", **request)
            frontend.update_weights(update)
            return before, generate(frontend, "llama", **request)

    before, after = before_and_after(drafted_replies, draft=tiny_drafter("dspark"))
    assert before != after
    assert (before, after) == before_and_after(
        lambda frontend, *rest, **request: replies(tomlm.Model(frontend), *rest, **request)
    )


@full
def test_an_artifact_keeps_its_drafter_and_takes_another(tmp_path, monkeypatch):
    target, folder = "qwen3_next", tmp_path / "artifact"
    save_artifact(tiny_with_mtp(target), folder, LoadOptions.parse(draft="mtp", **SMALL), lambda *progress: None)
    with open_frontend(folder, draft=tiny_drafter("dspark", target)) as frontend:
        assert frontend.engine.manifest.drafter.name == "dspark"
        assert drafted_replies(frontend, target, **SEEDED) == plain_replies(target)[1]
    monkeypatch.delattr("tomlm.compiler.pipeline.relower")
    with open_frontend(folder, draft="mtp") as frontend:
        assert drafted_replies(frontend, target, **SEEDED) == plain_replies(target)[1]


def test_an_artifact_refuses_to_hold_a_drafter_that_is_not_compiled_into_it(tmp_path):
    for draft in ("ngram", tiny_checkpoint()):
        with pytest.raises(tomlm.TomlmError, match=r"Give --draft .* when you run it"):
            save_artifact(tiny_checkpoint(), tmp_path / "artifact", LoadOptions.parse(draft=draft), print)


@full
def test_a_job_may_resume_with_another_drafter_or_none():
    def identity(**given):
        with open_frontend(tiny_with_mtp("qwen3_next"), **SMALL | given) as frontend:
            return json.dumps(batch_identity(frontend, LoadOptions.parse(**given), chat_format=None))

    assert identity() == identity(draft="mtp") == identity(draft="ngram") != identity(kv_dtype="bfloat16")


def test_a_step_with_no_room_for_a_draft_is_reported(caplog):
    open_frontend(tiny_checkpoint(), draft="ngram", **SMALL | {"max_sequences": 1}).close()
    assert "Nothing will be drafted" in caplog.text
