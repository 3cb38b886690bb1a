"""Real drafters with tiny random weights, through `tomlm.load`: whatever they guess, the output is the model's own."""

import functools

import pytest

import tomlm
from tests.runtime.toy_drafter import always_drafting
from tests.support import golden, tiny_checkpoint
from tests.support_text import open_frontend
from tests.tiny_drafters import tiny_drafter, tiny_with_mtp

full = pytest.mark.full

SMALL = {"dtype": "float32", "max_context": 128, "max_step_tokens": 8, "max_sequences": 8, "kv_memory": "4MiB"}
# With so few tokens to choose from, a random drafter is sometimes right. So it is when noise outweighs the logits.
GREEDY = {"temperature": 0, "logit_bias": {5: 100, 7: 100}}
SEEDED = {"temperature": 3, "seed": 1}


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
        for target, kind in [
            *(
                (target, kind)
                for kind in ("eagle3", "dflash", "dspark")
                for target in ("llama", "deepseek_v3", "gpt_oss", "qwen3_next")
            ),
            *((target, "mtp") for target in ("glm4_moe", "deepseek_v3", "qwen3_next", "qwen3_5_text")),
        ]
    ],
)
def test_greedy_and_seeded_output_are_the_same_with_and_without_a_drafter(target, kind):
    checkpoint, draft = checkpoint_and_draft(target, kind)
    with open_frontend(checkpoint, draft=draft, **SMALL) as frontend:
        drafted = drafted_replies(frontend, target, **GREEDY), drafted_replies(frontend, target, **SEEDED)
    assert drafted == plain_replies(target)
