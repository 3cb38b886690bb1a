"""Specs and chat formats that users wrote against the release. Its own files stand in for theirs."""

import dataclasses
import re
import tarfile
from pathlib import Path

import pytest

from tests.model_specs.released import FOR_IMAGES
from tests.support import GOLDENS, golden
from tomlm.authoring import check_golden
from tomlm.chat.chat_format import read_format
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec

with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
    FILES = [Path(name) for name in archive.getnames() if name.endswith(".toml")]
SPECS = [path.stem for path in FILES if path.parent.name == "model_specs"]
CHAT_FORMATS = [path.stem for path in FILES if path.parent.name == "chat"]
RELEASED_GOLDENS = sorted(path.stem for path in GOLDENS.glob("*.json") if path.name.partition(".")[0] in SPECS)
SAMPLE = ("qwen3", "gemma4_text", "deepseek_v3", "qwen3_5_moe_text", "gpt_oss", "gemma3")


@pytest.fixture(scope="module")
def self_contained(release, tmp_path_factory):
    """The released specs, changed to extend each other and not today's shipped ones."""
    folder = tmp_path_factory.mktemp("specs")
    for name in SPECS:
        text = (release / "model_specs" / f"{name}.toml").read_text()
        (folder / f"{name}.toml").write_text(re.sub(r'(?m)^extends = "(.*)"', r'extends = "\1.toml"', text))
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in SAMPLE else pytest.mark.full) for name in SPECS]
)
def test_a_copy_of_a_released_spec_passes_its_golden(release, name):
    check_golden(golden(name), release / "model_specs" / f"{name}.toml")


@pytest.mark.parametrize("name", RELEASED_GOLDENS)
def test_a_goldens_plan_is_what_the_released_specs_give(release, self_contained, name):
    config = golden(name).config
    shipped = find_spec(config)
    file = f"{shipped.name}.toml"
    inner_type = config[shipped.wraps].get("model_type") if shipped.wraps else None
    released = self_contained / file
    if inner_type:  # A shipped wrapper takes the spec of whichever decoder it holds.
        released = self_contained / f"{name}.wrapper.toml"
        inner = find_spec({"model_type": inner_type}).name
        released.write_text(
            re.sub(r"(?m)^extends = .*", f'extends = "{inner}.toml"', (self_contained / file).read_text())
        )
    expected = bind(find_spec(config, released), config).plan
    for_text = {key: entry for key, entry in shipped.settings.items() if not shipped.towers or key not in FOR_IMAGES}
    assert bind(dataclasses.replace(shipped, settings=for_text), config).plan == expected
    if not inner_type:
        assert bind(find_spec(config, release / "model_specs" / file), config).plan == expected


@pytest.mark.parametrize("name", CHAT_FORMATS)
def test_a_released_chat_format_loads(release, name):
    assert read_format(str(release / "model_specs" / "chat" / f"{name}.toml")).call
