"""What binding makes of a block: its faults, its limits, and the weights that it asks for."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.compiler.layers.equations.blocks import bind_layers, write_spec
from tomlm import TomlmError
from tomlm.authoring.check import check_spec
from tomlm.compiler.layers.network import Network
from tomlm.compiler.pipeline import compile_model
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.reader import read_spec
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.match import Matcher
from tomlm.core.options import CompileOptions

FAULTS = {
    "sum(linear(x, a, b), c)": r"has no axis 'c': its axes are \[a=2, b=3\]. Name one of those",
    "linear(x, hiden)": "'hiden' is not an axis. Did you mean 'hidden'",
    "lineer(x, hidden)": "no function, block or branch 'lineer'. Did you mean 'linear'",
    "linear(x, hidden, bais=true)": "no argument 'bais'. Did you mean 'bias'",
    "norm(x, epsilon=1)": "there is no argument 'epsilon'",
    "take(x, hidden)": r"missing a required argument: 'index'. Write take\(x, axis, index\)",
    "x * a": r"'a' is an axis, and a value is needed. Write size\(a\)",
    "x[0]": r"Write take\(x, axis, index\)",
    "x + out": "in a circle: y -> out -> y|in a circle: out -> y -> out",
    "f(x)": "blocks call each other in a circle: f -> f",
    "prev(y, 0)": "prev belongs in a `scan` equation",
    "carry.z": "no earlier block hands on 'z'",
    "regroup(x, hidden, [a, b])": r"cannot cut the 16 elements of \[hidden=16\] into the 6",
    "linear(x, a, a)": "one axis twice",
    "ffn(linear(x, c))": r"ffn takes a tensor with the one axis hidden, but is given \[c=4\]",
    "moe(x, index(b), index(b))": "moe takes x, chosen of 2 elements, weights of 2 elements",
    "conv(x, x)": "'taps' must be a constant",
    "x +": "is not a valid expression",
    "conv(x, 600, gap=2)": "reaches 1,198 tokens back",
    "repeat(257, m, x, m + 1)": "less than or equal to 256",
}


@pytest.mark.parametrize("equation", FAULTS)
def test_a_fault_names_its_line_its_cause_and_a_repair(tmp_path, equation):
    with pytest.raises(TomlmError, match=rf"mine.toml:9: block.f.y: .*({FAULTS[equation]})"):
        bind_layers(tmp_path, f'y = "{equation}"\nout = "y"')


@pytest.mark.parametrize(
    ("equations", "fault"),
    [
        ('out = "linear(x, c)"', r"out: this has the axes \[c=4\], but the residual stream has \[hidden=16\]"),
        ('out = "linear(linear(x, c), hidden)"', "two weights have the role 'f.out'"),
        ('y = "x"', "needs an equation called `out`"),
        ('scan.s = "linear(prev(s, 0) + x, hidden)"\nout = "s"', "scan.s: .* cannot run in a scan"),
        (
            'scan.s = "prev(s, 0) + y"\nscan.t = "x"\ny = "t"\nout = "s"',
            "y: this both reads the block's scan and feeds",
        ),
        ('scale = "x"\nout = "x"', "'scale' is a key of every branch"),
        ('out = "ffn(x, add_norm=true)"', "'ffn' has add_norm, which acts only on an entry of layer.blocks"),
        ('out = "g(x)"\n[block.g]\nnormed_residual = true\nout = "x"', "'g' has normed_residual"),
        ("out = \"lookup('t', token, hidden, rows=7, pieces=2)\"", "7 rows do not divide into 2.*one tensor"),
    ],
)
def test_a_block_that_cannot_run_is_refused(tmp_path, equations, fault):
    with pytest.raises(TomlmError, match=fault):
        bind_layers(tmp_path, equations)


def test_a_body_takes_no_norm_after_an_add(tmp_path):
    spec = write_spec(tmp_path, 'layer.body = "f"\nblock.f = { add_norm = true, out = "x + ffn(x)" }')
    with pytest.raises(TomlmError, match=r"mine.toml:8: .*'f' has add_norm"):
        bind(read_spec(spec), {})


def test_a_layers_operations_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("tomlm.compiler.layers.equations.builder.MAX_OPERATIONS", 20)
    with pytest.raises(TomlmError, match="more than 20 operations"):
        bind_layers(tmp_path, 'out = "repeat(256, m, x, repeat(256, n, m, n + 1))"')


@pytest.mark.parametrize("long", ["vector(zeros, many)", "stack(zeros, many)"])
def test_long_lists_count_against_the_budget_of_steps(tmp_path, monkeypatch, long):
    monkeypatch.setattr("tomlm.core.expressions.MAX_STEPS", 20_000)
    spec = write_spec(
        tmp_path,
        f'let.zeros = "=[0] * 1000"\nlayer.blocks = ["f"]\n[block.f]\nout = "repeat(50, m, x, m + sum({long}))"',
    )
    spec.write_text(spec.read_text().replace("pair = 2", "many = 1000"))
    with pytest.raises(TomlmError, match="more than 20,000 steps"):
        bind(read_spec(spec), {})


def test_maps_of_one_input_are_fused_and_unread_ones_are_dropped(tmp_path):
    equations = 'u = "linear(x, c)"\nidle = "linear(x, d)"\nv = "linear(x, c)"\nout = "linear(v * u, hidden)"'
    plan = bind_layers(tmp_path, equations).plan
    slots = Network.plain(plan).layers[0].slots
    assert {name: [part.role for part in slot.parts] for name, slot in slots.items()} == {
        "f.pre_norm.gain": ["f.pre_norm"],
        "f.u.matrix": ["f.u", "f.v"],
        "f.out.matrix": ["f.out"],
    }
    assert plan.layers[0] == plan.layers[1]
    assert read_plan(plan.model_dump_json()) == plan


NAMED = """
layer.body = "body"
let.stored = "=layer % 1"
block.body = { first = "gated(x, ffn)", out = "gated(first, ffn, name='last') * weight('common')" }
block.gated = { inputs = ["x", "f"], out = "x + weight('gate') * f(x, pre_norm=false)" }

[weights]
layers = "layers.{stored}."
body.common = "/common"
gated.prefix = "{call}."
ffn = { "gate+up" = "{call}.in", down = "down.{layer}" }
"""


def test_stored_names_follow_calls_and_equal_ones_are_one_weight(tmp_path):
    spec = write_spec(tmp_path, NAMED)
    bound = bind(read_spec(spec), {})
    requests = Network.plain(bound.plan).weight_requests()
    matcher = Matcher(bound, requests)
    names = {
        each.name: next(matcher.candidates(1, each.slot.parts[0])).modules[0] for each in requests if each.layer == 1
    }
    assert names == {
        "layers.1.body.common": "common",
        "layers.1.body.gated_first.gate": "layers.0.first.gate",
        "layers.1.body.gated_last.gate": "layers.0.last.gate",
        "layers.1.ffn.mlp.up.matrix": "layers.0.first.in",
        "layers.1.ffn_2.mlp.up.matrix": "layers.0.out.in",
        "layers.1.ffn.mlp.down.matrix": "layers.0.down.1",
        "layers.1.ffn_2.mlp.down.matrix": "layers.0.down.1",
    }
    manifest = compile_model(spec, CompileOptions(random_weights=True)).manifest
    assert [name for name in manifest.weights if name.startswith("layers.1.")] == ["layers.1.ffn.mlp.down.matrix"]
    assert manifest.adapter_sites["layers.1.ffn.up"].modules == ("layers.0.first.in",)


def test_a_table_in_pieces_and_64_bit_numbers_are_read_whole(tmp_path):
    equation = "lookup('table', hash('factors', broadcast(token, a), a, 6), hidden, rows=6, pieces=2, exact=true)"
    text = f"""
layer.blocks = ["f"]
block.f = {{ pre_norm = false, out = "{equation}" }}
weights = {{ embedding = "embedding", head = "embedding", final_norm = "gain", f.table = "shard_{{index}}" }}
"""
    table, factors = np.arange(96, dtype=np.float32).reshape(6, 16), np.array([2**62 + 1, -3])
    others = {"embedding": np.ones((64, 16), np.float32), "gain": np.ones(16, np.float32)}
    save_file(
        {"shard_0": table[:3], "shard_1": table[3:], "factors": factors, **others}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text("{}")
    compiled = compile_model(tmp_path, CompileOptions(spec=write_spec(tmp_path, text)))
    np.testing.assert_array_equal(compiled.read_weight("layers.0.f.table"), table)
    np.testing.assert_array_equal(compiled.read_weight("layers.0.f.factors").view(np.int64)[:, 0], factors)


def test_check_gives_each_equations_axes(tmp_path):
    block = 'scan.s = "prev(s, 0) + x * index(b)"\nscan.out = "sum(s, b)"'
    spec = write_spec(tmp_path, f'layer.blocks = ["f"]\n[block.f]\n{block}')
    assert check_spec(str(spec), None).axes == ["layers.{0..1}.f:", "  f.s    [b=3, hidden=16]", "  f.out  [hidden=16]"]
