"""Where a spec knowingly differs from transformers, loading says so."""

import pytest

from tests.support import golden
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.source import Source
from tomlm.core.options import CompileOptions


def longrope(long_factor):
    factors = {"short_factor": [1.0] * 2, "long_factor": [long_factor] * 2, "short_mscale": 1.2, "long_mscale": 1.2}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 16, **factors}
    return {"head_dim": 4, "rope_parameters": rope}


@pytest.mark.parametrize(
    ("name", "agreeing", "departing", "word"),
    [
        ("phimoe", longrope(1.0), longrope(4.0), "long_factor"),
        (
            "dbrx",
            {"attn_config": {"rope_theta": 5e5}, "rope_parameters": {"rope_theta": 5e5}},
            {"attn_config": {"rope_theta": 5e5}, "rope_parameters": None, "rope_theta": None},
            "attn_config",
        ),
    ],
)
def test_a_departure_is_logged_only_where_it_applies(caplog, name, agreeing, departing, word):
    options = CompileOptions(random_weights=True)
    compile_model(Source(golden(name).config | agreeing), options)
    assert "departs" not in caplog.text
    compile_model(Source(golden(name).config | departing), options)
    assert f"The spec '{name}' departs from transformers" in caplog.text
    assert word in caplog.text
