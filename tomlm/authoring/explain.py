"""What a model resolves to and what it needs, from its config alone."""

import contextlib
import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tomlm.authoring import patterns
from tomlm.authoring.catalog import merged_files
from tomlm.authoring.outline import read_source
from tomlm.compiler.layers.blueprint import layer_prefix
from tomlm.compiler.layers.network import Network
from tomlm.compiler.pipeline import build_network, compile_model, stored_dtype
from tomlm.compiler.plan.base import Node
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.layer import LayerPlan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.spec.model import Spec
from tomlm.compiler.stored_plan import read_plan
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.formats.gguf.names import is_gguf
from tomlm.core.formats.matrix import Matrix
from tomlm.core.options import CompileOptions
from tomlm.loading.locating import locate
from tomlm.loading.sources import open_model
from tomlm.runtime.artifact import is_artifact

USUAL_CONTEXT = 4096
ALWAYS_SHOWN = ("type", "scheme", "layout")
MOST_ITEMS_SHOWN = 8


@dataclasses.dataclass(frozen=True)
class Room:
    """The question "how many sequences fit?". `memory` also holds the weights, and `kv_memory` does not."""

    context: int | None = None
    memory: int | None = None
    kv_memory: int | None = None


class Explanation:
    """The report of `tomlm spec explain`, as text or as JSON."""

    def __init__(self, model: str, options: CompileOptions, room: Room) -> None:
        self.compiled, options, self._spec = _compile(model, options)
        self.manifest, self.room = self.compiled.manifest, room
        self.plan = read_plan(self.compiled.plan)
        self.context = room.context or min(USUAL_CONTEXT, self.manifest.max_context)
        if self.context > self.manifest.max_context:
            raise TomlmError(
                f"--context is {self.context:,}, past the model's {self.manifest.max_context:,}. "
                "Lower it, or raise --max-context."
            )
        dtype = self.manifest.kernels.dtype
        self._network = build_network(self.plan, options.replace(dtype=dtype), dtype)

    def to_json(self) -> dict[str, Any]:
        layers = [
            _dump_layer(layer) | {"kernels": _kernels(self._network, self.manifest, index)}
            for index, layer in enumerate(self.plan.layers)
        ]
        pooler = {"pooler": _dump(self.plan.pooler)} if self.plan.pooler else {}
        return {"model": _dump(self.plan.model), "layers": layers, **pooler, **self._figures()}

    def sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """Titled rows of text. Layers that are alike are shown together, and defaults are left out."""
        if self._spec is not None:
            yield "Spec", merged_files(self._spec)
        yield "Model", [("model", _settings(self.plan.model))]
        if pooler := self.plan.pooler:
            steps = [f"({_settings(step)})" for step in pooler.steps]
            yield "Output", [("tasks", ", ".join(pooler.info.tasks)), ("pooler", ", ".join([*pooler.poolings, *steps]))]
        alike: dict[LayerPlan, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.plan.layers):
            alike[layer].append(index)
        for layer, indices in alike.items():
            rows = [(name, _settings(table, name)) for name, table in layer.tables.items()]
            kernels = _kernels(self._network, self.manifest, indices[0])
            rows += [("kernel", f"{work}: {kernel}") for work, kernel in kernels.items()]
            yield f"Layers {patterns.compress(map(str, indices))[0].strip('{}')}", [row for row in rows if row[1]]
        figures = self._figures().items()
        yield "Sizes", [(name, _figure(name, value)) for name, value in figures if value is not None]

    def _figures(self) -> dict[str, Any]:
        manifest, room = self.manifest, self.room
        per_sequence = manifest.cache_bytes_for(self.context)
        pool = room.kv_memory if room.memory is None else max(room.memory - manifest.weight_bytes_per_device, 0)
        offloaded = manifest.bytes_residing("host") + manifest.bytes_residing("disk")
        return {
            "dtype": manifest.kernels.dtype,
            "parameters": sum(math.prod(info.shape) for info in manifest.weights.values()),
            "weight_bytes": manifest.weight_bytes,
            "offloaded_bytes_per_device": offloaded or None,
            "weight_bytes_on_each_device": manifest.weight_bytes_per_device if offloaded else None,
            "kv_bytes_per_token": manifest.kv_bytes_per_token,
            "state_bytes_per_sequence": manifest.state_bytes_per_sequence,
            "context": self.context,
            "cache_bytes_per_sequence": per_sequence,
            "cache_bytes_available": pool,
            "sequences": pool // per_sequence if pool is not None and per_sequence else None,
        }


def _compile(model: str, options: CompileOptions) -> tuple[CompiledSpec, CompileOptions, Spec | None]:
    """Compile with no weight read. Also return the options in effect, and the spec, which an artifact does not keep."""
    path = None if model.endswith(".json") else locate(model, weights=False)
    if path and is_artifact(path):
        opened = open_model(path, options, relower=True)
        return opened.compiled, opened.options, None
    if path and is_gguf(path):  # Only its headers tell how each tensor is packed.
        source = Source.of(path)
        return compile_model(source, options), options, find_spec(source.config, options.spec)
    unread = options.replace(random_weights=True)
    if path and path.is_file():
        return compile_model(path, unread), options, find_spec({}, options.spec or path)
    source = read_source(model) if path is None else _with_dtype(Source.of(path))
    return compile_model(source, unread), options, find_spec(source.config, options.spec, source.folder)


def _with_dtype(source: Source) -> Source:
    """If the config names no dtype and the weights are at hand, give it the one that a load would find."""
    if not (source.config.get("dtype") or source.config.get("torch_dtype")):
        with contextlib.suppress(TomlmError):  # A folder with only a config can be explained too.
            return dataclasses.replace(source, config=source.config | {"dtype": stored_dtype(source.open().headers)})
    return source


def _kernels(network: Network, manifest: Manifest, index: int) -> dict[str, str]:
    """For each piece of a layer's work, the kernel that does it, and the reason if that is a fallback."""
    kernels, layer = network.devices.kernels, network.layers[index]
    chosen: dict[str, str] = {}
    for name in layer.module.branches:
        label = "" if name == layer.module.plan.branches[name].kind else f"{name}'s "
        chosen |= {
            label + work: kernel for work, kernel in layer.module.branches[name].explain_kernels(kernels).items()
        }
    maps = defaultdict(list)
    for name in layer.slots:
        matrix = manifest.weights[layer_prefix(index) + name].share(manifest.tp, manifest.ep)
        if isinstance(matrix, Matrix):
            maps[kernels.explain_linear(matrix)].append(name.removesuffix(".matrix"))
    for kernel, names in maps.items():
        chosen["linear maps" if len(maps) == 1 else ", ".join(names)] = kernel
    return chosen


def _dump(node: Node) -> dict[str, Any]:
    return node.model_dump(mode="json", exclude_none=True)


def _dump_layer(layer: LayerPlan) -> dict[str, Any]:
    """A layer as a spec would write it, with each branch as a table beside the others."""
    tables = _dump(layer)
    branches: dict[str, Any] = tables.pop("branches")
    return tables | branches


def _settings(node: Node, table: str = "") -> str:
    """The node's keys on one line, without those that have their default."""
    defaults = {name: field.default for name, field in type(node).model_fields.items()} | {"kind": table}
    shown = {name: value for name, value in node if value != defaults[name] or name in ALWAYS_SHOWN}
    return ", ".join(f"{name}={_show(value)}" for name, value in shown.items())


def _show(value: Any) -> str:
    if isinstance(value, Graph):
        return f"({len(value.equations)} equations, {len(value.instructions)} operations)"
    if isinstance(value, Node):
        return f"({_settings(value)})"
    if isinstance(value, tuple):
        rest = ", ..." if len(value) > MOST_ITEMS_SHOWN else ""
        return f"[{', '.join(map(_show, value[:MOST_ITEMS_SHOWN]))}{rest}]"
    if isinstance(value, float):
        return f"{value:.6g}"
    if value is None:
        return "false"
    return value if isinstance(value, str) else json.dumps(value)


def _figure(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return value
    if "bytes" in name:
        for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
            if value >= size:
                return f"{value:,} ({value / size:.1f} {unit})"
    return f"{value:,}"
