import json
import tomllib
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from tests.support import GOLDENS, golden, tiny_checkpoint
from tomlm.authoring.golden import draw, save_checkpoint
from tomlm.compiler.spec.reader import shipped_parts, shipped_specs

EXAMPLES = Path(__file__).parents[2] / "examples"
FAULTY = """extends = "llama"
[attention]
sink = true
heads = "=num_atention_heads"
[position]
pairing = "halfs"
[ffn]
width = 100
[weights.attention]
q = "self_attn.query_proj"
"""


def test_list_names_every_shipped_spec(spec_command):
    lines = spec_command("list").out.splitlines()
    assert [line.split()[0] for line in lines] == list(shipped_specs())
    assert "gpt_oss extends llama" in [" ".join(line.split()) for line in lines]
    assert "qwen3 extends qwen2; uses qk_norm" in [" ".join(line.split()) for line in lines]


def test_list_says_what_each_part_does(spec_command):
    described = dict(line.split(maxsplit=1) for line in spec_command("list", "--parts").out.splitlines())
    assert described.keys() == shipped_parts().keys()
    assert described["qk_norm"] == "Each head's queries and keys are normalised."


def test_the_schema_accepts_real_specs_and_refuses_mistakes(spec_command):
    schema = json.loads(spec_command("schema").out)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in [*shipped_specs().values(), *shipped_parts().values(), *EXAMPLES.rglob("*.toml")]:
        assert [(path.name, error.json_path) for error in validator.iter_errors(tomllib.loads(path.read_text()))] == []
    for mistake in [
        "atention.heads = 4",
        "attention.hedas = 4",
        'attention.heads = "four"',
        'position.pairing = "halfs"',
        'weights.attention.query = "q_proj"',
        'extends = "lama"',
        'use = ["qk_nrom"]',
        "attention.when = true",
        "[[layers]]\nattention.window = 8",
    ]:
        assert not validator.is_valid(tomllib.loads(mistake)), mistake


def test_check_reports_faults_of_text_values_and_tensors_at_once(spec_command):
    Path("faulty.toml").write_text(FAULTY)
    ended = spec_command("check", "faulty.toml", tiny_checkpoint("llama"))
    assert ended.status == 2
    for start, end in [
        ("faulty.toml:3: attention.sink:", "Did you mean 'sinks'?"),
        ("faulty.toml:4: attention.heads:", "Did you mean 'num_attention_heads'?"),
        ("faulty.toml:6: position.pairing:", "Did you mean 'halves'?"),
        ("faulty.toml:10: weights.attention.q:", "q_proj.weight'? (1 more like it)"),
        ("model.layers.{0..1}.self_attn.q_proj.weight [128, 64]:", "with the setting that it belongs to."),
    ]:
        assert sum(line.startswith(start) and line.endswith(end) for line in ended.err.splitlines()) == 1, start
    assert "has the shape [96, 64], but [100, 64] is needed" in ended.err


def test_check_reads_headers_alone(spec_command, tmp_path):
    stored = (tiny_checkpoint("llama") / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    (tmp_path / "model.safetensors").write_bytes(stored[:start] + b"\xff" * (len(stored) - start))  # All NaN.
    config = json.loads((tiny_checkpoint("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"rms_norm_epsilon": 0.1}))
    ended = spec_command("check", "llama", tmp_path)
    assert (ended.status, ended.out) == (0, "llama: no problems.\n")
    assert "'rms_norm_epsilon'. Did you mean 'rms_norm_eps'?" in ended.err


def test_check_with_no_checkpoint_finds_a_weight_with_no_name(spec_command):
    Path("sinks.toml").write_text('extends = "llama"\nattention.sinks = true\n')
    ended = spec_command("check", "sinks.toml")
    assert ended.status == 2
    assert "weights.attention.sinks is needed" in ended.err


def test_check_names_a_declaration_that_nothing_reads(spec_command):
    Path("typo.toml").write_text('extends = "llama"\n[config]\nrms_norm_esp = 1e-5\nrope_theta = 5e5\n')
    warning = " ".join(spec_command("check", "typo.toml").err.split())
    assert warning == "warning: typo.toml:3: config.rms_norm_esp: nothing reads this. Did you mean 'rms_norm_eps'?"


def test_check_reports_the_faults_of_a_users_part_in_that_file(spec_command):
    Path("mine.toml").write_text('extends = "llama"\nuse = ["sigmoid_router", "part.toml"]\nposition.pairing = "halfs"')
    Path("part.toml").write_text('[config]\nrms_norm_esp = 1e-5\n[attention]\nheads = "=num_atention_heads"\n')
    ended = spec_command("check", "mine.toml", GOLDENS / "llama.json")
    assert "mine.toml has 2 problems" in ended.err
    for place in ("part.toml:2: config.rms_norm_esp: nothing reads", "part.toml:4: attention.heads:", "mine.toml:3:"):
        assert place in ended.err


def test_check_does_not_suggest_ignoring_a_layers_learned_weights(spec_command):
    known = golden("llama")
    extra = dict.fromkeys(["model.layers.1.self_attn.indexer.wk.weight", "tower.weight"], np.ones(3, np.float32))
    folder = save_checkpoint(Path("novel"), known.config, draw(known.tensors, 0) | extra)
    *_, indexer, tower = spec_command("check", "llama", folder).err.splitlines()
    assert "indexer" in indexer
    assert "ignore" not in indexer
    assert tower.endswith("list it in weights.ignore.")


def test_check_says_what_it_could_not_look_at(spec_command):
    assert "Values were not checked" in spec_command("check", EXAMPLES / "flax_model" / "model.toml").out
    assert "Tensors were not checked" in spec_command("check", "llama", tiny_checkpoint("llama") / "config.json").out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[attention\n", "broken.toml:1: this is not valid TOML"),
        ('extends = "lama"', "Did you mean 'llama'?"),
        ("format = 1", "'vocab' is required"),
    ],
)
def test_check_refuses_what_is_no_spec(spec_command, text, message):
    Path("broken.toml").write_text(text)
    ended = spec_command("check", "broken.toml", GOLDENS / "llama.json")
    assert ended.status == 2
    assert message in ended.err


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ('block.diff.more = "x"\nblock.diff.v = "linear(mor, g, d)"', "Did you mean 'more'?"),
        ('block.diff.v = "more"\nblock.diff.more = "x @ x"', "Write sum(a * b, axis)."),
        ('block.diff.v = "linear(x, wide)"\naxes.wide = 0', "a whole number above 0, not 0."),
        ('block.diff.v = "more"\nlayers = [{ when = true, block.diff.more = "sum(x, d)" }]', "broadcast(x, d)."),
    ],
)
def test_check_does_not_blame_the_equations_that_read_a_faulty_one(spec_command, mistake, message):
    Path("mine.toml").write_text(f'extends = "diffllama"\n{mistake}\n')
    _, fault, _ = spec_command("check", "mine.toml", GOLDENS / "diffllama.json").err.splitlines()
    assert fault.startswith("mine.toml:3: ")
    assert fault.endswith(message)


def test_a_misspelt_block_is_one_problem(spec_command):
    Path("mine.toml").write_text('extends = "mamba"\nlayer.blocks = ["mambo"]\n')
    _, fault = spec_command("check", "mine.toml").err.splitlines()
    assert fault.endswith("Did you mean 'mamba'?")
