"""What an empty context scores. It is kept with its engine, so that only a schema's first decision pays for it."""

import threading
import weakref

import cachetools

from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Probe, ProbeResult

_MAX_KEPT = 256
_kept = weakref.WeakKeyDictionary[Engine, cachetools.LRUCache[object, ProbeResult]]()
_lock = threading.Lock()


def score_once(engine: Engine, probe: Probe) -> ProbeResult:
    key = (probe.context_ids, probe.branches, probe.adapter and probe.adapter.digest)
    with _lock:
        results = _kept.setdefault(engine, cachetools.LRUCache(_MAX_KEPT))
        result = results.get(key)
    if result is None:
        result = engine.score(probe).result()
        with _lock:
            results[key] = result
    return result
