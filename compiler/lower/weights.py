"""What a compiled result says of its weights: the form of each, how it is read, and which kernels can serve them."""

from collections.abc import Iterable, Mapping

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.network import EMBEDDING, Network
from tomlm.compiler.layers.step import Devices
from tomlm.compiler.weights.canonical import convert, describe
from tomlm.compiler.weights.sources import Tensor, WeightSource
from tomlm.core.contract.compiled import WeightReader
from tomlm.core.contract.manifest import WeightInfo
from tomlm.core.formats.encodings import NamedEncoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import WHOLE, Selection, select
from tomlm.core.kernels.choice import check_kernels
from tomlm.core.kernels.interface import Kernels
from tomlm.core.kernels.operands import AttentionShape


def describe_weights(
    requests: Iterable[WeightRequest],
    sources: Mapping[str, WeightSource],
    network: Network,
    quantize: NamedEncoding | None,
) -> dict[str, WeightInfo]:
    def active_share(request: WeightRequest) -> float:
        """The share of the weight that one token reads. A table that is only looked up counts as none."""
        slot = request.slot
        if slot.experts:
            return slot.active_experts / slot.experts
        is_head = slot.parts[0].role == "head" or (request.name == EMBEDDING and network.plan.model.tied_head)
        return float(slot.kind != "table" or is_head)

    return {
        each.name: describe(each.slot, sources[each.name], network.devices, quantize).model_copy(
            update={"active_share": active_share(each)}
        )
        for each in requests
    }


def weight_reader(sources: Mapping[str, WeightSource], weights: Mapping[str, WeightInfo]) -> WeightReader:
    """A function that reads a weight, or a selection of it, in its canonical form."""

    def read_weight(name: str, selection: Selection = WHOLE) -> Tensor:
        source, info = sources[name], weights[name]
        # A row that is quantised here is read whole, so that its rounding does not depend on how it is sharded.
        needs_whole_rows, column_axis = is_rounded(source, info), len(info.shape) - 1
        after = {axis: kept for axis, kept in selection.items() if needs_whole_rows and axis == column_axis}
        before = {axis: kept for axis, kept in selection.items() if axis not in after}
        weight: Tensor = select(convert(name, source.read_part(before), info), after)
        return weight

    return read_weight


def is_rounded(source: WeightSource, info: WeightInfo) -> bool:
    """Whether the weight is quantised as it is read."""
    return info.encoding not in (None, "plain", source.encoding)


def checked_kernels(devices: Devices, shapes: list[AttentionShape], weights: Iterable[WeightInfo]) -> Kernels:
    """The devices' kernels, without any that fails its check at the shapes that one device will give it."""
    shares = (info.share(devices.tp, devices.ep) for info in weights)
    return check_kernels(devices.kernels, shapes, [share for share in shares if isinstance(share, Matrix)])
