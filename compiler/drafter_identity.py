"""Refuse a drafter whose checkpoint shows that it was trained for another model of the same sizes.

A model may be renamed, moved or quantised and still be the same, so only what contradicts the record counts.
"""

import logging
import re
from typing import NoReturn

from tomlm.compiler.plan.drafter import ExpectedTarget
from tomlm.compiler.source import Source
from tomlm.compiler.spec.drafter_lookup import published_drafters
from tomlm.compiler.spec.lookup import architectures
from tomlm.core.errors import TomlmError

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_HUB_FOLDER = re.compile(r"models--([^/]+?)--([^/]+)/snapshots/")


def check_same_target(expected: ExpectedTarget, drafter: Source, target: Source | None, tokenizer: str | None) -> None:
    """Raise if the drafter is for another model. Of an artifact, only the hash of its `tokenizer` is known."""
    if tokenizer is not None and drafter.tokenizer_identity() not in (None, tokenizer):
        raise TomlmError("The drafter is for another target: its tokenizer differs. Choose one made for this model.")
    if target is None:
        return
    hub_ids, names = _names_of(target)
    is_named = expected.name is not None and any(_are_related(expected.name, name) for name in names)
    own, recorded = architectures(target.config), expected.architectures
    is_placeholder = is_named and recorded == tuple(published_drafters()["placeholder_architectures"])
    if own and recorded and not is_placeholder and {*map(_family, own)}.isdisjoint(map(_family, recorded)):
        _refuse(f"a {recorded[0]}", f"a {own[0]}")
    if not expected.name or is_named:
        return
    if hub_ids and _HUB_ID.fullmatch(expected.name):  # A folder may have any name, so it contradicts nothing.
        _refuse(expected.name, hub_ids[0])
    log.warning("The drafter was trained for %s. If this is another model, few drafts will be accepted.", expected.name)


def _names_of(target: Source) -> tuple[list[str], list[str]]:
    """The model's hub ids, and all that it may go by: those, and its folder unless that is in the hub's cache."""
    folder = target.folder.absolute().as_posix() if target.folder else ""
    cached = _HUB_FOLDER.search(folder)
    hub_ids = [f"{cached[1]}/{cached[2]}"] if cached else []
    if _HUB_ID.fullmatch(stated := str(target.config.get("_name_or_path"))):
        hub_ids.append(stated)
    return hub_ids, hub_ids if cached else [*hub_ids, folder]


def _refuse(recorded: str, actual: str) -> NoReturn:
    raise TomlmError(
        f"The drafter is for another target: it was trained for {recorded}, and the model is {actual}. Choose one "
        "made for this model, or if this model derives from that one, name it in the drafter's config.json."
    )


def _family(architecture: str) -> str:
    """A class's name without its task, as a model is the same with its image tower and without."""
    return re.sub(r"(Text)?For[A-Z]\w*$", "", architecture)


def _are_related(first: str, second: str) -> bool:
    """Whether the last part of one name holds the other's, as a quantised copy's holds its original's."""
    last_parts = (name.rstrip("/").rpartition("/")[2] for name in (first, second))
    shorter, longer = sorted((re.sub(r"[^a-z0-9]", "", part.lower()) for part in last_parts), key=len)
    return bool(shorter) and shorter in longer
