"""Translate a GGUF file into a config, tensors and a weight map for one of the shipped specs.

How each architecture is written is data in `model_specs/gguf/`. Such a *dialect* uses the spec language, with the
file's metadata in the place of a config.
"""

import dataclasses
import fnmatch
import functools
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from tomlm.compiler.spec.document import Document
from tomlm.compiler.spec.file import SpecFile
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.model import Spec, WeightMap
from tomlm.compiler.spec.problems import Problem, SpecError
from tomlm.compiler.spec.reader import SHIPPED
from tomlm.compiler.spec.scope import Scope
from tomlm.core.errors import TomlmError
from tomlm.core.expressions import Evaluator, parse
from tomlm.core.formats.gguf.file import FLOATS, GgufFile
from tomlm.core.formats.gguf.store import GgufStore, Rewrite

log = logging.getLogger(__name__)

DIALECTS = SHIPPED / "gguf"
MAX_CONSTANTS = 4096
"""The most numbers that a dialect reads from a tensor, such as RoPE's factors."""


@dataclasses.dataclass(frozen=True)
class Translation:
    """The fields of a `Source`."""

    config: dict[str, Any]
    weights: GgufStore
    weight_map: WeightMap
    vocabulary: list[Any]


def translate(path: Path) -> Translation:
    file = GgufFile.open(path)
    dialect = find_dialect(file.metadata, str(file.path))
    scope = Scope(dialect, _settings(file, dialect))
    for key, declared in dialect.config.items():
        if declared.default is None and declared.allowed is None and key not in scope.config:
            raise TomlmError(f"{file.path} does not state its {key}. Download or convert it again.")
        if refused := scope.refused_values(key):
            raise TomlmError(f"{file.path} sets {key} to {refused[0]!r:.80}, which cannot be run. Choose another file.")
    try:
        for refusal in dialect.refusals:
            if scope.value(refusal.when, None):
                raise TomlmError(f"{file.path} cannot be run, as {refusal.because} Choose another file.")
        config, rewrites = _table(scope, "checkpoint"), _table(scope, "tensors")
    except SpecError as error:
        raise TomlmError(
            f"{file.path} has metadata or tensors that make no model. Download it again.\n{error}"
        ) from None
    if unread := scope.unread_keys():
        log.warning("%s sets %s, which tomlm does not read. The output may be wrong.", file.path, ", ".join(unread))

    read_by_spec = find_spec(config).config
    config = {key: value for key, value in config.items() if value is not None or key in read_by_spec}
    ends = [file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    config["eos_token_id"] = [each for each in ends if each is not None]
    store = GgufStore(file, {name: _rewrite_for(name, rewrites) for name in file.tensors})
    return Translation(config, store, dialect.weights, _vocabulary(file.metadata))


def find_dialect(metadata: Mapping[str, Any], name: str) -> Spec:
    """The dialect for a file. This needs only its metadata, so a file can be refused before it is downloaded."""
    architecture, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind == "adapter":
        raise TomlmError(f"{name} is an adapter, not a model. Name its base, and give PEFT's folder to --adapter.")
    if kind != "model" or architecture in ("clip", None):
        raise TomlmError(f"{name} holds no language model, but something that goes with one. Name the model's file.")
    known = sorted(path.stem for path in DIALECTS.glob("*.toml"))
    if architecture not in known:
        raise TomlmError(
            f"{name} has the architecture {architecture!r:.80}, and GGUF is read only for {', '.join(known)}. "
            "Try the model's safetensors, with --quantize if memory is short."
        )
    return _read_dialect(DIALECTS / f"{architecture}.toml")


@functools.cache
def _read_dialect(path: Path) -> Spec:
    problems: list[Problem] = []

    def part(name: str) -> SpecFile:
        return SpecFile(Document(DIALECTS / "parts" / f"{name}.toml"), problems)

    own, dialect = SpecFile(Document(path), problems), part("common").over(None)
    for file in (*map(part, own.parts()), own):
        dialect = file.over(dialect)
    if problems:
        raise SpecError(problems)
    return dialect


def _settings(file: GgufFile, dialect: Spec) -> dict[str, Any]:
    """What a dialect's [config] may declare: the architecture's keys, the tensors' shapes, and small tensors."""
    prefix = f"{file.metadata['general.architecture']}."
    own = {key: value for key, value in file.metadata.items() if key.startswith(prefix)}
    settings = {key.removeprefix(prefix).replace(".", "_"): value for key, value in own.items()}
    settings["shapes"] = {name: list(info.shape) for name, info in file.tensors.items()}
    for key in dialect.config:
        if info := file.tensors.get(name := f"{key}.weight"):
            if info.type not in FLOATS or math.prod(info.shape) > MAX_CONSTANTS:
                raise TomlmError(f"{file.path}: '{name}' must be a short list of floats. Download it again.")
            settings[key] = file.numbers(name).astype(float).ravel().tolist()
    return settings


def _vocabulary(metadata: Mapping[str, Any]) -> list[Any]:
    """The tokens as a tokenizer.json would list them, so that the same model in safetensors may draft for this one."""
    tokens, kinds = (metadata.get(f"tokenizer.ggml.{key}") for key in ("tokens", "token_type"))
    if not isinstance(tokens, list) or not isinstance(kinds, list):
        return [tokens, []]
    learned = max((id + 1 for id, kind in enumerate(kinds) if kind in (TokenType.NORMAL, TokenType.BYTE)), default=0)
    added = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
    return [
        {token: id for id, token in enumerate(tokens[:learned])},
        [(id, token) for id, (token, kind) in enumerate(zip(tokens, kinds, strict=False)) if kind in added],
    ]


def _table(scope: Scope, heading: str) -> dict[str, Any]:
    """Evaluate one of a dialect's tables."""
    table: dict[str, Any] = {}
    for (outermost, *inner), entry in scope.spec.settings.items():
        if outermost == heading:
            *path, name = inner
            holder = functools.reduce(lambda outer, key: outer.setdefault(key, {}), path, table)
            holder[name] = scope.value(entry, None)
    return table


def _rewrite_for(name: str, rewrites: dict[str, dict[str, Any]]) -> Rewrite:
    """The first pattern that matches says what was done to a tensor."""
    fields = next((dict(each) for pattern, each in rewrites.items() if fnmatch.fnmatchcase(name, pattern)), {})
    if "value" in fields:
        fields["value"] = functools.partial(_apply, fields["value"])
    return Rewrite(**fields)


def _apply(formula: str, x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(Evaluator({"log": np.log})(parse(formula), {"x": x}.__getitem__))
