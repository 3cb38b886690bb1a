"""Whether a model fits a card, and what its steps cost there."""

import dataclasses
from typing import Any

from tomlm.compiler.layers.network import Network
from tomlm.compiler.stored_plan import read_plan
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.manifest import Manifest
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cuda import driver
from tomlm.core.kernels.cuda.targets import TARGETS
from tomlm.runtime.execute import memory
from tomlm.runtime.pooling import shared_bucket
from tomlm.runtime.schedule.cache import sizing
from tomlm.tools.gpu.steps import StepReport, bucket_for, cache_bytes, compile_step

LOOKUP_TABLES = ("embedding.", "positions", "side.table.")
"""The name prefixes of the weights of which a step reads only a few rows."""


@dataclasses.dataclass(frozen=True)
class OffloadReport:
    """What experts that stay on the host cost. The times are their bytes over the PCIe link's stated bandwidth."""

    host_bytes: int
    decode_floor_seconds: float
    prefill_floor_seconds: float


@dataclasses.dataclass(frozen=True)
class TargetReport:
    """What `tomlm spec explain --target` shows. Every size is for one device."""

    name: str
    devices: int
    batch: int
    context: int
    usable_bytes: int
    weight_bytes: int
    needed_bytes: int
    """The weights, the cache of `batch` sequences of `context` tokens, and the larger of the two scratches."""
    fits: bool
    max_context: int
    """The longest sequence that the pool would hold, or 0 if there is no room for one."""
    decode: StepReport
    prefill: StepReport
    estimated_floor_seconds: float
    """A decode step's bytes over the card's stated bandwidth."""
    offload: OffloadReport | None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        def step(report: StepReport) -> str:
            in_place = "in place" if report.aliased_bytes >= report.cache_bytes else "NOT in place"
            return (
                f"{report.launches} launches in {report.graphs} CUDA graph{'' if report.graphs == 1 else 's'}, "
                f"{report.scratch_bytes / 2**20:,.0f} MiB of scratch, cache updated {in_place}"
            )

        floor = self.estimated_floor_seconds
        rows = [
            *_card_and_weights(self),
            (
                "Fits",
                f"{'yes' if self.fits else 'NO'}: {self.batch} x {self.context:,} tokens need "
                f"{_gib(self.needed_bytes)} of {_gib(self.usable_bytes)}",
            ),
            ("Cache", f"{_gib(self.decode.cache_bytes)}, for a context of up to {self.max_context:,} tokens"),
            (f"Decode, {self.decode.tokens} rows", step(self.decode)),
            (f"Prefill, {self.prefill.tokens} tokens", step(self.prefill)),
            ("Bandwidth floor", f"{floor * 1e3:.2f} ms a step, or {self.batch / floor:,.0f} tok/s (an estimate)"),
        ]
        if offload := self.offload:
            floors = (
                f"{self.batch / offload.decode_floor_seconds:,.0f} tok/s in decode, and "
                f"{self.prefill.tokens / offload.prefill_floor_seconds:,.0f} in prefill (estimates)"
            )
            rows.append(("Experts on the host", f"{_gib(offload.host_bytes)} of pinned memory for each device"))
            rows.append(("Transfer floor", f"{offload.decode_floor_seconds * 1e3:,.1f} ms a step: at most {floors}"))
        return rows


@dataclasses.dataclass(frozen=True)
class PoolingReport:
    """What `tomlm spec explain --target` shows for a model that embeds or scores. Every size is for one device."""

    name: str
    devices: int
    usable_bytes: int
    weight_bytes: int
    needed_bytes: int
    fits: bool
    step: StepReport

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def rows(self) -> list[tuple[str, str]]:
        step = self.step
        return [
            *_card_and_weights(self),
            (
                "Fits",
                f"{'yes' if self.fits else 'NO'}: it needs {_gib(self.needed_bytes)} of {_gib(self.usable_bytes)}",
            ),
            (
                f"A step of {step.tokens} tokens",
                f"{step.launches} launches, {step.scratch_bytes / 2**20:,.0f} MiB of scratch",
            ),
        ]


def pooling_report(compiled: CompiledSpec, target: str, context: int) -> PoolingReport:
    """Compile a full step, or the one for a single text of `context` tokens if that is larger."""
    manifest, usable = compiled.manifest, _usable_bytes(target)
    tokens = max(context, shared_bucket(manifest).tokens)
    step, _ = compile_step(compiled, target, bucket_for(manifest, "pool", tokens), ())
    weights = manifest.weight_bytes_per_device
    needed = weights + step.scratch_bytes
    return PoolingReport(target, manifest.devices, usable, weights, needed, needed <= usable, step)


def target_report(
    compiled: CompiledSpec, target: str, *, batch: int = 1, context: int = 4096, kv_memory: int | None = None
) -> TargetReport:
    """Compile a decode step and the largest prefill step. `compiled` must have been made for `target`."""
    manifest = compiled.manifest
    context = min(context, manifest.max_context)
    needed_pages = tuple(batch * group.pages_for(context) for group in manifest.cache_groups)
    try:
        pool = pool_on(target, manifest, kv_memory)
    except TomlmError:  # There is no room for a cache. The programs still show how much is missing.
        pool = sizing.PoolSize(needed_pages, 0, 0)
    decode, _ = compile_step(compiled, target, bucket_for(manifest, "decode", batch), pool.pages)
    prefill, _ = compile_step(compiled, target, bucket_for(manifest, "prefill", pool.max_step_tokens), pool.pages)
    needed = manifest.weight_bytes_per_device + cache_bytes(manifest, needed_pages)
    # Experts from the host pass through the scratch, and the weights' size already counts that room.
    needed += max(max(decode.scratch_bytes, prefill.scratch_bytes) - manifest.expert_buffer_bytes, 0)
    return TargetReport(
        name=target,
        devices=manifest.devices,
        batch=batch,
        context=context,
        usable_bytes=_usable_bytes(target),
        weight_bytes=manifest.weight_bytes_per_device,
        needed_bytes=needed,
        fits=needed <= _usable_bytes(target) and sizing.capacity(manifest, pool, context) >= batch,
        max_context=pool.max_context,
        decode=decode,
        prefill=prefill,
        estimated_floor_seconds=step_bytes(compiled, batch, context) / TARGETS[target].bytes_per_second,
        offload=_offload_report(compiled, target, batch, prefill.tokens),
    )


def pool_on(target: str, manifest: Manifest, kv_memory: int | None = None) -> sizing.PoolSize:
    """The cache that the engine would make on an otherwise empty card."""
    return memory.size_pools([manifest], kv_memory, free=_usable_bytes(target))[0]


def step_bytes(compiled: CompiledSpec, batch: int, context: int) -> int:
    """What one device reads in a decode step."""
    manifest = compiled.manifest
    seen = tuple(batch * group.pages_for(min(context, group.window or context)) for group in manifest.cache_groups)
    return round(sum(_bytes_read(compiled, batch).values())) + cache_bytes(manifest, seen)


def _offload_report(compiled: CompiledSpec, target: str, batch: int, prefill_tokens: int) -> OffloadReport | None:
    manifest = compiled.manifest

    def seconds(tokens: int) -> float:
        read = _bytes_read(compiled, tokens)
        fetched = sum(size for name, size in read.items() if manifest.weights[name].residence == "host")
        return fetched / TARGETS[target].host_bytes_per_second

    host_bytes = manifest.bytes_residing("host")
    return OffloadReport(host_bytes, seconds(batch), seconds(prefill_tokens)) if host_bytes else None


def _bytes_read(compiled: CompiledSpec, tokens: int) -> dict[str, float]:
    """How much of each weight one device reads in a step, if each token picks its experts at random."""
    manifest, plan = compiled.manifest, read_plan(compiled.plan)
    read: dict[str, float] = {}
    for request in Network.plain(plan).weight_requests():
        size = manifest.weights[request.name].bytes_per_device(manifest.tp, manifest.ep)
        is_head = request.name.startswith("embedding.") and plan.model.tied_head
        if request.slot.experts:
            unchosen = (1 - request.slot.active_experts / request.slot.experts) ** tokens
            read[request.name] = size * (1 - unchosen)
        elif is_head or not request.name.startswith(LOOKUP_TABLES):
            read[request.name] = size
    return read


def _card_and_weights(report: TargetReport | PoolingReport) -> list[tuple[str, str]]:
    return [
        ("Card", f"{report.devices} x {TARGETS[report.name].device_kind} (compiled, not run)"),
        ("Weights", f"{_gib(report.weight_bytes)} on each device"),
    ]


def _usable_bytes(target: str) -> int:
    return driver.usable_bytes(TARGETS[target].memory_bytes)


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"
