"""Many tensor names as one pattern, in the shell's brace notation: `layers.{0..3}.experts.{0,2}.weight`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from tomlm.core.errors import TomlmError

MAX_NAMES = 10_000
_INDEX = re.compile(r"(?<![^.])(0|[1-9]\d*)(?![^.])")
_BRACES = re.compile(r"\{(\d{1,6}\.\.\d{1,6}|\d{1,6}(?:,\d{1,6})+)\}")


def expand(pattern: str) -> list[str]:
    """List the names that a pattern stands for."""
    pieces = _BRACES.split(pattern)  # Plain text and the insides of braces alternate.
    choices = [_indices(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_NAMES:
        raise TomlmError(f"The pattern '{pattern}' names over {MAX_NAMES:,} tensors. Use fewer layers or experts.")
    return ["".join(map(str, parts)) for parts in itertools.product(*choices)]


def compress(names: Iterable[str]) -> list[str]:
    """Return patterns that expand to exactly these names."""
    by_template: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        pieces = _INDEX.split(name)  # Plain text and indices alternate.
        texts, indices = pieces[::2], pieces[1::2]
        by_template[tuple(texts)].add(tuple(map(int, indices)))
    return sorted(_fill(template, grid) for template, points in by_template.items() for grid in _grids(points))


def _fill(texts: tuple[str, ...], braces: tuple[str, ...]) -> str:
    """Put one of `braces` between each two of `texts`."""
    return "".join(text + brace for text, brace in itertools.zip_longest(texts, braces, fillvalue=""))


def _indices(braces: str) -> range | list[str]:
    first, dots, last = braces.partition("..")
    return range(int(first), int(last) + 1) if dots else braces.split(",")


def _grids(points: set[tuple[int, ...]]) -> list[tuple[str, ...]]:
    """Cover the points with products of index sets, each set written in braces."""
    if points == {()}:
        return [()]
    tails_of_head: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for head, *tail in sorted(points):
        tails_of_head[head].add(tuple(tail))
    # First indices that are followed by the same tails can share one pair of braces.
    heads_of_tails: dict[frozenset[tuple[int, ...]], list[int]] = defaultdict(list)
    for head, tails in tails_of_head.items():
        heads_of_tails[frozenset(tails)].append(head)
    return [(_braces(heads), *rest) for tails, heads in heads_of_tails.items() for rest in _grids(set(tails))]


def _braces(indices: list[int]) -> str:
    if len(indices) == 1:
        return str(indices[0])
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"{{{indices[0]}..{indices[-1]}}}"
    return f"{{{','.join(map(str, indices))}}}"
