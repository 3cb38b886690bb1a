"""What a model resolves to and what it needs, from its config alone."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tomlm.authoring import patterns
from tomlm.authoring.outline import read_source
from tomlm.compiler.layers.attention import AttentionModule
from tomlm.compiler.layers.network import Network, layer_prefix
from tomlm.compiler.options import CompileOptions
from tomlm.compiler.pipeline import build_network, compile_model
from tomlm.compiler.plan.base import Node
from tomlm.compiler.plan.model import LayerPlan, Plan
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.loading.sources import locate, open_source
from tomlm.runtime.artifact import is_artifact

USUAL_CONTEXT = 4096


@dataclasses.dataclass(frozen=True)
class Room:
    """The question "how many sequences fit?". `memory` also holds the weights, and `kv_memory` does not."""

    context: int | None = None
    memory: int | None = None
    kv_memory: int | None = None


class Explanation:
    def __init__(self, model: str, options: dict[str, Any], room: Room) -> None:
        self.compiled, options = _compile(model, options)
        self.manifest, self.room = self.compiled.manifest, room
        self.plan = Plan.model_validate_json(self.compiled.plan)
        self.context = room.context or min(USUAL_CONTEXT, self.manifest.max_context)
        if self.context > self.manifest.max_context:
            raise TomlmError(
                f"--context is {self.context:,}, past the model's {self.manifest.max_context:,}. "
                "Lower it, or raise --max-context."
            )
        dtype = self.manifest.kernels.dtype
        self._network = build_network(self.plan, dataclasses.replace(CompileOptions(**options), dtype=dtype), dtype)

    def to_json(self) -> dict[str, Any]:
        layers = [
            _dump(layer) | {"kernels": _kernels(self._network, self.manifest, index)}
            for index, layer in enumerate(self.plan.layers)
        ]
        return {"model": _dump(self.plan.model), "layers": layers, **self._figures()}

    def sections(self) -> Iterator[tuple[str, list[tuple[str, str]]]]:
        """Titled rows of text. Layers that are alike are shown together, and defaults are left out."""
        yield "Model", [("model", _settings(self.plan.model))]
        alike: dict[LayerPlan, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.plan.layers):
            alike[layer].append(index)
        for layer, indices in alike.items():
            tables = ["layer", *layer.layer.branches, *(("position", "kv") if layer.attention else ())]
            rows = [(name, _settings(getattr(layer, name))) for name in tables]
            kernels = _kernels(self._network, self.manifest, indices[0])
            rows += [("kernel", f"{work}: {kernel}") for work, kernel in kernels.items()]
            yield f"Layers {patterns.compress(map(str, indices))[0].strip('{}')}", [row for row in rows if row[1]]
        figures = self._figures().items()
        yield "Sizes", [(name, _figure(name, value)) for name, value in figures if value is not None]

    def _figures(self) -> dict[str, Any]:
        manifest, room = self.manifest, self.room
        per_sequence = manifest.cache_bytes_for(self.context)
        pool = room.kv_memory if room.memory is None else max(room.memory - manifest.weight_bytes_per_device, 0)
        return {
            "dtype": manifest.kernels.dtype,
            "parameters": sum(math.prod(info.shape) for info in manifest.weights.values()),
            "weight_bytes": manifest.weight_bytes,
            "kv_bytes_per_token": manifest.kv_bytes_per_token,
            "state_bytes_per_sequence": manifest.state_bytes_per_sequence,
            "context": self.context,
            "cache_bytes_per_sequence": per_sequence,
            "cache_bytes_available": pool,
            "sequences": pool // per_sequence if pool is not None and per_sequence else None,
        }


def _compile(model: str, options: dict[str, Any]) -> tuple[CompiledSpec, dict[str, Any]]:
    """The model with no weight read, and the options that were in effect."""
    path = None if model.endswith(".json") else locate(model, weights=False)
    if path and is_artifact(path):
        opened = open_source(path, options, relower=True)
        return opened.compiled, opened.options
    unread = dataclasses.replace(CompileOptions(**options), random_weights=True)
    return compile_model(path or read_source(model), unread), options


def _kernels(network: Network, manifest: Manifest, index: int) -> dict[str, str]:
    """For each piece of a layer's work, the kernel that does it, and the reason if that is a fallback."""
    kernels, layer = network.devices.kernels, network.layers[index]
    chosen = {}
    for name, branch in layer.module.branches.items():
        if isinstance(branch, AttentionModule):
            chosen["attention in prefill"] = kernels.explain_attention(branch.shape, False)
            chosen["attention in decode"] = kernels.explain_attention(branch.shape, True)
        elif name == "recurrent":
            chosen["recurrence"] = "xla: there is no other kernel for it"
    maps = defaultdict(list)
    for name in layer.slots:
        if isinstance(matrix := manifest.weights[layer_prefix(index) + name].share(manifest.tp, manifest.ep), Matrix):
            maps[kernels.explain_linear(matrix)].append(name.removesuffix(".matrix"))
    return chosen | {"linear maps" if len(maps) == 1 else ", ".join(names): kernel for kernel, names in maps.items()}


def _dump(node: Node) -> dict[str, Any]:
    return node.model_dump(mode="json", exclude_none=True)


def _settings(node: Node) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Node):
            return f"({_settings(value)})"
        if isinstance(value, tuple):
            return f"[{', '.join(map(show, value[:8]))}{', ...' * (len(value) > 8)}]"
        return f"{value:.6g}" if isinstance(value, float) else json.dumps(value).strip('"').replace("null", "false")

    fields = type(node).model_fields
    always = ("type", "scheme", "layout")
    return ", ".join(f"{name}={show(value)}" for name, value in node if value != fields[name].default or name in always)


def _figure(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return value
    power = min((value.bit_length() - 1) // 10, 4) if "bytes" in name else 0
    return f"{value:,}" + (f" ({value / 1024**power:.1f} {' KMGT'[power]}iB)" if power > 0 else "")
