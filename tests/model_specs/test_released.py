"""The shipped specs offer users' specs what they did in the release, and keep its digests only while they do."""

import hashlib
import itertools

import pytest

from tests.model_specs.released import REWORDED, REWORDED_CONDITIONS, meaning, read_released
from tomlm.compiler.spec.digest import released_digests
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.reader import SHIPPED, read_spec, shipped_specs
from tomlm.core.expressions import Evaluator, ExpressionError, free_names, parse

REPAIR = "Run `python -m tests.model_specs.released`."


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return read_released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def shipped():
    return {name: read_spec(path) for name, path in shipped_specs().items()}


def test_a_shipped_spec_offers_its_children_what_it_did(released, shipped):
    assert released
    for name, old in released.items():
        assert meaning(shipped[name]) == meaning(old, reword=True), name


def test_a_spec_has_its_released_digest_exactly_if_it_has_its_released_meaning(released, shipped):
    for name, old in released.items():
        means_the_same = meaning(shipped[name]) == meaning(old, reword=True)
        assert (shipped[name].digest == old.digest) == means_the_same, f"{name}: {REPAIR}"


def test_the_table_of_digests_has_no_stale_row(shipped):
    assert set(released_digests().values()) <= {spec.digest for spec in shipped.values()}, REPAIR


def test_a_wrapper_has_its_released_digest_around_any_decoder(released):
    wrappers = [spec for spec in released.values() if spec.wraps]
    assert wrappers
    for wrapper in wrappers:
        config = {"model_type": wrapper.name, wrapper.wraps: {"model_type": "ministral3"}}
        text = released["ministral3"].digest + wrapper.path.read_text()
        assert find_spec(config).digest == hashlib.sha256(text.encode()).hexdigest()


def test_a_users_spec_has_the_digest_that_the_release_gave_it(released, tmp_path):
    text = 'extends = "afmoe"\n'
    (tmp_path / "mine.toml").write_text(text)
    assert (
        read_spec(tmp_path / "mine.toml").digest
        == hashlib.sha256((released["afmoe"].digest + text).encode()).hexdigest()
    )


@pytest.mark.parametrize("edited", ["llama.toml", "parts/sliding_window.toml", "mistral.toml"])
def test_an_edit_to_any_shipped_file_ends_the_released_digest(released, tmp_path, monkeypatch, edited):
    (tmp_path / "parts").mkdir()
    for name in ("llama.toml", "parts/sliding_window.toml", "mistral.toml"):
        (tmp_path / name).write_text((SHIPPED / name).read_text())
    monkeypatch.setattr("tomlm.compiler.spec.reader.SHIPPED", tmp_path)
    assert read_spec(tmp_path / "mistral.toml").digest == released["mistral"].digest
    (tmp_path / edited).write_text((SHIPPED / edited).read_text().replace("[config]\n", "[config]\nadded = 1\n"))
    assert read_spec(tmp_path / "mistral.toml").digest != released["mistral"].digest


@pytest.mark.parametrize(("old", "new"), (REWORDED | REWORDED_CONDITIONS).items())
def test_a_reworded_expression_gives_what_it_did(old, new):
    def result(text, names):
        try:
            value = Evaluator()(parse(text), names.__getitem__)
        except ExpressionError:
            return ExpressionError
        return bool(value) if old in REWORDED_CONDITIONS else value

    read = sorted(free_names(parse(old)))
    counts = [*range(13), 1000]
    settings = [None, False, True, 0, 1, 2, 3, 4, 256, 1.3, [], [1, 1, 0]]
    choices = [counts if name in ("layer", "i", "place") else settings for name in read]
    results = []
    for values in itertools.product(*choices):
        names = dict(zip(read, values, strict=True))
        results.append(result(old, names))
        assert result(new, names) == results[-1], names
    assert any(each is not ExpressionError for each in results)
