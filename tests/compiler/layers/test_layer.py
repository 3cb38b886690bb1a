import pytest

from tests.support import golden
from tomlm.authoring import check_golden

BOTH_LAYERS_AS_ONE = """
extends = "llama"
model.layers = 1
layer.blocks = ["attention", "ffn", "values", "items"]
values = { kind = "attention", type = "gqa", heads = 4, kv_heads = 2, head_dim = "=head_dim" }
items = { kind = "ffn", width = "=intermediate_size" }
weights.layers = "layers."
"""
ATTENTION = {"pre_norm": "input_layernorm", "out": "self_attn.o_proj"} | {x: f"self_attn.{x}_proj" for x in "qkv"}
FFN = {"pre_norm": "post_attention_layernorm"} | {x: f"mlp.{x}_proj" for x in ("gate", "up", "down")}


@pytest.mark.parametrize("tp", [1, 2])
def test_a_layer_can_use_a_kind_twice(tmp_path, tp):
    """The second branches have names that a dict's methods also have, which must not matter."""
    branches = [("attention", 0, ATTENTION), ("ffn", 0, FFN), ("values", 1, ATTENTION), ("items", 1, FFN)]
    weights = [
        f'weights.{branch}.{role} = "{layer}.{name}"'
        for branch, layer, names in branches
        for role, name in names.items()
    ]
    spec = tmp_path / "folded.toml"
    spec.write_text(BOTH_LAYERS_AS_ONE + "\n".join(weights))
    assert check_golden(golden("llama"), spec, tp=tp) < 1e-3
