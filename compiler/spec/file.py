"""What one file of a spec says, and how that is merged over the files before it."""

from collections.abc import Iterator
from typing import Any

from tomlm.compiler.spec import vocabulary
from tomlm.compiler.spec.digest import chain_digest
from tomlm.compiler.spec.document import Document, Entry, Key
from tomlm.compiler.spec.model import ANY_TYPE, ConfigKey, RefusalRule, Rule, Spec, StoredName, WeightMap, override
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.core.errors import did_you_mean

MAX_RULES = 256
_EXPECTED = {str: "a string", bool: "true or false", list: "a list", dict: "a table"}
_STORED_NAME_KEYS = ("name", "groups", "transposed")


class SpecFile:
    """A spec's own file, or a part. Whatever has the wrong form is reported and left out, so that reading goes on."""

    def __init__(self, document: Document, problems: list[Problem]) -> None:
        self.document = document
        self.data = document.data
        self._problems = problems

    def extends(self) -> str | None:
        name: str | None = self._typed(self.data, ("extends",), str)
        return name

    def parts(self) -> tuple[str, ...]:
        return self._strings(self.data, ("use",))

    def over(self, base: Spec | None) -> Spec:
        """Merge this file over `base`, which is None if it is the first."""
        inherited = base or Spec(self.document.path)
        settings = _without(self.data, *vocabulary.HEADINGS)
        lets = self._typed(self.data, ("let",), dict) or {}
        image = self._typed(self.data, ("image",), dict) or {}
        drafter = self._typed(self.data, ("drafter",), dict) or {}
        return Spec(
            path=self.document.path,
            base=base,
            digest=chain_digest(inherited.digest, self.document.text),
            model_types=self._strings(self.data, ("model_types",)),
            wraps=self._typed(self.data, ("wraps",), str) or inherited.wraps,
            inert=inherited.inert + self._strings(self.data, ("inert",)),
            config=inherited.config | self._config_keys(inherited.config),
            lets=inherited.lets | {name: self._entry(("let", name), value) for name, value in lets.items()},
            refusals=(*inherited.refusals, *self._refusals()),
            settings=override(inherited.settings, self.document.entries(settings, ())),
            rules=self._rules(inherited.rules),
            weights=self._weight_map(inherited.weights),
            towers=self._towers() if "tower" in self.data else inherited.towers,
            processor=inherited.processor | (self._typed(self.data, ("processor",), dict) or {}),
            image=override(inherited.image, self.document.entries(image, ("image",))),
            drafter=override(inherited.drafter, self.document.entries(drafter, ("drafter",))),
        )

    def report(self, key: Key, message: str) -> None:
        self._problems.append(Problem(self.document.origin(key), message))

    def fatal(self, key: Key, message: str) -> SpecError:
        """Report a problem that reading cannot go past, and return the error to raise."""
        self.report(key, message)
        return SpecError(self._problems)

    def _config_keys(self, inherited: dict[str, ConfigKey]) -> dict[str, ConfigKey]:
        keys = {}
        for name, value in (self._typed(self.data, ("config",), dict) or {}).items():
            at = ("config", name)
            table = value if isinstance(value, dict) else {"default": value}
            self._allow_only(table, at, "default", "aliases", "allowed")
            old = inherited.get(name, ConfigKey(self.document.origin(at)))
            allowed = self._typed(table, (*at, "allowed"), list)
            keys[name] = ConfigKey(
                origin=self.document.origin(at),
                default=self._entry(at, table["default"]) if "default" in table else old.default,
                aliases=self._strings(table, (*at, "aliases")) if "aliases" in table else old.aliases,
                allowed=old.allowed if allowed is None else tuple(allowed),
            )
        return keys

    def _towers(self) -> dict[str, Entry]:
        given = self.data["tower"]
        by_type = given if isinstance(given, dict) else {ANY_TYPE: given}
        if not all(isinstance(name, str) for name in by_type.values()):
            self.report(("tower",), "expected the name of a tower's spec, or a table with one for each model_type.")
            return {}
        return {model_type: self._entry(("tower",), name) for model_type, name in by_type.items()}

    def _refusals(self) -> Iterator[RefusalRule]:
        for at, when, table in self._conditional_tables("refuse"):
            self._allow_only(table, at, "because")
            if because := self._typed(table, (*at, "because"), str):
                yield RefusalRule(when, because)
            else:
                self.report(at, "say why, with `because`.")

    def _rules(self, inherited: tuple[Rule, ...]) -> tuple[Rule, ...]:
        rules = list(inherited)
        for at, when, table in self._conditional_tables("layers"):
            name = self._typed(table, (*at, "name"), str)
            for whole in sorted(table.keys() & {"model", "output"}):
                self.report((*at, whole), f"[{whole}] cannot differ by layer.")
            rule = Rule(name, when, self.document.entries(_without(table, "name"), at))
            names = [each.name for each in rules]
            if name is not None and name in names:
                rules[names.index(name)] = rule
            else:
                rules.append(rule)
        return tuple(rules)

    def _conditional_tables(self, heading: str) -> Iterator[tuple[Key, Entry, dict[str, Any]]]:
        """Yield the place of each `[[heading]]` table, its `when`, and its other keys."""
        for index, table in enumerate(self._typed(self.data, (heading,), list) or []):
            at = (heading, str(index))
            if index == MAX_RULES:
                self.report(at, f"a spec may have {MAX_RULES} of these at most.")
                return
            when = table.get("when") if isinstance(table, dict) else None
            if vocabulary.is_condition(when):
                yield at, self._entry((*at, "when"), when), _without(table, "when")
            else:
                self.report(at, f'each [[{heading}]] needs a condition that starts with "=", such as when = "=true".')

    def _weight_map(self, inherited: WeightMap) -> WeightMap:
        table = self._typed(self.data, ("weights",), dict) or {}
        names: dict[str, tuple[StoredName, ...]] = {}
        for stored in self._stored_names(_without(table, "prefixes", "layers", "ignore"), ("weights",)):
            for role in dict.fromkeys(stored.roles):
                names[role] = (*names.get(role, ()), stored)
        layers = self._typed(table, ("weights", "layers"), str)
        return WeightMap(
            prefixes=self._strings(table, ("weights", "prefixes")) + inherited.prefixes,
            layers=inherited.layers if layers is None else self._entry(("weights", "layers"), layers),
            ignore=inherited.ignore + self._strings(table, ("weights", "ignore")),
            names=inherited.names | names,
        )

    def _stored_names(self, table: dict[str, Any], at: Key) -> Iterator[StoredName]:
        for name, value in table.items():
            key = (*at, name)
            is_table_of_roles = isinstance(value, dict) and value.keys().isdisjoint(_STORED_NAME_KEYS)
            if is_table_of_roles:
                yield from self._stored_names(value, key)
                continue
            roles = tuple(".".join([*at[1:], role.strip()]) for role in name.split("+"))
            alternatives = value if isinstance(value, list) and value else [value]
            for alternative in alternatives:
                fields = alternative if isinstance(alternative, dict) else {"name": alternative}
                self._allow_only(fields, key, *_STORED_NAME_KEYS)
                if not isinstance(fields.get("name"), str):
                    self.report(key, "expected a tensor's name, a table with `name`, or a list of those.")
                    continue
                transposed = bool(self._typed(fields, (*key, "transposed"), bool))
                groups = self._entry(key, fields.get("groups", 1))
                yield StoredName(self._entry(key, fields["name"]), roles, groups, transposed)

    def _entry(self, key: Key, value: Any) -> Entry:
        return Entry(value, self.document.origin(key))

    def _typed(self, table: dict[str, Any], key: Key, kind: type) -> Any:
        """Return the value of `key`, whose last name is in `table`, or None if it is absent or of another kind."""
        value = table.get(key[-1])
        if value is None or isinstance(value, kind):
            return value
        self.report(key, f"expected {_EXPECTED[kind]}, not {value!r}.")
        return None

    def _strings(self, table: dict[str, Any], key: Key) -> tuple[str, ...]:
        values = self._typed(table, key, list) or []
        if all(isinstance(value, str) for value in values):
            return tuple(values)
        self.report(key, "expected a list of strings.")
        return ()

    def _allow_only(self, table: dict[str, Any], at: Key, *known: str) -> None:
        for name in sorted(table.keys() - set(known)):
            self.report((*at, name), f"expected only {', '.join(known)} here.{did_you_mean(name, known)}")


def _without(table: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
