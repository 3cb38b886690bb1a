"""The kinds of branch that a layer can have, one to a file.

To add a kind, add a file here that sets `KIND` to a `BranchKind`. Specs, their schema, the reference, loading,
sharding and the cache all follow from it. `ffn.py` is the shortest example.
"""

import importlib
import pkgutil

from tomlm.compiler.layers.branch import BranchKind
from tomlm.compiler.plan.base import BranchValidator


def _find_kinds() -> dict[str, BranchKind]:
    kinds = [importlib.import_module(f"{__name__}.{module.name}").KIND for module in pkgutil.iter_modules(__path__)]
    mixers_first = sorted(kinds, key=lambda kind: not kind.mixes_tokens)
    return {kind.name: kind for kind in mixers_first}


BRANCH_KINDS = _find_kinds()


def branch_validators() -> dict[str, BranchValidator]:
    return {name: kind.validator for name, kind in BRANCH_KINDS.items()}
