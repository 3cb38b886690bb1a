"""The known cases in which a shipped spec computes something else than transformers does."""

import functools

from tomlm.compiler.spec.document import Document, Entry
from tomlm.compiler.spec.reader import SHIPPED
from tomlm.compiler.spec.scope import Scope


def departures(scope: Scope) -> list[str]:
    """A warning for each departure that applies to this spec and this config."""
    document, files = _document(), {link.path for link in scope.spec.chain}
    return [
        table["warning"]
        for name, table in document.data.items()
        if SHIPPED / f"{name}.toml" in files
        and scope.value(Entry(table["when"], document.origin((name, "when"))), None)
    ]


@functools.cache
def _document() -> Document:
    return Document(SHIPPED / "published" / "departures.toml")
