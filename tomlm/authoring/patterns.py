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
    pieces = _BRACES.split(pattern)
    choices = [_indices(piece) if place % 2 else [piece] for place, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > MAX_NAMES:
        raise TomlmError(f"The pattern '{pattern}' names over {MAX_NAMES:,} tensors. Use fewer layers or experts.")
    return ["".join(map(str, parts)) for parts in itertools.product(*choices)]


def compress(names: Iterable[str]) -> list[str]:
    """Patterns that expand to exactly these names."""
    by_template: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        pieces = _INDEX.split(name)
        by_template[tuple(pieces[::2])].add(tuple(map(int, pieces[1::2])))
    return sorted(
        "".join(itertools.chain(*zip(template, [*grid, ""], strict=True)))
        for template, points in by_template.items()
        for grid in _grids(points)
    )


def _indices(braces: str) -> range | list[str]:
    first, dots, last = braces.partition("..")
    return range(int(first), int(last) + 1) if dots else braces.split(",")


def _grids(points: set[tuple[int, ...]]) -> list[tuple[str, ...]]:
    """Cover the points with products of index sets, each set written in braces."""
    if points == {()}:
        return [()]
    tails: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for point in sorted(points):
        tails[point[0]].add(point[1:])
    heads: dict[frozenset[tuple[int, ...]], list[int]] = defaultdict(list)
    for head, tail in tails.items():
        heads[frozenset(tail)].append(head)
    return [(_braces(shared), *rest) for tail, shared in heads.items() for rest in _grids(set(tail))]


def _braces(indices: list[int]) -> str:
    if len(indices) == 1:
        return str(indices[0])
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"{{{indices[0]}..{indices[-1]}}}"
    return f"{{{','.join(map(str, indices))}}}"
