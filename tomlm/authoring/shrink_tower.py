"""Make a tiny config's tower, and its processor, fit for a golden with pictures. It goes by the names of keys."""

import copy
import re
from collections.abc import Mapping
from typing import Any

from tomlm.authoring.compare import STEP_TOKENS
from tomlm.authoring.pictures import BYTES, SIZES, VOCAB, GoldenImages, draw_picture
from tomlm.authoring.shrink import HIDDEN, Config
from tomlm.compiler.lower.tower import tower_info
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.tower import bind_tower_of, tower_spec_of
from tomlm.images.preprocessing import prepare_image

PATCH, SIDE = 4, 16
_TOWER = {
    "depth": 3,
    "num_hidden_layers": 3,
    "embed_dim": 32,
    "image_size": SIDE,
    "window_size": 6 * PATCH,
    "position_embedding_size": 256,  # A line of the largest tile's patches.
}
_OUTER = {"scale_factor": 2, "mm_tokens_per_image": 4}
_AREAS = {"shortest_edge": 2 * SIDE**2, "longest_edge": 10 * SIDE**2}
_PROCESSOR = {"patch_size": PATCH, "max_soft_tokens": 70}
_ROW_COUNTS = ("image_seq_len", "image_seq_length")
_SPECIAL = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def with_tiny_tower(tiny: Mapping[str, Any], resolved: Mapping[str, Any]) -> Config:
    """Give a shrunk config a tower of a few layers, and room for special tokens. `resolved` spells out its defaults."""
    config = copy.deepcopy(dict(tiny))
    config |= {key: size for key, size in _OUTER.items() if key in resolved}
    tower, full = config.setdefault("vision_config", {}), resolved["vision_config"]
    tower |= {key: size for key, size in _TOWER.items() if key in full}
    tower |= {key: [1] for key in full if key.endswith("_indexes")}
    if "embed_dim" in full:  # Then `hidden_size` is the width of its output.
        tower["hidden_size"] = HIDDEN
    text, full = config.setdefault("text_config", {}), resolved["text_config"]
    text |= {key: VOCAB for key in full if key.startswith("vocab_size")}
    for pairs in {rope.rotated(width) // 2 for rope, width in _decoder(config).plan.rotations if rope.axes}:
        sections = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
        text["rope_parameters"] = full["rope_parameters"] | {"mrope_section": sections}
    return config


def tiny_processor(config: Config, stated: Mapping[str, Any] | None) -> Config:
    """A processor's settings with tiny sizes, from a real one's, or else the defaults of the tower's spec."""
    spec = tower_spec_of(Source(config), _decoder(config))
    kept = (*spec.processor, "image_processor_type", "processor_class")
    given = {key: value for key, value in (stated or {}).items() if key in kept and value is not None}
    known = spec.processor | given
    settings = {key: value for key, value in given.items() if not key.endswith(("_pixels", "_token"))}
    settings |= {key: config[key] for key in spec.inert if type(config.get(key)) is int}  # Sizes that it repeats.
    settings |= {key: size for key, size in _PROCESSOR.items() if key in known or key in spec.inert}
    for key, value in known.items():
        if isinstance(value, dict) and key.endswith("size") and key not in _PROCESSOR:
            is_limit = key == "size" and "longest_edge" in value  # The picture is cut up later, or keeps its own size.
            sides = dict.fromkeys(value, 5 * SIDE // 2 if is_limit else SIDE)
            settings[key] = _AREAS if value.keys() == _AREAS.keys() else sides
    return settings


def golden_images(config: Config, processor: Config) -> tuple[Config, GoldenImages]:
    """Give the placeholders their ids, in the config too, and work out the rest of a golden's `images`."""
    decoder = _decoder(config)
    tower = bind_tower_of(Source(config), decoder, processor)
    spec, recipe = tower.body.scope.spec, tower.plan.preprocessing
    prepared = [prepare_image(draw_picture(*size), tower_info(tower.plan)) for size in SIZES]
    named = {key: text for key, text in spec.processor.items() if key.endswith("_token")}
    written = (token for image in prepared for token in _SPECIAL.findall(image.text))
    special = list(dict.fromkeys([recipe.token, recipe.marker, *named.values(), *written]))
    ids = {f"{key}_id": BYTES + special.index(text) for key, text in (named | {"image_token": recipe.token}).items()}
    config = config | {key: id for key, id in ids.items() if key in config or key == "image_token_id"}
    config |= {key: ids[spelt] for key in config if (spelt := key.replace("_index", "_id")) in ids}

    rows = max(rows * cols for image in prepared for rows, cols in image.grids)
    processor = processor | {key: rows for key in _ROW_COUNTS if key in spec.inert}
    step_tokens = max(STEP_TOKENS, rows + 1 if "spans" in decoder.plan.masks else 0)
    return config, GoldenImages(
        processor=processor,
        marker=recipe.marker,
        special_tokens=tuple(special),
        named_tokens=named,
        step_tokens=step_tokens,
    )


def _decoder(config: Config) -> Bound:
    return bind(find_spec(config), config)
