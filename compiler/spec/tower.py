"""Find the spec of a model's image tower, and bind it to the config and to the processor's settings."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.compiler.plan.tower import ImageSettings, TowerPlan
from tomlm.compiler.spec.bind import Bound, bind
from tomlm.compiler.spec.blame import blaming
from tomlm.compiler.spec.block_checks import block_names
from tomlm.compiler.spec.blocks import BlockBinder
from tomlm.compiler.spec.document import Entry
from tomlm.compiler.spec.inert import matches_any
from tomlm.compiler.spec.model import ANY_TYPE, Spec
from tomlm.compiler.spec.problems import Origin, Problem, SpecError
from tomlm.compiler.spec.reader import read_spec, shipped_towers
from tomlm.compiler.spec.scope import Scope
from tomlm.core.errors import did_you_mean
from tomlm.core.expressions import FUNCTIONS, ExpressionError, called_names, free_names, parse
from tomlm.core.files import member

PICTURE_NAMES = ("height", "width")
TEXT_NAMES = ("rows", "cols", "tile_rows", "tile_cols")
_INERT_IN_A_PROCESSOR = (
    *("_*", "*_type", "processor_class", "auto_map", "*_token", "*_format", "return_*", "device", "disable_grouping"),
    *("do_convert_rgb", "default_to_square", "chat_template", "video_*", "audio_*", "feature_extractor"),
)
_PATCH_INPUTS = {"x": ["colour", "py", "px"], "row": [], "col": [], "rows": [], "cols": []}
_CELL = ("dy", "dx", "hidden")


@dataclasses.dataclass(frozen=True)
class BoundTower:
    plan: TowerPlan
    body: Bound
    """The layers, with the scope in which the weights' names are evaluated."""
    unread_keys: list[str]


def tower_named(spec: Spec, config: Mapping[str, Any]) -> Entry | None:
    """The name of the tower for this config, if the spec has one. No file is read."""
    model_type, inner = str(config.get("model_type")), config.get("vision_config")
    if inner is None and "vision_config" in config:
        return None
    both = f"{model_type}.{inner.get('model_type')}" if isinstance(inner, dict) else model_type
    return spec.towers.get(both) or spec.towers.get(model_type) or spec.towers.get(ANY_TYPE)


def read_tower(name: Entry, checkpoint: Path | None) -> Spec:
    """Read a shipped tower, or a file. A spec that came with a checkpoint may name only files in its folder."""
    beside = Path(name.origin.file).parent.absolute()
    within = checkpoint if checkpoint and beside.is_relative_to(checkpoint.absolute()) else None
    path = shipped_towers().get(name.value)
    if name.value.endswith(".toml") and "\0" not in name.value:
        path = member(within, str(beside / name.value)) if within else beside / name.value
    if path is None or not path.is_file():
        hint = did_you_mean(name.value, shipped_towers()) or f" Give a .toml, or one of {', '.join(shipped_towers())}."
        raise SpecError([Problem(name.origin, f"there is no tower '{name.value}'.{hint}")])
    return read_spec(path, within=within, is_tower=True)


def bind_tower(spec: Spec, config: dict[str, Any], processor: Mapping[str, Any], decoder: ModelSettings) -> BoundTower:
    """Work out a tower's plan, or raise `SpecError`."""
    stated = {key: value for key, value in processor.items() if value is not None}
    given = {"processor": spec.processor | stated, "decoder": decoder.model_dump()}
    if spec.wraps is not None and config.get(spec.wraps) is None:
        config = config | {spec.wraps: {}}
    # A tower has neither a vocabulary nor a context, which the plan of its layers asks for.
    unused = Entry(1, Origin(str(spec.path), 1, "model"))
    spec = dataclasses.replace(
        spec, settings={("model", "vocab"): unused, ("model", "context"): unused} | spec.settings
    )
    body = bind(spec, config, given)
    image = _image_settings(body.scope)

    axes = {"colour": 3, "py": image.patch, "px": image.patch, "dy": image.merge, "dx": image.merge}
    axes |= {"source": len(image.sources or [0]), "hidden": body.plan.model.hidden}

    def graph(block: str, inputs: Mapping[str, Sequence[str]], layer: int | None = None) -> Graph:
        if block not in block_names(spec):
            raise SpecError([Problem(str(spec.path), f"a tower's spec needs a [block.{block}].")])
        return BlockBinder(body.scope, spec.settings, layer, axes).graph(block, inputs)

    plan = TowerPlan(
        image=image,
        constants=_constants(image, body.scope),
        body=body.plan,
        patches=graph("patches", _PATCH_INPUTS),
        projector=graph("projector", {"x": _CELL if image.sources is None else ("source", *_CELL)}),
        taps=tuple(graph("tap", {"x": _CELL}, layer) for layer in image.taps),
    )
    if problems := [Problem(str(spec.path), fault) for fault in _misfits(plan, decoder)]:
        raise SpecError(problems)
    known = (*spec.processor, *spec.inert, *_INERT_IN_A_PROCESSOR)
    unread = [f"processor.{key}" for key in stated if not matches_any(key, known)]
    return BoundTower(plan, body, [key for key in body.unread_keys if key != "tie_word_embeddings"] + unread)


def _image_settings(scope: Scope) -> ImageSettings:
    table: dict[str, Any] = {}
    for (*outer, name), entry in scope.spec.image.items():
        value = _steps(entry, scope) if (*outer, name) == ("steps",) else scope.value(entry, None)
        if value is not None:
            (table.setdefault(outer[0], {}) if outer else table)[name] = value
    written = {("image", *key): entry for key, entry in scope.spec.image.items()}
    with blaming(scope.spec, written, ("image",)):
        return ImageSettings.model_validate(table)


def _steps(entry: Entry, scope: Scope) -> Any:
    """The steps whose `when` holds, with their expressions evaluated."""
    if not isinstance(entry.value, list) or not all(isinstance(step, dict) for step in entry.value):
        return entry.value

    def value(written: Any) -> Any:
        return scope.value(Entry(written, entry.origin), None)

    kept = [step for step in entry.value if value(step.get("when", True))]
    return [{key: value(written) for key, written in step.items() if key != "when"} for step in kept]


def _constants(image: ImageSettings, scope: Scope) -> dict[str, Any]:
    """Look up each name that the formulas read, other than each other's and the picture's sizes."""
    constants: dict[str, Any] = {}

    def visit(formula: str, sizes: tuple[str, ...], open_names: tuple[str, ...]) -> None:
        tree = parse(formula)
        for name in called_names(tree) - FUNCTIONS.keys():
            raise ExpressionError(f"there is no function '{name}'.{did_you_mean(name, FUNCTIONS)}")
        for name in sorted(free_names(tree) - set(sizes)):
            if name in open_names:
                raise ExpressionError(f"the formula '{name}' depends on itself.")
            if name not in image.let:
                constants[name] = scope.lookup(name, None)
            elif (name, sizes) not in visited:
                visited.add((name, sizes))
                visit(image.let[name], sizes, (*open_names, name))

    visited: set[tuple[str, tuple[str, ...]]] = set()
    formulas = [("steps", step.size, PICTURE_NAMES) for step in image.steps]
    for key, formula, sizes in (*formulas, ("text", image.text, (*PICTURE_NAMES, *TEXT_NAMES))):
        try:
            visit(formula, sizes, ())
        except ExpressionError as error:
            raise SpecError([Problem(scope.spec.image[key,].origin, str(error))]) from None
    return constants


def _misfits(plan: TowerPlan, decoder: ModelSettings) -> Iterator[str]:
    image, model = plan.image, plan.body.model
    for graph in (plan.patches, plan.projector, *plan.taps):
        needed = model.hidden if graph is plan.patches else decoder.hidden
        if (width := graph.out_width) != needed:
            yield f"block.{graph.name} gives rows of {width} numbers, and {needed} are needed. Check the config."
    if len(image.taps) != decoder.image_layers:
        yield f"image.taps has {len(image.taps)} layers, and the decoder's image_layers is {decoder.image_layers}."
    last_layer = max((*image.taps, *image.windowed_layers), default=0)
    if last_layer >= model.layers or max(image.sources or [0]) > model.layers:  # Sources count the layers before them.
        yield f"[image] names a layer past the {model.layers} that the tower has."
    if plan.body.enter or plan.body.leave or plan.body.added_position:
        yield "a tower has no embedding and no head. Write what they would do in block.patches and block.projector."
