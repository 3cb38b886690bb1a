"""An LLM inference engine in JAX in which a model is a TOML file. Start with `tomlm.load`."""

import importlib
from typing import TYPE_CHECKING, Any

from tomlm.core.errors import TomlmError

if TYPE_CHECKING:
    from tomlm.completion import Completion, Timings
    from tomlm.decide import AtLeast, AtMost, Decision, Excludes, FieldDecision, Implies
    from tomlm.loading.models import load
    from tomlm.model import Model

__all__ = [
    "AtLeast",
    "AtMost",
    "Completion",
    "Decision",
    "Excludes",
    "FieldDecision",
    "Implies",
    "Model",
    "Timings",
    "TomlmError",
    "load",
]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Names are imported on first use, so that `import tomlm` and `tomlm --help` don't wait for JAX.
_HOMES = {"Completion": "completion", "Timings": "completion", "Model": "model", "load": "loading.models"}
_HOMES |= dict.fromkeys(("AtLeast", "AtMost", "Decision", "Excludes", "FieldDecision", "Implies"), "decide")


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tomlm' has no attribute '{name}'")
        return getattr(importlib.import_module(f"tomlm.{_HOMES[name]}"), name)
