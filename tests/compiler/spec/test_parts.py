"""`use`: shipped parts and a user's own."""

import pytest

from tests.support import golden
from tomlm import TomlmError
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.reader import MAX_PARTS, read_spec

CONFIG = golden("llama").config


@pytest.fixture
def write(tmp_path):
    """Write files by name, and return the path of mine.toml."""

    def write_files(mine, **parts):
        for name, text in {"mine": mine, **parts}.items():
            (tmp_path / f"{name}.toml").write_text(text)
        return tmp_path / "mine.toml"

    return write_files


def plan(path, config=CONFIG):
    return bind(read_spec(path), config).plan


def test_shipped_parts_make_a_model_out_of_llama(write):
    config = golden("mixtral").config
    mine = write('extends = "llama"\nuse = ["sliding_window", "mixtral_experts"]')
    assert plan(mine, config) == bind(find_spec(config), config).plan


def test_the_parent_comes_first_then_the_parts_in_order_then_the_file(write):
    mine = write(
        'extends = "parent.toml"\nuse = ["one.toml", "two.toml"]\nmodel.logit_cap = 4',
        parent='extends = "llama"\nmodel = { context = 100, embedding_scale = 1, logit_scale = 1, logit_cap = 1 }',
        one="model = { embedding_scale = 2, logit_scale = 2, logit_cap = 2 }",
        two="model = { logit_scale = 3, logit_cap = 3 }",
    )
    model = plan(mine).model
    assert (model.context, model.embedding_scale, model.logit_scale, model.logit_cap) == (100, 2, 3, 4)


def test_a_part_that_an_ancestor_uses_does_not_undo_its_changes(write):
    spec = read_spec(write('extends = "mixtral"\nuse = ["sliding_window", "sigmoid_router"]'))
    assert spec.config["sliding_window"].default.value == "=null"
    assert len(spec.rules) == 1
    assert spec.settings["moe", "router", "score"].value == "sigmoid"


def test_a_spec_with_no_parent_may_use_parts(write):
    spec = read_spec(write('format = 1\nuse = ["sizes.toml"]', sizes="model.hidden = 8"))
    assert spec.settings["model", "hidden"].value == 8


def test_the_digest_follows_a_part(write):
    mine = 'extends = "llama"\nuse = ["cap.toml"]'
    digests = [read_spec(write(mine, cap=f"model.logit_cap = {cap}")).digest for cap in (1, 1, 2)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    ("line", "part", "message"),
    [
        ('use = ["qk_nrom"]', "", r"mine.toml:2: use: there is no part 'qk_nrom'. Did you mean 'qk_norm'"),
        ('use = ["absent.toml"]', "", r"mine.toml:2: use: there is no part 'absent.toml'. .*spec list --parts"),
        ('use = ["qwen3"]', "", r'mine.toml:2: use: .*write extends = "qwen3"'),
        ('use = "qk_norm"', "", r"mine.toml:2: use: expected a list"),
        ('use = ["part.toml"]', "[ffn]\nwidht = 3", r"part.toml:2: ffn.widht: .*Did you mean 'width'"),
        ('use = ["part.toml"]', "[ffn]\nwidth = -3", r"part.toml:2: ffn.width: expected greater than 0"),
        ('use = ["part.toml"]', 'use = ["part.toml"]', r"part.toml:1: use: a part cannot have `use`. Move it"),
        ('use = ["part.toml"]', 'extends = "llama"', r"part.toml:1: extends: a part cannot have `extends`"),
        ('use = ["part.toml"]', "format = 2", r"part.toml:1: format: expected 1"),
    ],
)
def test_errors_give_the_place_and_the_repair(write, line, part, message):
    with pytest.raises(TomlmError, match=message):
        plan(write(f'extends = "llama"\n{line}', part=part))


def test_a_part_is_no_spec(write):
    with pytest.raises(TomlmError, match=r'mine.toml:1: extends: .*write use = \["qk_norm"\]'):
        read_spec(write('extends = "qk_norm"'))
    with pytest.raises(TomlmError, match="is a part, not a whole spec"):
        find_spec(CONFIG, "qk_norm")


def test_the_number_of_parts_is_bounded(write):
    parts = {f"part{index}": "inert = []" for index in range(MAX_PARTS + 1)}
    mine = write(f'extends = "llama"\nuse = {[f"{name}.toml" for name in parts]}', **parts)
    with pytest.raises(TomlmError, match=f"mine.toml:2: use: .*{MAX_PARTS} parts in all"):
        read_spec(mine)


def test_a_checkpoints_spec_uses_only_shipped_parts_and_those_in_its_folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for path in (tmp_path / "outside.toml", folder / "inside.toml"):
        path.write_text("model.logit_cap = 3")
    (folder / "link.toml").symlink_to(tmp_path / "outside.toml")

    def use(*names):
        (folder / "tomlm.toml").write_text(f'extends = "llama"\nuse = {list(names)}')
        return find_spec(CONFIG, folder=folder)

    assert bind(use("inside.toml", "qk_norm"), CONFIG).plan.model.logit_cap == 3
    for name in ("../outside.toml", "link.toml", str(tmp_path / "outside.toml")):
        with pytest.raises(TomlmError, match="leads outside"):
            use(name)


def test_a_name_may_be_that_of_a_function(write):
    mine = write("""
        extends = "llama"
        config.every = 3
        let = { cycle = [5, 7], round_up = "=round_up(cycle[1], every)" }
        model.logit_cap = "=round_up"
    """)
    assert plan(mine).model.logit_cap == 9
