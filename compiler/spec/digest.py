"""A spec's digest, by which a batch job tells that it resumes under the spec that it began with.

It is a hash of the text of every file, so any edit changes it. A shipped spec that was reworded since its release,
and still means the same, keeps its released digest through a table. So do the users' specs that extend it.
"""

import functools
import hashlib
import tomllib
from pathlib import Path

RELEASED_DIGESTS = Path(__file__).parents[2] / "model_specs" / "released" / "digests.toml"
RELEASED_WRAPPERS = RELEASED_DIGESTS.with_name("wrappers.toml")


def chain_digest(base_digest: str, text: str) -> str:
    """Return the digest of a file's text, merged over the files that have `base_digest`."""
    text = released_wrappers().get(hashlib.sha256(text.encode()).hexdigest(), text)
    digest = hashlib.sha256((base_digest + text).encode()).hexdigest()
    return released_digests().get(digest, digest)


@functools.cache
def released_digests() -> dict[str, str]:
    """Map the digest of each reworded spec's present text to the one that it was released with."""
    return tomllib.loads(RELEASED_DIGESTS.read_text("utf-8"))


@functools.cache
def released_wrappers() -> dict[str, str]:
    """Map the hash of each reworded wrapper's present text to its released text, which may follow any decoder's."""
    return tomllib.loads(RELEASED_WRAPPERS.read_text("utf-8"))
