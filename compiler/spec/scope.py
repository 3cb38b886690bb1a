"""What names mean: a config, seen through a spec's declarations."""

import ast
import fnmatch
import math
from typing import Any

from tomlm.compiler.expr.expressions import Evaluator, ExpressionError, parse
from tomlm.compiler.spec import rope_config, vocabulary
from tomlm.compiler.spec.document import Entry
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.core.errors import did_you_mean

MAX_CHAIN = 16
TIE_KEY, OVERRIDES_KEY, FRACTION_KEY = "tie_word_embeddings", "per_layer_config", "partial_rotary_factor"
INERT_EVERYWHERE = (
    *("_*", "architectures", "auto_map", "model_type", "transformers*", "dtype", "torch_dtype", "quantization_config"),
    *("*_token_id", "*dropout*", "*pdrop", "*layerdrop", "initializer_*", "*_loss_coef", "output_*", "return_dict"),
    *("use_cache", "cache_implementation", "gradient_checkpointing", "pretraining_tp", "task_specific_params"),
    *("tokenizer_class", "id2label", "label2id", "problem_type", "chunk_size_feed_forward", "is_encoder_decoder"),
    "unsloth_*",
)
"""Keys that training, the tokenizer or other parts of this program read, and that no forward pass does."""


class Scope:
    def __init__(self, spec: Spec, config: dict[str, Any]) -> None:
        self.spec, self.config = spec, _decoder_config(spec, config)
        self._overrides = _layer_overrides(self.config)
        self._evaluator = Evaluator()
        self._values: dict[tuple[str, int | None], Any] = {}
        self._chain: list[str] = []

    def value(self, entry: Entry, layer: int | None) -> Any:
        """A literal as it is, an expression's result, or a list of those."""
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

    def layer_prefix(self, layer: int) -> str:
        """Return what comes before the names of this layer's weights. `{layer}` may be left in it."""
        entry = self.spec.weights.layers
        if entry is None:
            return ""
        prefix = self.value(entry, layer)
        if not isinstance(prefix, str):
            raise SpecError([Problem(entry.origin, f"expected the start of a tensor's name, not {prefix!r}.")])
        return prefix

    def evaluate(self, node: ast.expr, layer: int | None) -> Any:
        return self._evaluator(node, lambda name: self.lookup(name, layer))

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

    def given(self, name: str) -> list[Any]:
        """Each value that the config gives for a declared key: under any spelling, and for any layer."""
        spellings = (name, *self.spec.config[name].aliases)
        return [keys[each] for keys in (self.config, *self._overrides.values()) for each in spellings if each in keys]

    def unread_keys(self) -> list[str]:
        """Keys of the config that the spec neither reads nor calls inert."""
        declared = {alias for name, key in self.spec.config.items() for alias in (name, *key.aliases)}
        ropes = [value for (name, _), value in self._values.items() if name == "rope"]
        unread = set(self.config).union(*self._overrides.values()) - declared - {OVERRIDES_KEY}
        unread -= set(rope_config.KEYS if ropes else ())
        words = vocabulary.words(self.spec)
        is_partial = any(rope and rope["fraction"] != 1 for rope in ropes)
        if is_partial and not (words | declared) & {"fraction", FRACTION_KEY}:
            unread.add(FRACTION_KEY)
        unread |= {f"rope_parameters.{key}" for rope in ropes if rope for key in rope["other"] if key not in words}
        patterns = (*INERT_EVERYWHERE, *self.spec.inert)
        return sorted(key for key in unread if not any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns))

    def _resolve(self, name: str, layer: int | None) -> Any:
        if name == "layer":
            if layer is None:
                raise ExpressionError("`layer` has no value here, outside the layers.")
            return layer
        if name == "rope":
            return rope_config.normalise(lambda key: self._optional(key, layer or 0), layer or 0)
        if name in self.spec.lets:
            return self.value(self.spec.lets[name], layer)
        if name not in self.spec.config:
            hint = did_you_mean(name, [*self.spec.config, *self.spec.lets]) or " Declare it in [config] or [let]."
            raise ExpressionError(f"'{name}' is not defined.{hint}")

        key = self.spec.config[name]
        config = self._config_of(layer)
        given = [_plain(config[alias]) for alias in (name, *key.aliases) if alias in config]
        value = next((each for each in given if each is not None), None)
        # A null stands, unless the default is an expression: then it means "work it out", as in transformers.
        if value is None and key.default and (not given or vocabulary.is_expression(key.default.value)):
            return self.value(key.default, layer)
        if not given:
            raise SpecError([Problem(key.origin, f"the config has no '{name}'. Add it there, or give a default here.")])
        return value

    def _optional(self, name: str, layer: int) -> Any:
        is_declared = name in self.spec.config or name in self.spec.lets
        return self.lookup(name, layer) if is_declared else self._config_of(layer).get(name)

    def _config_of(self, layer: int | None) -> dict[str, Any]:
        return self.config | self._overrides.get(layer, {})


def _plain(value: Any) -> Any:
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
    if spec.wraps is None:
        return config
    inner = config.get(spec.wraps) or {}
    if not isinstance(inner, dict):
        raise SpecError([Problem("config.json", f"'{spec.wraps}' must be an object that holds the decoder's config.")])
    # Either level may hold the true flag. Tying is the safe reading, since a stored head that differs is kept anyway.
    flags = [level[TIE_KEY] for level in (inner, config) if TIE_KEY in level]
    return inner | ({TIE_KEY: any(flags)} if flags else {})
