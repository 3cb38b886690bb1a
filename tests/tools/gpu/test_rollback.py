"""A hybrid that drafts, compiled for a card."""

import pytest

from tests.tools.gpu.programs import real_config, step
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions
from tomlm.tools.gpu.report import pool_on

pytestmark = [pytest.mark.cuda, pytest.mark.full]


def test_state_that_rolls_back_stays_in_place():
    config = real_config("qwen3.5-9b")
    config = config.get("text_config", config) | {"num_hidden_layers": 2}
    config["layer_types"] = ["linear_attention", "full_attention"]
    model = compile_model(Source(config), CompileOptions(random_weights=True, target="h100", max_rollback=7))
    groups, pages = model.manifest.cache_groups, pool_on("h100", model.manifest).pages
    (state_bytes,) = (count * group.page_bytes for group, count in zip(groups, pages, strict=True) if group.rollback)
    report, _ = step(model, "prefill", 64)
    # Even the smallest of the large arrays, the journal, is over a twelfth of the state's pool.
    assert report.scratch_bytes < state_bytes / 12
    assert report.aliased_bytes >= report.cache_bytes
