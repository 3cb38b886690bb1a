"""Keeps compiled kernels between test runs, since compiling takes longer than emulating."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(tempfile.gettempdir(), "tomlm-test-ptx")


def cached(key: str, make: Callable[[], str]) -> str:
    """`key` must hold everything that the result depends on."""
    path = FOLDER / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        FOLDER.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        unfinished.write_text(make())
        unfinished.replace(path)
    return path.read_text()
