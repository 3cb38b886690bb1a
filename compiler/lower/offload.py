"""Decide which experts stay off the device, so that experts take no more of it than `--expert-memory`."""

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.step import Devices
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.errors import TomlmError
from tomlm.core.formats.matrix import Matrix
from tomlm.core.kernels.backends import CPP

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Offload:
    """Every weight with its residence, and the room on each device through which offloaded experts pass."""

    weights: dict[str, WeightInfo]
    buffer_bytes: int = 0


def offload_experts(
    weights: Mapping[str, WeightInfo], requests: Sequence[WeightRequest], devices: Devices, budget: int | None
) -> Offload:
    if budget is None:
        return Offload(dict(weights))
    stacks = [request for request in requests if request.slot.experts and weights[request.name].encoding]
    if not stacks:
        raise TomlmError("--expert-memory bounds the memory of experts, and this model has none. Leave it out.")
    layer_bytes: collections.Counter[int | None] = collections.Counter()
    for stack in stacks:
        layer_bytes[stack.layer] += weights[stack.name].bytes_per_device(devices.tp, devices.ep)
    if layer_bytes.total() <= budget:
        log.info("The experts take %s bytes, so all of them fit in --expert-memory.", f"{layer_bytes.total():,}")
        return Offload(dict(weights))

    residence = devices.profile.offloads_to
    if residence == "disk":
        _require_cpp_kernels({stack.name: weights[stack.name] for stack in stacks}, devices)
        buffer_bytes, resident = budget, set()
    else:
        buffer_bytes = sum(size for _, size in layer_bytes.most_common(2))  # One is in use while the next arrives.
        if buffer_bytes > budget:
            raise TomlmError(
                f"--expert-memory is {budget:,} bytes, and streaming needs room for two layers' experts, "
                f"which is {buffer_bytes:,}. Raise it, or use --quantize."
            )
        resident = _layers_that_fit(layer_bytes, budget - buffer_bytes)
    moved = {
        stack.name: weights[stack.name].model_copy(update={"residence": residence})
        for stack in stacks
        if stack.layer not in resident
    }
    return Offload({**weights, **moved}, buffer_bytes)


def _require_cpp_kernels(stacks: Mapping[str, WeightInfo], devices: Devices) -> None:
    """Refuse experts that another kernel would read: only the C++ ones keep to the budget as they read from disk."""
    if CPP not in devices.kernels.backends:
        raise TomlmError("On a CPU, --expert-memory needs the C++ kernels. Install GCC or Clang, then reinstall.")
    for name, info in stacks.items():
        share = info.share(devices.tp, devices.ep)
        assert isinstance(share, Matrix)
        for band in share.bands:
            if (verdict := devices.kernels.linear_verdict(band)).backend != CPP.name:
                raise TomlmError(
                    f"On a CPU, --expert-memory needs the C++ kernels, and '{name}' runs on "
                    f"{devices.kernels.describe(verdict)}. Leave the option out, or choose another checkpoint."
                )


def _layers_that_fit(layer_bytes: Mapping[int | None, int], room: int) -> set[int | None]:
    """The first layers, as many as fit. The first copy from the host then overlaps their work."""
    resident = set()
    for layer, size in layer_bytes.items():
        room -= size
        if room >= 0:
            resident.add(layer)
    return resident
