"""Tells a program that must be compiled from one that the persistent compilation cache holds, before the wait."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator

import jax

_on_miss = contextvars.ContextVar[Callable[[], object] | None]("on_miss", default=None)


@contextlib.contextmanager
def calling_on_miss(callback: Callable[[], object]) -> Iterator[None]:
    """Call back when this thread starts to compile a program, and not when it only loads one.

    JAX's monitoring events report a miss only after the compilation. Its log reports one before, if asked to explain.
    """
    settings = jax.config.values
    if not (settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]):
        callback()
        yield
        return
    token = _on_miss.set(callback)
    try:
        with jax.explain_cache_misses(True):
            yield
    finally:
        _on_miss.reset(token)


def _take_explanation(record: logging.LogRecord) -> bool:
    """A log filter that holds back the explanations which only `calling_on_miss` asked for."""
    callback, message = _on_miss.get(), str(record.msg).lower()
    if callback is None or "persistent" not in message or "cache hit" in message:
        return True
    if "cache miss" in message:
        callback()
    return _IS_USER_ASKING


_IS_USER_ASKING = bool(jax.config.values["jax_explain_cache_misses"])
for _name in ("jax._src.compiler", "jax._src.compilation_cache"):
    logging.getLogger(_name).addFilter(_take_explanation)
