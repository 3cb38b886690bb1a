"""Find the spec for a drafter: from its own checkpoint, or from the family of its target."""

import functools
import tomllib
from pathlib import Path
from typing import Any

from tomlm.compiler.spec.document import Document
from tomlm.compiler.spec.lookup import architectures
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.spec.reader import SHIPPED, TARGET, read_drafter, shipped_drafters
from tomlm.core.errors import TomlmError
from tomlm.core.expressions import Evaluator, parse
from tomlm.core.files import LOCAL_SPEC, member

PUBLISHED_DRAFTERS = SHIPPED / "published" / "drafters.toml"


@functools.cache
def published_drafters() -> dict[str, Any]:
    """The table that tells each kind of drafter by its config, and names the spec for each family's MTP layers."""
    return tomllib.loads(PUBLISHED_DRAFTERS.read_text("utf-8"))


def published_kind(config: dict[str, Any]) -> dict[str, str] | None:
    """The first kind of drafter that this config shows. It has a `spec`, or else says why not under `because`."""
    known = {"config": config, "names": " ".join(architectures(config))}
    kinds = published_drafters()["checkpoints"]
    return next((kind for kind in kinds if Evaluator()(parse(kind["when"][1:]), known.__getitem__)), None)


def describes_drafter(spec_file: Path) -> bool:
    """Whether a spec file has a `[drafter]` table, or extends a shipped drafter's spec or its target's."""
    data = Document(spec_file).data
    return "drafter" in data or data.get("extends") in (TARGET, *shipped_drafters())


def local_drafter_file(folder: Path | None) -> Path | None:
    """The spec file that lies beside a checkpoint, if it is a drafter's."""
    if folder is None or not (folder / LOCAL_SPEC).exists():
        return None
    return path if describes_drafter(path := member(folder, LOCAL_SPEC)) else None


def spec_of_checkpoint(config: dict[str, Any], folder: Path | None) -> Spec:
    """The spec for a drafter that is a checkpoint of its own."""
    if path := local_drafter_file(folder):
        return read_drafter(path, within=folder)
    kind = published_kind(config) or {"because": "its config is not that of a drafter that reads hidden states"}
    if "spec" not in kind:
        raise TomlmError(
            f"No shipped spec serves this drafter, as {kind['because']}. "
            f"Choose another, or put a drafter's spec beside its weights as {LOCAL_SPEC}."
        )
    return read_drafter(shipped_drafters()[kind["spec"]])


def spec_of_mtp(target: Spec) -> Spec:
    """The spec for a family's multi-token prediction layers. A spec has those of the nearest one that it extends."""
    by_family = published_drafters()["mtp"]
    entry = next((by_family[link.name] for link in reversed(target.chain) if link.name in by_family), None)
    if not isinstance(entry, str):
        reason = entry["because"] if entry else "its family has no multi-token prediction layers that tomlm knows"
        raise TomlmError(
            f"--draft mtp does not serve the spec '{target.name}', as {reason}. "
            "Use --draft ngram, or name a drafter that was trained for this model."
        )
    return read_drafter(shipped_drafters()[entry], target=target)
