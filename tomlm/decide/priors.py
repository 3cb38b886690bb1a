"""Priors: the scores of texts with no content. They are cached, so only a schema's first decision pays for them."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future

import cachetools

from tomlm.runtime.engine import Engine
from tomlm.runtime.request import Probe, ProbeResult

CONTENT_FREE_TEXTS = ("", "N/A", "[MASK]")
"""Whatever the model prefers for these texts, it prefers for no reason."""

Score = Callable[[Probe], Future[ProbeResult]]
"""A function that starts a probe, as `Engine.score` does."""

_MAX_KEPT = 1024
_kept = weakref.WeakKeyDictionary[Engine, cachetools.LRUCache[object, ProbeResult]]()
_lock = threading.Lock()


def score_once(engine: Engine, weights_version: int, probe: Probe, score: Score) -> ProbeResult:
    """Return the probe's result, from the cache if it has been scored on this version of the engine's weights."""
    key = (weights_version, probe.context_ids, probe.branches, probe.adapter and probe.adapter.digest)
    with _lock:
        results = _kept.setdefault(engine, cachetools.LRUCache(_MAX_KEPT))
        result = results.get(key)
    if result is None:
        result = score(probe).result()
        with _lock:
            results[key] = result
    return result
