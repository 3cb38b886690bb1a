"""Every shipped spec against what transformers computed. A new spec is found by its file, and needs no line here."""

import pytest

from tests.support import GOLDENS, golden, tiny_compiled
from tomlm.authoring import GoldenMismatch, check_golden
from tomlm.authoring.compare import STEP_TOKENS
from tomlm.compiler.layers.network import Network
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.reader import shipped_specs

SPECS = shipped_specs()
NAMES = sorted(path.stem for path in GOLDENS.glob("*.json"))
LAYOUTS = ("paged", "contiguous", "ring")
USUAL_LAYOUT_CASES = {
    ("llama", "contiguous"),
    ("deepseek_v3", "contiguous"),
    ("gpt_oss", "paged"),
    ("bloom", "contiguous"),
}


def bound(name):
    config = golden(name).config
    return bind(find_spec(config), config)


def cases():
    """By default each spec's own golden runs, in its own layout. Variants and nearly all other layouts are a sweep."""
    for name in NAMES:
        yield pytest.param(name, None, id=name, marks=pytest.mark.full if "." in name else [])
        for layout in LAYOUTS:
            marks = [] if (name, layout) in USUAL_LAYOUT_CASES else pytest.mark.full
            yield pytest.param(name, layout, id=f"{name}-{layout}", marks=marks)


def layouts_held(name, forced):
    """The layout of each cache group, which `forced` may leave as it was."""
    plan = bound(name).plan
    groups = Network.plain(plan).cache_layout(forced, plan.model.context, STEP_TOKENS).groups
    return [(group.layout, group.window) for group in groups]


@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_a_spec_matches_its_golden(name, layout):
    if layout and layouts_held(name, layout) == layouts_held(name, None):
        pytest.skip("the spec holds its cache that way already")
    check_golden(golden(name), kv_layout=layout)


def test_every_spec_has_a_golden_and_every_golden_a_spec():
    assert [name for name in SPECS if name not in NAMES and not (GOLDENS / "pooling" / f"{name}.json").exists()] == []
    assert [name for name in NAMES if name.partition(".")[0] not in SPECS] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_golden_reaches_its_spec_which_knows_all_its_keys(name):
    result = bound(name)
    assert name.partition(".")[0] in (result.scope.spec.name, result.scope.spec.extends if "." in name else None)
    assert result.unread_keys == []


def test_the_prompt_wraps_a_ring():
    manifest = tiny_compiled("gpt_oss", max_step_tokens=STEP_TOKENS).manifest
    (ring,) = (group for group in manifest.cache_groups if group.layout == "ring")
    assert ring.table_width * ring.page_size < len(golden("gpt_oss").prompt_ids)


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        pytest.param("llama", 'position.pairing = "neighbours"', id="rope_pairing"),
        pytest.param(
            "gpt_oss", '[[layers]]\nwhen = "=layer % 2 == 0"\nattention.window = "=sliding_window + 1"', id="window"
        ),
        pytest.param("gpt_oss", 'attention.sinks = false\nweights.ignore = ["*.sinks"]', id="sinks"),
    ],
)
def test_a_golden_catches_a_mistake(tmp_path, name, mistake):
    spec = tmp_path / "mistaken.toml"
    spec.write_text(f'extends = "{name}"\n{mistake}\n')
    with pytest.raises(GoldenMismatch, match="prompt log-probs are off"):
        check_golden(golden(name), spec)
