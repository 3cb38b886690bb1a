"""Every shipped spec against what transformers computed. A new spec is found by its file, and needs no line here."""

import contextlib

import pytest

from tests.primitives import cover, primitives
from tests.support import GOLDENS, golden, tiny_compiled
from tomlm import TomlmError
from tomlm.authoring import GoldenMismatch, check_golden
from tomlm.authoring.compare import STEP_TOKENS
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.reader import shipped_specs

SPECS = shipped_specs()
NAMES = sorted(path.stem for path in GOLDENS.glob("*.json"))


def bound(name):
    config = golden(name).config
    return bind(find_spec(config), config)


def plans():
    for name in NAMES:
        with contextlib.suppress(TomlmError):  # Its own tests report this.
            yield name, bound(name).plan


def other_layouts(plan):
    """The layouts that would hold the cache otherwise than the spec does. A ring with no window is paged."""

    def held(forced):
        asked = [
            (forced or layer.kv.layout, layer.branches["attention"].window)
            for layer in plan.layers
            if "attention" in layer.branches
        ]
        return ["paged" if layout == "ring" and not window else layout for layout, window in asked]

    seen = [held(None)]
    for layout in ("paged", "contiguous", "ring"):
        if held(layout) not in seen:
            seen.append(held(layout))
            yield layout


def cases():
    """By default each golden runs once, and other layouts run on a few that between them use every primitive."""
    planned = dict(plans())
    subset = cover({name: primitives(plan) for name, plan in planned.items()})
    for name in NAMES:
        yield pytest.param(name, None, id=name)
        for layout in other_layouts(planned[name]) if name in planned else ():
            yield pytest.param(name, layout, id=f"{name}-{layout}", marks=[] if name in subset else pytest.mark.full)


@pytest.mark.parametrize(("name", "layout"), list(cases()))
def test_a_spec_matches_its_golden(name, layout):
    check_golden(golden(name), kv_layout=layout)


def test_every_spec_has_a_golden_and_every_golden_a_spec():
    assert [name for name in SPECS if name not in NAMES] == []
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
