"""Refuse a drafter whose checkpoint shows that it was trained for another model of the same sizes.

A model may be renamed, moved or quantised and still be the same, so only what contradicts the record counts.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from tomlm.compiler.plan.drafter import ExpectedTarget
from tomlm.compiler.source import Source
from tomlm.compiler.spec.lookup import architectures
from tomlm.core.errors import TomlmError

_HUB_ID = re.compile(r"\w[\w.-]*/([\w.-]+)")
_HUB_FOLDER = re.compile(r"models--.+?--([^/]+)/snapshots/")


def check_same_target(expected: ExpectedTarget, drafter: Source, target: Source | None, tokenizer: str | None) -> None:
    """`tokenizer` is the identity of the target's. Of an artifact, nothing else is known."""
    if tokenizer is not None and drafter.tokenizer_identity() not in (None, tokenizer):
        raise TomlmError("The drafter is for another target: its tokenizer differs. Choose one made for this model.")
    if target is not None and (contradictions := list(_contradictions(expected, target))):
        raise TomlmError(
            f"The drafter is for another target: {'; '.join(contradictions)}. Choose one made for this model, or if "
            "this model derives from that one, name it in the drafter's config.json."
        )


def _contradictions(expected: ExpectedTarget, target: Source) -> Iterator[str]:
    own = architectures(target.config)
    if own and expected.architectures and {*map(_family, own)}.isdisjoint(map(_family, expected.architectures)):
        yield f"it was trained for a {expected.architectures[0]}, and the model is a {own[0]}"
    if not expected.name or target.folder is None:
        return
    if _is_checkpoint(Path(expected.name)):
        if _has_other_weights(Source.of(Path(expected.name)), target):
            yield f"it was trained for the checkpoint in {expected.name}, whose weights are not this model's"
    elif (recorded := _HUB_ID.fullmatch(expected.name)) and (actual := _HUB_FOLDER.search(target.folder.as_posix())):
        shorter, longer = sorted((_letters(recorded[1]), _letters(actual[1])), key=len)
        if shorter not in longer:
            yield f"it was trained for {expected.name}, and the model is {actual[1]}"


def _family(architecture: str) -> str:
    """A class's name without its task, as a model is the same with its image tower and without."""
    return re.sub(r"(Text)?For[A-Z]\w*$", "", architecture)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _is_checkpoint(folder: Path) -> bool:
    try:
        return (folder / "config.json").is_file() and any(folder.glob("*.safetensors"))
    except (OSError, ValueError):  # The name is whatever the drafter's author wrote, and may be no path at all.
        return False


def _has_other_weights(recorded: Source, target: Source) -> bool:
    """Whether two checkpoints differ in their numbers. If their forms differ too, one may be the other converted."""
    theirs, ours = recorded.open(), target.open()
    return dict(theirs.headers) == dict(ours.headers) and theirs.fingerprint() != ours.fingerprint()
