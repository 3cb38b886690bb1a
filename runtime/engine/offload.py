"""Opens the store that `--kv-offload` asks for, and tells one model's stored pages from another's."""

import concurrent.futures
import dataclasses
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tomlm.core.contract.compiled import CompiledSpec, Weights
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.runtime.execute.host_memory import free_host_bytes
from tomlm.runtime.execute.placement import Placement
from tomlm.runtime.execute.runner import ModelRunner
from tomlm.runtime.execute.sharding import runs_of_experts
from tomlm.runtime.schedule.cache import disk
from tomlm.runtime.schedule.cache.offload import MemoryStore, PageStore

_AFFECTS_PAGES: dict[str, Any] = {
    **dict.fromkeys(("weights", "attention_kernels", "prefill_again_past", "tp", "ep", "tower"), True),
    "cache_groups": {"__all__": {"layout", "window", "arrays"}},
}
"""The fields of a manifest that, with the kernels, decide a page's bytes. The context's length and buckets do not."""


@dataclasses.dataclass(frozen=True)
class KVOffload:
    size: int
    """The most bytes to keep, for all devices together."""
    folder: Path | None = None
    """Where to keep them. With no folder, they stay in host memory."""

    def check(self, manifest: Manifest) -> None:
        """Refuse what can't work, before any weight is read."""
        if jax.process_count() > 1:
            raise TomlmError("KV offload does not work across several hosts. Leave out kv_offload.")
        if not manifest.cache_groups:
            raise TomlmError("This model keeps no KV cache to offload. Leave out kv_offload.")
        page_bytes = _page_bytes(manifest)
        least = sum(page_bytes) if self.folder is None else disk.least_size(page_bytes)
        if self.size < least:
            raise TomlmError(f"kv_offload is {self.size:,} bytes, and one page needs {least:,}. Raise it.")
        if self.folder is not None:
            disk.prepare_folder(self.folder)
        elif self.size > (free := free_host_bytes()):
            raise TomlmError(
                f"kv_offload is {self.size:,} bytes, and the host has {free:,} free. Lower it, or add kv_offload_dir."
            )

    def open(self, runner: ModelRunner) -> PageStore:
        page_bytes = _page_bytes(runner.compiled.manifest)
        if self.folder is None:
            return MemoryStore(self.size, page_bytes)
        folder = self.folder.absolute()
        return disk.DiskStore(self.size, page_bytes, folder, lambda: page_identity(runner.compiled, runner.weights))


def page_identity(compiled: CompiledSpec, weights: Weights | None = None) -> bytes:
    """A hash of all that a model, or a tower, does to a page's bytes. Tokens, images and adapters are in block hashes.

    It covers every byte of the weights. The manifest's identity only samples them, and could miss a fine-tune.
    Without the `weights` that are on the device, they are read again.
    """
    names = sorted(compiled.manifest.weights)
    with concurrent.futures.ThreadPoolExecutor(8, "tomlm-hash") as threads:
        hashes = list(threads.map(lambda name: _weight_hash(compiled, name, weights), names))
    settings = compiled.manifest.model_dump_json(include=_AFFECTS_PAGES), Placement(compiled.manifest).arithmetic
    described = json.dumps([importlib.metadata.version("tomlm"), compiled.plan, settings, hashes])
    return hashlib.sha256(described.encode()).digest()


def _weight_hash(compiled: CompiledSpec, name: str, weights: Weights | None) -> str:
    manifest, digest = compiled.manifest, hashlib.sha256()
    info = manifest.weights[name]
    pieces = iter([compiled.read_weight(name) if weights is None else weights[name]])
    if info.residence == "disk":  # To read it where it lies would bring all of it into memory.
        runs = (run for device in range(manifest.devices) for run in runs_of_experts(info, manifest, device))
        pieces = (compiled.read_weight(name, run) for run in runs)
    for piece in pieces:
        for leaf in jax.tree.leaves(piece):
            # A device's array keeps any host copy that is made of it, so one is made of a twin that goes at once.
            twin = leaf if manifest.profile.is_host and manifest.devices == 1 else leaf.copy()
            digest.update(np.asarray(twin).ravel().view(np.uint8).data)
    return digest.hexdigest()


def _page_bytes(manifest: Manifest) -> tuple[int, ...]:
    return tuple(group.page_bytes * manifest.devices for group in manifest.cache_groups)
