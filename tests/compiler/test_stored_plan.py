import json
import tarfile
from pathlib import Path

import pytest

from tests.support import golden
from tomlm import TomlmError
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.stored_plan import read_plan

RELEASE = Path(__file__).parents[1] / "release" / "format1.tar.xz"


def plan_of(name):
    config = golden(name).config
    return bind(find_spec(config), config).plan


@pytest.mark.parametrize("name", ["gemma4_text", "deepseek_v3", "deepseek_v4", "qwen3_next"])
def test_a_plan_survives_json(name):
    plan = plan_of(name)
    assert read_plan(plan.model_dump_json()) == plan


@pytest.mark.parametrize(("artifact", "name"), [("side_input", "gemma4_text"), ("delta_rule", "qwen3_next")])
def test_a_plan_in_format_1_is_upgraded_to_todays(artifact, name):
    with tarfile.open(RELEASE) as archive:
        member = next(each for each in archive if each.name.endswith(f"{artifact}/plan.json"))
        text = archive.extractfile(member).read().decode()
    assert json.loads(text)["format"] == 1
    assert read_plan(text) == plan_of(name)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ('"format":2', '"format":3', "Input should be 2"),
        ('"format":2', '"format":1', "Value error, there is no kind of branch called 'branches'"),
        ('"kind":"ffn"', '"kind":"fnn"', "Value error, there is no kind of branch called 'fnn'"),
        ("{", "[", "Invalid JSON"),
    ],
)
def test_a_damaged_plan_is_refused(right, wrong, reason):
    with pytest.raises(TomlmError, match=rf"The stored plan is not valid \({reason}"):
        read_plan(plan_of("llama").model_dump_json().replace(right, wrong))
