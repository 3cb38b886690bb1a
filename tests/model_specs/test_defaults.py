"""What holds for every shipped spec: it is short, and a key that a config omits takes transformers' default."""

import statistics

import pytest

from tests.model_specs.stand_ins import STAND_INS
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec, shipped_types
from tomlm.compiler.spec.reader import shipped_specs

INDEXER = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
# transformers leaves these null, and cannot run the model until a config gives them.
WITHOUT_DEFAULTS = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "qwen4_exp_text": {f"indexer_{key}": size for key, size in INDEXER.items()},
}
USUAL_SAMPLE = ("llama", "gpt2", "gemma3", "deepseek_v3", "qwen3_next", "mamba", "bert")


def bound(config):
    return bind(find_spec(config), config)


def test_the_median_spec_has_at_most_thirty_lines():
    assert statistics.median(len(path.read_text().splitlines()) for path in shipped_specs().values()) <= 30


def test_each_spec_is_named_after_a_type_that_it_serves():
    assert [name for name, path in shipped_specs().items() if shipped_types().get(name) != path] == []


@pytest.mark.reference
@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=[] if name in USUAL_SAMPLE else pytest.mark.full)
        for name in shipped_types()
        if name not in STAND_INS
    ],
)
def test_omitted_keys_take_the_defaults_of_transformers(model_type):
    from tomlm.authoring.reference import default_config, resolve

    sparse = {"model_type": model_type, **WITHOUT_DEFAULTS.get(model_type, {})}
    if wraps := find_spec(sparse).wraps:
        decoder = default_config(model_type)[wraps]["model_type"]
        sparse[wraps] = {"model_type": decoder, **WITHOUT_DEFAULTS.get(decoder, {})}
    full = bound(resolve(sparse))
    assert bound(sparse).plan.model_dump() == full.plan.model_dump()
    assert full.unread_keys == []
