"""Which published configs are accepted, and whether their shard indexes match by name.

    python -m benchmarks.published FOLDER

FOLDER holds `configs/NAME.json`, and for some of those `indexes/NAME.json`, a model.safetensors.index.json. A config
counts if it would get as far as downloading weights, with no warning.
"""

import argparse
import logging
import logging.handlers
from pathlib import Path
from typing import Any

import numpy as np

from tomlm.compiler.layers.network import Network
from tomlm.compiler.pipeline import check_config
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.weights.match import Matcher
from tomlm.core.errors import TomlmError
from tomlm.core.files import read_json
from tomlm.core.formats.published import Packing
from tomlm.core.formats.schemes.mlx import VALUE_MAPS
from tomlm.core.formats.stores import Header
from tomlm.core.options import CompileOptions

COMPANIONS = ("scales", "biases", "qzeros", "g_idx", "_scale", "_scale_inv", "_scale_2", "_shape", "_zero_point")
"""How the names of a packed weight's other tensors end."""


def warnings_for(config: dict[str, Any]) -> list[str]:
    """Raises TomlmError for a config that is refused."""
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("tomlm")
    logger.addHandler(handler)
    try:
        check_config(Source(config), CompileOptions())
    finally:
        logger.removeHandler(handler)
    unread = bind(find_spec(config), config).unread_keys
    logged = [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]
    return logged + ([f"unread keys: {', '.join(unread)}"] if unread else [])


def mismatches(config: dict[str, Any], names: list[str]) -> list[str]:
    """An index has no shapes, so a packed weight's other tensors, and MLX's second half of a map, are told by name."""
    bound = Source(config).as_stored(bind(find_spec(config), config))
    headers = dict.fromkeys(names, Header((1,), np.dtype("float32")))
    matching = Matcher(bound, Network.plain(bound.plan).weight_requests()).match(headers, Packing.of(config))
    unused = [name for name in matching.unused if not name.endswith((*COMPANIONS, VALUE_MAPS))]
    return [problem.message for problem in matching.missing] + [f"'{name}' is unused." for name in unused]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    paths, clean, matched = sorted(folder.glob("configs/*.json")), 0, []
    for path in paths:
        config, index = read_json(path), folder / "indexes" / path.name
        try:
            warnings = warnings_for(config)
        except TomlmError as error:
            print(f"{path.stem}: refused. {' '.join(str(error).split())}")
            continue
        clean += not warnings
        print(f"{path.stem}: accepted", *(f"\n    warning: {each}" for each in warnings))
        if index.exists():
            faults = mismatches(config, list(read_json(index)["weight_map"]))
            matched.append(not faults)
            print(f"    index: {len(faults)} mismatches, such as: {faults[0]}" if faults else "    index: matches")
    print(f"\n{clean} of {len(paths)} configs are accepted with no warning.")
    print(f"{sum(matched)} of the {len(matched)} indexes with an accepted config match by name.")


if __name__ == "__main__":
    main()
