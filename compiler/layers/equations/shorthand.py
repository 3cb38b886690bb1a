"""Tables and keys that are shorthand for a shipped block, which reads the table's keys as its constants.

A file in `model_specs/shorthand/` has `[axes]` and a `[block]`. It may also have `[inputs]`, which gives the axes of
each input; `outputs`, which lists equations in place of `out`; and `[callbacks]`, which lists the Python functions
that the block calls and the axes of their results.
"""

import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tomlm.compiler.layers.equations.binder import bind_block
from tomlm.compiler.layers.equations.builder import Builder
from tomlm.compiler.layers.equations.definitions import Definitions, EquationError, Instance, Written
from tomlm.compiler.plan.base import Node, Norm
from tomlm.compiler.plan.graph import Axes, Graph
from tomlm.compiler.plan.settings import ModelSettings
from tomlm.core.errors import TomlmError

FOLDER = Path(__file__).parents[3] / "model_specs" / "shorthand"


@functools.cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((FOLDER / f"{name}.toml").read_text("utf-8"))


def stored_weight_name(name: str) -> str:
    """What artifacts call a weight. For a few of these blocks' weights, that does not follow from their roles."""
    return str(_read("weight_names").get(name, name))


def expand(
    block: str,
    name: str,
    table: Node,
    model: ModelSettings,
    *,
    norm: Norm | None = None,
    carries: Mapping[str, Axes] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """Bind `shorthand/BLOCK.toml`, with its roles under `name` and with `norm` as the default of its norms.

    Its equations may read the keys of `table`, and any more `constants`.
    """
    # Layers with equal plans share a graph, in which `layer` may serve only as an index.
    known = {**dict(table), "hidden_size": model.hidden, "layers": model.layers, "layer": 0, **(constants or {})}
    file = _read(block)
    sizes = file["axes"] | {"hidden": model.hidden, "vocab": model.vocab}
    equations, inputs = dict(file["block"]), file.get("inputs", {"x": ["hidden"]})
    split = tuple(sizes.pop("split", ()))
    equations |= {f"next.{key}": text for key, text in equations.pop("next", {}).items()}
    if "outputs" in file:
        first, *others = file["outputs"]
        equations |= {"out": first} | {f"next.{key}": key for key in others}
    equations["inputs"] = list(inputs)
    definitions = Definitions(
        blocks={name: {key: Written(text, key) for key, text in equations.items()}},
        axes={key: Written(size, key) for key, size in sizes.items()},
        split=split,
        constants=known,
        lookup=known.__getitem__,
        norm=dict(norm or {}),
        callbacks=file.get("callbacks", {}),
        in_layer=True,
    )
    builder = Builder(definitions, carries or {}, {})
    try:
        given = {key: tuple(map(builder.axis, axes)) for key, axes in inputs.items()}
        return bind_block(builder, Instance(name, name), given)
    except EquationError as error:
        raise TomlmError(f"The spec's table for '{name or block}' cannot be used: {error}") from None
