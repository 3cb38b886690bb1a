"""A spec as data, with its ancestors and parts merged in and nothing yet evaluated."""

import dataclasses
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.problems import Origin

KINDS = ("type", "scheme")
"""The keys that choose which kind of thing a table describes."""
Settings = dict[Key, Entry]
ANY_TYPE = "*"


@dataclasses.dataclass(frozen=True)
class ConfigKey:
    """A key that the spec reads from config.json. With no default, the config must have it."""

    origin: Origin
    default: Entry | None = None
    aliases: tuple[str, ...] = ()
    allowed: tuple[Any, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """Settings for the layers where `when` holds."""

    name: str | None
    when: Entry
    settings: Settings


@dataclasses.dataclass(frozen=True)
class RefusalRule:
    """A condition on the config under which the spec must not run."""

    when: Entry
    because: str


@dataclasses.dataclass(frozen=True)
class StoredName:
    """One way in which a checkpoint may store a role."""

    name: Entry
    roles: tuple[str, ...]
    """All the roles in that tensor, in order."""
    groups: Entry
    """The tensor's rows are this many runs, each with its share of every role."""
    transposed: bool

    @classmethod
    def alone(cls, role: str, name: str, origin: Origin) -> "StoredName":
        """A tensor that holds just this role, untransposed."""
        return cls(Entry(name, origin), (role,), Entry(1, origin), transposed=False)


@dataclasses.dataclass(frozen=True)
class WeightMap:
    """Where a checkpoint stores each weight."""

    prefixes: tuple[str, ...] = ()
    layers: Entry | None = None
    """What comes before the names of a layer's weights."""
    ignore: tuple[str, ...] = ()
    names: dict[str, tuple[StoredName, ...]] = dataclasses.field(default_factory=dict)
    """The alternatives for each role, such as `attention.q`, in the order in which they are tried."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """The file at `path`, merged over every file that comes before it."""

    path: Path
    base: "Spec | None" = dataclasses.field(default=None, repr=False)
    """What the file was merged over: its parent, and then its parts."""
    is_part: bool = False
    digest: str = ""
    extends: str | None = None
    parts: tuple[str, ...] = ()
    """The file's own `use`, as written."""
    model_types: tuple[str, ...] = ()
    wraps: str | None = None
    """The key of config.json under which a multimodal wrapper keeps its decoder's config."""
    inert: tuple[str, ...] = ()
    config: dict[str, ConfigKey] = dataclasses.field(default_factory=dict)
    lets: dict[str, Entry] = dataclasses.field(default_factory=dict)
    refusals: tuple[RefusalRule, ...] = ()
    settings: Settings = dataclasses.field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    weights: WeightMap = WeightMap()
    towers: dict[str, Entry] = dataclasses.field(default_factory=dict)
    """The name of the tower's spec for each `model_type`, and under `ANY_TYPE` for all others."""
    processor: dict[str, Any] = dataclasses.field(default_factory=dict)
    """In a tower's spec, the keys that it reads from the processor's files, with their defaults."""
    image: Settings = dataclasses.field(default_factory=dict)
    """In a tower's spec, its `[image]` table."""
    drafter: Settings = dataclasses.field(default_factory=dict)
    """In a drafter's spec, its `[drafter]` table."""

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def chain(self) -> list["Spec"]:
        """The spec as it stood after each of its files, from the first to this one."""
        return [*self.base.chain, self] if self.base else [self]

    @property
    def all_settings(self) -> list[tuple[Key, Entry]]:
        """Every setting as it is written: the spec's own, and then those of each rule for layers."""
        return [
            item for settings in (self.settings, *(rule.settings for rule in self.rules)) for item in settings.items()
        ]

    @property
    def part_files(self) -> list[Path]:
        """The parts that this spec and its ancestors use."""
        return [link.path for link in self.chain if link.is_part]


def override(base: Settings, changes: Settings) -> Settings:
    """Merge `changes` over `base`, table by table.

    A value replaces a table, a table replaces a value, and a new `type` or `scheme` starts its table afresh.
    """
    old_tables = _tables(base)
    changes = {key: entry for key, entry in changes.items() if not (entry.value == {} and key in old_tables)}
    new_tables = _tables(changes)
    replaced = changes.keys() | {key[:-1] for key, entry in changes.items() if _changes_kind(base, key, entry)}
    kept = {
        key: entry
        for key, entry in base.items()
        if key not in new_tables and key not in replaced and replaced.isdisjoint(_tables_around(key))
    }
    return kept | changes


def is_inside(key: Key, table: Key) -> bool:
    return len(key) > len(table) and key[: len(table)] == table


def _changes_kind(base: Settings, key: Key, entry: Entry) -> bool:
    if key[-1] not in KINDS or key not in base or len(key) < 2:
        return False
    is_norm = key[-2].endswith("norm")  # All types of norm take the same keys.
    return base[key].value != entry.value and not is_norm


def _tables(settings: Settings) -> set[Key]:
    return {table for key in settings for table in _tables_around(key)}


def _tables_around(key: Key) -> list[Key]:
    return [key[:end] for end in range(1, len(key))]
