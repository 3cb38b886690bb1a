"""Match new tensors to the weights of a model that is compiled already."""

from tomlm.compiler.pipeline import build_network
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.update import WeightUpdater
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.formats.published import Packing
from tomlm.core.options import CompileOptions


def match_updates(compiled: CompiledSpec, source: Source, options: CompileOptions) -> dict[str, WeightUpdate]:
    """`options` are those that the model was compiled with."""
    plan, store = read_plan(compiled.plan), source.open()
    network = build_network(plan, options, compiled.manifest.kernels.dtype)
    own = {request.name: compiled.manifest.weights[request.name] for request in network.weight_requests()}
    updater = WeightUpdater(network, own, options.quantize)
    if updater.has_own_names(store):
        return updater.from_params(store)
    if not source.config and options.spec is None:
        raise TomlmError(
            "An artifact does not keep its checkpoint's names. Give the tree of as_function, or a folder with a config."
        )
    bound = bind(find_spec(source.config, options.spec, source.folder), source.config)
    if _computation(bound.plan) != _computation(plan):
        raise TomlmError("The update's config describes another model than the one that is loaded. Load it instead.")
    return updater.from_checkpoint(store, source.as_stored(bound), Packing.of(source.config))


def _computation(plan: Plan) -> object:
    """The plan, less what the tensors decide: which of them are shared."""
    return plan.model.model_copy(update={"tied_head": False}), plan.layers
