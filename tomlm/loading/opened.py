"""A model that is compiled but not yet loaded, and lowering it again with other options."""

import dataclasses
import importlib.util
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.errors import TomlmError
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.options import CompileOptions
from tomlm.runtime.artifact import Artifact

logger = logging.getLogger(__name__)


class DrafterChoice(NamedTuple):
    """A drafter that reads the model's hidden states, and so is compiled into it."""

    source: Literal["mtp"] | Path
    quantize: NamedEncoding | None


@dataclasses.dataclass(frozen=True)
class OpenedModel:
    """A compiled model whose weights are not yet read, and where it came from."""

    compiled: CompiledSpec
    recorded_options: Mapping[str, Any]
    """The compile options behind it, as an artifact records them. A later tomlm's may hold some that this one lacks."""
    folder: Path | None
    """Where its tokenizer would be: a folder, or a GGUF file."""
    model_type: str | None
    kv_memory: int | None = None
    """The size of cache that an artifact was compiled for."""
    config: Mapping[str, Any] | None = None
    """The checkpoint's config, which an artifact does not keep."""
    compile_pooling: Callable[[], CompiledSpec] | None = None
    """Compiles the model to embed or score. It is set for a language model that has sentence-transformers' files."""

    @property
    def options(self) -> CompileOptions:
        return parse_recorded(self.recorded_options)

    def lowered_again(self, why: str, **changes: Any) -> CompiledSpec:
        """The same plan and weights, lowered for this machine with some options changed."""
        compiled = lower_again(self.compiled, self.options.replace(**changes), why)
        return dataclasses.replace(compiled, open_tower=self.compiled.open_tower)


def parse_recorded(recorded: Mapping[str, Any]) -> CompileOptions:
    """Check the compile options that an artifact recorded."""
    for name in recorded:
        if name not in CompileOptions.model_fields:
            raise TomlmError(f"The artifact was compiled with {name}, which this tomlm lacks. Upgrade tomlm.")
    return CompileOptions.parse(**recorded)


def lower_again(
    model: CompiledSpec | Artifact, options: CompileOptions, why: str, drafter: DrafterChoice | None = None
) -> CompiledSpec:
    """Make new programs from a model's stored plan. `why` is the reason, as a clause for the log."""
    need_compiler(why)
    from tomlm.compiler.pipeline import relower

    logger.info("%s, so its plan is lowered again", why)
    options = options.replace(spec=None, random_weights=None)
    return relower(model.plan, model.manifest, model.read_weight, options, **drafter_arguments(drafter))


def drafter_arguments(drafter: DrafterChoice | None) -> dict[str, Any]:
    return {"drafter": drafter.source, "draft_quantize": drafter.quantize} if drafter else {}


def need_compiler(why: str) -> None:
    """Raise if this installation has no compiler. `why` says what needs one, as a clause."""
    found = importlib.util.find_spec("tomlm.compiler")
    if found is None or found.origin is None:
        raise TomlmError(f"{why}, and this installation has no compiler. Use `tomlm compile` where there is one.")
