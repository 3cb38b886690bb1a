"""Reading, merging and binding, from the text of a spec to its plan."""

import contextlib
import random
import re

import pytest

from tests.support import GOLDENS, golden
from tomlm import TomlmError
from tomlm.authoring.outline import read_outline
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.problems import SpecError
from tomlm.compiler.spec.reader import read_spec, shipped_specs

CONFIG = golden("llama").config


@pytest.fixture
def plan(tmp_path):
    def bind_text(text, **config):
        (tmp_path / "mine.toml").write_text(f'extends = "llama"\n{text}')
        return bind(read_spec(tmp_path / "mine.toml"), CONFIG | config).plan

    return bind_text


def test_tables_merge_and_rules_apply_in_order(plan):
    first, second = plan("""
        attention.cap = 3
        [[layers]]
        when = "=true"
        attention.window = 4
        [[layers]]
        when = "=layer == 1"
        attention.window = "=null"
        position.scheme = "none"
    """).layers
    attention = first.branches["attention"]
    assert (attention.window, attention.cap, attention.heads) == (4, 3, 4)
    assert (second.branches["attention"].window, second.position.scheme) == (None, "none")


def test_an_empty_table_keeps_the_parents(plan):
    assert plan("[norm]\n[position]\n[attention]", rms_norm_eps=0.5) == plan("", rms_norm_eps=0.5)


def test_a_child_replaces_a_named_rule(tmp_path):
    rule = '[[layers]]\nname = "local"\nwhen = "=layer == {}"\nattention.window = 4'
    (tmp_path / "parent.toml").write_text('extends = "llama"\n' + rule.format(0))
    (tmp_path / "child.toml").write_text('extends = "parent.toml"\n' + rule.format(1))
    spec = read_spec(tmp_path / "child.toml")
    assert [layer.branches["attention"].window for layer in bind(spec, CONFIG).plan.layers] == [None, 4]
    assert spec.model_types == ()


def test_a_norm_overrides_the_default_and_when_switches_it_off(plan):
    text = 'attention.qk_norm = { when = "=layer == 0", gain = "none" }\nffn.post_norm = true'
    first, second = plan(text, rms_norm_eps=0.5).layers
    qk_norm, post_norm = first.branches["attention"].qk_norm, first.branches["ffn"].post_norm
    assert (qk_norm.gain, qk_norm.eps, post_norm.eps) == ("none", 0.5, 0.5)
    assert second.branches["attention"].qk_norm is None


@pytest.mark.parametrize(
    ("default", "config", "window"),
    [("7", {}, 7), ("7", {"old": 5}, 5), ("7", {"reach": None}, None), ('"=7"', {"reach": None}, 7)],
)
def test_defaults_aliases_and_null(plan, default, config, window):
    text = f'attention.window = "=reach"\nconfig.reach = {{ default = {default}, aliases = ["old"] }}'
    assert plan(text, **config).layers[0].branches["attention"].window == window


def test_the_prefix_of_a_layers_weights_may_be_an_expression(tmp_path):
    def matching(prefix):
        (tmp_path / "mine.toml").write_text(f'extends = "llama"\nweights.layers = "{prefix}"')
        return read_outline(str(GOLDENS / "llama.json")).match(bind(read_spec(tmp_path / "mine.toml"), CONFIG))

    assert matching("='layers.0.' if layer == 0 else 'layers.{layer}.'").problems == []
    with pytest.raises(TomlmError, match=r"mine.toml:2: weights.layers: expected the start of a tensor's name"):
        matching("=layer")


def test_unread_config_keys_are_named():
    config = CONFIG | {"mystery": 1, "rope_parameters": {"rope_theta": 1e4, "twist": 2}}
    assert bind(find_spec(config), config).unread_keys == ["mystery", "rope_parameters.twist"]


@pytest.mark.parametrize(("top_k", "unread"), [(50, []), (2, ["top_k"])])
def test_generation_keys_in_a_nested_config_are_inert_at_their_defaults(top_k, unread):
    decoder = CONFIG | {"num_beams": 1, "max_length": 20, "do_sample": False, "pruned_heads": {}, "top_k": top_k}
    config = {"model_type": "mistral3", "text_config": decoder}
    assert bind(find_spec(config), config).unread_keys == unread


@pytest.mark.parametrize(("name", "unread"), [("llama", ["partial_rotary_factor"]), ("stablelm", [])])
def test_a_rope_fraction_that_nothing_reads_is_named(name, unread):
    config = {"rope_parameters": {"partial_rotary_factor": 0.5}}
    assert bind(find_spec(config, name), config).unread_keys == unread


def test_a_layers_own_keys_are_honoured_or_refused(plan):
    own = {"1": {"rope_parameters": {"rope_theta": 77.0}}}
    assert plan("", per_layer_config=own).layers[1].position.base == 77
    with pytest.raises(TomlmError, match="can only honour False"):
        plan("", per_layer_config={"1": {"rope_interleaved": True}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[attention]\n\nwindw = 3", r"mine.toml:4: attention.windw: .*Did you mean 'window'"),
        ("[attention]\ntype = 'gqq'", r"mine.toml:3: attention.type: .*Did you mean 'gqa'"),
        ("[attention]\nheads = -1", r"mine.toml:3: attention.heads: expected greater than 0, not -1"),
        ("[attention]\nheads = 3", r"attention: heads \(3\) must be a multiple of kv_heads \(2\)"),
        ("[attention]\nkv_rank = 3", r"mine.toml:3: attention.kv_rank: this key does not apply"),
        ("[attention]\ntype = 'mha'", r"mine.toml:3: attention: 'heads' is required"),
        ("[norm]\ngain = 'one_plu'", r"mine.toml:3: norm.gain: .*Did you mean 'one_plus'"),
        ("[ffn]\nwidth = '=hiden_size'", r"mine.toml:3: ffn.width: .*Did you mean 'hidden_size'"),
        ("[ffn]\nwidth = '=hidden_size / 5'", r"ffn.width: .*12.8. It comes from `hidden_size / 5`"),
        ("[ffn]\nwidth = 'hidden_size'", r'ffn.width: .*write "=hidden_size"'),
        ("[ffn]\nwidth = '=8 if true else lenn([])'", r"ffn.width: .*Did you mean 'len'"),
        ("[attention]\nwindow = '=None'", r"attention.window: .*Write null"),
        ("[attention]\nwindow = '=vocab_size > 9'", r"attention.window: expected a number, not true"),
        ("[attention]\nqk_norm.when = 'mlp_bias'", r'mine.toml:3: attention.qk_norm.when: .*starts with "="'),
        ("[ffn]\ngated = false\nglu = 'act + up'", r"mine.toml:4: ffn: glu needs gated = true"),
        ("[ffn]\nactivation = 'x * sigmod(x)'", r"mine.toml:3: ffn.activation: .*Did you mean 'sigmoid'"),
        ("[[layers]]\nwhen = true\n[[layers]]\nwhen = true\nkv.layuot = 1", r"mine.toml:6: layers.1.kv.layuot"),
        ("[weights.ffn]\ndwon = 'w'", r"mine.toml:3: weights.ffn.dwon: .*Did you mean 'down'"),
        ("[layer]\nblocks = ['attention', 'moe']", r"needs a \[moe\] table"),
        ("[let]\na = '=b'\nb = '=a'\n[ffn]\nwidth = '=a'", "in a circle"),
        ("[config]\nhidden_act.allowed = ['relu']", r"gives 'silu', but this spec can only honour 'relu'"),
        ("[[refuse]]\nwhen = '=vocab_size > 9'\nbecause = 'it is big.'", "cannot be run, as it is big"),
        ("[model]\nlayers = 100000", "less than or equal to 1024"),
        ("format = 2", r"mine.toml:2: format: expected 1"),
        ("[ffn\n", r"mine.toml:2: this is not valid TOML"),
        ("a = " + "[" * 5000 + "]" * 5000, "nest more than 16 deep"),
        ("a." * 50_000 + "a = 1", "nest more than 16 deep"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_give_the_place_and_the_repair(plan, text, message):
    with pytest.raises(TomlmError, match=message):
        plan(text)


def test_all_problems_come_at_once(plan):
    with pytest.raises(SpecError) as raised:
        plan("modle_types = []\n[ffn]\nwidht = 1\nbias = '=('")
    assert [problem.where.line for problem in raised.value.problems] == [2, 4, 5]


def test_a_circle_of_extends_is_refused(tmp_path):
    (tmp_path / "loop.toml").write_text('extends = "loop.toml"')
    with pytest.raises(TomlmError, match="more than 16 deep, or in a circle"):
        read_spec(tmp_path / "loop.toml")


def test_lookup_order(tmp_path):
    assert find_spec(CONFIG, folder=tmp_path).name == "llama"
    (tmp_path / "tomlm.toml").write_text('extends = "llama"')
    assert find_spec(CONFIG, folder=tmp_path).name == "tomlm"
    assert find_spec(CONFIG, "gpt2", tmp_path).name == "gpt2"
    with pytest.raises(TomlmError, match="tomlm spec new"):
        find_spec({"model_type": "unheard_of"})


def test_a_checkpoints_spec_cannot_extend_a_file_outside_it(tmp_path):
    (tmp_path / "outside.toml").write_text('extends = "llama"')
    (folder := tmp_path / "model").mkdir()
    (folder / "tomlm.toml").write_text('extends = "../outside.toml"')
    with pytest.raises(TomlmError, match="leads outside"):
        find_spec(CONFIG, folder=folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_spec_saved_on_windows_gives_the_same_plan(tmp_path, encoding):
    clean, saved = shipped_specs()["llama"], tmp_path / "mon modèle.toml"
    saved.write_bytes(("\n" + clean.read_text()).rstrip().replace("\n", "\r\n").encode(encoding))
    assert bind(read_spec(saved), CONFIG).plan == bind(read_spec(clean), CONFIG).plan


JUNK = [0, -1, 3, 1e300, 2**70, "", "x", "=", "=null", "=layer", "=[[]]", "=rope", True, [], [[]], [1, "a"], {}]


@pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.full)])
def test_a_damaged_spec_or_config_gives_a_plan_or_an_error(tmp_path, rounds):
    draw, plans = random.Random(rounds), 0
    for _ in range(rounds):
        name = draw.choice(["llama", "gpt2", "gpt_neox", "gpt_oss", "deepseek_v3", "qwen3_next"])
        lines, config = shipped_specs()[name].read_text().split("\n"), dict(golden(name).config)
        at, junk = draw.randrange(len(lines)), draw.choice(JUNK)
        match draw.randrange(5):
            case 0:
                del lines[at]
            case 1:
                lines.insert(at, draw.choice(lines))
            case 2:
                lines[at] = re.sub("=.*", f"= {junk!r}".replace("True", "true"), lines[at], count=1)
            case 3:
                config[draw.choice(list(config))] = draw.choice([junk, None, {"a": junk}])
            case 4:
                rope = {"rope_type": draw.choice(["yarn", "longrope", "llama3", "default"]), "factor": 2}
                config["rope_parameters"] = rope | {draw.choice([*rope, "rope_theta", "full_attention"]): junk}
        (tmp_path / "damaged.toml").write_text("\n".join(lines))
        with contextlib.suppress(TomlmError):
            plans += bool(bind(read_spec(tmp_path / "damaged.toml"), config).plan)
    assert 0 < plans < rounds
