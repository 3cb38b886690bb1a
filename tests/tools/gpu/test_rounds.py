"""A round of drafting at published sizes, compiled for H100s that are not here. Nothing runs."""

import re

import pytest

from tests.tools.gpu.programs import real_config, real_model, step, weight_copies
from tomlm.compiler.source import Source
from tomlm.runtime.execute import memory

pytestmark = [pytest.mark.cuda, pytest.mark.full]
SEQUENCES = 32
TO_THE_HOST = re.compile(r"\b(send|recv|infeed|outfeed)\(|python_\w*callback|MoveToHost|S\(5\)")
"""How HLO shows a transfer, a callback, or an array in the host's memory."""


def dspark_for_qwen3_8b():
    """As DeepSpec makes its config: the target's, with five layers and these keys."""
    own = {"block_size": 7, "mask_token_id": 151669, "markov_rank": 256, "target_layer_ids": [1, 9, 17, 25, 33]}
    config = real_config("qwen3-8b", architectures=["Qwen3DSparkModel"], num_hidden_layers=5, num_target_layers=36)
    return Source(config | own)


def assert_round_stays_on_the_device(model):
    """A round is the step that verifies the last drafts, and then the program that makes the next."""
    rows = SEQUENCES * (1 + model.manifest.drafter.usual_tokens)
    for report, hlo in (step(model, "prefill", rows), step(model, "decode", SEQUENCES, drafts=True)):
        assert report.aliased_bytes >= report.cache_bytes
        # Each of the cache's arrays is larger than this, so none is copied.
        assert report.scratch_bytes < report.cache_bytes / len(model.manifest.cache_groups[0].arrays)
        assert report.scratch_bytes <= memory.scratch_bytes(model.manifest, rows)
        assert not TO_THE_HOST.search(hlo)
        # An activation, with a row for each token, may happen to have as many elements as a matrix.
        assert not [shape for _, shape in weight_copies(model, hlo) if shape[0] != report.tokens]


def test_qwen3_8b_drafts_with_dspark():
    model = real_model("qwen3-8b", drafter=dspark_for_qwen3_8b())
    assert set(model.manifest.attention_kernels["prefill"]) == {"mosaic"}
    assert_round_stays_on_the_device(model)


def test_four_layers_of_deepseek_v3_draft_with_mtp():
    assert_round_stays_on_the_device(real_model("deepseek-v3", layers=4, drafter="mtp", tp=2, ep=8))
