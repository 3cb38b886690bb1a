"""What an empty context scores. It is kept with its engine, so that only a schema's first decision pays for it."""

import weakref
from typing import TYPE_CHECKING

from tomlm.runtime.request import Probe, ProbeResult

if TYPE_CHECKING:
    from tomlm.runtime.engine import Engine

_MAX_KEPT = 256
_kept: "weakref.WeakKeyDictionary[Engine, dict[object, ProbeResult]]" = weakref.WeakKeyDictionary()


def score_once(engine: "Engine", probe: Probe) -> ProbeResult:
    results = _kept.setdefault(engine, {})
    key = (probe.context_ids, probe.branches, probe.adapter and probe.adapter.digest)
    if (result := results.get(key)) is None:
        if len(results) >= _MAX_KEPT:
            results.clear()
        result = results[key] = engine.score(probe).result()
    return result
