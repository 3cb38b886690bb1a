"""The kinds of branch that a layer can have, each in a file or a folder of its own.

To add a kind, add a file here that sets `KIND` to a `BranchKind`. Specs, their schema, the reference, loading,
sharding and the cache all follow from it. `ffn.py` is the shortest example.
"""

import importlib
import pkgutil

from tomlm.compiler.layers.branch import BranchKind
from tomlm.compiler.layers.equations.block import BLOCK
from tomlm.compiler.plan.base import BranchValidator


def _find_kinds() -> dict[str, BranchKind]:
    kinds = [importlib.import_module(f"{__name__}.{module.name}").KIND for module in pkgutil.iter_modules(__path__)]
    mixers_first = sorted(kinds, key=lambda kind: not kind.mixes_tokens)
    return {kind.name: kind for kind in mixers_first}


BRANCH_KINDS = _find_kinds()


def branch_validators() -> dict[str, BranchValidator]:
    return {name: kind_called(name).validator for name in (*BRANCH_KINDS, BLOCK.name)}


def kind_called(name: str) -> BranchKind:
    """One of `BRANCH_KINDS`, which a spec has a table for, or the kind of those branches that are equations."""
    return BLOCK if name == BLOCK.name else BRANCH_KINDS[name]
