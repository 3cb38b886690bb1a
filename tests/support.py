"""Tiny checkpoints, drawn from the goldens' recipes."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

from tomlm.authoring.golden import Golden

GOLDENS = Path(__file__).parent / "goldens"


def golden(name):
    return Golden.read(GOLDENS / f"{name}.json")


def scratch_folder():
    folder = Path(tempfile.mkdtemp(prefix="tomlm-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def tiny_checkpoint(name="llama", **config):
    """A shared folder, not to be changed. `config` may set keys that leave the tensors' shapes alone."""
    return _checkpoint(name, json.dumps(config, sort_keys=True))


@functools.cache
def _checkpoint(name, changes):
    recipe = golden(name)
    folder = recipe.write_checkpoint(scratch_folder())
    (folder / "config.json").write_text(json.dumps(recipe.config | json.loads(changes)))
    return folder


@functools.cache
def tiny_compiled(name="llama", **options):
    from tomlm.compiler.pipeline import compile_model
    from tomlm.core.options import CompileOptions

    return compile_model(tiny_checkpoint(name), CompileOptions(**options))
