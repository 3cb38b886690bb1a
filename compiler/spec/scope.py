"""The values of the names that a spec's expressions read, for one config."""

import ast
import functools
import math
from collections.abc import Mapping
from typing import Any

from tomlm.compiler.layers.equations.definitions import Instance
from tomlm.compiler.spec import rope_config, vocabulary
from tomlm.compiler.spec.document import Document, Entry, Key
from tomlm.compiler.spec.inert import is_inert_everywhere, matches_any
from tomlm.compiler.spec.model import Settings, Spec, is_inside
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.reader import SHIPPED
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import Evaluator, ExpressionError, parse
from tomlm.core.formats.published import is_from_mlx

MAX_CHAIN = 16
TIE_KEY = "tie_word_embeddings"
OVERRIDES_KEY = "per_layer_config"
FRACTION_KEY = "partial_rotary_factor"


class Scope:
    """Evaluates a spec's expressions for one config. Each name is worked out once for each layer."""

    def __init__(self, spec: Spec, config: dict[str, Any], given: Mapping[str, Any] | None = None) -> None:
        """`given` has more names for expressions to read. A name that the spec declares comes before them."""
        self.spec = spec
        self._given = {"outer": config, "from_mlx": is_from_mlx(config), **(given or {})}
        self.config = _decoder_config(spec, config)
        self._overrides = _layer_overrides(self.config)
        self.evaluator = Evaluator()
        self.names = {*spec.config, *spec.lets, *vocabulary.BUILT_IN_NAMES, *self._given}
        self.instances: dict[int | None, dict[str, Instance]] = {}
        """For each layer, the calls of blocks and branches that have been bound. Their weights are named by them."""
        self._values: dict[tuple[str, int | None], Any] = {}
        self._chain: list[str] = []

    def value(self, entry: Entry, layer: int | None) -> Any:
        """Return a literal as it is, an expression's result, or a list of those."""
        if isinstance(entry.value, list):
            return [self.value(Entry(item, entry.origin), layer) for item in entry.value]
        if not vocabulary.is_expression(entry.value):
            return entry.value
        try:
            return self.evaluate(parse(entry.value[1:]), layer)
        except ExpressionError as error:
            raise SpecError([Problem(entry.origin, str(error))]) from None
        except RecursionError:
            raise SpecError([Problem(entry.origin, "its names and brackets nest too deeply. Simplify it.")]) from None

    def table(self, settings: Settings, layer: int | None, at: Key) -> dict[str, Any] | None:
        """Evaluate the table at `at`, or return None if its `when` is false."""
        inside = {key: entry for key, entry in settings.items() if is_inside(key, at)}
        when = inside.pop((*at, "when"), None)
        if when is not None and not self.value(when, layer):
            return None
        table: dict[str, Any] = {}
        problems: list[Problem] = []
        for name in dict.fromkeys(key[len(at)] for key in inside):
            key = (*at, name)
            try:
                if key not in inside:
                    table[name] = self.table(inside, layer, key)
                elif (value := self.value(inside[key], layer)) is not None:  # A null is an omitted key.
                    table[name] = value
            except SpecError as error:
                problems += error.problems
        if problems:
            raise SpecError(problems)
        return table

    def layer_prefix(self, layer: int) -> str:
        """Return what comes before the names of this layer's weights. `{layer}` may be left in it."""
        entry = self.spec.weights.layers
        return "" if entry is None else self.name_prefix(entry, layer)

    def name_prefix(self, entry: Entry, layer: int | None) -> str:
        """Evaluate an entry that gives the start of tensors' names."""
        prefix = self.value(entry, layer)
        if not isinstance(prefix, str):
            raise SpecError([Problem(entry.origin, f"expected the start of a tensor's name, not {prefix!r}.")])
        return prefix

    def evaluate(self, node: ast.expr, layer: int | None) -> Any:
        return self.evaluator(node, lambda name: self.lookup(name, layer))

    def lookup(self, name: str, layer: int | None) -> Any:
        if (name, layer) not in self._values:
            if name in self._chain or len(self._chain) == MAX_CHAIN:
                chain = " -> ".join([*self._chain, name])
                raise ExpressionError(f"names depend on each other in a circle, or over {MAX_CHAIN} deep: {chain}.")
            self._chain.append(name)
            try:
                self._values[name, layer] = self._resolve(name, layer)
            finally:
                self._chain.pop()
        return self._values[name, layer]

    def refused_values(self, name: str) -> list[Any]:
        """List the values of a declared key that its `allowed` leaves out: under any spelling, and for any layer."""
        key = self.spec.config[name]
        if key.allowed is None:
            return []
        tables = (self.config, *self._overrides.values())
        given = [table[spelling] for table in tables for spelling in (name, *key.aliases) if spelling in table]
        items = [item for value in given for item in vocabulary.as_list(value)]
        return [item for item in items if item is not None and item not in key.allowed]

    def unread_keys(self) -> list[str]:
        """List the keys of the config that the spec neither reads nor calls inert."""
        keys = (key for key in self._undeclared_keys() if not matches_any(key, self.spec.inert))
        return [key for key in keys if not self._restates(key)]

    def _restates(self, key: str) -> bool:
        """Whether a key that the spec does not read is known to say only what the spec does anyway."""
        entries = (_restated().get((link.name, key)) for link in self.spec.chain)
        return key in self.config and any(entry and self.value(entry, None) == self.config[key] for entry in entries)

    def inert_keys(self) -> list[str]:
        """List the keys of the config that pass only because this spec calls them inert."""
        return [key for key in self._undeclared_keys() if matches_any(key, self.spec.inert)]

    def _undeclared_keys(self) -> list[str]:
        declared = {spelling for name, key in self.spec.config.items() for spelling in (name, *key.aliases)}
        keys = set(self.config).union(*self._overrides.values()) - declared - {OVERRIDES_KEY}
        ropes = [value for (name, _), value in self._values.items() if name == "rope"]
        if ropes:  # An expression read `rope`, and with it these keys.
            keys -= set(rope_config.KEYS)
        words = vocabulary.words(self.spec)
        reads_fraction = "fraction" in words | declared or FRACTION_KEY in words | declared
        for rope in filter(None, ropes):
            if rope["fraction"] != 1 and not reads_fraction:
                keys.add(FRACTION_KEY)
            keys |= {f"rope_parameters.{key}" for key in rope["other"] if key not in words}
        return sorted(key for key in keys if not is_inert_everywhere(key, self.config))

    def _resolve(self, name: str, layer: int | None) -> Any:
        if name == "layer":
            if layer is None:
                raise ExpressionError("`layer` has no value here, outside the layers.")
            return layer
        if name == "rope":
            rope_layer = 0 if layer is None else layer
            return rope_config.normalise(lambda key: self._optional(key, rope_layer), rope_layer)
        if name in self.spec.lets:
            return self.value(self.spec.lets[name], layer)
        if name not in self.spec.config:
            if name in self._given:
                return self._given[name]
            hint = did_you_mean(name, [*self.spec.config, *self.spec.lets]) or " Declare it in [config] or [let]."
            raise ExpressionError(f"'{name}' is not defined.{hint}")
        return self._config_value(name, layer)

    def _config_value(self, name: str, layer: int | None) -> Any:
        key = self.spec.config[name]
        config = self._config_of(layer)
        given = [_decode_infinity(config[spelling]) for spelling in (name, *key.aliases) if spelling in config]
        value = next((each for each in given if each is not None), None)
        # A null stands, unless the default is an expression: then it means "work it out", as in transformers.
        if value is None and key.default and (not given or vocabulary.is_expression(key.default.value)):
            return self.value(key.default, layer)
        if not given:
            raise SpecError([Problem(key.origin, f"the config has no '{name}'. Add it there, or give a default here.")])
        return value

    def _optional(self, name: str, layer: int) -> Any:
        """Look up a name whether or not the spec declares it. Return None if the config lacks it too."""
        is_declared = name in self.spec.config or name in self.spec.lets
        return self.lookup(name, layer) if is_declared else self._config_of(layer).get(name)

    def _config_of(self, layer: int | None) -> dict[str, Any]:
        return self.config | self._overrides.get(layer, {})


@functools.cache
def _restated() -> dict[Key, Entry]:
    document = Document(SHIPPED / "published" / "restated.toml")
    return document.entries(document.data, ())


def _decode_infinity(value: Any) -> Any:
    """transformers writes an infinite bound as {"__float__": "Infinity"}."""
    if not isinstance(value, list):
        return value
    return [math.inf if item == {"__float__": "Infinity"} else item for item in value]


def _layer_overrides(config: dict[str, Any]) -> dict[int | None, dict[str, Any]]:
    try:
        return {int(layer): dict(keys) for layer, keys in (config.get(OVERRIDES_KEY) or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise SpecError([Problem("config.json", f"'{OVERRIDES_KEY}' must map layer numbers to objects.")]) from None


def _decoder_config(spec: Spec, config: dict[str, Any]) -> dict[str, Any]:
    if spec.wraps is None or config.get(spec.wraps) is None:  # Some wrappers' older configs are flat.
        return config
    inner = config.get(spec.wraps) or {}
    if not isinstance(inner, dict):
        raise SpecError([Problem("config.json", f"'{spec.wraps}' must be an object that holds the decoder's config.")])
    # Either level may hold the true flag. Tying is the safe reading, since a stored head that differs is kept anyway.
    flags = [level[TIE_KEY] for level in (inner, config) if TIE_KEY in level]
    return inner | ({TIE_KEY: any(flags)} if flags else {})
