"""What texts with no content score. That is kept with its engine, so only a schema's first decision pays for it."""

import threading
import weakref

import cachetools

from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Probe, ProbeResult

CONTENT_FREE_TEXTS = ("", "N/A", "[MASK]")
"""Whatever the model prefers for these texts, it prefers for no reason."""

_MAX_KEPT = 1024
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


def forget_priors(engine: Engine) -> None:
    """Drop what was scored on weights that have since been replaced."""
    with _lock:
        _kept.pop(engine, None)
