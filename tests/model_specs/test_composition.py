"""How the shipped specs are put together from ancestors and parts."""

import pytest

from tests.support import GOLDENS, golden
from tomlm.authoring.catalog import describe_part
from tomlm.compiler.spec.lookup import find_spec, other_types
from tomlm.compiler.spec.reader import read_spec, shipped_parts, shipped_specs


def depth(spec):
    """Count the files on the longest path through `extends` and `use`."""
    ancestors = [link for link in spec.chain if not link.is_part]
    return len(ancestors) + (1 if ancestors[0].parts else 0)


def test_a_spec_is_at_most_three_files_deep():
    assert [name for name, path in shipped_specs().items() if depth(read_spec(path)) > 3] == []


def test_a_wrapper_is_at_most_three_files_deep_with_the_decoder_of_its_golden():
    assert [path.stem for path in GOLDENS.glob("*.json") if depth(find_spec(golden(path.stem).config)) > 3] == []


def test_every_part_is_used_and_so_has_a_golden():
    used = {name for path in shipped_specs().values() for name in read_spec(path).parts}
    used |= {variant["part"] for variant in other_types()["variants"]}
    assert used == shipped_parts().keys()


@pytest.mark.parametrize("name", shipped_parts())
def test_a_part_begins_by_saying_what_it_does(name):
    path = shipped_parts()[name]
    assert path.read_text().startswith(f"# {describe_part(path)}\n")
    assert name not in shipped_specs()
