"""A spec as data, with everything that it extends merged in and nothing yet evaluated."""

import dataclasses
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.document import Entry, Key
from tomlm.compiler.spec.problems import Origin

KINDS = ("type", "scheme")
Settings = dict[Key, Entry]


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
class Refusal:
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


@dataclasses.dataclass(frozen=True)
class WeightMap:
    prefixes: tuple[str, ...] = ()
    layers: str = ""
    ignore: tuple[str, ...] = ()
    names: dict[str, tuple[StoredName, ...]] = dataclasses.field(default_factory=dict)
    """By role, such as `attention.q`."""


@dataclasses.dataclass(frozen=True)
class Spec:
    path: Path
    digest: str = ""
    extends: str | None = None
    model_types: tuple[str, ...] = ()
    wraps: str | None = None
    """The key of config.json under which a multimodal wrapper keeps its decoder's config."""
    inert: tuple[str, ...] = ()
    config: dict[str, ConfigKey] = dataclasses.field(default_factory=dict)
    lets: dict[str, Entry] = dataclasses.field(default_factory=dict)
    refusals: tuple[Refusal, ...] = ()
    settings: Settings = dataclasses.field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    weights: WeightMap = WeightMap()

    @property
    def name(self) -> str:
        return self.path.stem


def override(base: Settings, changes: Settings) -> Settings:
    """Tables merge. A value replaces a table, a table replaces a value, and a new `type` or `scheme` starts afresh."""
    opened = _tables(base)
    changes = {key: entry for key, entry in changes.items() if entry.value != {} or key not in opened}
    reset = {
        key[:-1]
        for key, entry in changes.items()
        if key[-1] in KINDS and key in base and base[key].value != entry.value and not key[-2].endswith("norm")
    }
    replaced, tables = reset | changes.keys(), _tables(changes)
    kept = {
        key: entry
        for key, entry in base.items()
        if key not in tables and not any(key[:end] in replaced for end in range(1, len(key) + 1))
    }
    return kept | changes


def _tables(settings: Settings) -> set[Key]:
    return {key[:end] for key in settings for end in range(1, len(key))}
