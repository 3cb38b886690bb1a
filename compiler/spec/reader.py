"""Read a spec file and everything that it extends."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tomlm.compiler.spec import vocabulary
from tomlm.compiler.spec.document import Document, Entry, Key
from tomlm.compiler.spec.model import ConfigKey, Refusal, Rule, Spec, StoredName, WeightMap, override
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.core.errors import did_you_mean
from tomlm.core.files import member

FORMAT, MAX_EXTENDS, MAX_RULES = 1, 16, 256
SHIPPED = Path(__file__).parents[2] / "model_specs"
_HEADINGS = ("format", "extends", "model_types", "wraps", "inert", "config", "let", "refuse", "layers", "weights")
_EXPECTED = {str: "a string", bool: "true or false", list: "a list", dict: "a table"}


def shipped_specs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}


def read_spec(path: Path, *, base: Path | None = None, within: Path | None = None) -> Spec:
    """`base` stands in for the spec that this one extends. A spec from a stranger may only extend files `within`."""
    spec, problems = read_with_problems(path, base=base, within=within)
    if problems:
        raise SpecError(problems)
    return spec


def read_with_problems(
    path: Path, *, base: Path | None = None, within: Path | None = None
) -> tuple[Spec, list[Problem]]:
    """As much of the spec as can be read, and what is wrong with the rest."""
    problems: list[Problem] = []
    spec = _read(path, base, within, problems, MAX_EXTENDS)
    return spec, [*problems, *vocabulary.check(spec)]


def _read(path: Path, base: Path | None, within: Path | None, problems: list[Problem], depth: int) -> Spec:
    file = _File(Document(path), problems)
    extends, version = file.typed(file.data, ("extends",), str), file.data.get("format")
    if version != FORMAT and (version is not None or extends is None):
        repair = f"Start the spec with `format = {FORMAT}`." if version is None else "A newer tomlm may read it."
        file.report(("format",), f"expected {FORMAT}. {repair}")
    if extends is None:
        return file.over(Spec(path))

    if extends.endswith(".toml"):
        parent = member(within, str(path.parent.absolute() / extends)) if within else path.parent / extends
    else:
        parent = shipped_specs().get(extends, Path())
    if depth == 0:
        file.report(("extends",), f"specs extend each other more than {MAX_EXTENDS} deep, or in a circle.")
    elif "\0" in extends or not parent.is_file():
        hint = did_you_mean(extends, shipped_specs()) or " Give a name from `tomlm spec list`, or a path to a .toml."
        file.report(("extends",), f"there is no spec '{extends}'.{hint}")
    else:
        within = within if extends.endswith(".toml") else None
        return file.over(_read(base or parent, None, within, problems, depth - 1))
    raise SpecError(problems)


class _File:
    """Reads the headings of one file. Whatever has the wrong form is reported and left out, so that reading goes on."""

    def __init__(self, document: Document, problems: list[Problem]) -> None:
        self.document, self.data, self.problems = document, document.data, problems

    def over(self, parent: Spec) -> Spec:
        tables = {name: value for name, value in self.data.items() if name not in _HEADINGS}
        lets = self.typed(self.data, ("let",), dict) or {}
        return Spec(
            path=self.document.path,
            digest=hashlib.sha256((parent.digest + self.document.text).encode()).hexdigest(),
            extends=self.typed(self.data, ("extends",), str),
            model_types=self.strings(self.data, ("model_types",)),
            wraps=self.typed(self.data, ("wraps",), str) or parent.wraps,
            inert=parent.inert + self.strings(self.data, ("inert",)),
            config=parent.config | dict(self.config_keys(parent.config)),
            lets=parent.lets | {name: self.entry(("let", name), value) for name, value in lets.items()},
            refusals=(*parent.refusals, *self.refusals()),
            settings=override(parent.settings, self.document.entries(tables, ())),
            rules=self.rules(parent.rules),
            weights=self.weight_map(parent.weights),
        )

    def report(self, key: Key, message: str) -> None:
        self.problems.append(Problem(self.document.origin(key), message))

    def entry(self, key: Key, value: Any) -> Entry:
        return Entry(value, self.document.origin(key))

    def typed(self, table: dict[str, Any], key: Key, kind: type) -> Any:
        value = table.get(key[-1])
        if value is None or isinstance(value, kind):
            return value
        self.report(key, f"expected {_EXPECTED[kind]}, not {value!r}.")
        return None

    def strings(self, table: dict[str, Any], key: Key) -> tuple[str, ...]:
        values = self.typed(table, key, list) or []
        if all(isinstance(value, str) for value in values):
            return tuple(values)
        self.report(key, "expected a list of strings.")
        return ()

    def only(self, table: dict[str, Any], at: Key, *known: str) -> None:
        for name in sorted(table.keys() - set(known)):
            self.report((*at, name), f"expected only {', '.join(known)} here.{did_you_mean(name, known)}")

    def conditions(self, heading: str) -> Iterator[tuple[Key, Entry, dict[str, Any]]]:
        """Each `[[heading]]` table: where it is, its `when`, and its other keys."""
        for index, table in enumerate(self.typed(self.data, (heading,), list) or []):
            at = (heading, str(index))
            if index == MAX_RULES:
                self.report(at, f"a spec may have {MAX_RULES} of these at most.")
                return
            when = table.get("when") if isinstance(table, dict) else None
            if vocabulary.is_condition(when):
                yield at, self.entry((*at, "when"), when), {key: table[key] for key in table if key != "when"}
            else:
                self.report(at, f'each [[{heading}]] needs a condition that starts with "=", such as when = "=true".')

    def config_keys(self, inherited: dict[str, ConfigKey]) -> Iterator[tuple[str, ConfigKey]]:
        for name, value in (self.typed(self.data, ("config",), dict) or {}).items():
            at, table = ("config", name), value if isinstance(value, dict) else {"default": value}
            self.only(table, at, "default", "aliases", "allowed")
            key = inherited.get(name, ConfigKey(self.document.origin(at)))
            allowed = self.typed(table, (*at, "allowed"), list)
            yield (
                name,
                ConfigKey(
                    origin=self.document.origin(at),
                    default=self.entry(at, table["default"]) if "default" in table else key.default,
                    aliases=self.strings(table, (*at, "aliases")) if "aliases" in table else key.aliases,
                    allowed=key.allowed if allowed is None else tuple(allowed),
                ),
            )

    def refusals(self) -> Iterator[Refusal]:
        for at, when, table in self.conditions("refuse"):
            self.only(table, at, "because")
            if because := self.typed(table, (*at, "because"), str):
                yield Refusal(when, because)
            else:
                self.report(at, "say why, with `because`.")

    def rules(self, inherited: tuple[Rule, ...]) -> tuple[Rule, ...]:
        rules = list(inherited)
        for at, when, table in self.conditions("layers"):
            name = self.typed(table, (*at, "name"), str)
            if "model" in table:
                self.report((*at, "model"), "[model] cannot differ by layer.")
            rule = Rule(name, when, self.document.entries({key: table[key] for key in table if key != "name"}, at))
            names = [each.name for each in rules]
            if name is not None and name in names:
                rules[names.index(name)] = rule
            else:
                rules.append(rule)
        return tuple(rules)

    def weight_map(self, parent: WeightMap) -> WeightMap:
        table = self.typed(self.data, ("weights",), dict) or {}
        roles = {name: value for name, value in table.items() if name not in ("prefixes", "layers", "ignore")}
        names: dict[str, tuple[StoredName, ...]] = {}
        for stored in self.stored_names(roles, ("weights",)):
            names |= {role: (*names.get(role, ()), stored) for role in stored.roles}
        layers = self.typed(table, ("weights", "layers"), str)
        return WeightMap(
            prefixes=self.strings(table, ("weights", "prefixes")) + parent.prefixes,
            layers=parent.layers if layers is None else layers,
            ignore=parent.ignore + self.strings(table, ("weights", "ignore")),
            names=parent.names | names,
        )

    def stored_names(self, table: dict[str, Any], at: Key) -> Iterator[StoredName]:
        for name, value in table.items():
            key = (*at, name)
            if isinstance(value, dict) and not value.keys() & {"name", "groups", "transposed"}:
                yield from self.stored_names(value, key)
                continue
            roles = tuple(".".join([*at[1:], role.strip()]) for role in name.split("+"))
            for alternative in value if isinstance(value, list) and value else [value]:
                fields = alternative if isinstance(alternative, dict) else {"name": alternative}
                self.only(fields, key, "name", "groups", "transposed")
                if not isinstance(fields.get("name"), str):
                    self.report(key, "expected a tensor's name, a table with `name`, or a list of those.")
                    continue
                transposed = bool(self.typed(fields, (*key, "transposed"), bool))
                groups = self.entry(key, fields.get("groups", 1))
                yield StoredName(self.entry(key, fields["name"]), roles, groups, transposed)
