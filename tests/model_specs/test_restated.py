"""A publisher's extra key passes in silence only while it agrees with the spec."""

import pytest

from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec

MIMO = {"model_type": "mimo_v2_flash", "num_hidden_layers": 6}


@pytest.mark.parametrize(
    ("config", "key", "agreeing", "differing"),
    [
        ({"model_type": "mistral", "num_hidden_layers": 1}, "max_sequence_length", 131072, 2048),
        ({"model_type": "qwen3_moe", "num_hidden_layers": 1}, "shared_expert_intermediate_size", 0, 512),
        (MIMO, "hybrid_layer_pattern", [0, 1, 1, 1, 1, 0], [0, 1, 1, 0, 1, 0]),
    ],
)
def test_a_restated_key_warns_only_if_it_differs(config, key, agreeing, differing):
    spec = find_spec(config)
    assert bind(spec, config | {key: agreeing}).unread_keys == []
    assert bind(spec, config | {key: differing}).unread_keys == [key]
