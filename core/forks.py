"""JAX's threads do not survive a fork, so a child that used a model would wait on them for ever."""

import functools
import os

from tomlm.core.errors import TomlmError


def refuse_forked_child() -> None:
    """Raise in any process but the one that called this first."""
    if os.getpid() != _first_process():
        raise TomlmError(
            "This process was forked from one that had loaded a model, and JAX cannot run after a fork. "
            'Use threads, or multiprocessing.get_context("spawn") and load the model in the child.'
        )


@functools.cache
def _first_process() -> int:
    return os.getpid()
