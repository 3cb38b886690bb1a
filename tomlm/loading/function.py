"""`tomlm.as_function`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from tomlm.core.errors import TomlmError
from tomlm.loading.opened import need_compiler
from tomlm.loading.sources import open_model
from tomlm.options import DEFAULT_MODEL, LoadOptions
from tomlm.options.load import Config

if TYPE_CHECKING:
    from tomlm.compiler.lower.function import ModelFunction, Params


def as_function(
    model: str | os.PathLike[str] | Mapping[str, Any] = DEFAULT_MODEL,
    *,
    dtype: Literal["float32", "bfloat16"] | None = None,
    spec: str | os.PathLike[str] | None = None,
    config: Config | None = None,
    max_context: int | None = None,
    random_weights: bool = False,
) -> tuple["ModelFunction", "Params"]:
    """Give `apply` and `params`, where `apply(params, ids)` is a pure JAX function from token ids to logits.

    The arguments mean what they do for `tomlm.load`.
    """
    need_compiler("as_function needs the model's plan")
    from tomlm.compiler.lower.function import ModelFunction, read_params

    options = LoadOptions.parse(
        dtype=dtype, spec=spec, config=config, max_context=max_context, random_weights=random_weights
    )
    compiled = open_model(model, options.for_compiler(), options.config, relower=True).compiled
    if compiled.manifest.pooler is not None:
        raise TomlmError("This model embeds or scores, so it has no logits. Give as_function a model that generates.")
    return ModelFunction(compiled), read_params(compiled)
