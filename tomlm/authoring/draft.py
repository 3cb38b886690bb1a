"""Draft a spec for a checkpoint: extend the nearest shipped spec, and list what that leaves to explain."""

import json
from collections.abc import Iterable, Iterator

from tomlm.authoring.fit import Fit, defaults_in_force, rank_fits
from tomlm.authoring.outline import Outline
from tomlm.authoring.unused import split_unused
from tomlm.compiler.spec.scope import Scope
from tomlm.core.errors import TomlmError

RUNNERS_UP = 3
MAX_COMMENT = 300


def draft_spec(outline: Outline) -> str:
    if outline.headers is None:
        raise TomlmError("A draft needs the tensors' names and shapes. Name a hub id, a checkpoint folder or a golden.")
    fits = rank_fits(outline)
    if not fits:
        raise TomlmError("No shipped spec can read this config. `tomlm spec check NAME CHECKPOINT` says why for each.")
    best, *others = fits
    lines = [*_heading(best, others[:RUNNERS_UP], outline), *_about_keys(best), *_about_tensors(best, outline)]
    return "\n".join(lines) + "\n"


def _heading(fit: Fit, runners_up: list[Fit], outline: Outline) -> Iterator[str]:
    yield "# A draft. Tensors and keys can match while the arithmetic differs, so finish with `tomlm spec verify`."
    names = ", ".join(each.parent.name for each in runners_up)
    yield f'extends = "{fit.parent.name}"' + (f"  # Next nearest: {names}." if names else "")
    if fit.parts:
        yield f"use = {_toml_list(fit.parts)}"
    if isinstance(model_type := outline.config.get("model_type"), str):
        yield f"model_types = {_toml_list([model_type])}"
    if fit.parent.wraps:
        yield f'wraps = "{fit.parent.wraps}"'


def _about_keys(fit: Fit) -> Iterator[str]:
    scope, parent = fit.bound.scope, fit.parent.name
    yield from _comments(
        "Config keys left to explain. Read each in [config], or list it under `inert`.",
        _with_values(fit.bound.unread_keys, scope),
    )
    yield from _comments(
        f"{parent} refuses these values. Honour each, and add it to the key's `allowed`.",
        _with_values(fit.refused_keys, scope),
    )
    yield from _comments(
        f"{parent} calls these keys inert. Check that they cannot change this model's output either.",
        _with_values(scope.inert_keys(), scope),
    )
    yield from _comments(f"The config lacks these keys, so {parent}'s defaults apply.", defaults_in_force(scope))


def _about_tensors(fit: Fit, outline: Outline) -> Iterator[str]:
    if fit.prefixes:
        yield f"\n[weights]\nprefixes = {_toml_list(fit.prefixes)}"
    in_layers, others = split_unused(fit.unused, fit.bound)
    yield from _comments(
        "Learned weights of the layers, left to explain. Map each in [weights], with the setting that it belongs to.",
        outline.describe(in_layers),
    )
    yield from _comments(
        "Tensors left to explain. Map each in [weights], or list it in weights.ignore.", outline.describe(others)
    )
    yield from _comments(f"What {fit.parent.name} expects and does not find.", fit.unmatched)


def _with_values(keys: Iterable[str], scope: Scope) -> list[str]:
    return [f"{key} = {json.dumps(scope.config[key])}" if key in scope.config else key for key in keys]


def _comments(heading: str, items: list[str]) -> Iterator[str]:
    if items:
        yield f"\n# {heading}"
    for item in items:
        yield "#   " + "".join(map(_printable, item[:MAX_COMMENT]))


def _printable(character: str) -> str:
    """Escape a control character: a line break in a stranger's name must not end the comment."""
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def _toml_list(texts: Iterable[str]) -> str:
    return json.dumps(list(texts), ensure_ascii=False)
