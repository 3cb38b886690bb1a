"""Make goldens with transformers: again from their own configs, or afresh from a model type or a real config."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tomlm.authoring import reference
from tomlm.authoring.golden import MAX_PARAMETERS, Golden, PoolingGolden, RandomCheckpoint, read_golden
from tomlm.authoring.outline import is_golden, read_source
from tomlm.authoring.shrink import shrink
from tomlm.authoring.shrink_tower import golden_images, tiny_processor, with_tiny_tower
from tomlm.compiler.source import Source
from tomlm.compiler.tower import read_processor
from tomlm.core.errors import TomlmError, did_you_mean

logger = logging.getLogger(__name__)


def shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    return shrink(config, reference.resolve(config))


def starting_config(name: str) -> dict[str, Any]:
    """Shrink a model type's defaults or a checkpoint's config. A config that is tiny already is left as it is."""
    if _is_model_type(name):
        return shrunk(reference.default_config(name))
    config = read_source(name).config
    return config if reference.count_parameters(config) <= MAX_PARAMETERS // 4 else shrunk(config)


def starting_with_images(name: str) -> dict[str, Any]:
    """Make the starting config of a golden with pictures. The processor's settings go under the key `processor`."""
    if is_golden(name) and isinstance(old := read_golden(name), Golden) and old.images:
        return old.config | {"processor": old.images.processor}
    is_type = _is_model_type(name)
    source = Source(reference.default_config(name)) if is_type else read_source(name)
    tiny = shrunk(source.config)
    if not isinstance((resolved := reference.resolve(tiny)).get("vision_config"), dict):
        raise TomlmError(f"{name} has no vision_config, and so no tower. Leave out --images, or start from a config.")
    config = with_tiny_tower(tiny, resolved)
    return config | {"processor": tiny_processor(config, read_processor(source))}


def _is_model_type(name: str) -> bool:
    return "/" not in name and not name.endswith(".json") and not Path(name).exists()


def make(
    path: Path, config: Mapping[str, Any] | None, changes: Mapping[str, Any], seed: int | None
) -> RandomCheckpoint:
    """Record a golden and write it to `path`. With no config, the config and seed of the golden there are reused.

    If the config has a `processor`, the golden's prompt holds pictures.
    """
    if path.suffix != ".json" or (path.exists() and not is_golden(path)):
        raise TomlmError(f"{path} is not a golden, and will not be overwritten by one. Name a new .json file.")
    if config is None:
        if not path.exists():
            raise TomlmError(f"There is no golden {path}. To make one, add --from with a model type or a config.")
        old = read_golden(path)
        if not old.reference.startswith("transformers"):
            raise TomlmError(f"{path} was recorded from {old.reference}. Record it again with record_golden.")
        config = old.config | ({"processor": old.images.processor} if isinstance(old, Golden) and old.images else {})
        if seed is None:
            seed = old.seed
    config = _changed(config, changes)
    from tomlm.authoring import image_reference, pooling_reference  # After `reference`, which explains a missing torch.

    golden: Golden | PoolingGolden
    if (processor := config.pop("processor", None)) is not None:
        golden = image_reference.record(*golden_images(config, processor), seed or 0)
    elif reference.is_pooling(reference.parse_config(config)):
        golden = pooling_reference.record(config, seed or 0)
    else:
        golden = reference.record(config, seed or 0)
    golden.write(path)
    return golden


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config with these keys set. A dotted key reaches into an inner object."""
    changed = copy.deepcopy(dict(config))
    for dotted, value in changes.items():
        *outer, key = dotted.split(".")
        table: Any = changed
        for name in outer:
            table = table.get(name)
            if not isinstance(table, dict):
                raise TomlmError(f"Cannot set {dotted}: the config has no object '{name}'. Set all of it, as JSON.")
        if key not in table and (hint := did_you_mean(key, table)):
            logger.warning("--set adds '%s', which the config did not have.%s", dotted, hint)
        table[key] = value
    return changed
