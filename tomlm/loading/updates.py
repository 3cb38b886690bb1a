"""Turn the argument of `Model.update_weights` into the updates that an engine takes."""

import logging
import os
from pathlib import Path
from typing import Any

from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.files import LOCAL_SPEC
from tomlm.loading.locating import locate
from tomlm.loading.opened import OpenedModel, need_compiler

logger = logging.getLogger(__name__)


def read_updates(opened: OpenedModel, weights: Any) -> dict[str, WeightUpdate]:
    """Match a tree of arrays or a folder to the model's weights. Names and shapes are checked, and no data is read."""
    if opened.compiled.manifest.identity.calibration:
        raise TomlmError(
            "This model is calibrated, and an update would be rounded without that. "
            "Load the new weights with calibrate, or update a model that was loaded without it."
        )
    need_compiler("Updating weights needs the model's plan")
    from tomlm.compiler.source import Source
    from tomlm.compiler.updating import match_updates

    if isinstance(weights, str | os.PathLike):
        weights = locate(weights, weights=True)
    has_config = isinstance(weights, Path) and (weights.is_file() or (weights / "config.json").exists())
    source = Source.of(weights) if has_config else Source(dict(opened.config or {}), weights)
    # The spec is the one that the model was compiled from, even if that lay beside its first weights.
    beside = opened.folder / LOCAL_SPEC if opened.folder else None
    spec = opened.options.spec or (beside if beside and beside.is_file() else None)
    updates = match_updates(opened.compiled, source, opened.options.replace(spec=spec))
    if not updates:
        raise TomlmError("The update holds none of the model's weights. Give a tree of arrays, or a folder.")
    if opened.compiled.open_tower is not None:
        logger.warning(
            "Only the text model's weights are updated. The image tower keeps those that it was loaded with."
        )
    return updates
